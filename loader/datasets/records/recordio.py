"""RecordIO, MXNet's file format: `RecordIO`, `ImageRecord` and their writer.

A record is one or more parts: a magic number, a word of 3 flag bits and 29 length bits, the data,
and zeros up to a multiple of 4. Wherever an aligned magic number stands in a payload, the writer
leaves it out and begins a new part.
"""

import contextlib
import os
import posixpath
import re
import struct
from array import array
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline import arguments
from feedline.datasets.file_sources import IndexedFiles, place_of
from feedline.datasets.lines import scans, text
from feedline.datasets.printing import PrintsFiles
from feedline.errors import ArgumentError, DataError
from feedline.example import Example
from feedline.pipes.dataset import Dataset
from feedline.storage import files

MAGIC = struct.pack("<I", 0xCED7230A)
LONGEST_RECORD = (1 << 29) - 1
_PART = struct.Struct("<4sI")
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_IMAGE_HEADER = struct.Struct("<IfQQ")
_USUAL_INDEX = re.compile(rb"(?:\d++\t\d{1,18}+\n)*+")


def _damaged(path: str, offset: int, problem: str) -> DataError:
    return DataError(
        f"{files.shown(path)}, byte {offset:,}: {problem}. Copy the file again, with its own .idx."
    )


def _part(path: str, offset: int, header: bytes, is_first: bool) -> tuple[int, bool]:
    """A part's length, and whether it ends its record."""
    if len(header) < _PART.size:
        raise _damaged(path, offset, "the file ends within a record")
    magic, word = _PART.unpack(header)
    flag = word >> 29
    if magic != MAGIC or flag not in ((_WHOLE, _FIRST) if is_first else (_MIDDLE, _LAST)):
        raise _damaged(path, offset, "no RecordIO record begins or goes on here")
    return word & LONGEST_RECORD, flag in (_WHOLE, _LAST)


def scan(path: str) -> NDArray[np.int64]:
    """Where each record begins, and where the last one ends."""
    bounds, offset, size = array("q", [0]), 0, files.size_of(path)
    with files.opened(path) as file:
        while offset < size or offset != bounds[-1]:
            file.seek(offset)
            length, is_last = _part(path, offset, file.read(_PART.size), offset == bounds[-1])
            if offset + _PART.size + length > size:
                raise _damaged(path, offset, f"a record of {length:,} bytes runs past the end")
            offset += _PART.size + length + -length % 4
            if is_last:
                bounds.append(offset)
    return np.array(bounds, np.int64)


def read_index(index_path: str, path: str) -> NDArray[np.int64]:
    """The same as `scan`, from the lines of a key and an offset in an .idx file."""
    size, content = files.size_of(path), files.read(index_path)
    starts = None
    if _USUAL_INDEX.fullmatch(content):
        starts = np.fromstring(content, np.int64, sep=" ")[1::2]
    if starts is None or (starts >= size).any():
        starts = np.array(_checked_starts(index_path, path, size), np.int64)
    bounds = np.unique(np.append(starts, size))
    if bounds[0]:
        raise _damaged(path, 0, f"{files.shown(index_path)} leaves out the record here")
    return bounds


def _checked_starts(index_path: str, path: str, size: int) -> list[int]:
    """Line by line, which allows any spacing and names a bad line."""
    starts = []
    for record in text.lines(text.Block(index_path), "utf-8"):
        if cells := record.text.split():
            if len(cells) != 2 or not cells[1].isdecimal() or len(cells[1]) > 18:
                problem = f"{text.excerpt(record)} is not a key, a tab and an offset. "
                raise text.fault(index_path, record, problem + "Correct it, or delete the index.")
            if (start := int(cells[1])) >= size:
                problem = f"the offset is past the end of {files.shown(path)}. Copy both again."
                raise text.fault(index_path, record, problem)
            starts.append(start)
    return starts


def _payload(path: str, start: int, data: bytes) -> bytes:
    """Of the record `data`, which lies at the offset `start`."""
    pieces: list[bytes] = []
    at, is_last = 0, False
    while not is_last:
        length, is_last = _part(path, start + at, data[at : at + _PART.size], not pieces)
        pieces.append(data[at + _PART.size : at + _PART.size + length])
        if len(pieces[-1]) < length:
            raise _damaged(path, start + at, f"a record of {length:,} bytes is cut short")
        at += _PART.size + length + -length % 4
    if at < len(data):
        raise _damaged(path, start + at, "the .idx file leaves out the record here")
    return MAGIC.join(pieces)


def unpack_image(payload: bytes) -> Example:
    """The encoded image, and its label: a float32, or a vector of them."""
    count, label = _IMAGE_HEADER.unpack_from(payload.ljust(_IMAGE_HEADER.size))[:2]
    start = _IMAGE_HEADER.size + 4 * count
    if start > len(payload):
        raise DataError("the record is too short for an image's header. Read it with RecordIO.")
    if not count:
        return Example(payload[start:], np.float32(label))
    labels = np.frombuffer(payload, "<f4", count, _IMAGE_HEADER.size)
    return Example(payload[start:], labels.copy() if count > 1 else labels[0])


class RecordIOWriter:
    """Writes records to the `.rec` file `path`, and their offsets to the `.idx` file beside it.

    Examples:
        >>> with datasets.RecordIOWriter("data.rec") as writer:
        ...     writer.write(b"first")
        ...     writer.write_image(b"a JPEG", label=3)
        >>> len(datasets.RecordIO("data.rec"))
        2
    """

    def __init__(self, path: files.Path) -> None:
        stem, extension = os.path.splitext(path)
        if extension.lower() == ".idx":
            raise ArgumentError("RecordIOWriter: give the path of the .rec file, not of its index.")
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context(open(path, "wb"))
            self._index = stack.enter_context(open(f"{stem}.idx", "w"))
            self._files = stack.pop_all()
        self._count = 0

    def write(self, payload: bytes) -> None:
        """Add a record of these bytes."""
        payload = memoryview(payload).tobytes()
        if len(payload) > LONGEST_RECORD:
            raise ArgumentError(f"A record may have {LONGEST_RECORD:,} bytes. Split this one.")
        print(self._count, self._file.tell(), sep="\t", file=self._index)
        words = np.frombuffer(payload, "<u4", len(payload) // 4)
        cuts = (4 * np.flatnonzero(words == int.from_bytes(MAGIC, "little"))).tolist()
        flags = [_FIRST, *[_MIDDLE] * (len(cuts) - 1), _LAST] if cuts else [_WHOLE]
        starts = [0, *(cut + 4 for cut in cuts)]
        for flag, start, stop in zip(flags, starts, [*cuts, len(payload)], strict=True):
            header = _PART.pack(MAGIC, flag << 29 | stop - start)
            self._file.writelines([header, payload[start:stop], bytes((start - stop) % 4)])
        self._count += 1

    def write_image(self, encoded: bytes, label: ArrayLike, id: int | None = None) -> None:
        """Add a record for `ImageRecord`, with one label or a vector of them."""
        labels, number = np.asarray(label, "<f4"), self._count if id is None else id
        count, scalar = (labels.size, 0) if labels.ndim else (0, labels)
        header = _IMAGE_HEADER.pack(count, scalar, arguments.integer("write_image: id", number), 0)
        self.write(header + (labels.tobytes() if count else b"") + encoded)

    def close(self) -> None:
        """Finish both files. Leaving a `with` block does that too."""
        self._files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class RecordIO(IndexedFiles, PrintsFiles, Dataset):
    """The bytes of each record of MXNet's `.rec` files, in file order, with random access.

    Args:
        index: The `.idx` file, if it doesn't lie beside the one `.rec` file under the same name.
            Without an index, the file is scanned.

    Examples:
        >>> with datasets.RecordIOWriter("data.rec") as writer:
        ...     writer.write(b"first")
        >>> datasets.RecordIO("data.rec")[0]
        b'first'

    Notes:
        A record may have up to 512 MiB.
    """

    def __init__(
        self,
        paths: files.Paths,
        index: files.Path | None = None,
        *,
        storage_options: files.StorageOptions = None,
    ) -> None:
        owner = type(self).__name__
        found = files.all_pinned(files.expand(owner, paths, storage_options))
        if index is not None and len(found) > 1:
            raise ArgumentError(
                f"{owner}: index goes with one file. Put each .idx beside its .rec."
            )
        index = None if index is None else files.located(owner, index, storage_options)
        self._bounds = files.each(lambda path: _bounds(path, index), found)
        super().__init__(found, [len(bounds) - 1 for bounds in self._bounds])

    def _read(self, indices: list[int]) -> list[Any]:
        ranges = self._ranges(indices)
        for path, start, stop in ranges:
            if stop - start > 2 * LONGEST_RECORD:
                problem = f"a record would be over the limit of {LONGEST_RECORD:,} bytes"
                raise _damaged(path, start, problem)
        found = zip(ranges, files.read_ranges(ranges, joins=False), strict=True)
        return [_payload(path, start, data) for (path, start, _), data in found]

    def _place(self, index: int) -> str:
        return place_of(self._paths[0])

    def _ranges(self, indices: list[int]) -> list[files.Range]:
        places = [(self._paths[n], self._bounds[n], row) for n, row in self._places(indices)]
        return [(path, bounds.item(row), bounds.item(row + 1)) for path, bounds, row in places]

    def _locate(self, index: int) -> str:
        ((path, start, _),) = self._ranges([index])
        return f"{files.shown(path)}, byte {start:,}"


class ImageRecord(RecordIO):
    """`Example(encoded bytes, label)` for each record of `.rec` files of images.

    A label is a float32, or a vector if the record has several. The arguments are `RecordIO`'s.

    Examples:
        >>> with datasets.RecordIOWriter("data.rec") as writer:
        ...     writer.write_image(b"a JPEG", label=3)
        >>> image, label = datasets.ImageRecord("data.rec")[0]
        >>> image, float(label)
        (b'a JPEG', 3.0)
    """

    def _read(self, indices: list[int]) -> list[Example]:
        return list(map(unpack_image, super()._read(indices)))


def _bounds(path: str, index: str | None) -> Any:
    name, query = files.split_query(path)
    beside = f"{posixpath.splitext(name)[0]}.idx{query}"
    if index or (beside != path and files.exists(beside)):
        return read_index(index or beside, path)
    return np.frombuffer(scans.kept("RecordIO", [path], lambda: scan(path).tobytes()), np.int64)
