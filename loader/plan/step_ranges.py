"""The steps of an epoch, in ranges.

With random access they follow from the pipe's length. After the split, take, skip and repeat only
count them. After `sharding_filter` a rank takes its shards' batches in turn, and all ranks take
equally many.
"""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from feedline.errors import ArgumentError
from feedline.graph.contexts import EpochContext
from feedline.graph.node import ENDLESS
from feedline.graph.random_keys import derive
from feedline.graph.reader import Pending
from feedline.graph.rows import Rows
from feedline.graph.snapshot import MixPosition, StoredSavePoint
from feedline.ops.slicing import Counting, Repeat, Skip, Take, empty_pass
from feedline.plan.plan import Plan


class EpochPosition(NamedTuple):
    """A point between two steps of an epoch, in terms that don't depend on the ranks."""

    # How many samples have entered the split in this pass.
    samples: int = 0
    # How far each counting operation after the split has got, last first. Where a step has ended
    # within a divided list, one more number follows: the members of that list that are done.
    counters: tuple[int, ...] = ()
    # Without random access: a point at or before this one from which the input can go on.
    save_point: StoredSavePoint | None = None
    # With fixed shards, those of this rank, or none before its first step. `samples` is then the
    # place, among all shards' batches, at which rank 0 would go on.
    shards: "tuple[ShardPosition, ...]" = ()
    # Without random access: how far the named mixes have got.
    mixes: tuple[MixPosition, ...] = ()
    # After a filter: what a resume must find once it has caught up. See `stream/snapshot_log.py`.
    mark: int | None = None


class ShardPosition(NamedTuple):
    """Where a shard stands after so many `steps`. `position` is None once it has run out."""

    shard: int
    steps: int
    position: EpochPosition | None


class StepSamples(NamedTuple):
    """The samples of one step, from position `first` of a pass. Workers read them if not given.

    A step that is all filler has `ENDLESS` as its `first`.
    """

    pass_key: int
    first: int
    rows: Rows | None
    shard: int | None = None
    # Whether the rows are pieces of lists, which were divided so that every rank gets one.
    is_divided: bool = False


class StepRange(NamedTuple):
    """Consecutive steps of one pass, which take the samples from `first` to at most `end`."""

    pass_key: int
    first: int
    end: int
    stride: int
    steps: int
    # Each counter's value at the start, and what a step adds to it.
    counters: tuple[tuple[int, int], ...] = ()
    # Without random access, or with fixed shards, a range is one step. These are its samples and
    # the position after it, apart from the counters.
    samples: StepSamples | None = None
    after: EpochPosition | None = None

    def position_after(self, steps: int) -> EpochPosition:
        pairs = self.counters
        counters = tuple([value + steps * rate for value, rate in pairs]) if pairs else ()
        if self.after:
            return self.after._replace(counters=counters) if counters else self.after
        return EpochPosition(min(self.first + steps * self.stride, self.end), counters)

    def counted(self, value: int, rate: int) -> "StepRange":
        return self._replace(counters=((value, rate), *self.counters))

    def without_first(self, steps: int) -> "StepRange":
        return self._replace(
            first=self.first + steps * self.stride,
            steps=self.steps - steps,
            counters=tuple((value + steps * rate, rate) for value, rate in self.counters),
        )


# Like a reader, it gives `Pending` where the next step hasn't been made yet.
Ranges = Iterator[StepRange | Pending]
# The ranges of one pass through the split, given its key and the position to go on from.
Pass = Callable[[int, EpochPosition], Ranges]
# Gives a step that is all filler, made of this shard's samples.
Filler = Callable[[int], StepSamples | Pending]


def step_ranges(
    counting: Sequence[Counting], one_pass: Pass, pass_key: int, position: EpochPosition
) -> Ranges:
    """What is left after `position`. `counting` are the operations after the split, last first."""
    if not counting:
        return one_pass(pass_key, position)
    node, *earlier = counting
    counter, *others = position.counters or (0,)
    inner = partial(step_ranges, earlier, one_pass)
    position = position._replace(counters=(*others,))
    if isinstance(node, Take):
        return _take(inner(pass_key, position), counter, node.count)
    if isinstance(node, Skip):
        return _skip(inner(pass_key, position), counter, node.count)
    assert isinstance(node, Repeat)
    return _repeat(inner, pass_key, position, counter, node.times)


def first_pass_key(counting: Sequence[Counting]) -> int:
    return reduce(derive, [0 for node in counting if isinstance(node, Repeat)], 0)


def _take(source: Ranges, taken: int, count: int) -> Ranges:
    while taken < count and (found := next(source, None)):
        if isinstance(found, StepRange):
            found = found._replace(steps=min(found.steps, count - taken)).counted(taken, 1)
            taken += found.steps
        yield found


def _skip(source: Ranges, skipped: int, count: int) -> Ranges:
    for found in source:
        if isinstance(found, Pending):
            yield found
            continue
        dropped = min(found.steps, count - skipped)
        skipped += dropped
        if dropped < found.steps:
            yield found.without_first(dropped).counted(count, 0)


def _repeat(
    one_pass: Pass, pass_key: int, position: EpochPosition, done: int, times: int | None
) -> Ranges:
    for number in range(done, ENDLESS if times is None else times):
        is_empty = not position.samples
        for found in one_pass(derive(pass_key, number), position):
            if isinstance(found, StepRange):
                is_empty, found = False, found.counted(number, 0)
            yield found
        if is_empty:
            raise empty_pass()
        position = EpochPosition()


def indexed_ranges(plan: Plan, number: int, position: EpochPosition) -> Ranges:
    """What is left of an epoch after `position`, for one rank or fixed shard."""
    one_pass = partial(_indexed_pass, plan, plan.epoch(number))
    return step_ranges(plan.counting, in_step(plan, number, one_pass, indexed_filler), 0, position)


def indexed_filler(shard: int) -> StepSamples:
    return StepSamples(0, ENDLESS, None, shard)


def _indexed_pass(plan: Plan, epoch: EpochContext, pass_key: int, start: EpochPosition) -> Ranges:
    first, end = start.samples, plan.samples_in_pass(epoch)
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
