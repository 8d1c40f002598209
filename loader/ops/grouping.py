"""The operations that gather elements by key: groupby, group_by_window and group_by_reducer."""

import reprlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from heapq import heapify, heappop, heappush
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np

from feedline import arguments
from feedline.columns.values import weigh
from feedline.errors import ArgumentError, FeedlineError
from feedline.graph.contexts import TaskContext
from feedline.graph.node import ENDLESS, Node, function_name
from feedline.graph.origins import BatchOrigin
from feedline.graph.reader import Item, copied
from feedline.graph.rows import Rows
from feedline.graph.sequence import SequenceState, Stream
from feedline.ops.batch import Batch, Grouping
from feedline.ops.elements import FlatMap
from feedline.ops.maps import Annotate, Columns, Map
from feedline.ops.replayed import Replayed, Values

_BYTES_BETWEEN_COPIES, _ITEM_BYTES = 4 << 20, 500
# Workers reduce ranges of this length, so the result can't depend on how tasks were cut.
_REDUCED_RANGE = 1024
_PLAIN_KEYS = frozenset({int, str, bytes, bool})


class Keyed(Annotate):
    """Pairs each element with its key, made fit for a dict in another process."""

    def annotated(self, value: Any) -> tuple[Hashable, Any]:
        if type(key := self.function(value)) in _PLAIN_KEYS:
            return key, value
        key = key.item() if getattr(key, "ndim", None) == 0 else key
        if not _can_be_key(key):
            raise TypeError(
                f"{reprlib.repr(key)} can't be a key. Return a number other than NaN, a string or "
                "a tuple of them."
            )
        return key, value


def _can_be_key(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_can_be_key, key))
    # A tensor hashes by identity, and NaN is unequal to itself.
    is_array = hasattr(key, "ndim") and not isinstance(key, np.generic)
    return not is_array and isinstance(key, Hashable) and bool(key == key)


def _ascending(operation: str, keys: Any) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError as error:
        raise FeedlineError(
            f"{operation} ends with its keys in ascending order, but {error}. Return keys of one "
            "type."
        ) from None


class _OpenGroups:
    """The elements that `groupby` holds, by key, with the oldest group first."""

    def __init__(self) -> None:
        self.by_key: dict[Any, list[Item]] = {}
        self.held = 0
        self._ages: dict[Any, int] = {}
        self._next_age = count().__next__
        # A heap with an entry for each size that a group has had. It is made when it is needed.
        self._largest_first: list[tuple[int, int, Any]] = []

    def add(self, key: Any, item: Item) -> int:
        """Returns the size of the element's group."""
        if (group := self.by_key.get(key)) is None:
            group = self.by_key[key] = []
            self._ages[key] = self._next_age()
        group.append(item)
        self.held += 1
        if self._largest_first:
            heappush(self._largest_first, (-len(group), self._ages[key], key))
        return len(group)

    def pop(self, key: Any) -> list[Item]:
        group = self.by_key.pop(key)
        del self._ages[key]
        self.held -= len(group)
        if len(self._largest_first) > 2 * self.held:  # most entries are of groups that have left
            self._largest_first = []
        return group

    def pop_largest(self) -> list[Item]:
        """Of several groups that are as large, the oldest."""
        if not (heap := self._largest_first):
            heap += [(-len(group), self._ages[key], key) for key, group in self.by_key.items()]
            heapify(heap)
        while True:
            _, age, key = heappop(heap)
            if self._ages.get(key) == age:
                return self.pop(key)


class GroupBy(Grouping):
    """Gathers the elements that have equal keys into lists, within a buffer of bounded size."""

    name = "groupby"

    def __init__(
        self,
        pairs: Keyed,
        keep_key: bool,
        buffer_size: int,
        group_size: int | None,
        guaranteed: int | None,
        drop_remaining: bool,
    ) -> None:
        super().__init__(pairs)
        self.batched = not keep_key
        if (guaranteed or 0) > (group_size or 0) or (group_size or 0) > buffer_size:
            raise ArgumentError(
                "groupby needs guaranteed_group_size <= group_size <= buffer_size, not "
                f"{guaranteed}, {group_size} and {buffer_size}."
            )
        self._buffer_size = buffer_size
        self._group_size = group_size
        self._guaranteed = guaranteed or group_size or 0
        self._drop_remaining = drop_remaining

    def order_arguments(self) -> dict[str, Any]:
        return {
            "buffer_size": self._buffer_size,
            "group_size": self._group_size,
            "guaranteed_group_size": self._guaranteed,
            "drop_remaining": self._drop_remaining,
        }

    def _full_size(self, key: Any) -> int | None:
        return self._group_size

    def _last_keys(self, keys: Iterable[Any]) -> list[Any]:
        """The order in which the groups leave that are open at the end."""
        return list(keys)

    def stream(self, state: SequenceState) -> Stream:
        groups, source, until_copy = _OpenGroups(), state.input(), 1
        for item in (yield state.restore()):
            groups.add(item.value[0], item)
        state.holds(lambda: chain.from_iterable(groups.by_key.values()))
        while item := (yield source):
            # An element keeps its whole part in memory until it is copied. Most leave again too
            # soon for that to matter, so only those that are held at these moments are.
            until_copy -= 1
            if not until_copy:
                for group in groups.by_key.values():
                    group[:] = map(copied, group)
                few_parts = _BYTES_BETWEEN_COPIES // (weigh(item.value) + _ITEM_BYTES)
                until_copy = max(few_parts, groups.held, 1)
            key = item.value[0]
            if groups.add(key, item) == self._full_size(key):
                group = groups.pop(key)
            elif groups.held >= self._buffer_size:
                group = groups.pop_largest()
                key = group[0].value[0]
            else:
                continue
            if len(group) >= self._guaranteed:
                yield state.assembled(group)
            elif not self._drop_remaining:
                raise FeedlineError(
                    f"groupby holds buffer_size={self._buffer_size} elements, and its largest "
                    f"group, {reprlib.repr(key)}, has {len(group)} of the {self._guaranteed} that "
                    "it must. Raise buffer_size, lower guaranteed_group_size, or pass "
                    "drop_remaining=True."
                )
        for key in self._last_keys(groups.by_key):
            yield state.assembled(groups.pop(key))

    def assemble(self, members: Sequence[Item], detail: int) -> tuple[Any, BatchOrigin]:
        group, origin = super().assemble(members, detail)
        return group if self.batched else (members[0].value[0], group), origin


class _WindowKeyed(Keyed):
    """Its keys are pairs of the user's key and the size of that key's window."""

    def __init__(self, source: Node, function: Any, size: int | None, size_function: Any) -> None:
        super().__init__(source, "group_by_window", function, "key_func")
        self.size_of_all, self._size_function = size, size_function
        if size is None:
            self.user_code += (arguments.function(f"{self.name}: window_size_func", size_function),)

    def annotated(self, value: Any) -> tuple[Hashable, Any]:
        key, _ = super().annotated(value)
        size = self.size_of_all or self._size_function(key)
        if type(size) is not int or size < 1:
            size = arguments.integer(f"the window size of key {key!r}", size, 1)
        return (key, size), value


class _Windows(GroupBy):
    """Puts out each key with its elements whenever they fill its window."""

    name = "group_by_window"

    def __init__(self, pairs: _WindowKeyed) -> None:
        super().__init__(pairs, True, ENDLESS, None, None, False)
        self._window_size = pairs.size_of_all

    def order_arguments(self) -> dict[str, Any]:
        return {"window_size": self._window_size}

    def _full_size(self, key: tuple[Any, int]) -> int:
        return key[1]

    def _last_keys(self, keys: Iterable[Any]) -> list[Any]:
        return _ascending(self.name, keys)

    def assemble(self, members: Sequence[Item], detail: int) -> tuple[Any, BatchOrigin]:
        ((key, _), window), origin = super().assemble(members, detail)
        return (key, window), origin


class _ReduceWindows(FlatMap):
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
    windows = _Windows(_WindowKeyed(source, key_function, size, size_function))
    arguments.function(f"{name}: reduce_func", reduce)
    return _ReduceWindows(windows, reduce, Columns(name, input_col=[0, 1]))


class Reducer(NamedTuple):
    """The functions with which `Pipe.group_by_reducer` folds one key's elements.

    Attributes:
        init_func: `init_func(key)` gives the first state.
        reduce_func: `reduce_func(state, element)` gives the next state.
        finalize_func: `finalize_func(state)` gives the result.
        merge_func: `merge_func(earlier, later)` joins two states. With it, workers reduce fixed
            ranges of 1,024 elements side by side, each from `init_func(key)`.

    Examples:
        >>> longest = fl.Reducer(lambda key: 0, lambda most, word: max(most, len(word)), int, max)
        >>> list(fl.source(["a", "bee", "ant"]).group_by_reducer(lambda word: word[0], longest))
        [3, 3]
    """

    init_func: Callable[[Any], Any]
    reduce_func: Callable[[Any, Any], Any]
    finalize_func: Callable[[Any], Any]
    merge_func: Callable[[Any, Any], Any] | None = None


def _reduced(reducer: Reducer, pairs: Any) -> dict[Any, Any]:
    """The state of each key after these pairs of a key and an element."""
    states: dict[Any, Any] = {}
    for key, value in pairs:
        state = states[key] if key in states else reducer.init_func(key)
        states[key] = reducer.reduce_func(state, value)
    return states


class _ReduceRanges(Map):
    """Reduces a range of elements to a state for each key, in a worker. `_Reduce` merges those."""

    label = "group_by_reducer(ranges)"

    def __init__(self, source: Node, reducer: Reducer) -> None:
        super().__init__(source, partial(_reduced, reducer))

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        rows = super().apply(context, rows)
        # To skip a failure here would drop its whole range.
        for row, failure in rows.failures().items():
            rows.values[row] = replace(failure, can_skip=False)
        return rows


class _Reduce(Replayed):
    """Its input is pairs, or with `merge_func` the states that workers made of ranges."""

    name = "group_by_reducer"
    follows_input = False

    def __init__(self, source: Node, reducer: Reducer) -> None:
        super().__init__(source)
        if source.endless:
            raise ArgumentError(
                "group_by_reducer reads all of its input first, and this one never ends. Bound it "
                "with .take(n), or use group_by_window."
            )
        self.user_code = (reducer,)
        self.batched = False

    def values(self, read: Values) -> Iterator[Any]:
        reducer: Reducer = self.user_code[0]
        if reducer.merge_func is None:
            states = _reduced(reducer, read(self.input))
        else:
            states = {}
            for part in read(self.input):
                for key, state in part.items():
                    states[key] = reducer.merge_func(states[key], state) if key in states else state
        for key in _ascending(self.name, states):
            yield reducer.finalize_func(states.pop(key))


def group_by_reducer(source: Node, key_function: Any, reducer: Reducer) -> Node:
    if not isinstance(reducer, Reducer):
        raise ArgumentError("group_by_reducer: pass a feedline.Reducer of three functions.")
    for name, function in reducer._asdict().items():
        if name != "merge_func" or function is not None:
            arguments.function(f"Reducer: {name}", function)
    pairs: Node = Keyed(source, "group_by_reducer", key_function, "key_func")
    if reducer.merge_func:
        pairs = _ReduceRanges(Batch(pairs, _REDUCED_RANGE, "keep"), reducer)
    return _Reduce(pairs, reducer)
