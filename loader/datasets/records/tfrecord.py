"""`TFRecord`: files of TensorFlow's `Example` and `SequenceExample`.

A record is its length in 8 bytes, a checksum of those, the data, and a checksum of the data.

The data is in protocol buffers' wire format. Every field of these messages is a length and that
many bytes, except numbers that come unpacked. As in any message, unknown fields are skipped, and a
message that comes twice is the sum of both.
"""

import re
import struct
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from feedline.datasets import file_sources
from feedline.datasets.blocks import BlockRows
from feedline.datasets.file_sources import RestIsLost, Scan, ScannedIndex
from feedline.errors import DataError, FeedlineWarning
from feedline.graph.failure import BadRow
from feedline.ops.sources import Source
from feedline.storage import compression, files

LARGEST_RECORD = 1 << 30
_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
_FRAME_BYTES = _HEADER.size + _CHECKSUM_BYTES
_CUT_SHORT = "the file ends within a record. Copy it again."

# A tag is a field's number, times eight, plus its wire type.
_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A
_BYTES, _FLOATS, _INTEGERS = _FIRST, _SECOND, _THIRD
# By a list's kind, the tag of one unpacked item, which has the same bytes as a packed run of one.
_UNPACKED = {_BYTES: _FIRST, _INTEGERS: 0x08, _FLOATS: 0x0D}
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# Up to this many bytes of integers, a loop is quicker than NumPy.
_FEW_BYTES = 96
MOST_FIELDS, MOST_INTEGER_BYTES = 4_000_000, 64 << 20

# The offsets of a message's first byte, and of the one after its last.
Span = tuple[int, int]


class TFRecord(BlockRows):
    """A dict for each `Example` or `SequenceExample` of TFRecord files. It needs no TensorFlow.

    Plain files have random access if they are local or have an index. Others are streamed. The
    format has no scalars and no shapes, so a label is an array of one, and an image is
    `sample["image"][0]`.

    | Feature | Value |
    |---|---|
    | `Int64List`, `FloatList` | A 1-D array of int64 or float32 |
    | `BytesList` | A list of bytes |
    | `FeatureList` | A list of those, one for each step |

    Args:
        columns: The features to keep, by default all. A record that lacks one is a bad sample.

    Examples:
        >>> from pathlib import Path
        >>> record = "1200000000000000241f64250a100a0e0a056c6162656c12051a030a0107368c84b9"
        >>> _ = Path("train.tfrecord").write_bytes(bytes.fromhex(record))
        >>> datasets.TFRecord("train.tfrecord")[0]
        {'label': array([7])}

    Notes:
        An index is a text file with the offset and whole size of each record, as DALI and the
        `tfrecord` package write it. That of `a.tfrecord` is named `a.tfrecord.idx`, `a.idx` or
        `a.index`. If one is missing or doesn't fit its file, a warning says so and none is used.

        A damaged record is a bad sample, named by file and byte. Without an index, a damaged length
        also costs the rest of its file. A record may have 1 GiB, 4,000,000 fields and 64 MiB of
        stored integers.
    """

    def __init__(
        self,
        paths: files.Paths,
        columns: Sequence[str] | None = None,
        *,
        storage_options: files.StorageOptions = None,
    ) -> None:
        reader = _Reader(file_sources.checked_columns("TFRecord", columns))
        found = files.expand("TFRecord", paths, storage_options)
        # A pattern such as "train.*" matches these too.
        indexes = {index for path in found for index in _index_paths(path)}
        found = [path for path in found if path not in indexes]
        # Local files before their scan, which may take long, and remote ones only with an index.
        pinned = [path if files.is_url(path) else files.pinned(path) for path in found]
        indexed = None
        if (scans := _scans(pinned)) is not None:
            indexed = Source(TFRecords(files.all_pinned(pinned), scans, reader), "TFRecord")
        super().__init__(found, reader, indexed)
        self._column_names = [] if columns is None else list(columns)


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
        # A dict, since every feature of every record is looked up in it.
        self._columns = None if columns is None else dict.fromkeys(columns)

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
            features = parse(data, self._columns)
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
    namings = (n for n, index in enumerate(_index_paths(paths[0])) if files.exists(index))
    if (naming := next(namings, None)) is not None:
        scans = files.each(partial(_read_index, naming=naming), paths)
        if None not in scans:
            return list(filter(None, scans))
        warnings.warn(
            f"TFRecord: the index of {files.shown(paths[scans.index(None)])} is missing or doesn't "
            "fit the file, so no index is used. Make it again.",
            FeedlineWarning,
            stacklevel=3,
        )
    # Finding a remote file's records would take a request for each, or all of the file.
    if any(map(files.is_url, paths)) or not all(map(_is_plain, paths)):
        return None
    return file_sources.scanned("TFRecord", paths, _extents)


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


class _Record:
    """The bytes, and how much more may be made of them: a field of two bytes takes some 200."""

    __slots__ = ("data", "fields_left", "integer_bytes_left")

    def __init__(self, data: bytes) -> None:
        self.data, self.fields_left, self.integer_bytes_left = data, MOST_FIELDS, MOST_INTEGER_BYTES


def _too_large(limit: str) -> DataError:
    return DataError(f"the record is over the limit of {limit}. Write smaller ones.")


def parse(data: bytes, names: Collection[str] | None = None) -> dict[str, Any]:
    """The features, or those in `names`, with a list of steps for each feature list.

    Raises ValueError if `data` is no such message, and DataError if it is over a limit.
    """
    record = _Record(data)
    fields = _fields(record, [(0, len(data))])
    if fields and not any(tag in (_FIRST, _SECOND) for tag, _ in fields):
        raise ValueError("it has other fields")
    context, lists = (_entries(record, _only(tag, fields), names) for tag in (_FIRST, _SECOND))
    features = {name: _feature(record, spans) for name, spans in context.items()}
    for name, spans in lists.items():
        if name in features:
            raise ValueError(f"{name!r} is both a feature and a feature list")
        steps = _only(_FIRST, _fields(record, spans))
        features[name] = [_feature(record, [step]) for step in steps]
    return features


def _fields(record: _Record, spans: Iterable[Span]) -> list[tuple[int, Span]]:
    """The tag and the value of each field in these parts of one message."""
    data, left, fields = record.data, record.fields_left, []
    for at, stop in spans:
        while at < stop:
            tag, start = data[at], at + 1
            if tag >= 0x80:
                tag, start = file_sources.varint(data, at, stop)
            kind = tag & 7
            if kind == _DELIMITED:
                if start < stop and (size := data[start]) < 0x80:
                    start += 1
                else:
                    size, start = file_sources.varint(data, start, stop)
                at = start + size
            elif kind == _VARINT:
                _, at = file_sources.varint(data, start, stop)
            elif kind in _FIXED_SIZES:
                at = start + _FIXED_SIZES[kind]
            else:
                raise ValueError("a field is of no known type")
            if at > stop or tag < 8:
                raise ValueError("a field is cut short or has no number")
            if (left := left - 1) < 0:
                raise _too_large(f"{MOST_FIELDS:,} fields")
            fields.append((tag, (start, at)))
    record.fields_left = left
    return fields


def _only(wanted: int, fields: list[tuple[int, Span]]) -> list[Span]:
    return [span for tag, span in fields if tag == wanted]


def _entries(
    record: _Record, spans: list[Span], names: Collection[str] | None
) -> dict[str, list[Span]]:
    """The values in a map, of which the last with a name counts."""
    entries = {}
    for entry in _only(_FIRST, _fields(record, spans)):
        name, value = "", []
        for tag, span in _fields(record, [entry]):
            if tag == _FIRST:
                name = record.data[span[0] : span[1]].decode()
            elif tag == _SECOND:
                value.append(span)
        if names is None or name in names:
            entries[name] = value
    return entries


def _feature(record: _Record, spans: list[Span]) -> Any:
    data, kind, lists = record.data, _BYTES, list[Span]()
    for tag, span in _fields(record, spans):
        if tag == kind:
            lists.append(span)
        elif tag in _UNPACKED:  # the last kind counts
            kind, lists = tag, [span]
    tags = _FIRST, _UNPACKED[kind]
    runs = [data[a:b] for tag, (a, b) in _fields(record, lists) if tag in tags]
    if kind == _BYTES:
        return runs
    for run in runs:
        if len(run) % 4 if kind == _FLOATS else run and run[-1] >= 0x80:
            raise ValueError("a list ends within a number")
    packed = b"".join(runs)
    if kind == _FLOATS:
        return np.frombuffer(packed, "<f4").astype(np.float32)
    record.integer_bytes_left -= len(packed)
    if record.integer_bytes_left < 0:
        raise _too_large("64 MiB of stored integers")
    return _integers(packed)


def _integers(packed: bytes) -> NDArray[np.int64]:
    if packed.isascii():  # each is one byte
        return np.frombuffer(packed, np.uint8).astype(np.int64)
    if len(packed) <= _FEW_BYTES:
        numbers, number, shift = [], 0, 0
        for byte in packed:
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                numbers.append(number & 0xFFFF_FFFF_FFFF_FFFF)
                number = shift = 0
            elif (shift := shift + 7) == 7 * file_sources.LONGEST_VARINT:
                raise ValueError("a number is too long")
        return np.array(numbers, np.uint64).view(np.int64)
    data = np.frombuffer(packed, np.uint8)
    lasts = np.flatnonzero(data < 0x80)
    values = data[lasts].astype(np.int64)
    # From each number's last byte backwards, while it has more. Before the first lies the last
    # number's end, at -1.
    longer = np.arange(len(lasts))
    for back in range(1, file_sources.LONGEST_VARINT + 1):
        earlier = data[lasts[longer] - back]
        has_more = earlier >= 0x80
        if not (longer := longer[has_more]).size:
            return values
        values[longer] = values[longer] << 7 | earlier[has_more] & 0x7F
    raise ValueError("a number is too long")
