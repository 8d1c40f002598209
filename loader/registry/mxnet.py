"""Batchify functions and data sets under the names and arguments of MXNet's C++ registry.

`use_shared_mem` has no effect: a loader decides by itself which batches go through shared memory.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from feedline import arguments, batchify
from feedline.datasets.any_data import source
from feedline.errors import ArgumentError
from feedline.pipes.pipe import Pipe

_DTYPES_BY_FLAG = "float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"


class _StackFields(batchify.Stack):
    """To MXNet a sample is a list of fields, however alike they are."""

    builtin = True

    def _is_record(self, sample: list[Any]) -> bool:
        return True


class _PadEveryAxis(batchify.Pad):
    """MXNet rounds every axis."""

    builtin = _may_round_every_axis = True


def StackBatchify(use_shared_mem: bool = False) -> batchify.Stack:
    """Stack, under MXNet's C++ name."""
    return _StackFields()


def PadBatchify(
    pad_val: float = 0, dtype: int = -1, round_to: int = -1, use_shared_mem: bool = False
) -> batchify.Pad:
    """Pad, with MXNet's type flag as `dtype`, and -1 for what isn't set."""
    dtypes = {-1: None, **dict(enumerate(_DTYPES_BY_FLAG))}
    arguments.choice("PadBatchify: dtype", dtype, list(dtypes))
    return _PadEveryAxis(pad_val, dtypes[dtype], None if round_to == -1 else round_to)


def GroupBatchify(functions: Sequence[Callable[[Any], Any]]) -> batchify.Group:
    """Batches each field with its own function."""
    return batchify.Group(functions)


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
