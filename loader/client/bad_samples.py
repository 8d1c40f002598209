"""A loader's list of an epoch's bad samples, their limit, and the error that ends the epoch."""

import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

from feedline.client.records import BadSample
from feedline.errors import ArgumentError
from feedline.graph.failure import Failure
from feedline.plan.error_count import ErrorCount
from feedline.plan.plan import Plan
from feedline.state.cursor import Cursor


def checked_limit(max_errors: Any) -> int | float | None:
    if max_errors is None:
        return None
    if isinstance(max_errors, numbers.Integral):
        if int(max_errors) >= 0 and not isinstance(max_errors, bool):
            return int(max_errors)
    elif isinstance(max_errors, numbers.Real) and 0 <= float(max_errors) <= 1:
        return float(max_errors)
    raise ArgumentError(
        "Loader: max_errors must be an integer of at least 0, a fraction from 0.0 to 1.0, or None "
        f"for no limit, not {reprlib.repr(max_errors)}."
    )


class BadSamples:
    """Those from a cursor on, in its epoch."""

    def __init__(self, start: Cursor) -> None:
        self.listed: list[BadSample] = []
        # How many a state counts. All ranks save the same, so it leaves out each one's own.
        self.in_state = start.bad_samples
        self._start = start
        self._count: ErrorCount | None = None
        self._first: Failure | None = None

    def add(self, failures: Sequence[Failure], plan: Plan, steps: int) -> None:
        """List those that follow so many steps. It raises at the first that is too many."""
        start, settings, codes = self._start, plan.settings, plan.graph.codes
        self._count = count = self._count or ErrorCount(plan, start.epoch, start.bad_samples)
        for failure in failures:
            if not count.add(failure, steps):
                continue
            self._first = self._first or failure
            self.listed.append(BadSample.of(failure, codes))
            is_common = failure.place is not None and not plan.graph.output.sharded
            self.in_state += is_common or settings.world_size == 1
            if count.is_over:
                raise self._first.error(codes, self._too_many(count.count, plan))

    def _too_many(self, count: int, plan: Plan) -> str:
        if (listed := len(self.listed)) == count:
            counted = f"It is the first of {count} bad samples in this epoch"
        else:
            counted = f"It is the first of {listed} bad samples since the resume, {count} in all"
        return (
            f"{counted}, which is more than max_errors={plan.settings.max_errors}. See "
            "loader.errors, or raise the limit."
        )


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
