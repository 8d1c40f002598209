"""Sources without random access: users' iterables, and functions that return one."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline.graph.node import Expansion, Node, OpKind
from feedline.graph.origin_codes import Origins
from feedline.graph.origins import OriginCodes
from feedline.graph.random_keys import Indices, derive
from feedline.graph.user_context import current_epoch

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


def may_reshuffle(dataset: Any) -> bool:
    """Whether it is shuffled, and another epoch would change the order and not the rows.

    A `take` or `skip` after the shuffle is how such data sets are split, so that order must stay.
    """

    def is_random(step: Any) -> bool:
        return any(type(each).__name__ in _RANDOM_STEPS for each in steps_of(step))

    slices = (s for s in steps_of(dataset._ex_iterable) if type(s).__name__ in _SLICING_STEPS)
    return is_random(dataset._ex_iterable) and not any(map(is_random, slices))


def at_epoch(data: Any, epoch: int) -> Any:
    """A copy of the data set or column with that epoch."""
    # `copy.copy` would share the attributes, and `set_epoch` writes to shared memory.
    other = object.__new__(type(data))
    vars(other).update(vars(data))
    if is_a(data, "IterableColumn"):
        other.source = at_epoch(data.source, epoch)
    else:
        other._epoch = epoch
    return other


# Users add the epoch to a seed, which NumPy's legacy generator wants below 2**32.
_PASS_NUMBERS = 1 << 30


class IterableSource(Expansion):
    """One worker iterates over it, a part at a time.

    It is one long task, which is opened again for each epoch, rank, retry and resume.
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
        if not _follows_epoch(opened):
            return opened
        number = derive(value, epoch.number) % _PASS_NUMBERS if value else epoch.number
        return _at_epoch(opened, number)

    def origins_of(
        self, codes: OriginCodes, inputs: Origins, rows: Indices, ordinals: Indices
    ) -> Origins:
        return codes.of_source(self, np.array(ordinals, np.int64))


def _follows_epoch(data: Any) -> bool:
    if (stream := stream_of(data)) is not None:
        return may_reshuffle(stream)
    return callable(getattr(type(data), "set_epoch", None))


def _at_epoch(data: Any, number: int) -> Iterable[Any]:
    """A copy, since several passes may be open at once."""
    if stream_of(data) is not None:
        other: Any = at_epoch(data, number)
    else:
        other = copy.copy(data)
        other.set_epoch(number)
    return other  # type: ignore[no-any-return]
