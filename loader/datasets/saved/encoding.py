"""Columns as Arrow arrays of their own memory, laid out as their structure says.

They are made from buffers, since `pyarrow.array` imports pandas, which takes half a second.
"""

import math
from itertools import chain
from typing import Any

import numpy as np

from feedline.columns.kinds import Array, Objects, Ragged, Scalars, offsets_of
from feedline.columns.values import loaded_torch
from feedline.datasets.saved.structure import (
    PYTHON_DTYPES,
    STORAGE,
    TORCH_STORAGE,
    Field,
    Misfit,
    Structure,
    children,
)
from feedline.datasets.tables.arrow_rows import arrow, bitmap


def encoded(structure: Structure, columns: Any, field: Field = ()) -> Any:
    """The columns must fit the structure, and it mustn't be an empty dict or tuple of them."""
    pa, kind = arrow(), structure["type"]
    if isinstance(columns, np.ndarray) and columns.dtype.hasobject:
        columns = Objects(list(columns))
    if kind == "none":
        return pa.nulls(len(columns))
    if isinstance(columns, Objects) and type(None) in map(type, columns.items):
        is_none = np.array([value is None for value in columns])
        present = Objects([value for value in columns if value is not None])
        places = plain(np.cumsum(~is_none) - 1, ~is_none)
        return encoded(structure, present, field).take(places)
    if "fields" in structure:
        return _struct(structure, columns, field)
    if kind == "list":
        items = Objects(list(chain.from_iterable(columns)))
        return lists(list(map(len, columns)), encoded(structure["item"], items, (*field, None)))
    if kind in ("array", "tensor"):
        return _arrays(structure, columns)
    if kind in ("str", "bytes"):
        try:
            pieces = list(map(str.encode, columns.items)) if kind == "str" else columns.items
        except UnicodeError:
            remedy = 'Replace it, as text.encode(errors="replace").decode() does'
            raise Misfit(field, "has a lone surrogate, which UTF-8 lacks", remedy) from None
        offsets = offsets_of(np.fromiter(map(len, pieces), np.int64, len(pieces)))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(pieces))]
        stored = pa.large_string() if kind == "str" else pa.large_binary()
        return pa.Array.from_buffers(stored, len(pieces), buffers)
    return _numbers(structure, columns, field)


def _struct(structure: Structure, columns: Any, field: Field) -> Any:
    arrays = {}
    for key, child in children(structure):
        is_listed = isinstance(columns, Objects)
        column = Objects([value[key] for value in columns]) if is_listed else columns[key]
        arrays[str(key)] = encoded(child, column, (*field, key))
    if not arrays:
        return arrow().Array.from_buffers(arrow().struct([]), len(columns), [None], children=[])
    return arrow().StructArray.from_arrays(list(arrays.values()), list(arrays))


def plain(numbers: Array, is_valid: Array | None = None) -> Any:
    """An Arrow array that may keep the memory of these numbers, which have one axis."""
    pa = arrow()
    validity = None if is_valid is None else bitmap(is_valid)
    is_bool = numbers.dtype.kind == "b"
    data = bitmap(numbers) if is_bool else pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [validity, data])


def lists(lengths: Any, items: Any) -> Any:
    offsets = plain(offsets_of(np.asarray(lengths, np.int64)))
    return arrow().LargeListArray.from_arrays(offsets, items)


def _numbers(structure: Structure, column: Any, field: Field) -> Any:
    dtype = structure.get("dtype") or PYTHON_DTYPES[structure["type"]]
    if isinstance(column, Scalars):
        # Going through Python's numbers shows one that doesn't fit.
        column = column.array if column.array.dtype == dtype else Objects(list(column))
    try:
        numbers = np.array(column.items if isinstance(column, Objects) else column, dtype)
    except OverflowError:
        remedy = "Convert it to a str or a numpy.uint64"
        raise Misfit(field, "is an int that 64 bits with a sign can't hold", remedy) from None
    if numbers.dtype.kind == "c":
        parts = numbers.view(STORAGE[dtype])
        return arrow().FixedSizeListArray.from_arrays(plain(parts), 2)
    return plain(numbers)


def _arrays(structure: Structure, column: Any) -> Any:
    ndim, storage = structure["ndim"], np.dtype(STORAGE[structure["dtype"]])
    shapes = np.empty((len(column), ndim), np.int64)
    if isinstance(column, Ragged):
        shapes[:, 0], shapes[:, 1:] = column.lengths, column.values.shape[1:]
        flat = column.values.flatten()
    elif isinstance(column, np.ndarray):
        shapes[:], flat = column.shape[1:], column.flatten()
    elif len(column):
        arrays = list(map(_bits_of, column)) if structure["type"] == "tensor" else column.items
        shapes[:] = [array.shape for array in arrays]
        flat = np.concatenate([array.ravel() for array in arrays])
    else:
        flat = np.empty(0, storage)
    parts = math.ceil(flat.itemsize / storage.itemsize)
    data = lists(shapes.prod(axis=1) * parts, plain(flat.view(storage)))
    if ndim == 1:
        return data
    shape = lists(np.full(len(shapes), ndim), plain(shapes.ravel()))
    return arrow().StructArray.from_arrays([data, shape], ["data", "shape"])


def _bits_of(tensor: Any) -> Array:
    if storage := TORCH_STORAGE.get(str(tensor.dtype).removeprefix("torch.")):
        tensor = tensor.detach().view(getattr(loaded_torch(), storage))
    array: Array = tensor.numpy(force=True)
    return array
