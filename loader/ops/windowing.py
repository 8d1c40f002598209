"""The operations that are built from grouping, keys and maps.

MERGED: `window`: lists of consecutive elements, each within one run of equal keys.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from feedline import arguments
from feedline.columns.kinds import Scalars, offsets_of
from feedline.columns.values import safe_copy
from feedline.errors import ArgumentError
from feedline.graph.calls import redo_as_needed, timed
from feedline.graph.contexts import EpochContext, Runtime, Settings, TaskContext
from feedline.graph.failure import Failure
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node, function_name
from feedline.graph.origins import OriginCode, as_origins
from feedline.graph.random_keys import Indices
from feedline.graph.reader import Item, Run, copied
from feedline.graph.rows import Rows
from feedline.graph.sequence import Asking, IndexOp, Planned, SequenceOp, SequenceState, Stream
from feedline.graph.snapshot import Addresses
from feedline.ops.batch import Batch
from feedline.ops.elements import FlatMap
from feedline.ops.grouping import KeyFunction, Reduce, Reducer, Windows, reduced
from feedline.ops.held_rows import HeldRows, as_batches
from feedline.ops.maps import Annotate, Map
from feedline.ops.sizes import lengths_of, measured, small_columns
from feedline.protocol import slots
from feedline.workers.job import TaskResources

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


_KEYS_AT_ONCE = 64


class Shape(NamedTuple):
    size: int
    stride: int
    pad: bool


def window_node(source: Node, shape: Shape, within: Any) -> Node:
    if within is None:
        return _IndexedWindow(source, shape, None)
    pairs = Annotate(source, "window", KeyFunction("window: within", within))
    is_fixed = not (source.endless or source.sharded or any(n.varies for n in Graph(source).nodes))
    if source.random_access and is_fixed:
        return _IndexedWindow(source, shape, _starts_of_runs(pairs))
    return _Window(pairs, shape, has_keys=True)


def _starts_of_runs(pairs: Node) -> Indices:
    """A bad sample stays in the run before it, where it fails the windows that hold it."""
    graph, starts, last = Graph(pairs), list[int](), None
    context = TaskContext(EpochContext(graph, Settings(), 0), Runtime(graph), TaskResources())
    length = context.epoch.length(pairs)
    with context.runtime.rngs.preserved():
        for first in range(0, length, _KEYS_AT_ONCE):
            index = np.arange(first, min(first + _KEYS_AT_ONCE, length))
            rows = redo_as_needed(partial(pairs.read, context, index, 0))
            for position, pair in enumerate(rows.values, first):
                if type(pair) is not Failure:
                    if not starts or pair[0] != last:
                        starts.append(position)
                    last = pair[0]
                # Such an element might be read later, and would then lie in the wrong run.
                elif pair.stage == pairs.label or not pair.is_in_data:
                    raise pair.error(graph.codes, "window needs its key to find the runs.")
    return np.array([0, *starts[1:]], np.int64)


class _Window(SequenceOp):
    """With `has_keys`, its input is pairs of a key and an element."""

    name = "window"

    def __init__(self, source: Node, shape: Shape, has_keys: bool = False) -> None:
        super().__init__(source)
        self._shape, self._has_keys = shape, has_keys
        # A window is one sample, which `on_error` never takes apart.
        self.batched = False

    def order_arguments(self) -> dict[str, Any]:
        return self._shape._asdict() | ({"within": True} if self._has_keys else {})

    def _is_one_run(self, first: Item, last: Item) -> bool:
        return not self._has_keys or bool(first.value[0] == last.value[0])

    def stream(self, state: SequenceState) -> Stream:
        # Only the last that is held may be of the next run. The counter has how many elements of
        # this run lie before the next window.
        held = yield state.restore()
        source, counters = state.input(), state.counters
        size, stride, pad = self._shape
        state.holds(lambda: held)
        while True:
            for _ in range(counters.pop("passed", 0)):
                if len(held) < 2 and (item := (yield source)):
                    held.append(copied(item))
                passed = held.pop(0)
                if not held or not self._is_one_run(passed, held[0]):
                    break
            while len(held) < size and (not held or self._is_one_run(held[0], held[-1])):
                if not (item := (yield source)):
                    break
                held.append(copied(item))
            if not held:
                return
            members = held[: size if self._is_one_run(held[0], held[:size][-1]) else -1]
            is_given = pad or len(members) == size
            counters["passed"] = stride if is_given else len(members)
            if is_given:
                yield state.assembled(members)

    def assemble(self, members: Sequence[Item], detail: int) -> tuple[Any, OriginCode]:
        members = [*members, *[members[-1]] * (self._shape.size - len(members))]
        values = (member.value[1] if self._has_keys else member.value for member in members)
        return list(map(safe_copy, values)), [member.origin for member in members]


class _IndexedWindow(_Window, IndexOp):
    """Needs no keys: `starts` has the position at which each run begins, if there are several."""

    def __init__(self, source: Node, shape: Shape, starts: Indices | None) -> None:
        super().__init__(source, shape, has_keys=starts is not None)
        self._starts = np.zeros(1, np.int64) if starts is None else starts

    def _runs(self, epoch: EpochContext) -> tuple[Indices, Indices]:
        """The positions at which the runs begin and the last ends, and the same among windows."""
        size, stride, pad = self._shape
        length = epoch.length(self.input)
        bounds = np.append(np.minimum(self._starts, length), length)
        room = np.maximum(np.diff(bounds) - (0 if pad else size - 1), 0)
        return bounds, np.append(0, np.cumsum(-(-room // stride)))

    def size(self, epoch: EpochContext) -> int | None:
        size = epoch.size(self.input)
        return size if size is None or size == ENDLESS else int(epoch.table(self._runs)[1][-1])

    def _members(self, epoch: EpochContext, index: Indices) -> Indices:
        """A row of input positions for each of these windows."""
        bounds, firsts = epoch.table(self._runs)
        runs = firsts.searchsorted(index, "right") - 1
        starts = bounds[runs] + (index - firsts[runs]) * self._shape.stride
        members: Indices = np.add.outer(starts, np.arange(self._shape.size))
        return np.minimum(members, bounds[runs + 1, None] - 1)

    def input_counts(self, epoch: EpochContext, count: int) -> list[int]:
        count = min(count, epoch.length(self))
        return [count and int(self._members(epoch, np.array([count - 1])).max()) + 1]

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        size = self._shape.size
        wanted, places = np.unique(self._members(context.epoch, index).ravel(), return_inverse=True)
        rows = self.input.read(context, wanted, pass_key).select(places)
        # An element that several windows hold is read once, and each gets a copy.
        rows = rows.copied() if len(wanted) < len(places) else rows
        windows = [rows.cut(start, start + size) for start in range(0, len(rows), size)]
        if rows.origins.ndim == 1 and not rows.origins.dtype.hasobject:
            origins = rows.origins.reshape(-1, size)
        else:
            origins = as_origins([window.origins.tolist() for window in windows])
        if not rows.failures():
            return Rows(rows.keys[::size].copy(), origins, batches=windows)
        values = [next(iter(each.failures().values()), each.values) for each in windows]
        return Rows(rows.keys[::size].copy(), origins, values)
