"""Files that hold one array, read row by row."""

import io
import math
from typing import Any

import numpy as np

from feedline.datasets import npy_format
from feedline.datasets.idx_format import read_idx
from feedline.errors import DataError
from feedline.graph.random_keys import Indices
from feedline.ops.sources import Source, _Arrays, source_node
from feedline.pipes.pipe import Pipe
from feedline.storage import files


class IDX(Pipe):
    """The rows of an IDX file, plain or gzipped. It is read into memory, which workers share."""

    def __init__(self, path: files.Path, *, storage_options: files.StorageOptions = None) -> None:
        path = files.located("IDX", files.labelled("IDX", path, storage_options))
        super().__init__(_rows(path, read_idx(path)))


class Npy(Pipe):
    """The rows of a .npy file. A local one is mapped into memory, and a remote one downloaded."""

    def __init__(self, path: files.Path, *, storage_options: files.StorageOptions = None) -> None:
        path = files.located("Npy", files.labelled("Npy", path, storage_options))
        try:
            array = _downloaded(path) if files.is_url(path) else npy_format.mapped(path)
        except (OSError, *npy_format.HEADER_ERRORS) as error:
            raise DataError(
                f"{files.shown(path)} can't be read as one array: {error}. It must be a whole file "
                "from numpy.save, with no Python objects in it."
            ) from error
        super().__init__(_rows(path, array))


def _downloaded(url: str) -> Any:
    file = io.BytesIO(content := files.read(url))
    shape, is_fortran, dtype = npy_format.read_header(file)
    # Unlike `numpy.load`, this doesn't allocate whatever size a damaged header claims.
    flat = np.frombuffer(content, dtype, math.prod(shape), file.tell())
    return flat.reshape(shape, order="F" if is_fortran else "C")


class _MappedArray(_Arrays):
    def __init__(self, array: Any, path: str) -> None:
        super().__init__(array, len(array))
        self._path = path

    def _read_stacked(self, index: Indices) -> Any:
        files.check_mapped(self._path)
        return super()._read_stacked(index)


def _rows(path: str, array: Any) -> Source:
    if not array.ndim:
        raise DataError(f"{files.shown(path)} holds one value, not rows. Save an array.")
    is_mapped = isinstance(array, np.memmap) and array.dtype.kind in "biufc"
    node = Source(_MappedArray(array, files.pinned(path))) if is_mapped else source_node(array)
    node.path = files.shown(path)
    return node
