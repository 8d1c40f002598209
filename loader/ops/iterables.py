"""Users' code with an `__iter__`: a source without random access, or an operation over its input.

Such a source is an iterable, such as a Hugging Face stream, or a function that returns one.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from feedline import arguments
from feedline.errors import ArgumentError
from feedline.graph.contexts import plain_epoch
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Expansion, Node, OpKind
from feedline.graph.origins import OriginCodes, Origins
from feedline.graph.random_keys import Indices, derive
from feedline.graph.user_context import current_epoch
from feedline.ops.batch import Batch
from feedline.ops.elements import FlatMap
from feedline.ops.maps import Map
from feedline.ops.replayed import Replayed, Values

_RANDOM_STEPS = {"BufferShuffledExamplesIterable", "RandomlyCyclingMultiSourcesExamplesIterable"}
_SLICING_STEPS = {"SkipExamplesIterable", "TakeExamplesIterable"}


def is_a(data: Any, name: str) -> bool:
    """Whether it is of the class with this name in the library `datasets`."""
    return any(
        base.__name__ == name and base.__module__.startswith("datasets.")
        for base in type(data).__mro__
    )


def refuse_split_by_node(operation: str, dataset: Any) -> None:
    if dataset._distributed is not None and dataset._distributed.world_size > 1:
        raise ArgumentError(
            f"{operation}: this data set is split by split_dataset_by_node. The loader would split "
            "it among the ranks again, and some rows would never come. Pass the whole data set."
        )


def stream_of(data: Any) -> Any:
    """The streaming data set that this is, or is a column of. Otherwise None."""
    while is_a(data, "IterableColumn"):
        data = data.source
    return data if is_a(data, "IterableDataset") and hasattr(data, "_ex_iterable") else None


def steps_of(step: Any) -> Iterator[Any]:
    """A data set's `_ex_iterable` and all that it reads."""
    yield step
    if hasattr(step, "ex_iterable"):
        yield from steps_of(step.ex_iterable)
    for each in getattr(step, "ex_iterables", ()):
        yield from steps_of(each)


def _follows_epoch(data: Any) -> bool:
    """Whether it has a `set_epoch`, or is a stream in which that would change only the order.

    A `take` or `skip` after the shuffle is how streams are split, so that order must stay.
    """
    if (dataset := stream_of(data)) is None:
        return callable(getattr(type(data), "set_epoch", None))

    def is_random(step: Any) -> bool:
        return any(type(each).__name__ in _RANDOM_STEPS for each in steps_of(step))

    slices = (s for s in steps_of(dataset._ex_iterable) if type(s).__name__ in _SLICING_STEPS)
    return is_random(dataset._ex_iterable) and not any(map(is_random, slices))


def _at_epoch(data: Any, epoch: int) -> Any:
    """A copy with that epoch, since several passes may be open at once."""
    if stream_of(data) is None:
        other = copy.copy(data)
        other.set_epoch(epoch)
        return other
    # `copy.copy` would share the attributes, and `set_epoch` writes to shared memory.
    other = object.__new__(type(data))
    vars(other).update(vars(data))
    if is_a(data, "IterableColumn"):
        other.source = _at_epoch(data.source, epoch)
    else:
        other._epoch = epoch
    return other


# Users add the epoch to a seed, which NumPy's legacy generator wants below 2**32.
_PASS_NUMBERS = 1 << 30


class IterableSource(Expansion):
    """A source without random access, over which one worker iterates a part at a time.

    The iteration is one long task, which begins again for each epoch, rank, retry and resume.
    """

    name = "source"
    kind = OpKind.SOURCE
    gives_origins, may_lose_origins = True, False
    index_limit = 1 << 48
    # A node that gives the same elements from all workers, if there is one.
    by_shard: Node | None = None

    def __init__(self, data: Any) -> None:
        super().__init__()
        if isinstance(data, Iterator):
            raise ArgumentError(
                f"source: a {type(data).__name__} can be read only once, but each epoch, retry and "
                "resume reads the source again. Pass the function that makes it: "
                "feedline.source(lambda: ...)."
            )
        if isinstance(data, set | frozenset):
            raise ArgumentError("source: a set's order differs between processes. Pass sorted(it).")
        self.user_code = (data,)
        self.varies = _follows_epoch(data)

    def expand(self, value: int | None) -> Iterable[Any]:
        """`value` is the pass key."""
        data = self.user_code[0]
        is_iterable = hasattr(type(data), "__iter__") and not isinstance(data, type)
        opened: Iterable[Any] = data if is_iterable else data()
        if not (epoch := current_epoch()) or epoch.settings.as_written:
            return opened
        stream = stream_of(opened)
        if stream is not None and epoch.settings.world_size > 1:
            refuse_split_by_node("source", stream)
        number = derive(value, epoch.number) % _PASS_NUMBERS if value else epoch.number
        return _at_epoch(opened, number) if _follows_epoch(opened) else opened

    def origins_of(
        self, codes: OriginCodes, inputs: Origins, rows: Indices, ordinals: Indices
    ) -> Origins:
        return codes.of_source(self, np.array(ordinals, np.int64))


def checked_kind(cls: Any) -> OpKind:
    if not isinstance(cls, type) or not hasattr(cls, "__iter__"):
        raise ArgumentError(
            f"An operation is a class with __iter__, whose first argument is its input. {cls!r} "
            "is not."
        )
    kind = getattr(cls, "kind", OpKind.SEQUENCE.value)
    allowed = [each.value for each in (OpKind.ONE_TO_ONE, OpKind.ELEMENT, OpKind.SEQUENCE)]
    return OpKind(arguments.choice(f"{cls.__name__}.kind", kind, allowed))


class _Input:
    """What a user's class is given in place of a pipe."""

    def __init__(self, values: Callable[[], Iterator[Any]], length: int | None) -> None:
        self._values = values
        self._length = length

    def __iter__(self) -> Iterator[Any]:
        return self._values()

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(
                "This operation's input has no length that holds for every epoch and rank. Count "
                "the elements while iterating, or pass the number as an argument."
            )
        return self._length

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"An operation can only iterate over its input, which has no .{name}. Apply other "
            "operations to the pipe before this one."
        )


def _fixed_length(node: Node) -> int | None:
    nodes = Graph(node).nodes
    rolls_over = any(isinstance(each, Batch) and each.last == "rollover" for each in nodes)
    size = None if node.sharded or rolls_over else plain_epoch(node).size(node)
    return None if size == ENDLESS else size


class _Operation:
    """A class with its arguments. A `Node` among them stands for a pipe."""

    def __init__(self, cls: type, positional: Sequence[Any], named: dict[str, Any]) -> None:
        self.__name__ = cls.__name__
        self._cls = cls
        self._positional = positional
        self._named = named
        self.inputs = [each for each in (*positional, *named.values()) if isinstance(each, Node)]
        self._lengths = [_fixed_length(node) for node in self.inputs]

    def built(self, read: Values) -> Iterable[Any]:
        lengths = iter(self._lengths)

        def given(argument: Any) -> Any:
            is_pipe = isinstance(argument, Node)
            return _Input(partial(read, argument), next(lengths)) if is_pipe else argument

        positional = list(map(given, self._positional))
        named = {name: given(argument) for name, argument in self._named.items()}
        operation: Iterable[Any] = self._cls(*positional, **named)
        return operation

    def __call__(self, value: Any) -> Iterable[Any]:
        return self.built(lambda node: iter([value]))


class _OneOutput(_Operation):
    """A user's one-to-one operation, as a function from an element to its only output."""

    def __call__(self, value: Any) -> Any:
        outputs = list(iter(super().__call__(value)))
        if len(outputs) != 1:
            raise ValueError(
                f"it is declared one-to-one, but made {len(outputs)} outputs of one element. "
                'Declare kind = "element".'
            )
        return outputs[0]


class _Sequence(Replayed):
    """A user's operation that keeps state between elements, and so runs in order."""

    def __init__(self, name: str, operation: _Operation) -> None:
        super().__init__(*operation.inputs)
        self.name = name
        self.user_code = (operation,)
        # The user's code may stop reading an endless input.
        self.endless = False

    def values(self, read: Values) -> Iterator[Any]:
        operation: _Operation = self.user_code[0]
        # A copy of this node has other inputs than those among the arguments.
        own = dict(zip(operation.inputs, self.inputs, strict=True))
        return iter(operation.built(lambda node: read(own[node])))


def custom_node(name: str, cls: type, positional: Sequence[Any], named: dict[str, Any]) -> Node:
    kind = checked_kind(cls)
    operation = (_OneOutput if kind is OpKind.ONE_TO_ONE else _Operation)(cls, positional, named)
    operation.built(lambda node: iter(()))  # so that wrong arguments are refused now
    if kind is OpKind.SEQUENCE:
        return _Sequence(name, operation)
    source, *others = operation.inputs
    if others:
        raise ArgumentError(f"{name}: only a sequence operation can read several pipes. Zip them.")
    node = Map(source, operation) if kind is OpKind.ONE_TO_ONE else FlatMap(source, operation)
    node.name = name
    return node
