"""Random access to files whose records are ranges of bytes, which a scan finds."""

from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgpack
import numpy as np

from feedline.datasets.file_sources import IndexedFiles
from feedline.datasets.lines import scans
from feedline.errors import DataError
from feedline.storage import files
from feedline.storage.files import read_exactly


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
    progress = scans.Progress(owner, len(paths), is_optional=False)

    def scan(path: str) -> Scan:
        extents, damage, covered = array("q"), "", 0
        try:
            for start, stop in extents_of(path):
                extents.extend((start, stop))
                progress.advance(stop - covered)
                covered = stop
        except RestIsLost as error:
            damage = str(error)
        progress.files += 1
        return Scan(extents.tobytes(), damage)

    options = {"unicode_errors": "surrogateescape"}
    packed = scans.kept(owner, paths, lambda: msgpack.packb(list(map(scan, paths)), **options))
    return [Scan(*fields) for fields in msgpack.unpackb(packed, **options)]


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

    def _read(self, indices: list[int]) -> list[Any]:
        ranges, extents = [], self._extents[indices].tolist()
        for (number, _), (start, stop) in zip(self._places(indices), extents, strict=True):
            if not stop:
                raise DataError(self._damage[number])
            ranges.append((self._paths[number], start, stop))
        found = zip(ranges, read_exactly(ranges), strict=True)
        return [self._parse(path, start, data) for (path, start, _), data in found]

    def _locate(self, index: int) -> str:
        ((number, _),), (start, stop) = self._places([index]), self._extents[index].tolist()
        path = self._paths[number]
        return f"{files.shown(path)}, {self._describe(path, start)}" if stop else files.shown(path)
