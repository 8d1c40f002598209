"""Lists of elements of similar size: `batch_by_size` and `bucket_by_length`."""

import math
import operator
import reprlib
from bisect import bisect
from collections.abc import Generator, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import arguments
from feedline.columns.kinds import Scalars, offsets_of
from feedline.errors import ArgumentError
from feedline.graph.calls import timed
from feedline.graph.contexts import TaskContext
from feedline.graph.node import ENDLESS, Node
from feedline.graph.random_keys import Indices, derive
from feedline.graph.reader import Reader, Run
from feedline.graph.rows import Rows
from feedline.graph.sequence import Asking, Planned, SequenceState, Stream
from feedline.graph.snapshot import Addresses
from feedline.ops.batch import Grouping
from feedline.ops.held_rows import HeldRows, as_batches
from feedline.ops.maps import Annotate
from feedline.ops.sampling import permute
from feedline.ops.sizes import is_size, lengths_of, measured, size_of, small_columns
from feedline.protocol import slots

# The share of a full buffer that leaves in one round. The rest waits for better neighbours, which
# saves a third of the padding that cutting up the whole buffer would give.
_LEAVING = 0.25
# An element is overdue once this many buffers have passed it, or at most twice as many.
_PATIENCE = 8
# As a share of the budget: more than the rounding error of a running total.
_ROUNDING = 1e-9
# With no `buffer_size`, the buffer is full at so many budgets, which keeps padding under 5%.
_BUDGETS = 24
FEWEST_HELD, _MOST_HELD = 1000, 1_000_000

Sizes = NDArray[np.float64]


class _Measured(Annotate):
    """Pairs each element with a number that follows from its size. `len` takes whole columns."""

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        if self.function is not len or not len(rows) or context.last_failure:
            return super().apply(context, rows)
        with timed(context, self), slots.writing_to(context.writer_for(self)):
            columns = rows.columns if rows.listed is None else small_columns(rows)
            if (lengths := lengths_of(columns, context.epoch)) is not None:
                return rows.with_columns((Scalars(self.numbers_for(lengths)), columns))
        return super().apply(context, rows)

    def numbers_for(self, lengths: Indices) -> Indices:
        return lengths


def _split_pairs(run: Run, dtype: type[np.generic]) -> tuple[NDArray[Any], Run]:
    """The numbers that `_Measured` gave, and the elements without them."""
    rows = run.rows
    if type(rows.columns) is tuple and type(rows.columns[0]) is Scalars:
        numbers, rows = rows.columns[0].array.astype(dtype), rows.with_columns(rows.columns[1])
    else:
        listed, values = zip(*rows.values, strict=True)
        numbers, rows = np.array(listed, dtype), rows.with_values(list(values))
    return numbers, Run(rows, run.addresses)


class _Sized(_Measured):
    def annotated(self, value: Any) -> tuple[float, Any]:
        size = size_of(self.function, value)
        # An int stays one, so that the pairs can travel as columns.
        return size if size < ENDLESS else float(size), value


def _running_totals(first: float, sizes: Sizes) -> Sizes:
    """Added in order, unlike by `sum`, so that rounding can't move a round's end after a resume."""
    with np.errstate(over="ignore"):
        return np.append(first, sizes).cumsum()


class _Runs:
    """Sizes in descending order, and from each of them the longest run that fits the budget."""

    def __init__(self, sizes: Sizes, budget: float, padded: bool) -> None:
        self._budget, self._padded = budget, padded
        # One huge size would swamp the running total, and 0 can't be divided by.
        self._sizes = sizes = sizes.clip(budget * _ROUNDING**2, 2 * budget)
        starts, totals = np.arange(len(sizes)), np.concatenate([[0], sizes.cumsum()])
        if padded:
            counts = np.floor(budget / sizes)
            counts = np.maximum(counts - (counts * sizes > budget), 1)
            stops, room = np.minimum(starts + counts, len(sizes)).astype(int), counts * sizes
        else:
            ends = totals.searchsorted(totals[:-1] + budget * (1 + _ROUNDING), "right") - 1
            stops, room = np.maximum(ends, starts + 1), np.maximum(sizes, budget)
        self._stops: Indices = stops
        self._fill = (totals[stops] - totals[:-1]) / room

    def covering(self) -> Iterator[slice]:
        """Runs that have every element."""
        start = 0
        while start < len(self._sizes):
            yield (run := self._run(start, int(self._stops[start])))
            start = run.stop

    def fullest(self, is_overdue: NDArray[np.bool_]) -> Iterator[slice]:
        """Runs that don't overlap: those with an overdue element, then those that waste least."""
        overdue = np.concatenate([[0], is_overdue.cumsum()])
        can_wait = overdue[self._stops] == overdue[:-1]
        starts = np.lexsort((-self._fill, can_wait))
        taken, wanted = bytearray(len(starts)), _LEAVING * len(starts)
        for start, stop in zip(starts.tolist(), self._stops[starts].tolist(), strict=True):
            if wanted <= 0 and can_wait[start]:
                return
            if taken.find(1, start, stop) < 0:
                yield (run := self._run(start, stop))
                taken[run] = b"\1" * (run.stop - start)
                wanted -= run.stop - start

    def _run(self, start: int, stop: int) -> slice:
        while not self._padded and stop > start + 1:
            if math.fsum(self._sizes[start:stop].tolist()) <= self._budget:
                break
            stop -= 1
        return slice(start, stop)


class SizeBatches(Grouping):
    """Works in rounds: it fills its buffer, and puts out the fullest lists in shuffled order.

    The buffer stays as it is until a round ends, so a resume can work out that round's lists again.
    """

    name = "batch_by_size"
    varies = in_bulk = True

    def __init__(
        self, source: Node, size: Any, max_size: float, buffer_size: int | None, padded: bool
    ) -> None:
        super().__init__(_Sized(source, self.name, size, "size_fn"))
        if not is_size(max_size) or not max_size:
            raise ArgumentError(
                "batch_by_size: max_size must be a finite number above 0, not "
                f"{reprlib.repr(max_size)}."
            )
        self._max_size = float(max_size)
        self.buffer_size = buffer_size
        self._padded = padded

    def order_arguments(self) -> dict[str, Any]:
        return {"max_size": self._max_size, "buffer_size": self.buffer_size, "padded": self._padded}

    def stream(self, state: SequenceState) -> Stream:
        kept, source, counters = HeldRows(), state.input(), state.counters
        key = derive(state.readers.epoch.key(self), state.pass_key)
        # The buffer in the order of arrival: each element's number in `kept`, and its size.
        numbers, sizes = np.empty(0, np.int64), np.empty(0)
        if restored := (yield state.restore()):
            sizes, run = _split_pairs(Run.of(restored), np.float64)
            numbers = kept.add(run)
            del run
        del restored
        state.holds(lambda: kept.addresses(numbers))
        # The lists that this round has given, and how many elements have left since the `old`
        # ones at the head of the buffer were counted.
        given, old, passed = (counters.get(name, 0) for name in ("given", "old", "passed"))

        def settle(before: int, after: int) -> None:
            counters.update(given=given + after, old=old, passed=passed)

        while True:
            numbers, sizes, is_full = yield from self._filled(source, kept, numbers, sizes, given)
            if not len(numbers):
                return
            overdue = old if passed >= _PATIENCE * len(numbers) else 0
            lists = self._lists(sizes, overdue, not is_full)
            order = permute(np.arange(len(lists)), len(lists), derive(key, state.count - given))
            if to_give := [numbers[lists[number]] for number in order[given:].tolist()]:
                bounds = offsets_of(list(map(len, to_give)))
                yield Planned(as_batches(state, kept.take(np.concatenate(to_give)), bounds), settle)
            gone = np.concatenate(lists)
            numbers, sizes = kept.compacted(np.delete(numbers, gone)), np.delete(sizes, gone)
            given, old, passed = 0, old - int((gone < old).sum()), passed + len(gone)
            if not old:
                old, passed = len(numbers), 0

    def _filled(
        self, source: Reader, kept: HeldRows, numbers: Indices, sizes: Sizes, given: int
    ) -> Generator[Any, Any, tuple[Indices, Sizes, bool]]:
        """The buffer after it is topped up, unless its round has begun, and whether it is full."""
        parts, count = [(numbers, sizes)], len(sizes)
        total = float(_running_totals(0.0, sizes)[-1])
        while (
            not given and not self._is_full(count, total) and (run := (yield Asking(source.peek)))
        ):
            more, run = _split_pairs(run.cut(0, self._most_held - count), np.float64)
            totals = _running_totals(total, more)[1:]
            is_full = self._is_full(count + 1 + np.arange(len(more)), totals)
            taken = int(is_full.argmax()) + 1 if is_full.any() else len(more)
            parts.append((kept.add(run.cut(0, taken)), more[:taken]))
            source.advance(taken)
            count, total = count + taken, float(totals[taken - 1])
            del run
        numbers, sizes = map(np.concatenate, zip(*parts, strict=True))
        return numbers, sizes, self._is_full(count, total)

    @property
    def _most_held(self) -> int:
        return min(self.buffer_size or _MOST_HELD, ENDLESS)

    def _is_full(self, count: Any, total: Any) -> Any:
        """For a buffer of so many elements and this total size, or for arrays of both."""
        if self.buffer_size:
            return count >= self._most_held
        has_budgets = (count >= FEWEST_HELD) & (total >= _BUDGETS * self._max_size)
        return has_budgets | (count >= self._most_held)

    def _lists(self, sizes: Sizes, overdue: int, is_last: bool) -> list[Indices]:
        """The places of the elements that leave now. All do once the input has ended."""
        places = np.argsort(-sizes, kind="stable")
        runs = _Runs(sizes[places], self._max_size, self._padded)
        leaving = runs.covering() if is_last else runs.fullest(places < overdue)
        return [places[run] for run in leaving]


class _Bucket(_Measured):
    """For `bucket_by_length`: pairs each element with the number of its bucket."""

    def __init__(self, source: Node, name: str, length: Any, boundaries: list[int]) -> None:
        super().__init__(source, name, length, "element_length_func")
        self._boundaries = boundaries

    def numbers_for(self, lengths: Indices) -> Indices:
        return np.searchsorted(self._boundaries, lengths, "right")

    def annotated(self, value: Any) -> tuple[int, Any]:
        return bisect(self._boundaries, measured(self.function, value)), value


class Buckets(Grouping):
    """`bucket_by_length`: puts out each bucket's elements whenever they make a batch."""

    name = "bucket_by_length"
    in_bulk = True

    def __init__(
        self, source: Node, length: Any, boundaries: Any, sizes: Sequence[int], drop_rest: bool
    ) -> None:
        name = self.name
        if np.ndim(boundaries) != 1 or np.ndim(sizes) != 1 or len(sizes) != len(boundaries) + 1:
            raise ArgumentError(
                f"{name}: give a list of boundaries, and a list of one batch size more: there is a "
                "bucket below the first boundary, and one from each boundary on."
            )
        boundaries = [arguments.integer(f"{name}: each boundary", each) for each in boundaries]
        self._sizes = [arguments.integer(f"{name}: each batch size", size, 1) for size in sizes]
        if any(low >= high for low, high in pairwise(boundaries)):
            raise ArgumentError(f"{name}: the boundaries must ascend, unlike {boundaries}.")
        super().__init__(_Bucket(source, name, length, boundaries))
        self._boundaries, self._drop_rest = boundaries, drop_rest

    def order_arguments(self) -> dict[str, Any]:
        buckets = {"boundaries": self._boundaries, "batch_sizes": self._sizes}
        return {**buckets, "drop_remainder": self._drop_rest}

    def stream(self, state: SequenceState) -> Stream:
        kept, source = HeldRows(), state.input()
        sizes = np.array([min(size, ENDLESS) for size in self._sizes])
        # The elements in the order of their arrival: their numbers in `kept`, and their buckets.
        numbers = buckets = np.empty(0, np.int64)
        # How many of them have been taken from the source, and the places of those put out.
        arrived, gone = 0, numbers

        def add(run: Run) -> None:
            nonlocal numbers, buckets
            found, members = _split_pairs(run, np.int64)
            numbers = np.concatenate([numbers, kept.add(members)])
            buckets = np.concatenate([buckets, found])

        def held() -> Addresses:
            """Bucket by bucket, beginning with the one that has waited longest."""
            places = np.delete(np.arange(arrived), gone)
            _, firsts, which = np.unique(buckets[places], return_index=True, return_inverse=True)
            return kept.addresses(numbers[places[firsts[which].argsort(kind="stable")]])

        def planned(batches: list[Indices]) -> Planned:
            places, bounds = np.concatenate(batches), offsets_of(list(map(len, batches)))

            def settle(before: int, after: int) -> None:
                nonlocal arrived, gone
                gone = places[: bounds[after]]
                source.advance(count := max(int(gone[-1]) + 1 - arrived, 0))
                arrived += count

            return Planned(as_batches(state, kept.take(numbers[places]), bounds), settle)

        if restored := (yield state.restore()):
            add(Run.of(restored))
        del restored
        arrived = len(numbers)
        state.holds(held)
        while run := (yield Asking(source.peek)):
            add(run)
            del run
            full = (np.bincount(buckets, minlength=len(sizes)) >= sizes).nonzero()[0]
            batches: list[Indices] = []
            for bucket, size in zip(full.tolist(), sizes[full].tolist(), strict=True):
                places = (buckets == bucket).nonzero()[0]
                batches += list(places[: len(places) // size * size].reshape(-1, size))
            if batches:
                yield planned(sorted(batches, key=operator.itemgetter(-1)))
            source.advance(len(numbers) - arrived)
            stays = np.ones(len(numbers), bool)
            stays[gone] = False
            numbers, buckets = kept.compacted(numbers[stays]), buckets[stays]
            arrived, gone = len(numbers), gone[:0]
        if len(numbers) and not self._drop_rest:
            yield planned([(buckets == bucket).nonzero()[0] for bucket in np.unique(buckets)])
