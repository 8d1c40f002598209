"""`Tokens`: windows or documents of files that are tokenized already.

Tokens are read by offset. With a memory map every page that was read would count towards the
process, each file would hold a descriptor, and one that shrinks would kill the reader.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline import arguments
from feedline.datasets.arrays import token_files
from feedline.datasets.arrays.token_files import Index, TokenFile, token_file
from feedline.datasets.file_sources import IndexedFiles
from feedline.datasets.printing import PrintsFiles
from feedline.errors import ArgumentError, DataError
from feedline.graph.random_keys import Indices
from feedline.ops.sources import Source, Stacked
from feedline.protocol import slots
from feedline.storage import files


class Tokens(PrintsFiles):
    """Windows or documents of text that is tokenized already, with random access.

    A sample is a 1-D array of the files' own type, or of one that holds them all if they differ.
    Convert a batch of uint16 with `.long()` once it is on the device.

    | File | Known by | Tokens |
    |---|---|---|
    | Megatron | `PREFIX.idx` beside `PREFIX.bin`. Name the prefix or the files. | Any integers |
    | NumPy | Its header | A 1-D array of integers |
    | llm.c | Its header | uint16 or uint32 |
    | Flat, as nanoGPT and OLMo write | Having none of those, whatever its name | `dtype` |

    Args:
        length: The tokens in a window. The files are joined in order, and only whole windows are
            samples. Without it, samples are Megatron's documents, for `pack`.
        dtype: The type of flat files, which have no header.
        overlap: The tokens that neighbouring windows share. For 1,024 inputs and their shifted
            targets, pass `length=1025, overlap=1`.

    Examples:
        >>> np.arange(10, dtype=np.uint16).tofile("train.bin")
        >>> windows = datasets.Tokens("train.bin", 4, dtype="uint16", overlap=1)
        >>> [window.tolist() for window in windows]
        [[0, 1, 2, 3], [3, 4, 5, 6], [6, 7, 8, 9]]

    Notes:
        A window's origin is the file in which it begins. A document may have up to 1 GiB, and ends
        with an end-of-text token only if it was written so.

        Making the source reads a few bytes of each file. Neither tokens nor indexes are held in
        memory, and no file stays open. A header or index that doesn't fit the size of its data is
        refused. A document whose entries in the index don't add up is a bad sample.

        Without the disk cache, a shuffled remote window costs a request, and a document up to four.
    """

    def __init__(
        self,
        paths: files.Paths,
        length: int | None = None,
        *,
        dtype: DTypeLike | None = None,
        overlap: int = 0,
        storage_options: files.StorageOptions = None,
    ) -> None:
        listed = files.as_listed("Tokens", paths, storage_options)
        length = arguments.optional_integer("Tokens: length", length, 1)
        overlap = arguments.integer("Tokens: overlap", overlap)
        if overlap and (length is None or overlap >= length):
            raise ArgumentError(f"Tokens: overlap={overlap} needs a length that is greater.")
        flat_type = None if dtype is None else _integer_type(dtype)
        found = files.each(partial(_opened, flat_type), _data_paths(listed))
        if length is None:
            samples: _TokenIndex = TokenDocuments([_with_documents(*pair) for pair in found])
        else:
            samples = TokenWindows([data for data, _ in found], length, length - overlap)
        super().__init__(Source(samples, "Tokens"))


def _integer_type(dtype: Any) -> Any:
    with suppress(TypeError, ValueError, SyntaxError):
        if np.dtype(dtype).kind in "iu":
            return np.dtype(dtype)
    raise ArgumentError(f'Tokens: dtype must be an integer type such as "uint16", not {dtype!r}.')


def _with_suffix(path: str, old: str, new: str) -> str | None:
    """`path` with another ending, if it has that one."""
    name, query = files.split_query(path)
    return f"{name.removesuffix(old)}{new}{query}" if name.endswith(old) else None


def _data_paths(listed: list[str]) -> list[str]:
    """A Megatron pair may be named by its prefix, or by either file or both."""

    def completed(given: str) -> str:
        path = files.located("Tokens", given)
        may_be_prefix = not re.search(r"\.(bin|idx|npy)$|[*?{]", os.path.basename(path))
        is_prefix = may_be_prefix and not files.exists(path) and files.exists(f"{path}.idx")
        return f"{path}.idx" if is_prefix else given

    named = files.expand("Tokens", list(map(completed, listed)))
    known, data_paths = set(named), [_with_suffix(path, ".idx", ".bin") for path in named]
    return [data or path for path, data in zip(named, data_paths, strict=True) if data not in known]


def _opened(dtype: np.dtype[Any] | None, path: str) -> tuple[TokenFile, Index | None]:
    beside = _with_suffix(path, ".bin", ".idx")
    index = token_files.read_index(beside, path) if beside and files.exists(beside) else None
    data = index.data if index else token_file(path, dtype)
    if dtype is not None and data.dtype.name != dtype.name:
        raise DataError(
            f"{files.shown(path)} says that it holds {data.dtype.name}, not {dtype.name}. Leave "
            "dtype= out: it is for flat files, and converts nothing."
        )
    return data, index


def _with_documents(data: TokenFile, index: Index | None) -> Index:
    if index is None:
        raise DataError(
            f"{files.shown(data.path)} has no Megatron index, so its documents aren't known. Pass "
            "length= to read windows."
        )
    if index.unclosed:
        raise DataError(
            f"{files.shown(index.path)} has {index.unclosed:,} sequences after its last document. "
            "Write it again with end_document(), or pass length= to read windows."
        )
    return index


class _TokenIndex(IndexedFiles):
    def __init__(self, data: list[TokenFile], counts: Sequence[int]) -> None:
        super().__init__([file.path for file in data], counts)
        self._files = data
        widest = np.result_type(*{file.dtype for file in data})
        # uint64 with a signed type would give floats.
        self._dtype = widest if widest.kind in "iu" else np.dtype(np.int64)


class TokenWindows(Stacked, _TokenIndex):
    """A window counts as a record of the file in which it begins."""

    _unit = "window"

    def __init__(self, data: list[TokenFile], length: int, stride: int) -> None:
        self._length, self._stride = length, stride
        self._first_tokens = np.cumsum([0, *(file.tokens for file in data)])
        if (total := int(self._first_tokens[-1])) < length:
            subject = "and the other files have" if len(data) > 1 else "has"
            raise DataError(
                f"Tokens: {files.shown(data[0].path)} {subject} only {total:,} tokens, so there is "
                f"no window of {length:,}. Pass a smaller length."
            )
        starts = self._first_tokens.clip(max=total - length + 1)
        super().__init__(data, np.diff(-(-starts // stride)).tolist())

    __len__ = IndexedFiles.__len__

    def _may_have_had(self, length: int) -> bool:
        """Windows used to end with each file."""
        windows = (np.diff(self._first_tokens) - self._length) // self._stride + 1
        return bool(length == windows.clip(0).sum())

    def _read(self, indices: list[int]) -> list[Any]:
        return list(self._read_stacked(np.array(indices)))

    def _read_stacked(self, index: Indices) -> NDArray[Any]:
        windows = slots.empty((len(index), self._length), self._dtype)
        starts = index.astype(np.int64) * self._stride
        numbers = self._first_tokens.searchsorted(starts, "right") - 1
        firsts = (starts - self._first_tokens[numbers]).tolist()
        targets, converted = [], []
        for rest, number, first in zip(windows, numbers.tolist(), firsts, strict=True):
            while rest is not None:
                path, dtype, start, tokens = self._files[number]
                part, rest = rest, None
                if (here := tokens - first) < len(part):
                    part, rest = part[:here], part[here:]
                stored = part
                if dtype != self._dtype:
                    converted.append((part, stored := np.empty(len(part), dtype)))
                if here:
                    targets.append((path, start + first * dtype.itemsize, stored))
                number, first = number + 1, 0
        files.read_into(targets)
        for part, stored in converted:
            part[:] = stored
        return windows


class TokenDocuments(_TokenIndex):
    _unit = "document"

    def __init__(self, indexes: list[Index]) -> None:
        super().__init__([each.data for each in indexes], [each.documents for each in indexes])
        self._indexes = indexes

    def _read(self, indices: list[int]) -> list[Any]:
        places = [(self._indexes[number], row) for number, row in self._places(indices)]
        ranges = token_files.document_ranges(places)
        targets = [
            (path, start, np.empty((stop - start) // index.data.dtype.itemsize, index.data.dtype))
            for (index, _), (path, start, stop) in zip(places, ranges, strict=True)
        ]
        files.read_into(targets)
        return [tokens.astype(self._dtype, copy=False) for _, _, tokens in targets]
