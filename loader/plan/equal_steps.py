"""The same number of steps on all ranks after `sharding_filter`, so that none waits for ever."""

from bisect import bisect_left
from collections.abc import Callable, Generator
from functools import partial

from feedline.errors import ArgumentError
from feedline.graph.reader import Pending
from feedline.ops.slicing import Repeat
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition, Pass, Ranges, StepRange, StepSamples

# Gives a step that is all filler, made of this shard's samples.
Filler = Callable[[int], StepSamples | Pending]


def require_equal_steps(plan: Plan, epoch: int) -> None:
    """What it raises, it raises on every rank."""
    if not plan.keeps_ranks_in_step:
        return
    if plan.steps(epoch) is None:
        raise ArgumentError(
            "After sharding_filter, this pipe's steps can't be counted ahead, so the ranks could "
            "take different numbers of them and wait for each other for ever. End the pipe with "
            ".repeat().take(steps), or remove sharding_filter: the loader splits each step by "
            "itself. For evaluation in which no step uses a collective, pass equal_steps=False to "
            "the Loader."
        )
    # The last shard is dealt the fewest, so a repeat that is empty in any shard is empty there.
    last = plan.for_shard(plan.shard_count - 1).epoch(epoch)
    evened = plan.counting if plan.shard_passes(epoch) else ()
    for node in plan.graph.nodes:
        if isinstance(node, Repeat) and node not in evened:
            last.size(node)


def filled(
    filler: Filler, plan: Plan, epoch: int, shard: int
) -> Generator[Pending, None, StepSamples]:
    """A step of filler for this shard. One that has no samples borrows those of the longest."""
    passes = plan.shard_passes(epoch)
    assert passes
    if not passes.steps[shard]:
        shard = passes.steps.index(max(passes.steps))
    while isinstance(samples := filler(shard), Pending):
        yield samples
    return samples


def in_step(plan: Plan, epoch: int, one_pass: Pass, filler: Filler) -> Pass:
    """`one_pass` with as many steps as on the other ranks. Fixed shards leave that to `in_turn`."""
    if plan.shards or not plan.keeps_ranks_in_step or not plan.shard_passes(epoch):
        return one_pass
    return partial(_common_pass, plan, epoch, one_pass, filler)


def _common_pass(
    plan: Plan, epoch: int, one_pass: Pass, filler: Filler, pass_key: int, position: EpochPosition
) -> Ranges:
    passes, rank = plan.shard_passes(epoch), plan.settings.rank
    assert passes
    samples, own, wanted = passes.samples[rank], passes.steps[rank], plan.common_steps(passes.steps)
    tail = plan.tail(plan.epoch(epoch), 0)

    def samples_after(steps: int) -> int:
        """Filler counts as samples past the end, so that a position says how many steps are done.

        That holds too for a stream that skipped bad samples, and so ended early.
        """
        if steps > own:
            return samples + steps - own
        return tail.samples_in(steps) if tail else min(steps * plan.stride, samples)

    done = bisect_left(range(wanted), position.samples, key=samples_after)
    ranges = one_pass(pass_key, position)
    # A rank that drops nothing reads on to its end, where bad samples may be left to list.
    while (done < wanted or own <= wanted) and (found := next(ranges, None)):
        if isinstance(found, StepRange):
            found = found._replace(steps=min(found.steps, wanted - done))
            done, position = done + found.steps, found.position_after(found.steps)
        yield found
    for steps in range(done + 1, wanted + 1):
        given = yield from filled(filler, plan, epoch, rank)
        after = position._replace(samples=samples_after(steps), mark=None)
        yield StepRange(pass_key, given.first, given.first, plan.stride, 1, (), given, after)
