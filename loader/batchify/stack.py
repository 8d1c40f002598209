"""The default collate."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from operator import attrgetter, countOf
from typing import Any

import numpy as np

from feedline.batchify import containers
from feedline.batchify.arrays import (
    LARGEST_EXACT_IN_FLOAT64,
    NUMBER_KINDS,
    Array,
    as_arrays,
    common_dtype,
    detached,
    dtype_of,
    is_special,
    ndim_of,
    stacked_subclass,
)
from feedline.batchify.base import WHOLE_SAMPLE, FieldBatchify, mismatch
from feedline.batchify.containers import Kind
from feedline.batchify.deferred_array import DeferredArray, finished, write_rows
from feedline.columns.deferred import Unfinished
from feedline.columns.kinds import as_array, map_columns
from feedline.columns.values import is_tensor, loaded_torch, must_stay_tensors, numpy_dtype
from feedline.errors import BatchError
from feedline.protocol import slots

_form_of = attrgetter("shape", "dtype")
_INT64 = np.iinfo(np.int64)
DEEPEST_FIELD = 32

# Scalar types that decide their dtype alone, unlike np.datetime64 with its units.
_SCALAR_DTYPES: dict[type, np.dtype[Any]] = {
    bool: np.dtype(np.bool_),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    **{np.dtype(code).type: np.dtype(code) for code in "?bhilqBHILQefdFD"},
}
_PLAIN_NUMERIC = frozenset({np.ndarray, *_SCALAR_DTYPES})


class Stack(FieldBatchify):
    """Stacks each field of the samples on a new first axis. `collate()` uses it by default.

    Tuples, mappings and dataclasses are records, and keep their type at any depth. Arrays, tensors
    and numbers become NumPy arrays, of a dtype wide enough for every value. Strings, None and other
    objects are gathered in a list. A field whose shapes differ is an error that names the field.

    Examples:
        >>> batchify.Stack()([{"x": [1, 2], "name": "a"}, {"x": [3, 4], "name": "b"}])
        {'x': array([[1, 2], [3, 4]]), 'name': ['a', 'b']}

    Notes:
        A list is one value, at any depth, so row `i` of the batch is sample `i`'s list. To get one
        array for each position, return a tuple.

        | The samples' lists hold | The batch is |
        |---|---|
        | Numbers in one shape, such as `[[1, 2], [3, 4]]` | An array with the batch axis first |
        | Numbers in shapes that differ between samples | An error. Use `Pad` |
        | Text, dicts, nulls, ragged lists, or only empty lists | A list of the samples' lists |

        Only a sample that is itself a list of unlike items, such as `[image, label]`, is a record.
        Arrays are unlike if their shapes or dtypes differ.

        Tensors of a dtype that NumPy lacks stay tensors. Masked arrays keep their masks. Other
        subclasses of arrays keep their type and their attributes, which must agree. Subclasses of
        tensors stack as in torch's `default_collate`.
    """

    def combine(self, values: Sequence[Any], field: str) -> Any:
        types = set(map(type, values))
        if types <= _PLAIN_NUMERIC:
            return _stack_numeric(values, types, field)
        if DeferredArray in types:
            if types <= {DeferredArray, np.ndarray} and len(set(map(_form_of, values))) == 1:
                shape, dtype = _form_of(values[0])
                return write_rows(values, slots.empty((len(values), *shape), dtype))
            return self.combine(list(map(finished, values)), field)
        if any(issubclass(cls, list) for cls in types):
            one = next(value for value in values if isinstance(value, list))
            if field != WHOLE_SAMPLE or not self._is_record(one):
                return _stack_lists(list(values), field)
        kind = containers.common_kind(values, types, field)
        if kind is Kind.NUMERIC:
            return _stack_numeric(values, types, field)
        if kind is Kind.OPAQUE:
            return list(values)
        first = values[0]
        fields = {
            key: self.combine(column, containers.subfield(field, first, key))
            for key, column in containers.split(values, types, kind, field).items()
        }
        return containers.rebuild(first, fields)

    def combine_column(self, column: Any, field: str) -> Any:
        if isinstance(column, dict | tuple):
            parts = column.items() if isinstance(column, dict) else enumerate(column)
            name = partial(containers.subfield, field, column)
            fields = {key: self.combine_column(part, name(key)) for key, part in parts}
            return containers.rebuild(column, fields)
        if (array := as_array(column)) is None:
            return super().combine_column(column, field)
        return array if isinstance(column, Unfinished) else detached(array)

    def _is_record(self, sample: list[Any]) -> bool:
        if _SCALAR_DTYPES.keys() >= set(map(type, sample)):  # spares a long row of tokens the rest
            return False
        return len({_sort_of(item) for item in sample if item is not None}) > 1


def stacked_if_alike(samples: list[Any]) -> Any:
    """The samples as columns, which may be made before it is known which of them share a batch.

    None unless the fields are numeric, and any choice of the samples stacks to the same dtypes and
    shapes.
    """
    fields = containers.by_leaf(samples, _if_alike, DEEPEST_FIELD)
    return None if fields is None else map_columns(_stacked_alike, fields)


def _stacked_alike(values: list[Any]) -> Any:
    return _stack_numeric(values, {type(values[0])}, WHOLE_SAMPLE)


def _if_alike(values: list[Any]) -> list[Any] | None:
    first, kind = values[0], type(values[0])
    if kind is np.ndarray:
        is_numeric = first.ndim and first.dtype.kind in NUMBER_KINDS
        is_alike = is_numeric and countOf(map(_form_of, values), _form_of(first)) == len(values)
    elif kind is int:
        is_alike = min(values) >= _INT64.min and max(values) <= _INT64.max
    else:
        is_alike = kind in _SCALAR_DTYPES
    return values if is_alike else None


def _sort_of(item: Any) -> Any:
    """What like items of a list have in common."""
    kind = containers.kind_of(item.__class__)
    shape = getattr(item, "shape", ())
    if kind is Kind.NUMERIC and shape:
        return tuple(shape), item.dtype
    return kind, isinstance(item, str), isinstance(item, bytes)


def _stack_lists(values: list[Any], field: str) -> Any:
    """Lists, among which may be arrays or tuples."""
    rows = [row if type(row) is list else _as_list(row) for row in values]
    shape, leaves = _rectangle(rows)
    if leaves and type(leaves[0]) not in _SCALAR_DTYPES:
        return _stack_numeric(leaves, set(map(type, leaves)), field).reshape(shape)
    if leaves:
        (flat,) = as_arrays([leaves], field)
        # As with single numbers, integers that a float would round are kept as objects.
        may_round = flat.dtype.kind == "f" and (np.abs(flat) >= LARGEST_EXACT_IN_FLOAT64).any()
        if may_round and int in map(type, leaves):
            flat = np.array(leaves, object)
        batch = slots.empty(shape, flat.dtype)
        batch[...] = flat.reshape(shape)
        return batch
    if not shape and all(_rectangle(row)[0] for row in rows):
        shapes, numbers = zip(*map(_rectangle, rows), strict=True)
        if any(numbers):
            raise mismatch(field, shapes, [f"has shape {shape}" for shape in shapes])
    return values


def _as_list(row: Any) -> Any:
    if type(row) is np.ndarray or is_tensor(row):
        return row.tolist()
    return list(row) if isinstance(row, tuple | list) else row


def _rectangle(value: Any) -> tuple[tuple[int, ...], list[Any]]:
    """The shape of nested lists, and their numbers or arrays. Nothing if ragged or not numeric."""
    shape, level, types = list[int](), [value], {type(value)}
    while types == {list} and len(lengths := set(map(len, level))) == 1:
        shape += lengths
        level = list(chain.from_iterable(level))
        types = set(map(type, level))
    if types <= _SCALAR_DTYPES.keys():
        return tuple(shape), level
    if all(map(_is_array_of_numbers, level)) and len(inner := {each.shape for each in level}) == 1:
        return (*shape, *inner.pop()), level
    return (), []


def _is_array_of_numbers(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray)
    return value.dtype.kind in NUMBER_KINDS if is_array else is_tensor(value)


def _stack_numeric(values: Sequence[Any], types: set[type], field: str) -> Any:
    if types == {np.ndarray}:
        return _stack_arrays(values, field)
    stacked = None
    if len(types) == 1 and type(values[0]) in _SCALAR_DTYPES:
        stacked = _stack_scalars(values, _SCALAR_DTYPES[type(values[0])])
    elif any(map(is_special, {type(value): value for value in values}.values())):
        _require_one_shape(values, field)
        return stacked_subclass(values, field, partial(_stack_plain, field=field))
    elif must_stay_tensors(values):
        _require_one_shape(values, field)
        return loaded_torch().stack(values).detach()
    elif len(types) == 1 and is_tensor(values[0]):
        stacked = _stack_tensors(values)
    return _stack_plain(values, field) if stacked is None else stacked


def _stack_plain(values: Sequence[Any], field: str) -> Array:
    return _stack_arrays(as_arrays(values, field), field)


def _stack_arrays(arrays: Sequence[Array], field: str) -> Array:
    count, shape = len(arrays), arrays[0].shape
    dtype = common_dtype(arrays, field)
    if not shape:
        if any(map(ndim_of, arrays)):
            raise _ragged(arrays, field)
        batch = slots.empty((count,), dtype)
        np.concatenate(arrays, axis=None, out=batch, casting="unsafe")
        return batch
    # Reading every shape would cost half as much as the copy, so only the first axis is checked
    # here, and concatenate checks the others.
    try:
        if len(set(map(len, arrays))) == 1:
            batch = slots.empty((count, *shape), dtype)
            rows = batch.reshape(count * shape[0], *shape[1:])
            np.concatenate(arrays, out=rows, casting="unsafe")
            return batch
    except (TypeError, ValueError):
        if all(array.shape == shape for array in arrays):
            raise
    raise _ragged(arrays, field)


def _stack_scalars(scalars: Sequence[Any], dtype: np.dtype[Any]) -> Array | None:
    """None if an int doesn't fit."""
    try:
        return np.fromiter(scalars, dtype, len(scalars))
    except OverflowError:
        return None


def _stack_tensors(values: Sequence[Any]) -> Array | None:
    """None for all but plain CPU tensors of one shape and dtype."""
    torch, first = loaded_torch(), values[0]
    dtype = numpy_dtype(first.dtype)
    if dtype is None or len(set(map(dtype_of, values))) > 1:
        return None
    try:
        if first.ndim == 0 and not any(map(ndim_of, values)):
            return _stack_scalars(list(map(torch.Tensor.item, values)), dtype)
        batch = slots.empty((len(values), *first.shape), dtype)
        torch.stack(values, out=torch.from_numpy(batch))
    except RuntimeError:
        return None
    return batch


def _require_one_shape(values: Sequence[Any], field: str) -> None:
    if len(set(map(np.shape, values))) > 1:
        raise _ragged(values, field)


def _ragged(values: Sequence[Any], field: str) -> BatchError:
    shapes = [tuple(np.shape(value)) for value in values]
    return mismatch(field, shapes, [f"has shape {shape}" for shape in shapes])
