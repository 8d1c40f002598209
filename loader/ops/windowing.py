"""The operations that are built from grouping, keys and maps."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from feedline import arguments
from feedline.columns.kinds import Scalars, offsets_of
from feedline.errors import ArgumentError
from feedline.graph.calls import timed
from feedline.graph.contexts import TaskContext
from feedline.graph.node import ENDLESS, Node, function_name
from feedline.graph.random_keys import Indices
from feedline.graph.reader import Run
from feedline.graph.rows import Rows
from feedline.graph.sequence import Asking, Planned, SequenceState, Stream
from feedline.graph.snapshot import Addresses
from feedline.ops.batch import Batch
from feedline.ops.elements import FlatMap
from feedline.ops.grouping import KeyFunction, Reduce, Reducer, Windows, reduced
from feedline.ops.held_rows import HeldRows, as_batches
from feedline.ops.maps import Annotate, Map
from feedline.ops.sizes import lengths_of, measured, small_columns
from feedline.protocol import slots

# Workers reduce ranges of this length, so the result can't depend on how tasks were cut.
_REDUCED_RANGE = 1024


def group_by_reducer(source: Node, key_function: Any, reducer: Reducer) -> Node:
    if not isinstance(reducer, Reducer):
        raise ArgumentError("group_by_reducer: pass a feedline.Reducer of three functions.")
    for name, function in reducer._asdict().items():
        if name != "merge_func" or function is not None:
            arguments.function(f"Reducer: {name}", function)
    pairs: Node = Annotate(
        source, "group_by_reducer", KeyFunction("group_by_reducer: key_func", key_function)
    )
    if reducer.merge_func:
        pairs = _ReduceRanges(Batch(pairs, _REDUCED_RANGE, "keep"), reducer)
    return Reduce(pairs, reducer)


class _ReduceRanges(Map):
    """Reduces a range of elements to a state for each key, in a worker. `Reduce` merges those."""

    def __init__(self, source: Node, reducer: Reducer) -> None:
        super().__init__(source, partial(reduced, reducer))

    @property
    def label(self) -> str:
        return "group_by_reducer(ranges)"

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        rows = super().apply(context, rows)
        # To skip a failure here would drop its whole range.
        for row, failure in rows.failures().items():
            rows.values[row] = replace(failure, can_skip=False)
        return rows


class _KeyAndSize(KeyFunction):
    """For `group_by_window`: gives an element's key with the size of that key's window."""

    def __init__(self, key_function: Any, size: int | None, size_function: Any) -> None:
        super().__init__("group_by_window: key_func", key_function)
        self._size = size
        self._size_function = size_function

    def __call__(self, value: Any) -> tuple[Any, int]:
        key = super().__call__(value)
        size = self._size or self._size_function(key)
        return key, arguments.integer(f"the window size of key {key!r}", size, 1)


class _Spread:
    """Calls the user's `reduce_func` with a key and its window as two arguments."""

    def __init__(self, function: Any) -> None:
        self.__name__ = function_name(function)
        self._function = arguments.function("group_by_window: reduce_func", function)

    def __call__(self, pair: tuple[Any, Any]) -> Any:
        return self._function(*pair)


class _Reduce(FlatMap):
    @property
    def label(self) -> str:
        return f"group_by_window({function_name(self.user_code[0])})"


def group_by_window(
    source: Node, key_function: Any, reduce: Any, size: int | None, size_function: Any
) -> Node:
    name = "group_by_window"
    if (size is None) == (size_function is None):
        raise ArgumentError(f"{name}: give either window_size or window_size_func.")
    size = arguments.optional_integer(f"{name}: window_size", size, 1)
    if size is None:
        arguments.function(f"{name}: window_size_func", size_function)
    pairs = Annotate(source, name, _KeyAndSize(key_function, size, size_function))
    return _Reduce(Windows(pairs, True, {"window_size": size}), _Spread(reduce))


class _Bucket(Annotate):
    """For `bucket_by_length`: pairs each element with the number of its bucket."""

    def __init__(self, source: Node, name: str, length: Any, boundaries: list[int]) -> None:
        super().__init__(source, name, arguments.function(f"{name}: element_length_func", length))
        self._boundaries = boundaries

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        if self.function is not len or not len(rows) or context.last_failure:
            return super().apply(context, rows)
        with timed(context, self), slots.writing_to(context.writer_for(self)):
            columns = rows.columns if rows.listed is None else small_columns(rows)
            if (lengths := lengths_of(columns, context.epoch)) is not None:
                buckets = np.searchsorted(self._boundaries, lengths, "right")
                return rows.with_columns((Scalars(buckets), columns))
        return super().apply(context, rows)

    def annotated(self, value: Any) -> tuple[int, Any]:
        return bisect(self._boundaries, measured(self.function, value)), value


class Buckets(Windows):
    """`bucket_by_length`: puts out each bucket's elements whenever they make a batch."""

    name = "bucket_by_length"
    in_bulk = True

    def __init__(
        self, pairs: Node, boundaries: list[int], sizes: list[int], drop_rest: bool
    ) -> None:
        order = {"boundaries": boundaries, "batch_sizes": sizes, "drop_remainder": drop_rest}
        super().__init__(pairs, False, order)
        self._sizes = sizes
        self._drop_rest = drop_rest

    def stream(self, state: SequenceState) -> Stream:
        kept, source = HeldRows(), state.input()
        sizes = np.array([min(size, ENDLESS) for size in self._sizes])
        # The elements in the order of their arrival: their numbers in `kept`, and their buckets.
        numbers = buckets = np.empty(0, np.int64)
        # How many of them have been taken from the source, and the places of those put out.
        arrived, gone = 0, numbers

        def add(run: Run) -> None:
            nonlocal numbers, buckets
            found, members = _split_pairs(run.rows)
            numbers = np.concatenate([numbers, kept.add(Run(members, run.addresses))])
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
                yield planned(sorted(batches, key=itemgetter(-1)))
            source.advance(len(numbers) - arrived)
            stays = np.ones(len(numbers), bool)
            stays[gone] = False
            numbers, buckets = kept.compacted(numbers[stays]), buckets[stays]
            arrived, gone = len(numbers), gone[:0]
        if len(numbers) and not self._drop_rest:
            yield planned([(buckets == bucket).nonzero()[0] for bucket in np.unique(buckets)])


def _split_pairs(rows: Rows) -> tuple[Indices, Rows]:
    if type(rows.columns) is tuple and type(rows.columns[0]) is Scalars:
        return rows.columns[0].array, rows.with_columns(rows.columns[1])
    buckets, values = zip(*rows.values, strict=True)
    return np.array(buckets, np.int64), rows.with_values(list(values))


def bucket_by_length(
    source: Node, length: Any, boundaries: Sequence[int], sizes: Sequence[int], drop_rest: bool
) -> Node:
    name = "bucket_by_length"
    if np.ndim(boundaries) != 1 or np.ndim(sizes) != 1 or len(sizes) != len(boundaries) + 1:
        raise ArgumentError(
            f"{name}: give a list of boundaries, and a list of one batch size more: there is a "
            "bucket below the first boundary, and one from each boundary on."
        )
    boundaries = list(map(partial(arguments.integer, f"{name}: each boundary"), boundaries))
    sizes = [arguments.integer(f"{name}: each batch size", size, 1) for size in sizes]
    if any(low >= high for low, high in pairwise(boundaries)):
        raise ArgumentError(f"{name}: the boundaries must ascend, unlike {boundaries}.")
    return Buckets(_Bucket(source, name, length, boundaries), boundaries, sizes, drop_rest)
