"""The steps of an epoch, in ranges. After the split, take, skip and repeat only count them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from feedline.graph.node import ENDLESS
from feedline.graph.progress import MixPosition
from feedline.graph.random_keys import derive
from feedline.graph.reader import Pending
from feedline.graph.rows import Rows
from feedline.graph.snapshot import StoredSavePoint
from feedline.ops.slicing import Counting, Repeat, Skip, Take, empty_pass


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


def step_ranges(
    counting: Sequence[Counting], one_pass: Pass, pass_key: int, position: EpochPosition
) -> Ranges:
    """What is left after `position`. `counting` are the operations after the split, last first."""
    if not counting:
        return one_pass(pass_key, position)
    node, *earlier = counting
    counter, *others = position.counters or (0,)
    inner, position = (
        partial(step_ranges, earlier, one_pass),
        position._replace(counters=(*others,)),
    )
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
