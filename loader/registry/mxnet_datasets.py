"""MXNet's general data sets, as pipes. A sample is a tuple of fields, or one field alone."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from feedline import arguments
from feedline.datasets.any_data import source
from feedline.errors import ArgumentError
from feedline.pipes.pipe import Pipe


def NDArrayDataset(arr: Any) -> Pipe:
    """The slices of an array along its first axis."""
    return source(arr)


def GroupDataset(datasets: Sequence[Any]) -> Pipe:
    """The fields of several equally long data sets, joined in one tuple."""
    if not isinstance(datasets, list | tuple) or not datasets:
        raise ArgumentError("GroupDataset: datasets must be a list of one or more data sets.")
    pipes = list(map(source, datasets))
    lengths = [pipe._size() for pipe in pipes]
    if None in lengths or len(set(lengths)) > 1:
        raise ArgumentError(
            f"GroupDataset: the data sets need one known length, but theirs are {lengths}. "
            "To stop at the shortest, put .take(n) on the others."
        )
    return pipes[0].zip(*pipes[1:]).map(_joined)


def IndexedDataset(base: Any, indices: Sequence[int]) -> Pipe:
    """The samples of `base` at these indices."""
    return source(base).select(indices)


def LazyTransformDataset(
    cached_op: Callable[..., Any], dataset: Any, transform_indices: Sequence[int] = ()
) -> Pipe:
    """The outputs of a function of some fields, followed by the other fields.

    By default it is given as many leading fields as it has required parameters.
    """
    arguments.function("LazyTransformDataset: cached_op", cached_op)
    name = "LazyTransformDataset: each of transform_indices"
    chosen = [arguments.integer(name, index) for index in transform_indices]
    chosen = chosen or list(range(_required_parameters(cached_op)))
    transform: Any = partial(_transformed, cached_op, chosen)
    transform.__name__ = "LazyTransformDataset"
    return source(dataset).map(transform)


def _fields(sample: Any) -> tuple[Any, ...]:
    return tuple(sample) if isinstance(sample, tuple) else (sample,)


def _joined(samples: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(field for sample in samples for field in _fields(sample))


def _required_parameters(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some functions written in C declare none
        return 1
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return len(required) or 1


def _transformed(function: Callable[..., Any], chosen: list[int], sample: Any) -> tuple[Any, ...]:
    fields = _fields(sample)
    if max(chosen) >= len(fields):
        raise IndexError(
            f"cached_op takes the fields {chosen}, but the sample has {len(fields)}. "
            "Name the right ones in transform_indices."
        )
    others = (field for index, field in enumerate(fields) if index not in chosen)
    return (*_fields(function(*(fields[index] for index in chosen))), *others)
