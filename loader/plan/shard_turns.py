"""A rank's steps with fixed shards: its shards' batches, in turn."""

import heapq
from collections.abc import Mapping

from feedline.graph.node import ENDLESS
from feedline.graph.reader import Pending
from feedline.plan.equal_steps import Filler, filled
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition, Ranges, ShardPosition, StepRange, StepSamples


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
