"""What to tell a user about a bad sample that ends the iteration."""

from feedline.graph.failure import Failure
from feedline.plan.plan import Plan

_REPLAY = (
    "To replay it in this process, load loader.state_dict() into a Loader of the same pipe and "
    "seed with workers=0, and take one batch."
)


def sample_error(failure: Failure, plan: Plan) -> Exception:
    return failure.error(plan.graph.codes, _remedy(failure, plan))


def _remedy(failure: Failure, plan: Plan) -> str:
    on_error = plan.settings.on_error
    if not failure.can_skip and on_error == "raise":
        return _REPLAY
    if on_error == "raise":
        return f'{_REPLAY} To go on past bad samples, pass on_error="skip" or "replace".'
    if plan.settings.world_size > 1 and failure.can_skip and not failure.is_in_data:
        return (
            f"on_error={on_error!r} doesn't apply: the failure may not happen on other ranks, "
            "which would then get other steps. Mend its cause and resume, or catch it in your "
            f"function. {_REPLAY}"
        )
    return f"on_error={on_error!r} can't mend this and keep the ranks' steps. {_REPLAY}"
