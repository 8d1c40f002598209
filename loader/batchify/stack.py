"""The default collate."""

import time
import warnings
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, countOf, itemgetter
from typing import Any, Literal, get_args

import numpy as np

from feedline import arguments
from feedline.batchify import containers, tensors
from feedline.batchify.arrays import (
    LARGEST_EXACT_IN_FLOAT64,
    NUMBER_KINDS,
    Array,
    as_arrays,
    common_dtype,
    dtype_of,
    ndim_of,
)
from feedline.batchify.base import WHOLE_SAMPLE, FieldBatchify
from feedline.batchify.containers import Kind
from feedline.batchify.deferred_images import DeferredImage, DeferredPixels, finished
from feedline.batchify.mismatch import mismatch
from feedline.errors import BatchError, FeedlineWarning
from feedline.protocol import slots
from feedline.protocol.value_list import ValueList

Lists = Literal["rows", "fields"]

_LISTS = frozenset({list, ValueList})
_form_of = attrgetter("shape", "dtype")
_INT64 = np.iinfo(np.int64)

# Scalar types that decide their dtype alone, unlike np.datetime64 with its units.
_SCALAR_DTYPES: dict[type, np.dtype[Any]] = {
    bool: np.dtype(np.bool_),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    **{np.dtype(code).type: np.dtype(code) for code in "?bhilqBHILQefdFD"},
}


class Stack(FieldBatchify):
    """Stacks each field of the samples on a new first axis.

    Tuples, lists, mappings and dataclasses keep their type, at any depth. Arrays, tensors and
    numbers become NumPy arrays, of a dtype wide enough for every value; only tensors of a dtype
    that NumPy lacks stay tensors. Strings, None and other objects are gathered in a list.

    `lists` says what a list of plain numbers is. As "rows" it is an array, so that two samples
    of three numbers give the shape (2, 3). As "fields" it gives three arrays of two, as in torch.
    Left unsaid it is "fields", with a warning where such a list lies inside a sample.

    A list that was read from a file is a row, unless `lists` is "fields". It stacks as an array
    if it is a rectangle of numbers; other such lists are gathered in a list.
    """

    # For subclasses that don't call `__init__`.
    _lists: Lists | None = None
    _has_warned = False

    def __init__(self, lists: Lists | None = None) -> None:
        self._lists = arguments.choice("Stack: lists", lists, (None, *get_args(Lists)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({f'lists={self._lists!r}' if self._lists else ''})"

    def combine(self, values: Sequence[Any], field: str) -> Any:
        types = set(map(type, values))
        if types == {DeferredImage}:
            return _stack_images(values, field)
        if DeferredPixels in types:
            if types <= {DeferredPixels, np.ndarray} and len(set(map(_form_of, values))) == 1:
                return _stack_pixels(values)
            return self.combine(list(map(finished, values)), field)
        if ValueList in types and self._lists != "fields":
            return _stack_values(values, field, self._lists == "rows")
        kind = containers.common_kind(values, types, field)
        if kind is Kind.NUMERIC:
            return _stack_numeric(values, types, field)
        if kind is Kind.OPAQUE:
            return list(values)
        first = values[0]
        # If any sample is a list, all count as rows. Otherwise one tuple would transpose the batch.
        if self._lists == "rows" and list in types:
            lists = [list(value) if type(value) is tuple else value for value in values]
            if all(map(_is_number_list, lists)):
                return _stack_arrays(_as_rows(lists, field), field)
        if type(first) is list and self._lists is None and not self._has_warned:
            self._warn_of_numbers(values, field)
        fields = {
            key: self.combine(column, containers.subfield(field, first, key))
            for key, column in containers.split(values, types, kind, field).items()
        }
        return containers.rebuild(first, fields)

    def _warn_of_numbers(self, lists: Sequence[Any], field: str) -> None:
        # A sample that is itself a list is as likely to be a record, such as [x, y].
        if field != WHOLE_SAMPLE and lists[0] and _is_number_list(lists[0]):
            self._has_warned = True
            warnings.warn(
                f"collate: {field} is a list of numbers, so it becomes one array for each position "
                "in the list, as in torch. For one row a sample, use "
                'collate(batchify.Stack(lists="rows")); to keep this, pass lists="fields".',
                FeedlineWarning,
                stacklevel=1,
            )


def alike_fields(samples: list[Any]) -> Any:
    """The tuples and dicts of one sample, with a list of all samples' values as each leaf.

    None unless the leaves are numeric, and any choice of the samples stacks to the same dtypes and
    shapes. Then they can be stacked before it is known which of them share a batch.
    """
    first, kind = samples[0], type(samples[0])
    if countOf(map(type, samples), kind) < len(samples):
        return None
    if kind is np.ndarray:
        is_numeric = first.ndim and first.dtype.kind in NUMBER_KINDS
        is_alike = is_numeric and countOf(map(_form_of, samples), _form_of(first)) == len(samples)
        return samples if is_alike else None
    if kind in _SCALAR_DTYPES:
        fits = kind is not int or (min(samples) >= _INT64.min and max(samples) <= _INT64.max)
        return samples if fits else None
    if kind not in (tuple, dict) or len(set(map(len if kind is tuple else tuple, samples))) > 1:
        return None
    keys = range(len(first)) if kind is tuple else first
    fields = {key: alike_fields(list(map(itemgetter(key), samples))) for key in keys}
    if not fields or None in fields.values():
        return None
    return tuple(fields.values()) if kind is tuple else fields


def _is_number_list(value: Any) -> bool:
    """Whether it is a list of numbers, or of such lists."""
    if type(value) not in _LISTS:
        return False
    return _SCALAR_DTYPES.keys() >= set(map(type, value)) or all(map(_is_number_list, value))


def _stack_values(values: Sequence[Any], field: str, stacks_empty: bool) -> Any:
    """Lists from a file, among which a map may have put arrays or tuples."""
    rows = [
        row.tolist() if type(row) is np.ndarray else list(row) if type(row) is tuple else row
        for row in values
    ]
    shape, numbers = _rectangle(rows)
    if numbers and type(numbers[0]) is np.ndarray:
        return _stack_arrays(numbers, field).reshape(shape)
    if shape and (numbers or stacks_empty):
        (flat,) = _as_rows([numbers], field)
        batch = slots.empty(shape, flat.dtype)
        batch[...] = flat.reshape(shape)
        return batch
    if not shape and all(_rectangle(row)[0] for row in rows):
        rectangles = list(map(_rectangle, rows))
        if any(numbers for _, numbers in rectangles):
            shapes = [shape for shape, _ in rectangles]
            raise mismatch(field, shapes, [f"has shape {shape}" for shape in shapes])
    return list(values)


def _rectangle(value: Any) -> tuple[tuple[int, ...], list[Any]]:
    """The shape of nested lists, and their numbers or arrays. Nothing if ragged or not numeric."""
    shape, level, types = list[int](), [value], {type(value)}
    while level and types <= _LISTS and len(lengths := set(map(len, level))) == 1:
        shape += lengths
        level = list(chain.from_iterable(level))
        types = set(map(type, level))
    if types == {np.ndarray} and all(array.dtype.kind in NUMBER_KINDS for array in level):
        inner = {array.shape for array in level}
        return ((*shape, *inner.pop()), level) if len(inner) == 1 else ((), [])
    return (tuple(shape), level) if types <= _SCALAR_DTYPES.keys() else ((), [])


def _as_rows(lists: Sequence[Any], field: str) -> list[Array]:
    """As with single numbers, integers that a float would round are kept as objects."""
    rows = list(as_arrays(lists, field))
    for number, row in enumerate(rows):
        may_round = row.dtype.kind == "f" and (np.abs(row) >= LARGEST_EXACT_IN_FLOAT64).any()
        if may_round and int in map(type, (exact := np.array(lists[number], object)).flat):
            rows[number] = exact
    return rows


def _stack_numeric(values: Sequence[Any], types: set[type], field: str) -> Any:
    if types == {np.ndarray}:
        return _stack_arrays(values, field)
    stacked = None
    if len(types) == 1 and type(values[0]) in _SCALAR_DTYPES:
        stacked = _stack_scalars(values, _SCALAR_DTYPES[type(values[0])])
    elif tensors.must_stay_tensors(values):
        stacked = _stack_as_tensor(values, field)
    elif len(types) == 1 and tensors.is_tensor(values[0]):
        stacked = _stack_tensors(values)
    return _stack_arrays(as_arrays(values, field), field) if stacked is None else stacked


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


def _stack_images(images: Sequence[DeferredImage], field: str) -> Array:
    if any(image.shape != images[0].shape for image in images):
        raise _ragged(images, field)
    batch = slots.empty((len(images), *images[0].shape), np.float32)
    seconds = 0.0
    for image, row in zip(images, batch, strict=True):
        pixels, began = finished(image.source), time.perf_counter()
        image.written_to(row, pixels)
        seconds += time.perf_counter() - began
    images[0].book(seconds)
    return batch


def _stack_pixels(images: Sequence[Array | DeferredPixels]) -> Array:
    batch = slots.empty((len(images), *images[0].shape), DeferredPixels.dtype)
    for image, row in zip(images, batch, strict=True):
        if isinstance(image, DeferredPixels):
            image.written_to(row)
        else:
            row[...] = image
    return batch


def _stack_scalars(scalars: Sequence[Any], dtype: np.dtype[Any]) -> Array | None:
    """None if an int doesn't fit."""
    batch = slots.empty((len(scalars),), dtype)
    try:
        batch[:] = scalars
    except OverflowError:
        return None
    return batch


def _stack_tensors(values: Sequence[Any]) -> Array | None:
    """None for all but plain CPU tensors of one shape and dtype."""
    torch, first = tensors.loaded_torch(), values[0]
    dtype = tensors.numpy_dtype(first.dtype)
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


def _stack_as_tensor(values: Sequence[Any], field: str) -> Any:
    if any(value.shape != values[0].shape for value in values):
        raise _ragged(values, field)
    return tensors.loaded_torch().stack(values).detach()


def _ragged(values: Sequence[Any], field: str) -> BatchError:
    shapes = [tuple(value.shape) for value in values]
    return mismatch(field, shapes, [f"has shape {shape}" for shape in shapes])
