"""`TFRecord`.

A record is its length in 8 bytes, a checksum of those, the data, and a checksum of the data.
"""

import re
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from feedline.datasets.blocks import BlockRows
from feedline.datasets.file_sources import checked_columns
from feedline.datasets.records import tf_example
from feedline.datasets.records.record_index import RestIsLost, Scan, ScannedIndex, scanned
from feedline.errors import DataError, FeedlineWarning
from feedline.graph.failure import BadRow
from feedline.ops.sources import Source
from feedline.storage import compression, files

LARGEST_RECORD = 1 << 30
_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
_FRAME_BYTES = _HEADER.size + _CHECKSUM_BYTES
_CUT_SHORT = "the file ends within a record. Copy it again."


class TFRecord(BlockRows):
    """A dict for each `Example` or `SequenceExample`: numbers as arrays, bytes as lists.

    Plain files have random access if they are local or have an index beside them. Others are
    streamed.
    """

    def __init__(
        self,
        paths: files.Paths,
        columns: Sequence[str] | None = None,
        *,
        storage_options: files.StorageOptions = None,
    ) -> None:
        paths = files.labelled("TFRecord", paths, storage_options)
        reader = _Reader(checked_columns("TFRecord", columns))
        found = files.expand("TFRecord", paths)
        # A pattern such as "train.*" matches these too.
        indexes = {index for path in found for index in _index_paths(path)}
        found = [path for path in found if path not in indexes]
        # Local files before their scan, which may take long, and remote ones only with an index.
        pinned = [path if files.is_url(path) else files.pinned(path) for path in found]
        indexed = None
        if (scans := _scans(pinned)) is not None:
            indexed = Source(TFRecords(files.all_pinned(pinned), scans, reader), "TFRecord")
        super().__init__(found, reader, indexed)


@cache
def _crc32c() -> Callable[[bytes], int]:
    import google_crc32c  # on demand, since it warns where it lacks its compiled part

    return google_crc32c.value  # type: ignore[no-any-return]


def _checksum(data: bytes) -> int:
    crc = _crc32c()(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and _checksum(header[:8]) == _HEADER.unpack(header)[1]


def _fault(path: str, offset: int, problem: object, kind: type[DataError] = DataError) -> DataError:
    return kind(f"{files.shown(path)}, byte {offset:,}: {problem}")


def _length(path: str, offset: int, header: bytes) -> int:
    if len(header) < _HEADER.size:
        problem = _CUT_SHORT
    elif not _is_header(header):
        problem = "no TFRecord record begins here. Copy the file again."
    elif (length := int.from_bytes(header[:8], "little")) > LARGEST_RECORD:
        problem = f"a record of {length:,} bytes is over the limit of 1 GiB. Write smaller ones."
    else:
        return length
    raise _fault(path, offset, problem, RestIsLost)


def _compression(path: str, file: BinaryIO) -> compression.Compression | None:
    """Names don't tell, and a plain file's first length may look like gzip's magic number."""
    if not (header := file.read(_HEADER.size)):  # only its name can tell that it lacks something
        return compression.by_suffix(files.shown(path))
    file.seek(0)
    return None if _is_header(header) else compression.by_content(header)


class _Reader:
    def __init__(self, columns: list[str] | None) -> None:
        self.__name__ = "TFRecord"
        self._columns = columns

    def __call__(self, path: str) -> Iterator[Any]:
        with files.reading(path) as raw:
            packed, offset = _compression(path, raw), 0
            file = packed.opened(raw) if packed else raw
            try:
                while header := file.read(_HEADER.size):
                    length = _length(path, offset, header)
                    data = compression.read_up_to(file, length)
                    if len(checksum := file.read(_CHECKSUM_BYTES)) < _CHECKSUM_BYTES:
                        raise _fault(path, offset, _CUT_SHORT)
                    try:
                        yield self.sample(path, offset, data, checksum)
                    except DataError as error:
                        yield BadRow(error)
                    offset += length + _FRAME_BYTES
            except compression.DamagedStream as error:
                raise _fault(path, offset, error) from None

    def sample(self, path: str, offset: int, data: bytes, checksum: bytes) -> dict[str, Any]:
        if _checksum(data) != int.from_bytes(checksum, "little"):
            raise _fault(path, offset, "the record's checksum is wrong. Copy the file again.")
        try:
            features = tf_example.parse(data, self._columns)
        except DataError as error:
            raise _fault(path, offset, error) from None
        except ValueError as error:
            problem = f"the record is no Example or SequenceExample ({error}). Write it as one."
            raise _fault(path, offset, problem) from None
        if missing := [name for name in self._columns or () if name not in features]:
            raise _fault(path, offset, f"the record has no {missing}. Check columns=.")
        # Writers put the features in any order.
        return {name: features[name] for name in self._columns or sorted(features)}


class TFRecords(ScannedIndex):
    def __init__(self, paths: list[str], scans: list[Scan], reader: _Reader) -> None:
        super().__init__(paths, scans)
        self._reader = reader

    def _parse(self, path: str, start: int, data: bytes) -> dict[str, Any]:
        if _length(path, start, data[: _HEADER.size]) + _FRAME_BYTES != len(data):
            raise _fault(path, start, "the index doesn't fit the record. Make the index again.")
        record, checksum = data[_HEADER.size : -_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
        return self._reader.sample(path, start, record, checksum)


def _scans(paths: list[str]) -> list[Scan] | None:
    """Where the records lie, or None if the files must be streamed."""
    # The first file shows how indexes are named, which saves requests for the others.
    for naming, index in enumerate(_index_paths(paths[0])):
        if files.exists(index):
            scans = files.each(lambda path: _read_index(path, naming), paths)  # noqa: B023
            if unfit := [path for path, scan in zip(paths, scans, strict=True) if scan is None]:
                warnings.warn(
                    f"TFRecord: the index of {files.shown(unfit[0])} is missing or doesn't fit "
                    "the file, so no index is used. Make it again.",
                    FeedlineWarning,
                    stacklevel=3,
                )
                break
            return [scan for scan in scans if scan is not None]
    # Finding a remote file's records would take a request for each, or all of the file.
    if any(map(files.is_url, paths)) or not all(map(_is_plain, paths)):
        return None
    return scanned("TFRecord", paths, _extents)


def _is_plain(path: str) -> bool:
    with files.reading(path) as file:
        return _compression(path, file) is None


def _extents(path: str) -> Iterator[tuple[int, int]]:
    offset, size = 0, files.size_of(path)
    with files.reading(path) as file:
        while file.seek(offset) < size:
            stop = offset + _length(path, offset, file.read(_HEADER.size)) + _FRAME_BYTES
            if stop > size:
                raise _fault(path, offset, _CUT_SHORT, RestIsLost)
            yield offset, stop
            offset = stop


def _index_paths(path: str) -> list[str]:
    name, query = files.split_query(path)
    stem = re.sub(r"\.tfrecords?$", "", name)
    return [f"{index}{query}" for index in (f"{name}.idx", f"{stem}.idx", f"{stem}.index")]


def _read_index(path: str, naming: int) -> Scan | None:
    """From lines of a record's offset and whole size. None unless they cover just the file."""
    if not files.exists(index := _index_paths(path)[naming]):
        return None
    text = files.read(index)
    try:
        starts, sizes = np.array(list(map(int, text.split())), np.int64).reshape(-1, 2).T
    except (ValueError, OverflowError):
        return None
    if ((sizes < _FRAME_BYTES) | (sizes > LARGEST_RECORD + _FRAME_BYTES)).any():
        return None
    bounds = np.concatenate([[0], np.cumsum(sizes)])
    if (starts != bounds[:-1]).any() or bounds[-1] != files.size_of(path):
        return None
    return Scan(np.stack([starts, bounds[1:]], axis=1).tobytes())
