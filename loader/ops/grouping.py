"""The operations that gather elements by key. Their input is pairs of a key and an element."""

import reprlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from feedline import arguments
from feedline.columns.values import weigh
from feedline.errors import ArgumentError, FeedlineError
from feedline.graph.node import Node, function_name
from feedline.graph.origins import BatchOrigin, as_origins
from feedline.graph.reader import Item, copied
from feedline.graph.sequence import SequenceOp, SequenceState, Stream
from feedline.ops.replayed import Replayed, Values

Groups = dict[Any, list[Item]]

_BYTES_BETWEEN_COPIES, _ITEM_BYTES = 4 << 20, 500


class KeyFunction:
    """The user's key function, with its answers made fit for a dict in another process."""

    def __init__(self, name: str, function: Any) -> None:
        self.__name__ = function_name(function)
        self._function = arguments.function(name, function)

    def __call__(self, value: Any) -> Hashable:
        key: Any = self._function(value)
        key = key.item() if getattr(key, "ndim", None) == 0 else key
        if not _can_be_key(key):
            raise TypeError(
                f"{reprlib.repr(key)} can't be a key. Return a number other than NaN, a string or "
                "a tuple of them."
            )
        return key  # type: ignore[no-any-return]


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


class Grouping(SequenceOp):
    """Holds elements by key, and puts out each key's as one list."""

    def __init__(self, source: Node, keep_key: bool) -> None:
        super().__init__(source)
        self._keep_key = keep_key
        self.batched = not keep_key

    def groups(self, state: SequenceState, held: list[Item]) -> Groups:
        """The open groups, oldest first."""
        groups: Groups = {}
        for item in held:
            groups.setdefault(item.value[0], []).append(item)
        state.holds(lambda: chain.from_iterable(groups.values()))
        return groups

    @staticmethod
    def copy_held(groups: Groups, latest: Item) -> int:
        """Returns after how many more inputs to call it again.

        An element keeps its whole part in memory until it is copied. Most leave again too soon for
        that to matter, so only those that are held at these moments are.
        """
        for group in groups.values():
            group[:] = map(copied, group)
        few_parts = _BYTES_BETWEEN_COPIES // (weigh(latest.value) + _ITEM_BYTES)
        return max(few_parts, sum(map(len, groups.values())), 1)

    def key_of(self, annotation: Any) -> Any:
        return annotation

    def assemble(self, members: Sequence[Item], detail: int) -> tuple[Any, BatchOrigin]:
        group = [member.value[1] for member in members]
        origin = BatchOrigin(as_origins([member.origin for member in members]))
        return (self.key_of(members[0].value[0]), group) if self._keep_key else group, origin


class GroupBy(Grouping):
    """Gathers the elements that have equal keys into lists, within a buffer of bounded size."""

    name = "groupby"

    def __init__(
        self,
        source: Node,
        keep_key: bool,
        buffer_size: int,
        group_size: int | None,
        guaranteed: int | None,
        drop_remaining: bool,
    ) -> None:
        super().__init__(source, keep_key)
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

    def stream(self, state: SequenceState) -> Stream:
        groups, source = self.groups(state, (yield state.restore())), state.input()
        held, until_copy = sum(map(len, groups.values())), 1
        while item := (yield source):
            if not (until_copy := until_copy - 1):
                until_copy = self.copy_held(groups, item)
            key = item.value[0]
            groups.setdefault(key, []).append(item)
            held += 1
            if len(groups[key]) != self._group_size:
                if held < self._buffer_size:
                    continue
                key = max(zip(map(len, groups.values()), groups, strict=True), key=_first)[1]
            group = groups.pop(key)
            held -= len(group)
            if len(group) >= self._guaranteed:
                yield state.assembled(group)
            elif not self._drop_remaining:
                raise FeedlineError(
                    f"groupby holds buffer_size={self._buffer_size} elements, and its largest "
                    f"group, {reprlib.repr(key)}, has {len(group)} of the {self._guaranteed} that "
                    "it must. Raise buffer_size, lower guaranteed_group_size, or pass "
                    "drop_remaining=True."
                )
        for key in list(groups):
            yield state.assembled(groups.pop(key))


def _first(pair: tuple[int, Any]) -> int:
    return pair[0]


class Windows(Grouping):
    """Puts out each key's elements whenever they fill its window.

    Each element's annotation is a pair of its key and the size of that key's window.
    """

    name = "group_by_window"

    def __init__(self, source: Node, keep_key: bool, arguments: dict[str, Any]) -> None:
        super().__init__(source, keep_key)
        self._arguments = arguments

    def order_arguments(self) -> dict[str, Any]:
        return self._arguments

    def key_of(self, annotation: Any) -> Any:
        return annotation[0]

    def stream(self, state: SequenceState) -> Stream:
        groups, source, until_copy = self.groups(state, (yield state.restore())), state.input(), 1
        while item := (yield source):
            if not (until_copy := until_copy - 1):
                until_copy = self.copy_held(groups, item)
            _, size = annotation = item.value[0]
            (group := groups.setdefault(annotation, [])).append(item)
            if len(group) == size:
                yield state.assembled(groups.pop(annotation))
        for annotation in _ascending(self.name, groups):
            yield state.assembled(groups.pop(annotation))


class Reducer(NamedTuple):
    """Folds one key's elements: `init_func(key)`, `reduce_func(state, element)`, and at the end
    `finalize_func(state)`.

    With `merge_func(earlier, later)`, which joins two states, workers reduce ranges side by side.
    """

    init_func: Callable[[Any], Any]
    reduce_func: Callable[[Any, Any], Any]
    finalize_func: Callable[[Any], Any]
    merge_func: Callable[[Any, Any], Any] | None = None


def reduced(reducer: Reducer, pairs: Any) -> dict[Any, Any]:
    """The state of each key after these pairs of a key and an element."""
    states: dict[Any, Any] = {}
    for key, value in pairs:
        state = states[key] if key in states else reducer.init_func(key)
        states[key] = reducer.reduce_func(state, value)
    return states


class Reduce(Replayed):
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
            states = reduced(reducer, read(self.input))
        else:
            states = {}
            for part in read(self.input):
                for key, state in part.items():
                    states[key] = reducer.merge_func(states[key], state) if key in states else state
        for key in _ascending(self.name, states):
            yield reducer.finalize_func(states.pop(key))
