"""Where the tokens of a flat, .npy or llm.c file lie, and their type."""

import io
import struct
from typing import Any, NamedTuple

import numpy as np

from feedline import decompression
from feedline.datasets import npy_format
from feedline.errors import DataError
from feedline.storage import files

# Room for either header.
_HEAD_BYTES = 4096
_LLMC_HEADER = 1024
# By magic number and version.
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
# Its other files, which hold models or evaluation records, also begin with a date.
_LLMC_MAGICS = range(20240101, 20300101)


class TokenFile(NamedTuple):
    path: str
    dtype: np.dtype[Any]
    start: int  # in bytes
    tokens: int

    @property
    def stop(self) -> int:
        return self.start + self.tokens * self.dtype.itemsize


def token_file(path: str, dtype: np.dtype[Any] | None) -> TokenFile:
    """It goes by the content, since some files named .npy are flat. `dtype` is for flat files."""
    shown, size = files.shown(path), files.size_of(path := files.pinned(path))
    if decompression.by_suffix(shown):
        raise DataError(f"{shown} is compressed, so it has no random access. Unpack it.")
    head = files.read(path, 0, min(size, _HEAD_BYTES))
    found = _npy(path, head) or _llmc(path, head)
    if found and found.stop != size:
        raise DataError(
            f"{shown} has {size:,} bytes, but the {found.tokens:,} tokens in its header need "
            f"{found.stop:,}. Copy or write it again."
        )
    if found:
        return found
    if dtype is None:
        raise DataError(
            f"{shown} has no header and no .idx beside it, so the type of its tokens can't be "
            'known. Pass the one it was written with, such as dtype="uint16", or put its Megatron '
            "index beside it."
        )
    if size % dtype.itemsize:
        raise DataError(
            f"{shown} has {size:,} bytes, which is no whole number of {dtype} tokens. Check "
            "dtype=, or copy the file again."
        )
    return TokenFile(path, dtype, 0, size // dtype.itemsize)


def _npy(path: str, head: bytes) -> TokenFile | None:
    shown, file = files.shown(path), io.BytesIO(head)
    if not head.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    try:
        shape, _, dtype = npy_format.read_header(file)
    except npy_format.HEADER_ERRORS as error:
        raise DataError(f"{shown} has a damaged header ({error}). Copy it again.") from error
    if len(shape) != 1 or dtype.kind not in "iu":
        raise DataError(
            f"{shown} holds {dtype} of shape {shape}, not a 1-D array of integers. Save it as one, "
            "or read its rows with datasets.Npy."
        )
    return TokenFile(path, dtype, file.tell(), shape[0])


def _llmc(path: str, head: bytes) -> TokenFile | None:
    if len(head) < 12:
        return None
    magic, version, count = struct.unpack_from("<3i", head)
    if dtype := _LLMC_TYPES.get((magic, version)):
        return TokenFile(path, np.dtype(dtype), _LLMC_HEADER, count)
    # A flat file may begin with any number, but hardly goes on with so many zeros.
    if magic in _LLMC_MAGICS and head[128:_LLMC_HEADER] == bytes(_LLMC_HEADER - 128):
        raise DataError(
            f"{files.shown(path)} has llm.c's magic number {magic} and version {version}, which "
            "are not those of a token file. Leave it out, or copy it again."
        )
    return None
