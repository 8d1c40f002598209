"""Recognizing Hugging Face's streaming data sets, without the seconds that their import takes."""

from collections.abc import Iterator
from typing import Any

from feedline.errors import ArgumentError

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
