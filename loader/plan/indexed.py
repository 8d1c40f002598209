"""The steps of a pipe with random access, which follow from its length."""

from functools import partial

from feedline.graph.contexts import EpochContext
from feedline.graph.node import ENDLESS
from feedline.plan.plan import Plan
from feedline.plan.shard_steps import in_step
from feedline.plan.step_ranges import EpochPosition, Ranges, StepRange, StepSamples, step_ranges


def indexed_ranges(plan: Plan, number: int, position: EpochPosition) -> Ranges:
    """What is left of an epoch after `position`, for one rank or fixed shard."""
    one_pass = partial(_indexed_pass, plan, plan.epoch(number))
    return step_ranges(plan.counting, in_step(plan, number, one_pass, indexed_filler), 0, position)


def indexed_filler(shard: int) -> StepSamples:
    return StepSamples(0, ENDLESS, None, shard)


def _indexed_pass(
    plan: Plan, epoch: EpochContext, pass_key: int, position: EpochPosition
) -> Ranges:
    first, end = position.samples, plan.samples_in_pass(epoch)
    assert end is not None
    tail = plan.tail(epoch, first)
    even_from = tail.start if tail else end
    if steps := plan.steps_for(max(even_from - first, 0)):
        yield StepRange(pass_key, first, even_from, plan.stride, steps)
    first = max(first, even_from)
    # Workers take a range's steps to be a stride apart, so each of these is a range of its own.
    while tail and first < end:
        yield StepRange(pass_key, first, first := first + tail.size_at(first), plan.stride, 1)


def advanced(
    plan: Plan, epoch: int, position: EpochPosition, steps: int
) -> tuple[EpochPosition, int]:
    """Where this rank of a pipe with random access is so many steps later, or at its end.

    The number is that of the steps that it took to get there.
    """
    left = steps
    for found in indexed_ranges(plan, epoch, position):
        assert isinstance(found, StepRange)
        if left <= 0:
            break
        position = found.position_after(taken := min(left, found.steps))
        left -= taken
    return position, steps - left
