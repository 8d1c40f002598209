"""What `on_error` does with a bad sample, wherever it is met.

| Where | "skip" | "replace" |
|---|---|---|
| Before a stream's split (`admitted`) | It is left out | It is left out, and the next moves up |
| In a batch (`batch_of`) | The batch is shorter | Another sample is added, as filler |
| In a list of `map_each` (`list_of`) | The list is shorter | A good member is copied, as filler |
| A step that is one element (`dealt`) | One rank leaves it out | Another element takes its place |

Several ranks must take the same steps. So where "skip" would cost one of them a step, that step is
filler instead. A failure that can't be mended stays in place, and ends the stream at its step.
`plan/batch_retry.py` finds the bad samples in a batch that has failed as a whole, and
`plan/error_count.py` counts them all against `max_errors`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from feedline.columns.values import safe_copy
from feedline.errors import OutageError
from feedline.graph.contexts import EpochContext, Settings, TaskContext
from feedline.graph.failure import BadSampleError, Failure, Place
from feedline.graph.node import Node
from feedline.graph.origins import BatchOrigin, OriginCodes, as_origins
from feedline.graph.random_keys import derive
from feedline.graph.rows import Rows, as_batch

# Makes one other sample, which the key chooses. That may be bad too.
Substitute = Callable[[int], Rows]

_REPLACEMENT_TRIES = 100
# Of those tries, the most that may each wait out the retries of a server that is down.
_MOST_OUTAGES = 3
_REPLAY = (
    "To replay it in this process, load loader.state_dict() into a Loader of the same pipe and "
    "seed with workers=0, and take one batch."
)


def may_leave_out(epoch: EpochContext, node: Node, is_in_data: bool) -> bool:
    """Ranks that read the same elements may leave one out only if they will all fail on it."""
    could_differ = epoch.is_read_by_all_ranks(node) and not is_in_data
    return epoch.settings.on_error != "raise" and not could_differ


def admitted(
    epoch: EpochContext, node: Node, failure: Failure, element: tuple[int, ...]
) -> Failure:
    """The failure with its place, if a reader before the split may leave it out. Else it raises."""
    if not (failure.can_skip and may_leave_out(epoch, node, failure.is_in_data)):
        raise BadSampleError(failure)
    if failure.place:
        return failure
    return replace(failure, place=Place(element, (), 0, False, not node.sharded))


def batch_of(context: TaskContext, members: Rows, padding: int, substitute: Substitute) -> Rows:
    """The batch of these rows, of which the last `padding` are filler.

    Replacements are filler too: they come after the real rows, and count as padding.
    """
    failures = members.failures()
    if not failures or context.on_error == "raise":
        return as_batch(members, padding)
    if fatal := [failure for failure in failures.values() if not failure.can_skip]:
        return as_batch(members, padding).with_values(fatal[:1])
    real, as_written = len(members) - padding, context.epoch.settings.as_written
    context.tolerated.extend(failure for row, failure in failures.items() if row < real)
    good = [row for row in range(len(members)) if row not in failures]
    if context.on_error == "replace":
        if as_written:
            return as_batch(_replaced(members, substitute), padding)
        mended = _replaced(members.select([*good, *failures]), substitute)
        return as_batch(mended, len(members) - sum(row < real for row in good))
    if not good:
        stand_in = _replaced(members.select([0]), substitute)
        return as_batch(stand_in, int(not (as_written and real)))
    return as_batch(members.select(good), sum(row >= real for row in good))


def inner_batch_of(
    context: TaskContext, members: Rows, padding: int, substitute: Substitute
) -> Rows:
    """A batch before the split. It owes no rank a step, so "skip" needs no stand-in for it."""
    skips = context.on_error == "skip" and not context.epoch.settings.as_written
    if skips and sum(bad.can_skip for bad in members.failures().values()) == len(members):
        return _failed_batch(context, members, padding)
    return batch_of(context, members, padding, substitute)


def list_of(context: TaskContext, members: Rows, padding: int) -> Rows:
    """The list of these rows. A replacement is a copy of a good one, so a size budget holds."""
    failures = members.failures()
    good = [row for row in range(len(members)) if row not in failures]

    def copy_of_good(key: int) -> Rows:
        chosen = members.select([good[key % len(good)]])
        return chosen.with_values([safe_copy(chosen.values[0])])

    if good or context.on_error == "raise":
        return batch_of(context, members, padding, copy_of_good)
    return _failed_batch(context, members, padding)


def leaves_out_step(context: TaskContext, batch: Rows, is_streamed: bool) -> bool:
    """Whether the split's batch has no real row left, and no other rank to keep in step with."""
    settings, origin = context.epoch.settings, batch.origins[0]
    has_real_rows = origin.padding < len(origin.members)
    is_needed = settings.world_size > 1 or (settings.keeps_steps and not is_streamed)
    if has_real_rows or settings.on_error != "skip" or is_needed:
        return False
    # With random access a failure stays only if no good sample is found in the whole epoch.
    return is_streamed or not batch.failures()


class Dealt(NamedTuple):
    """Elements that are each a step, and by row the failures that were replaced or left out."""

    rows: Rows
    tolerated: dict[int, Failure]
    are_left_out: bool


def dealt(context: TaskContext, rows: Rows, substitute: Substitute | None) -> Dealt:
    """For elements that are each a step. Without `substitute`, none can be replaced."""
    if context.on_error == "raise":
        return Dealt(rows, {}, False)
    failures = {row: failure for row, failure in rows.failures().items() if failure.can_skip}
    is_alone = context.epoch.settings.world_size == 1
    if is_alone and (context.on_error == "skip" or not substitute):
        return Dealt(rows, failures, True)
    return Dealt(_replaced(rows, substitute) if failures and substitute else rows, failures, False)


def sample_error(failure: Failure, codes: OriginCodes, settings: Settings) -> Exception:
    """The error with which a failure ends a loader's epoch. It says why `on_error` didn't help."""
    on_error = settings.on_error
    if on_error == "raise":
        advice = ' To go on past bad samples, pass on_error="skip" or "replace".'
        remedy = _REPLAY + advice * failure.can_skip
    elif settings.world_size > 1 and failure.can_skip and not failure.is_in_data:
        remedy = (
            f"on_error={on_error!r} doesn't apply: the failure may not happen on other ranks, "
            "which would then get other steps. Mend its cause and resume, or catch it in your "
            f"function. {_REPLAY}"
        )
    else:
        remedy = f"on_error={on_error!r} can't mend this and keep the ranks' steps. {_REPLAY}"
    return failure.error(codes, remedy)


def _failed_batch(context: TaskContext, members: Rows, padding: int) -> Rows:
    """A batch of nothing but failures. The last stands for it, and its reader decides."""
    *earlier, last = list(members.failures().values())[: max(len(members) - padding, 1)]
    context.tolerated += earlier
    return Rows(members.keys[:1], as_origins([BatchOrigin(members.origins, padding)]), [last])


def _replaced(rows: Rows, substitute: Substitute) -> Rows:
    """Put other samples in the places of failures.

    If no good sample turns up for one, it stays and ends the stream. So later failures stay too.
    """
    values, origins = list(rows.values), rows.origins.tolist()
    for row, failure in rows.failures().items():
        if not failure.can_skip or (good := _good_sample(int(rows.keys[row]), substitute)) is None:
            break
        values[row], origins[row] = good.values[0], good.origins.tolist()[0]
    return Rows(rows.keys, as_origins(origins), values, positions=rows.positions)


def _good_sample(key: int, substitute: Substitute) -> Rows | None:
    outages = 0
    for attempt in range(_REPLACEMENT_TRIES):
        sample = substitute(derive(key, attempt))
        if not (failures := sample.failures()):
            return sample
        outages += isinstance(failures[0].cause, OutageError)
        if outages == _MOST_OUTAGES:
            break
    return None
