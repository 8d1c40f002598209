"""What file sources share: the list of their files, `columns=`, and random access to their rows.

Where records are ranges of bytes, `scanned` finds them and `ScannedIndex` reads them.
"""

import os
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

import msgpack
import numpy as np

from feedline.datasets.lines import scans
from feedline.errors import ArgumentError, DataError
from feedline.graph.contexts import count_read
from feedline.ops.sources import CompactList, FileList, FromFiles, is_built_in
from feedline.storage import files, options, overlap, versions

T = TypeVar("T")
_NAMES_SHOWN = 200
LONGEST_VARINT = 10


def file_list(paths: Iterable[str]) -> FileList:
    """It asks no server, so a remote file has a size only if making the source has learnt it."""
    paths = list(paths)
    return FileList(list(map(files.shown, paths)), list(map(_size, paths)), options.carriers(paths))


def _size(path: str) -> int | None:
    if files.is_url(path):
        return versions.known_size(path)
    try:
        return os.path.getsize(path)
    except OSError:  # reading it will say so
        return None


def checked_columns(owner: str, columns: Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    if isinstance(columns, str) or not len(columns):
        raise ArgumentError(
            f"{owner}: columns must be a list of one or more names, not {columns!r}."
        )
    return list(columns)


def listed(names: Sequence[str]) -> str:
    others = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return f"{list(names[:_NAMES_SHOWN])}{others}"


def chosen(path: str, names: Sequence[str], columns: list[str] | None) -> list[str]:
    """The `columns`, which must be among this file's `names`, or without them all of those."""
    known = set(names)
    if missing := [name for name in columns or () if name not in known]:
        raise DataError(f"{files.shown(path)} has {listed(names)}, not {missing}. Check columns=.")
    return list(columns or names)


def varint(data: bytes, at: int, stop: int) -> tuple[int, int]:
    """A number that is stored seven bits a byte, the lowest first, and the offset after it."""
    number = 0
    for count, byte in enumerate(data[at : min(at + LONGEST_VARINT, stop)]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise ValueError("a number is cut short or too long")


class Recent(Generic[T]):
    """`get` is `function` with its `most` latest results kept. Pickling leaves those behind."""

    def __init__(self, function: Callable[..., T], most: int) -> None:
        self._arguments = function, most
        self.get: Callable[..., T] = lru_cache(most)(function)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, self._arguments


class Overlapping(FromFiles):
    """Data whose samples may be read before their turn, in another thread, if their reads wait."""

    @abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    @abstractmethod
    def _read(self, indices: list[int]) -> list[Any]:
        """These rows' samples. If it raises, each row is read alone, to find the bad ones."""

    def _place(self, index: int) -> str | None:
        """Where the sample lies, as `overlap` knows it. None if `_read` isn't safe in threads."""
        return None

    def _read_ahead(self, indices: list[int]) -> None:
        # A subclass's own `__getitem__` may draw, which it must do in its turn.
        if is_built_in(self, "__getitem__") and (place := self._place(indices[0])) is not None:
            overlap.begin((id(self), *indices), partial(self._read, indices), place)

    def __getitems__(self, indices: list[int]) -> list[Any]:
        # torch's DataLoader calls this even if a user's subclass has its own `__getitem__`.
        if not (len(indices) and is_built_in(self, "__getitem__")):
            return [self[index] for index in indices]
        return overlap.taken((id(self), *indices), partial(self._read, indices))


class WholeFiles(Overlapping):
    """Each of `_paths` is one sample, which `__getitem__` reads."""

    _paths: CompactList
    # The folder under which the reads of its local files are timed.
    _root: str

    def __len__(self) -> int:
        return len(self._paths)

    def _read(self, indices: list[int]) -> list[Any]:
        return overlap.gathered(self.__getitem__, indices, self._place(indices[0]))

    def _sample_files(self) -> Iterable[str]:
        return map(self._path, range(len(self)))

    def _contents(self, path: str) -> bytes:
        count_read(len(data := files.read(path)))
        return data

    def _place(self, index: int) -> str:
        return path if files.is_url(path := self._paths[index]) else self._root

    def _path(self, index: int) -> str:
        path: str = self._paths[index]
        return path

    def _file_and_row(self, index: int) -> tuple[str, int]:
        return self._locate(index), index

    def _locate(self, index: int) -> str:
        return files.shown(self._path(index))


def place_of(path: str) -> str:
    return path if files.is_url(path) else os.path.dirname(path)


class IndexedFiles(Overlapping):
    """Random access to the rows of files, which are numbered through all files in turn.

    A format gives the files' pinned paths and their numbers of rows, and defines `_read`.
    """

    def __init__(self, paths: list[str], counts: Sequence[int]) -> None:
        self._paths, self._file_list = paths, file_list(paths)
        # The index of each file's first row, and then the number of all rows.
        self._firsts = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> Any:
        return self._read([range(len(self))[index]])[0]

    def _places(self, indices: list[int]) -> list[tuple[int, int]]:
        """For each index, the number of its file and its row within that file."""
        numbers = self._firsts.searchsorted(indices, "right") - 1
        return list(zip(numbers.tolist(), (indices - self._firsts[numbers]).tolist(), strict=True))

    def _file_and_row(self, index: int) -> tuple[str, int]:
        ((number, row),) = self._places([index])
        return files.shown(self._paths[number]), row


class Scan(NamedTuple):
    """Where a file's records begin and end, as pairs of int64, and what stopped the search."""

    extents: bytes
    damage: str = ""


class RestIsLost(DataError):
    """Damage after which no more of a file's records can be found."""


def scanned(
    owner: str, paths: list[str], extents_of: Callable[[str], Iterator[tuple[int, int]]]
) -> list[Scan]:
    """The scan of each file. A disk cache keeps them for other ranks and later runs."""

    def scan(path: str) -> Scan:
        extents, damage, covered = array("q"), "", 0
        try:
            for start, stop in extents_of(path):
                extents.extend((start, stop))
                progress.advance(stop - covered)
                covered = stop
        except RestIsLost as error:
            damage = str(error)
        progress.finish_file()
        return Scan(extents.tobytes(), damage)

    escaping = {"unicode_errors": "surrogateescape"}
    with scans.showing_progress(owner, len(paths), is_optional=False) as progress:
        packed = scans.kept(owner, paths, lambda: msgpack.packb(list(map(scan, paths)), **escaping))
    return [Scan(*fields) for fields in msgpack.unpackb(packed, **escaping)]


class ScannedIndex(IndexedFiles):
    """The damaged rest of a file counts as one record, which is a bad sample."""

    def __init__(self, paths: list[str], found: list[Scan]) -> None:
        extents = [scan.extents + bytes(16 * bool(scan.damage)) for scan in found]
        super().__init__(paths, [len(pairs) // 16 for pairs in extents])
        self._damage = [scan.damage for scan in found]
        self._extents = np.frombuffer(b"".join(extents), np.int64).reshape(-1, 2)

    @abstractmethod
    def _parse(self, path: str, start: int, data: bytes) -> Any:
        """The sample in the record `data`, which lies at the offset `start`."""

    def _describe(self, path: str, start: int) -> str:
        return f"byte {start:,}"

    def _place(self, index: int) -> str:
        return place_of(self._paths[self._places([index])[0][0]])

    def _read(self, indices: list[int]) -> list[Any]:
        ranges, extents = [], self._extents[indices].tolist()
        for (number, _), (start, stop) in zip(self._places(indices), extents, strict=True):
            if not stop:
                raise DataError(self._damage[number])
            ranges.append((self._paths[number], start, stop))
        found = zip(ranges, files.read_exactly(ranges), strict=True)
        return [self._parse(path, start, data) for (path, start, _), data in found]

    def _locate(self, index: int) -> str:
        ((number, _),), (start, stop) = self._places([index]), self._extents[index].tolist()
        path = self._paths[number]
        return f"{files.shown(path)}, {self._describe(path, start)}" if stop else files.shown(path)
