"""Where the tokens of a flat, .npy, llm.c or Megatron file lie, and their type.

After its header, Megatron's index has each sequence's length in tokens, each sequence's first byte,
and the number of the sequence at each boundary between documents. Only the needed parts are read.
"""

import io
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.datasets.arrays.array_files import NPY_HEADER_ERRORS, read_npy_header
from feedline.errors import DataError
from feedline.storage import compression, files
from feedline.storage.files import Range, read_exactly

# Room for either header.
_HEAD_BYTES = 4096
_LLMC_HEADER = 1024
# By magic number and version.
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
# Its other files, which hold models or evaluation records, also begin with a date.
_LLMC_MAGICS = range(20240101, 20300101)

LARGEST_DOCUMENT = 1 << 30
_INDEX_MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the type's code, and the counts of sequences and of boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_REMEDY = "Copy both files again, from the same run of preprocessing."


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
    if compression.is_compressed(path):
        raise DataError(f"{shown} is compressed, so it has no random access. Unpack it.")
    head = files.read(path, 0, min(size, _HEAD_BYTES))
    if found := _npy(path, head) or _llmc(path, head):
        if found.stop != size:
            raise DataError(
                f"{shown} has {size:,} bytes, but the {found.tokens:,} tokens in its header need "
                f"{found.stop:,}. Copy or write it again."
            )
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
        shape, _, dtype = read_npy_header(file)
    except NPY_HEADER_ERRORS as error:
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


class Index(NamedTuple):
    path: str
    data: TokenFile
    sequences: int
    documents: int
    # The sequences after the last boundary.
    unclosed: int = 0

    def lengths(self, first: int, stop: int) -> Range:
        return self.path, _HEADER.size + 4 * first, _HEADER.size + 4 * stop

    def starts(self, first: int, stop: int) -> Range:
        base = _HEADER.size + 4 * self.sequences
        return self.path, base + 8 * first, base + 8 * stop

    def boundaries(self, first: int, stop: int) -> Range:
        return self.starts(self.sequences + first, self.sequences + stop)

    def misfit(self, reason: str) -> DataError:
        index, data = files.shown(self.path), files.shown(self.data.path)
        return DataError(f"{index} doesn't fit {data}: {reason}. {_REMEDY}")


def read_index(path: str, data_path: str) -> Index:
    """Checks the sizes of both files, and both ends of each array."""
    path, data_path = files.pinned(path), files.pinned(data_path)
    shown, size = files.shown(path), files.size_of(path)
    head = files.read(path, 0, min(size, _HEADER.size))
    if len(head) < _HEADER.size or not head.startswith(_INDEX_MAGIC):
        raise DataError(
            f"{shown} is no Megatron index, which begins with MMIDIDX. Copy it again; or, for "
            "windows, move it away and pass dtype=."
        )
    _, version, code, sequences, boundaries = _HEADER.unpack(head)
    if version != 1 or code not in _INDEX_TYPES:
        raise DataError(
            f"{shown} has version {version} and type code {code}, but only version 1 and the "
            f"integer types {list(_INDEX_TYPES)} are known. Write it with megatron-core; or, for "
            "windows, move it away and pass dtype=."
        )
    needed = _HEADER.size + 12 * sequences + 8 * boundaries
    # A multimodal index has one more byte for each sequence.
    if not boundaries or size not in (needed, needed + sequences):
        raise DataError(
            f"{shown} has {size:,} bytes, which doesn't fit the {sequences:,} sequences and "
            f"{boundaries:,} boundaries in its header. {_REMEDY}"
        )
    dtype, data_size = np.dtype(_INDEX_TYPES[code]), files.size_of(data_path)
    data = TokenFile(data_path, dtype, 0, data_size // dtype.itemsize)
    index = Index(path, data, sequences, boundaries - 1)
    last = max(sequences - 1, 0)
    ends = [
        index.boundaries(0, 1),
        index.boundaries(boundaries - 1, boundaries),
        index.starts(0, min(sequences, 1)),
        index.starts(last, sequences),
        index.lengths(last, sequences),
    ]
    opened, closed, first, start, length = (
        int.from_bytes(each, "little", signed=True) for each in read_exactly(ends)
    )
    if opened or first or not 0 <= closed <= sequences:
        raise index.misfit("its first or last entries are damaged")
    if (stop := start + length * dtype.itemsize) != data_size or data.stop != data_size:
        raise index.misfit(f"its {dtype} tokens end at byte {stop:,}, of {data_size:,}")
    return index._replace(unclosed=sequences - closed)


def document_ranges(documents: Sequence[tuple[Index, int]]) -> list[Range]:
    """Where the tokens of these documents lie. Each one's lengths must add up to that."""
    pairs = read_exactly([index.boundaries(row, row + 2) for index, row in documents])
    entries = []
    for (index, row), pair in zip(documents, pairs, strict=True):
        first, stop = struct.unpack("<2q", pair)
        if not 0 <= first <= stop <= index.sequences:
            raise index.misfit(f"document {row:,} has the sequences {first:,} to {stop:,}")
        if 8 * (stop - first) > LARGEST_DOCUMENT:
            raise _too_large(index, row)
        entries += [index.lengths(first, stop), index.starts(first, min(stop + 1, index.sequences))]
    found, ranges = read_exactly(entries), []
    for (index, row), lengths, starts in zip(documents, found[::2], found[1::2], strict=True):
        data, count = index.data, len(lengths) // 4
        if len(starts) == 8 * count:  # the last sequence ends with the file
            starts += struct.pack("<q", data.stop)
        (start,), (stop,) = struct.unpack("<q", starts[:8]), struct.unpack("<q", starts[-8:])
        tokens = sum(struct.unpack(f"<{count}i", lengths))
        if not 0 <= start <= stop <= data.stop or stop - start != tokens * data.dtype.itemsize:
            raise index.misfit(
                f"document {row:,} has {tokens:,} tokens in the bytes {start:,} to {stop:,}"
            )
        if stop - start > LARGEST_DOCUMENT:
            raise _too_large(index, row)
        ranges.append((data.path, start, stop))
    return ranges


def _too_large(index: Index, row: int) -> DataError:
    return DataError(
        f"{files.shown(index.data.path)}: document {row:,} is over the limit of 1 GiB. Split it, "
        "or pass length= to read windows."
    )
