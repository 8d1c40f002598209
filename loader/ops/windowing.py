"""`window`: lists of consecutive elements, each within one run of equal keys."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.batchify.stack import stacked_if_alike
from feedline.columns import kinds
from feedline.columns.values import safe_copy
from feedline.graph.calls import call_whole, redo_as_needed
from feedline.graph.contexts import EpochContext, Runtime, TaskContext, plain_epoch
from feedline.graph.failure import Failure
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node
from feedline.graph.origins import OriginCode, as_origins
from feedline.graph.random_keys import Indices
from feedline.graph.reader import Item, copied
from feedline.graph.rows import Rows
from feedline.graph.sequence import IndexOp, SequenceOp, SequenceState, Stream
from feedline.ops.grouping import Keyed
from feedline.workers.job import TaskResources

# Elements are read for their keys in groups, which grow while the elements are small.
_FEWEST_KEYS, _MOST_KEYS, _SMALL_BYTES = 64, 1024, 4096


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
    return _Window(pairs, shape, has_keys=True)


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


def _dense_if_even(column: Any) -> Any:
    """A table's lists, such as a robot's states, are far quicker to cut and stack as one array."""
    dense = kinds.as_array(column) if type(column) is kinds.Ragged else None
    return column if dense is None else dense


def _stacked(rows: Rows, members: Indices) -> Any:
    """As columns, what `Stack` makes of each row of `members`. None unless all stack alike."""
    columns = stacked_if_alike(rows.values) if rows.columns is None else rows.columns
    if columns is None or not kinds.are_stackable(columns):
        return None
    return kinds.map_columns(lambda column: _gathered(column, members), columns)


def _gathered(column: Any, members: Indices) -> Any:
    array: Any = kinds.as_array(column)
    return array.take(members, 0)


def _may_share_values(selected: Rows) -> bool:
    """Selecting a row twice copies its numbers, but not its objects."""
    if selected.columns is None:
        return True
    return any(type(column) is kinds.Objects for column in kinds.leaves(selected.columns))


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


class IndexedWindow(_Window, IndexOp):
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
        rows = self.input.read(context, wanted, pass_key)
        if rows.columns is not None:
            rows = rows.with_columns(kinds.map_columns(_dense_if_even, rows.columns))
        keys, origins = rows.keys[places[::size]], rows.origins[places]
        if origins.ndim == 1 and not origins.dtype.hasobject:
            origins = origins.reshape(-1, size)
        else:
            origins = as_origins([each.tolist() for each in np.split(origins, len(index))])
        if self in context.epoch.shortcuts.stacked:
            gather = partial(_stacked, rows, places.reshape(-1, size))
            if (columns := call_whole(context, self, gather, keys)) is not None:
                return Rows(keys, origins, columns=columns)
        rows = rows.select(places)
        # An element that several windows hold is read once, and each gets a copy.
        if len(wanted) < len(places) and _may_share_values(rows):
            rows = rows.copied()
        windows = [rows.cut(start, start + size) for start in range(0, len(rows), size)]
        if not rows.failures():
            return Rows(keys, origins, batches=windows)
        values = [next(iter(each.failures().values()), each.values) for each in windows]
        return Rows(keys, origins, values)
