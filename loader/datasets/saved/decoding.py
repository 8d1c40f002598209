"""Rows of saved files as columns. Each field is gathered from all files with a few array calls."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np

from feedline import lazy
from feedline.columns.kinds import Array, Objects, Ragged, Scalars, offsets_of, unstack
from feedline.datasets.saved.buffers import OpenFiles
from feedline.datasets.saved.layout import Buffer
from feedline.datasets.saved.structure import (
    PYTHON_DTYPES,
    STORAGE,
    TORCH_STORAGE,
    Structure,
    children,
)
from feedline.example import Example
from feedline.graph.random_keys import Indices


def _number_dtype(structure: Structure) -> str:
    """Empty unless the field is a single number."""
    kind = structure["type"]
    return structure["dtype"] if kind == "number" else PYTHON_DTYPES.get(kind, "")


def _number_column(structure: Structure, numbers: Array) -> Array | Scalars:
    return numbers if structure["type"] == "number" else Scalars(numbers)


class Selection:
    """Some values of one field: each of `rows`, in the file whose number is beside it."""

    def __init__(self, files: OpenFiles, field: Buffer, numbers: Indices, rows: Indices) -> None:
        self._files, self._field, self.numbers, self._rows = files, field, numbers, rows

    def columns(self, structure: Structure) -> Any:
        if not len(self._rows) or structure["type"] == "none":
            return Objects([None] * len(self._rows))
        valid = (*self._field, "valid")
        if valid not in self._files.in_use:
            return self._present(structure)
        sizes = self._files.sizes(valid, self.numbers)
        if not sizes.any():
            return self._present(structure)
        is_present = sizes == 0
        is_present[sizes > 0] = self._where(sizes > 0)._bits("valid")
        if is_present.all():
            return self._present(structure)
        values = iter(unstack(self._where(is_present).columns(structure)))
        return Objects([next(values) if each else None for each in is_present.tolist()])

    def _where(self, mask: Array) -> "Selection":
        return Selection(self._files, self._field, self.numbers[mask], self._rows[mask])

    def _child(self, key: Any) -> "Selection":
        return Selection(self._files, (*self._field, key), self.numbers, self._rows)

    def _runs(self, buffer: str, dtype: Any, starts: Indices, counts: Indices | int) -> Array:
        return self._files.runs((*self._field, buffer), dtype, self.numbers, starts, counts)

    def _bits(self, buffer: str) -> Array:
        octets = self._runs(buffer, np.uint8, self._rows >> 3, 1)
        return np.asarray((octets >> (self._rows & 7)) & 1, bool)

    def _extents(self) -> tuple[Indices, Indices]:
        """Where each row's items start, and how many it has."""
        starts, stops = self._runs("offsets", np.int64, self._rows, 2).reshape(-1, 2).T
        return starts, stops - starts

    def _ragged(self, dtype: Any, storage: Any) -> Ragged:
        starts, counts = self._extents()
        values = self._runs("values", storage, starts, counts).view(dtype)
        parts = values.itemsize // np.dtype(storage).itemsize
        return Ragged._of(values, offsets_of(counts) // parts)

    def _present(self, structure: Structure) -> Any:
        kind = structure["type"]
        if "fields" in structure:
            fields = self._fields(structure)
            if not fields:
                return Objects([{} if kind == "dict" else () for _ in self._rows])
            if kind == "dict":
                return fields
            return tuple(fields.values()) if kind == "tuple" else Example(*fields.values())
        if kind == "list":
            return self._lists(structure["item"])
        if kind in ("str", "bytes"):
            ragged = self._ragged(np.uint8, np.uint8)
            data = ragged.values.tobytes()
            pieces = [data[start:stop] for start, stop in pairwise(ragged.offsets.tolist())]
            return Objects(list(map(bytes.decode, pieces)) if kind == "str" else pieces)
        if kind == "array":
            return self._arrays(structure["dtype"], structure["ndim"])
        if kind == "tensor":
            return self._tensors(structure["dtype"], structure["ndim"])
        dtype = _number_dtype(structure)
        is_bool = dtype == "bool"
        numbers = self._bits("values") if is_bool else self._runs("values", dtype, self._rows, 1)
        return _number_column(structure, numbers)

    def _fields(self, structure: Structure) -> dict[Any, Any]:
        """Numbers of one dtype are gathered together, since a wide element has many."""
        structures, fields = dict(children(structure)), dict[Any, Any]()
        by_dtype = defaultdict[str, list[Any]](list)
        for key, child in structures.items():
            dtype = _number_dtype(child)
            if dtype not in ("", "bool") and (*self._field, key, "valid") not in self._files.in_use:
                fields[key] = None  # which keeps its place
                by_dtype[dtype].append(key)
            else:
                fields[key] = self._child(key).columns(child)
        for dtype, keys in by_dtype.items():
            buffers = [(*self._field, key, "values") for key in keys]
            found = self._files.items(buffers, dtype, self.numbers, self._rows)
            for key, numbers in zip(keys, found, strict=True):
                # A copy, or a field that is kept would keep the others in memory.
                fields[key] = _number_column(structures[key], numbers.copy())
        return fields

    def items(self) -> tuple["Selection", Indices]:
        """For lists that aren't None: all of their items, and each list's length."""
        starts, counts = self._extents()
        if counts.min() < 0 or counts.max() > self._files.most_items:
            raise ValueError("a list's length is damaged")
        offsets = offsets_of(counts)
        rows = np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
        numbers = self.numbers.repeat(counts)
        return Selection(self._files, (*self._field, None), numbers, rows), counts

    def _lists(self, item: Structure) -> Objects:
        inner, counts = self.items()
        items, bounds = unstack(inner.columns(item)), pairwise(offsets_of(counts).tolist())
        return Objects([items[start:stop] for start, stop in bounds])

    def _arrays(self, dtype: str, ndim: int) -> Any:
        if ndim == 1:
            return self._ragged(dtype, STORAGE[dtype])
        data = self._child("data")._ragged(dtype, STORAGE[dtype])
        shapes = self._child("shape")._ragged(np.int64, np.int64).values.reshape(len(data), ndim)
        if ndim and (shapes == shapes[0]).all():
            return data.values.reshape(len(data), *shapes[0])
        return Objects(list(map(np.reshape, data, shapes.tolist())))

    def _tensors(self, dtype: str, ndim: int) -> Objects:
        torch = lazy.require("torch", "torch")
        arrays = self._arrays(TORCH_STORAGE.get(dtype, dtype), ndim)
        return Objects([torch.from_numpy(each).view(getattr(torch, dtype)) for each in arrays])
