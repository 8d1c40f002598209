"""Rows of saved files as columns. Each field is gathered from all files with a few array calls."""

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


class Selection:
    """Some values of one field: each of `rows`, in the file whose number is beside it."""

    def __init__(self, files: OpenFiles, field: Buffer, numbers: Indices, rows: Indices) -> None:
        self._files, self._field, self._numbers, self._rows = files, field, numbers, rows

    def columns(self, structure: Structure) -> Any:
        if not len(self._rows) or structure["type"] == "none":
            return Objects([None] * len(self._rows))
        sizes = self._files.sizes((*self._field, "valid"), self._numbers)
        if not sizes.any():
            return self._present(structure)
        is_present = sizes == 0
        is_present[sizes > 0] = self._where(sizes > 0)._bits("valid")
        if is_present.all():
            return self._present(structure)
        values = iter(unstack(self._where(is_present).columns(structure)))
        return Objects([next(values) if each else None for each in is_present.tolist()])

    def _where(self, mask: Array) -> "Selection":
        return Selection(self._files, self._field, self._numbers[mask], self._rows[mask])

    def _child(self, key: Any) -> "Selection":
        return Selection(self._files, (*self._field, key), self._numbers, self._rows)

    def _runs(self, buffer: str, dtype: Any, starts: Indices, counts: Indices | int) -> Array:
        return self._files.runs((*self._field, buffer), dtype, self._numbers, starts, counts)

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
            fields = {key: self._child(key).columns(child) for key, child in children(structure)}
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
        dtype = structure.get("dtype") or PYTHON_DTYPES[kind]
        is_bool = dtype == "bool"
        numbers = self._bits("values") if is_bool else self._runs("values", dtype, self._rows, 1)
        return numbers if kind == "number" else Scalars(numbers)

    def _lists(self, item: Structure) -> Objects:
        starts, counts = self._extents()
        if counts.min() < 0 or counts.max() > self._files.most_items:
            raise ValueError("a list's length is damaged")
        offsets = offsets_of(counts)
        rows = np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
        inner = Selection(self._files, (*self._field, None), self._numbers.repeat(counts), rows)
        items = unstack(inner.columns(item))
        return Objects([items[start:stop] for start, stop in pairwise(offsets.tolist())])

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
