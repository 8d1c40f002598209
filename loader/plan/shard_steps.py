"""A rank's steps after `sharding_filter`: its shards' batches in turn, and equally many on all."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Generator, Mapping
from functools import partial

from feedline.errors import ArgumentError
from feedline.graph.node import ENDLESS
from feedline.graph.reader import Pending
from feedline.ops.slicing import Repeat
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import (
    EpochPosition,
    Pass,
    Ranges,
    ShardPosition,
    StepRange,
    StepSamples,
)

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


def shard_positions(plan: Plan, position: EpochPosition) -> tuple[ShardPosition, ...]:
    fresh = (ShardPosition(shard, 0, EpochPosition()) for shard in plan.own_shards())
    return position.shards or tuple(fresh)


def in_turn(
    plan: Plan, epoch: int, ranges: Mapping[int, Ranges], filler: Filler, position: EpochPosition
) -> Ranges:
    """`ranges` has what is left of each shard. Batch b of shard s has the place b * shards + s.

    A shard that has run out leaves holes. Ranks that keep in step take the places in rounds, and
    all of them fill or drop a round that has a hole. Any other rank passes over its holes.
    """
    assert plan.shards
    shards, count, settings = list(shard_positions(plan, position)), plan.shards, plan.settings
    steps = {shard: _one_by_one(left) for shard, left in ranges.items()}
    totals = plan.shard_steps(epoch) if plan.keeps_ranks_in_step else None
    first_hole, end = (min(totals) * count, max(totals) * count) if totals else (ENDLESS, 0)

    def is_taken(start: int) -> bool:
        """Whether the ranks take the round that begins at this place."""
        assert totals
        places = range(start, start + settings.world_size)
        return bool(plan.common_steps(place // count < totals[place % count] for place in places))

    def next_place(each: ShardPosition) -> int:
        if each.position is None:
            return position.samples + (each.shard - position.samples) % count
        return each.steps * count + each.shard

    turns = sorted((next_place(each), number) for number, each in enumerate(shards))
    while turns:
        place, number = turns[0]
        shard, done, at = shards[number]
        if isinstance(found := None if at is None else next(steps[shard], None), Pending):
            yield found
            continue
        shards[number] = ShardPosition(shard, done + bool(found), found and found.position_after(1))
        start = place - settings.rank
        if not found and (not totals or start >= end):
            heapq.heappop(turns)
            continue
        heapq.heapreplace(turns, (place + count, number))
        if (following := start + settings.world_size) > first_hole and not is_taken(start):
            continue
        if found:
            rows = found.samples.rows if found.samples else None
            samples = StepSamples(found.pass_key, found.first, rows, shard)
        else:
            samples = yield from filled(filler, plan, epoch, shard)
        after = EpochPosition(following, shards=(*shards,))
        yield StepRange(samples.pass_key, place, following, count, 1, (), samples, after)


def _one_by_one(ranges: Ranges) -> Ranges:
    for found in ranges:
        if isinstance(found, StepRange):
            yield from (found.without_first(n)._replace(steps=1) for n in range(found.steps))
        else:
            yield found
