"""`window`: lists of consecutive elements, each within one run of equal keys."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import eq
from typing import Any, NamedTuple

import numpy as np

from feedline.batchify import Stack
from feedline.columns import kinds
from feedline.columns.deferred import evaluated
from feedline.columns.values import copier_for
from feedline.graph.calls import call_whole, redo_as_needed
from feedline.graph.contexts import EpochContext, Runtime, TaskContext, plain_epoch
from feedline.graph.failure import Failure
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node, Selection
from feedline.graph.origins import OriginCode
from feedline.graph.random_keys import Indices
from feedline.graph.reader import Item, Run, copied
from feedline.graph.rows import Rows
from feedline.graph.sequence import Asking, IndexOp, Planned, SequenceOp, SequenceState, Stream
from feedline.ops import window_rows
from feedline.ops.balance import Balance
from feedline.ops.batch import Batch
from feedline.ops.cache import Cache
from feedline.ops.combining import Merge
from feedline.ops.grouping import Keyed
from feedline.ops.maps import Annotate, Fork
from feedline.ops.sampling import Reorder
from feedline.ops.sharding import ShardingFilter
from feedline.ops.slicing import Counting
from feedline.workers.job import TaskResources

# Elements are read for their keys in groups, which grow while the elements are small.
_FEWEST_KEYS, _MOST_KEYS, _SMALL_BYTES = 64, 1024, 4096
# A stream's windows are made about so many bytes at a time.
_BYTES_AT_ONCE = 1 << 20
# The operations whose elements are those of their inputs. What an `Annotate` adds is taken off.
_PASSING_ON = Reorder, Counting, ShardingFilter, Selection, Merge, Annotate, Balance, Cache, Fork


class Shape(NamedTuple):
    size: int
    stride: int
    pad: bool


def window_node(source: Node, shape: Shape, within: Any) -> Node:
    if within is None:
        return IndexedWindow(source, shape, None)
    pairs = Keyed(source, "window", within, "within")
    is_fixed = not (source.endless or source.sharded or any(n.varies for n in Graph(source).nodes))
    if source.random_access and is_fixed:
        return IndexedWindow(source, shape, _starts_of_runs(pairs))
    return Window(pairs, shape, has_keys=True)


def collate_of_windows(source: Node, function: Any) -> Node | None:
    """If this is the default collate of windows, or of batches of windows: its node."""
    of_batches = isinstance(source, Batch)
    if type(function) is not Stack or not _gives_windows(source.input if of_batches else source):
        return None
    return window_rows.StackWindows(source, function, of_batches)


def _gives_windows(output: Node) -> bool:
    waiting, seen = [output], {output}
    for node in waiting:
        if isinstance(node, _PASSING_ON):
            waiting += set(node.inputs) - seen
            seen.update(node.inputs)
        elif not isinstance(node, Window):
            return False
    return True


def _starts_of_runs(pairs: Node) -> Indices:
    """A bad sample stays in the run before it, where it fails the windows that hold it."""
    epoch, starts, last = plain_epoch(pairs), list[int](), None
    context, length = TaskContext(epoch, Runtime(epoch.graph), TaskResources()), epoch.length(pairs)
    with context.runtime.rngs.preserved():
        first, count = 0, _FEWEST_KEYS
        while first < length:
            index = np.arange(first, min(first + count, length))
            rows = redo_as_needed(partial(pairs.read, context, index, 0))
            for position, pair in enumerate(rows.values, first):
                if type(pair) is not Failure:
                    if not starts or pair[0] != last:
                        starts.append(position)
                    last = pair[0]
                # Such an element might be read later, and would then lie in the wrong run.
                elif pair.stage == pairs.label or not pair.is_in_data:
                    raise pair.error(epoch.graph.codes, "window needs its key to find the runs.")
            first += count
            is_small = rows.weigh() < _SMALL_BYTES * count
            count = min(2 * count, _MOST_KEYS) if is_small else _FEWEST_KEYS
    return np.array([0, *starts[1:]], np.int64)


class _Spans(NamedTuple):
    """The windows of some consecutive elements. Its numbers are positions among those."""

    starts: Indices
    stops: Indices
    # How far the elements must be read to be sure of each window.
    reads: Indices
    # Where the next window starts if the last run goes on.
    following: int


def _spans(shape: Shape, firsts: list[int], count: int, passed: int, is_last: bool) -> _Spans:
    """Runs begin at 0 and at `firsts`. The first window starts after `passed` elements."""
    size, stride, pad = shape
    ends = np.array([*firsts, count])
    begins = np.array([min(passed, ends[0]) if firsts else passed, *firsts])
    least = np.full(len(ends), 1 if pad else size)
    least[-1] = least[-1] if is_last else size
    counts = np.maximum((ends - begins - least) // stride + 1, 0)
    ordinals = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts, bounds = np.repeat(begins, counts) + ordinals * stride, np.repeat(ends, counts)
    reads = np.minimum(starts + size, np.minimum(bounds + 1, count))
    following = int(begins[-1]) + int(counts[-1]) * stride
    return _Spans(starts, np.minimum(reads, bounds), reads, following)


def _kept(run: Run) -> Run:
    """A copy to hold for long. A run as it arrives keeps its task's whole result in memory."""
    run = run.select(np.arange(len(run)))
    rows = run.rows.copied()
    if rows.columns is not None:
        rows = rows.with_columns(kinds.map_columns(evaluated, rows.columns))
    return Run(rows, run.addresses)


class Window(SequenceOp):
    """With `has_keys`, its input is pairs of a key and an element."""

    name = "window"
    in_bulk = True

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
        """It holds its last window's elements, and after a padded one the next run's first.

        The counter has how many elements of the run lie before the next window.
        """
        return self._in_runs(state) if state.in_bulk else self._one_by_one(state)

    def _in_runs(self, state: SequenceState) -> Stream:
        source, size = state.input(), self._shape.size
        # The elements that were taken and may still be needed, and the key of each.
        keys, parts = list[Any](), list[Run]()
        passed, arrival = state.counters.get("passed", 0), None
        if restored := (yield state.restore()):
            keys, run = self._unkeyed(Run.of(restored))
            parts.append(run)
        del restored
        held: Any = parts[0].addresses if parts else ()
        state.holds(lambda: held)
        firsts, is_last = _changes(keys, 0), False

        def settle(first: int, before: int, after: int) -> None:
            nonlocal held, taken
            start, read = int(spans.starts[first + after - 1]), int(spans.reads[first + after - 1])
            source.advance(read - taken)
            held, taken = whole.addresses.select(slice(start, read)), read
            state.counters["passed"] = self._shape.stride

        while True:
            old = taken = sum(map(len, parts))
            count, keep = old + (len(arrival) if arrival else 0), 0
            if count and (firsts or is_last or count >= min(passed + size, size + 1)):
                whole = Run.joined([*parts, arrival] if arrival else parts)
                spans = _spans(self._shape, firsts, count, passed, is_last)
                for first, windows in self._made(state, whole, spans):
                    yield Planned(windows, partial(settle, first))
                # The last element stays in any case, for its key.
                keep = min(spans.following, count - 1)
                parts = [whole.cut(keep, old)] if keep < old else []
                passed, keys = spans.following - keep, keys[keep:]
            if is_last:
                return
            source.advance(count - taken)
            if arrival:
                parts.append(_kept(arrival.cut(max(keep - old, 0), len(arrival))))
            if not (is_last := not (arrival := (yield Asking(source.peek)))):
                more, arrival = self._unkeyed(arrival)
                keys += more
            firsts = _changes(keys, count - keep)

    def _unkeyed(self, run: Run) -> tuple[list[Any], Run]:
        """The keys, if there are any, and the elements without them."""
        rows = run.rows
        if not self._has_keys:
            return [], run
        if type(rows.columns) is tuple:
            keys, rows = kinds.unstack(rows.columns[0]), rows.with_columns(rows.columns[1])
        else:
            keys, values = map(list, zip(*rows.values, strict=True))
            rows = rows.with_values(values)
        return keys, Run(rows, run.addresses)

    def _made(self, state: SequenceState, whole: Run, spans: _Spans) -> Iterator[tuple[int, Run]]:
        """The windows as runs of outputs, each with the number of its first among `spans`."""
        if not len(spans.starts):
            return
        rows, size = whole.rows, self._shape.size
        may_stack = self in state.readers.epoch.shortcuts.stacked
        columns = window_rows.stackable(rows) if may_stack else None
        # A member also costs an origin and a position.
        at_once = _BYTES_AT_ONCE // (size * (rows.weigh() // len(rows) + 16)) + 1
        for first in range(0, len(spans.starts), at_once):
            starts, stops = (each[first : first + at_once] for each in spans[:2])
            members = window_rows.members_of(starts, stops, size)
            made = Rows(state.next_keys(len(starts)), window_rows.origins_of(rows, members))
            if columns is None:
                made = window_rows.listed(rows, members, made, must_copy=True)
            else:
                made = made.with_columns(window_rows.stacked(columns, members))
            details = np.zeros_like(starts)
            yield first, state.assembled_run(made, whole.addresses, starts, stops, details)

    def _one_by_one(self, state: SequenceState) -> Stream:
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
        values = [member.value[1] if self._has_keys else member.value for member in members]
        origins = [member.origin for member in members]
        # Before a `zip`, a bad sample keeps its place in the stream.
        if Failure in map(type, values):
            return next(value for value in values if type(value) is Failure), origins
        return list(map(copier_for(values), values)), origins


def _changes(keys: list[Any], known: int) -> list[int]:
    """The positions, from `known` on, whose key differs from the one before."""
    first = max(known, 1)
    are_equal = map(eq, keys[first - 1 :], keys[first:])
    return [position for position, is_equal in enumerate(are_equal, first) if not is_equal]


class IndexedWindow(Window, IndexOp):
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

    def _bounds(self, epoch: EpochContext, index: Indices) -> tuple[Indices, Indices]:
        """The input positions at which these windows start and stop."""
        bounds, firsts = epoch.table(self._runs)
        runs = firsts.searchsorted(index, "right") - 1
        starts = bounds[runs] + (index - firsts[runs]) * self._shape.stride
        return starts, np.minimum(starts + self._shape.size, bounds[runs + 1])

    def input_counts(self, epoch: EpochContext, count: int) -> list[int]:
        count = min(count, epoch.length(self))
        return [count and int(self._bounds(epoch, np.array([count - 1]))[1][0])]

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        starts, stops = self._bounds(context.epoch, index)
        # An element that several windows hold is read once.
        wanted, places = _covered(starts, stops)
        rows = self.input.read(context, wanted, pass_key)
        members = window_rows.members_of(places, places + stops - starts, self._shape.size)
        windows = Rows(rows.keys[places], window_rows.origins_of(rows, members))
        if self in context.epoch.shortcuts.stacked:
            columns = call_whole(context, self, partial(window_rows.stackable, rows), windows.keys)
            if columns is not None:
                return windows.with_columns(window_rows.stacked(columns, members))
        return window_rows.listed(rows, members, windows, must_copy=len(wanted) < members.size)


def _covered(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """The positions within any of these windows, ascending, and each start's place among them."""
    order = starts.argsort()
    starts, stops = starts[order], stops[order]
    # A window that starts later never stops earlier, so each adds only what follows the last.
    added = stops - np.maximum(starts, np.append(0, stops[:-1]))
    shifts = stops - added.cumsum()
    places = np.empty_like(starts)
    places[order] = starts - shifts
    return np.repeat(shifts, added) + np.arange(added.sum()), places
