"""IDX and .npy files, which hold one array and are read row by row.

An IDX file has two zero bytes, a type code, the number of axes, each axis's size as a uint32, and
then the elements in row-major order. All of it is big-endian.
"""

import gzip
import io
import math
import os
import struct
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.datasets.printing import PrintsFiles
from feedline.errors import ArgumentError, DataError
from feedline.graph.random_keys import Indices
from feedline.ops.sources import Source, _Arrays, source_node
from feedline.storage import compression, files

# NumPy parses a header as Python, and lets these through if it is damaged.
NPY_HEADER_ERRORS = ValueError, TypeError, SyntaxError, TokenError, OverflowError, RecursionError
# More than the longest header that NumPy takes.
_NPY_HEAD_BYTES = 1 << 16

_TYPE_NAMES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_DTYPES = {code: np.dtype(name) for code, name in _TYPE_NAMES.items()}
_TYPE_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_GZIP_MAGIC = b"\x1f\x8b"
# No deflate stream grows by more than this factor when it is unpacked.
_GZIP_MOST_GROWTH = 1032
LARGEST_UNPACKED = 2 << 30
_CHUNK_BYTES = 1 << 20
_FETCH_AGAIN = "Download or copy the file again."


def read_idx(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The array in an IDX file, plain or gzipped whatever its name, in native byte order."""
    whole, path = os.fspath(path), files.shown(os.fspath(path))
    size = files.size_of(whole)
    with files.reading(whole) as file:
        if not cast(io.BufferedReader, file).peek(2).startswith(_GZIP_MAGIC):
            return _read_array(file, path, size, is_gzip=False)
        try:
            unpacked = compression.decompressed(file, ".gz")
            return _read_array(unpacked, path, size * _GZIP_MOST_GROWTH, is_gzip=True)
        except compression.DamagedStream as error:
            kind = "truncated" if error.reason == compression.ENDS_EARLY else "damaged"
            problem = f"is a {kind} gzip file ({error.reason})"
            raise DataError(f"{path} {problem}. {_FETCH_AGAIN}") from error


def write_idx(path: str | os.PathLike[str], array: ArrayLike) -> None:
    """Write an IDX file, gzipped if its name ends in .gz. Equal arrays give equal files."""
    path, array = Path(path), np.asarray(array)
    code = _TYPE_CODES.get(array.dtype.newbyteorder(">"))
    if code is None:
        names = ", ".join(dtype.name for dtype in _DTYPES.values())
        raise ArgumentError(
            f"write_idx: IDX can't hold {array.dtype}. Convert the array to one of {names}."
        )
    if max(array.shape, default=0) >= 1 << 32:
        raise ArgumentError(
            f"write_idx: the shape {array.shape} has an axis too long for IDX. Split the array."
        )
    header = struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
    content = header + array.astype(_DTYPES[code], copy=False).tobytes()
    path.write_bytes(gzip.compress(content, 6, mtime=0) if path.suffix == ".gz" else content)


def _read_array(stream: BinaryIO, path: str, most_bytes: int, is_gzip: bool) -> NDArray[Any]:
    dtype, shape = _read_idx_header(stream, path)
    size = math.prod(shape) * dtype.itemsize
    promise = f"its header promises {size:,} bytes of {dtype.name} in the shape {shape}"
    if size > most_bytes:
        raise DataError(f"{path} is truncated: {promise}, more than it can hold. {_FETCH_AGAIN}")
    if size > LARGEST_UNPACKED and is_gzip:
        raise DataError(f"{path} is over the limit of 2 GiB for gzip: {promise}. Unpack it.")
    # Memory grows with what the file really holds, not with what its header claims.
    content = bytearray()
    while len(content) < size and (chunk := stream.read(min(_CHUNK_BYTES, size - len(content)))):
        content += chunk
    if len(content) < size:
        raise DataError(
            f"{path} is truncated: {promise}, but only {len(content):,} follow. {_FETCH_AGAIN}"
        )
    # Reading past the end is also what makes gzip verify its checksum.
    if stream.read(1):
        raise DataError(f"{path} is too long: {promise}, but more follow. {_FETCH_AGAIN}")
    try:
        array = np.frombuffer(content, dtype).reshape(shape)
    except ValueError as error:
        raise DataError(f"{path} has an impossible shape ({error}). {_FETCH_AGAIN}") from error
    return array.astype(dtype.newbyteorder("="), copy=False)


def _read_idx_header(stream: BinaryIO, path: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    def read(size: int) -> bytes:
        content = stream.read(size)
        if len(content) < size:
            raise DataError(f"{path} is truncated: it ends within its header. {_FETCH_AGAIN}")
        return content

    magic = read(4)
    zeros, code, rank = struct.unpack(">HBB", magic)
    if zeros or code not in _DTYPES:
        raise DataError(
            f"{path} is not an IDX file: it starts with {magic!r}, not with an IDX magic number. "
            f"{_FETCH_AGAIN}"
        )
    return _DTYPES[code], struct.unpack(f">{rank}I", read(4 * rank))


class IDX(PrintsFiles):
    """The rows of an IDX file, which is MNIST's format, with random access.

    The file is read into memory, which workers share. It may be gzipped, and then unpack to 2 GiB.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("labels.idx").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 3, 7, 8, 9]))
        >>> [int(label) for label in datasets.IDX("labels.idx")]
        [7, 8, 9]
    """

    def __init__(self, path: files.Path, *, storage_options: files.StorageOptions = None) -> None:
        path = files.located("IDX", path, storage_options)
        super().__init__(_rows(path, read_idx(path)))


class Npy(PrintsFiles):
    """The rows of a `.npy` file, with random access.

    A local file is mapped into memory, and a remote one is downloaded.

    Examples:
        >>> np.save("rows.npy", np.arange(6).reshape(3, 2))
        >>> datasets.Npy("rows.npy")[1]
        array([2, 3])
    """

    def __init__(self, path: files.Path, *, storage_options: files.StorageOptions = None) -> None:
        path = files.located("Npy", path, storage_options)
        try:
            array = _downloaded(path) if files.is_url(path) else _mapped(path)
        except (OSError, *NPY_HEADER_ERRORS) as error:
            raise DataError(
                f"{files.shown(path)} can't be read as one array: {error}. It must be a whole file "
                "from numpy.save, with no Python objects in it."
            ) from error
        super().__init__(_rows(path, array))


def read_npy_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype. The data follows in `file`."""
    formats = np.lib.format
    is_first = formats.read_magic(file) == (1, 0)
    return (formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0)(file)


def _mapped(path: str) -> Any:
    with open(path, "rb") as file:  # NumPy would allocate whatever length the header claims
        read_npy_header(io.BytesIO(file.read(_NPY_HEAD_BYTES)))
    return np.lib.format.open_memmap(path, "r")


def _downloaded(url: str) -> Any:
    file = io.BytesIO(content := files.read(url))
    shape, is_fortran, dtype = read_npy_header(file)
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
