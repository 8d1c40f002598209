"""`MDS`, the format of Mosaic Streaming.

A shard is its count of samples, their offsets and that of its end, all of 32 bits, a copy of its
settings, and the samples. index.json lists the shards.
"""

import io
import json
import os
import posixpath
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from feedline import decompression, extras
from feedline.datasets import mds_samples
from feedline.datasets.blocks import BlockRows
from feedline.datasets.columns import checked_columns, chosen
from feedline.datasets.mds_samples import Layout
from feedline.datasets.record_index import RecordIndex
from feedline.errors import DataError
from feedline.graph.failure import BadRow
from feedline.ops.sources import Source
from feedline.storage import files
from feedline.storage.byte_ranges import read_ranges

LARGEST_SAMPLE = 1 << 30
# For the compressions whose shards are unpacked in one piece.
LARGEST_WHOLE_SHARD = 1 << 30
_UNPACKED_WHOLE = ("br", "snappy")
_LARGEST_SHARD = (1 << 32) - 1
# Offsets are read in pages, of which each process keeps some.
_PAGE_SAMPLES, _KEPT_BYTES = 4096, 16 << 20


class MDS(BlockRows):
    """A dict for each sample in the folder `path`, which holds index.json.

    Plain shards have random access, wherever they are. Compressed ones are streamed.
    """

    def __init__(self, path: files.Path, columns: Sequence[str] | None = None) -> None:
        shards = _read_index(files.located("MDS", path), checked_columns("MDS", columns))
        if any(shard.compression in _UNPACKED_WHOLE for shard in shards):
            extras.require("pyarrow", "tables")  # now, or each shard would be a bad sample
        is_plain = not any(shard.compression for shard in shards)
        indexed = Source(MDSSamples(shards)) if is_plain else None
        super().__init__(range(len(shards)), _Reader(shards), indexed)


class _Shard(NamedTuple):
    path: str
    compression: str
    samples: int
    size: int  # unpacked
    layout: Layout

    @property
    def head(self) -> int:
        """The size of the count and the offsets."""
        return 4 * (self.samples + 2)

    def fault(self, row: int, problem: object) -> DataError:
        return DataError(f"{files.shown(self.path)}, sample {row:,}: {problem}")

    def damaged(self, row: int, reason: object) -> DataError:
        return self.fault(row, f"{reason}. Copy the shard again, with its own index.json.")

    def check_count(self, row: int, count: bytes) -> None:
        if count != self.samples.to_bytes(4, "little"):
            raise self.damaged(row, f"the shard doesn't begin with its count of {self.samples:,}")

    def check_bounds(self, row: int, start: int, stop: int) -> None:
        if not self.head <= start <= stop <= self.size:
            raise self.damaged(row, f"its offsets, {start:,} and {stop:,}, don't fit the shard")
        if stop - start > LARGEST_SAMPLE:
            raise self.fault(row, f"{stop - start:,} bytes are over the limit of 1 GiB. Split it.")

    def sample(self, row: int, data: bytes) -> dict[str, Any]:
        try:
            return self.layout(data)
        except ValueError as error:
            raise self.damaged(row, f"it is damaged ({error})") from None


def _read_index(path: str, columns: list[str] | None) -> list[_Shard]:
    name, mark, query = path.partition("?") if files.is_url(path) else (path, "", "")
    folder = name.removesuffix("/index.json").rstrip("/")
    shown = files.shown(index_path := f"{folder}/index.json{mark}{query}")
    text = files.read(index_path)

    @cache
    def layout(
        names: tuple[str, ...], encodings: tuple[str, ...], sizes: tuple[Any, ...]
    ) -> Layout:
        if not len(names) == len(encodings) == len(sizes):
            raise ValueError("a shard's lists of columns differ in length")
        wanted = []
        for name in chosen(index_path, names, columns):
            encoding = encodings[number := names.index(name)]
            if (decode := mds_samples.decoding(encoding)) is None and not columns:
                kind = "a pickle, which can run code" if encoding == "pkl" else "not known"
                raise DataError(
                    f"{shown}: the encoding of {name!r}, {encoding}, is {kind}. Leave the column "
                    "out with columns=, or name it there to get its bytes."
                )
            wanted.append((name, number, decode or bytes))
        return Layout([None if size is None else _count(size) for size in sizes], wanted)

    def shard(entry: dict[str, Any]) -> _Shard:
        if entry["format"] != "mds":
            raise DataError(f"{shown} lists {entry['format']} shards. Write them with MDSWriter.")
        compression = (entry.get("compression") or "").partition(":")[0]
        is_known = compression in _UNPACKED_WHOLE or decompression.by_suffix(f".{compression}")
        if compression and not is_known:
            raise DataError(f"{shown}: the compression {compression!r} is not known. Use zstd.")
        basename = posixpath.normpath(entry["zip_data" if compression else "raw_data"]["basename"])
        if basename.split("/")[0] in ("", "..") or "://" in basename or "::" in basename:
            raise DataError(f"{shown}: {basename} lies outside its folder. Move the shard into it.")
        samples, size = _count(entry["samples"]), _count(entry["raw_data"]["bytes"])
        own = layout(*(tuple(entry[f"column_{key}"]) for key in ("names", "encodings", "sizes")))
        found = _Shard(f"{folder}/{basename}{mark}{query}", compression, samples, size, own)
        if found.head > size:
            raise ValueError(f"{samples:,} samples don't fit in {size:,} bytes")
        return found

    try:
        index = json.loads(text)
        if index["version"] != 2:
            raise ValueError(f"its version is {index['version']!r}, not 2")
        return list(map(shard, index["shards"]))
    except DataError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{shown} is no index of MDS shards ({type(error).__name__}: {error}). Copy it again."
        ) from error


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= _LARGEST_SHARD:
        raise ValueError(f"{value!r} is no count from 0 to the limit of {_LARGEST_SHARD:,}")
    return value


class MDSSamples(RecordIndex):
    unit = "sample"

    def __init__(self, shards: list[_Shard]) -> None:
        super().__init__([shard.path for shard in shards], [shard.samples for shard in shards])
        self._shards = shards
        self._pages: dict[tuple[int, int], memoryview] = {}
        self._kept_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pages": {}, "_kept_bytes": 0}

    def __getitems__(self, indices: list[int]) -> list[Any]:
        places = self._places(indices)
        pages = self._pages_of(places)
        ranges = []
        for number, row in places:
            shard, (page, at) = self._shards[number], divmod(row, _PAGE_SAMPLES)
            if len(bounds := pages[number, page][at + 1 : at + 3]) < 2:
                raise shard.damaged(row, "the shard ends within its offsets")
            start, stop = bounds
            shard.check_bounds(row, start, stop)
            ranges.append((shard.path, start, stop))
        samples = []
        for (number, row), (_, start, stop), data in zip(
            places, ranges, read_ranges(ranges), strict=True
        ):
            if len(data) < stop - start:
                raise self._shards[number].damaged(row, "the shard ends too soon")
            samples.append(self._shards[number].sample(row, data))
        return samples

    def _pages_of(self, places: list[tuple[int, int]]) -> dict[tuple[int, int], memoryview]:
        """A page has the word before its offsets, which in the first page is the count."""
        rows = {(number, row // _PAGE_SAMPLES): row for number, row in places}
        pages = {key: kept for key in rows if (kept := self._pages.get(key)) is not None}
        missing, ranges = [key for key in rows if key not in pages], []
        for number, page in missing:
            shard, start = self._shards[number], 4 * page * _PAGE_SAMPLES
            ranges.append((shard.path, start, min(start + 4 * (_PAGE_SAMPLES + 2), shard.head)))
        for key, data in zip(missing, read_ranges(ranges), strict=True):
            if key[1] == 0:
                self._shards[key[0]].check_count(rows[key], data[:4])
            if self._kept_bytes + len(data) > _KEPT_BYTES:
                self._pages, self._kept_bytes = {}, 0
            self._kept_bytes += len(data)
            self._pages[key] = pages[key] = _words(data)
        return pages


def _words(data: bytes) -> memoryview:
    return np.frombuffer(data, "<u4", len(data) // 4).astype(np.uint32, copy=False).data


class _Reader:
    def __init__(self, shards: list[_Shard]) -> None:
        self.__name__ = "MDS"
        self._shards = shards

    def start_of(self, number: int) -> tuple[str, int]:
        return self._shards[number].path, 0

    def __call__(self, number: int) -> Iterator[Any]:
        shard, row = self._shards[number], 0
        # Mosaic deletes a downloaded shard once it has unpacked it.
        if shard.compression and not os.path.exists(shard.path):
            unpacked = shard.path.removesuffix(f".{shard.compression}")
            if os.path.exists(unpacked):
                shard = shard._replace(path=unpacked, compression="")
        with files.reading(shard.path) as raw:
            try:
                file = _unpacked(shard, raw)
                shard.check_count(0, file.read(4))
                offsets = _words(_read_all(shard, 0, file, shard.head - 4))
                shard.check_bounds(0, shard.head, offsets[0])
                _read_all(shard, 0, file, offsets[0] - shard.head)
                for row, (start, stop) in enumerate(pairwise(offsets)):
                    shard.check_bounds(row, start, stop)
                    data = _read_all(shard, row, file, stop - start)
                    try:
                        yield shard.sample(row, data)
                    except DataError as error:
                        yield BadRow(error)
                if file.read(1):  # which also has the checksum checked
                    raise shard.damaged(row, "the shard goes on after its last sample")
            except decompression.DamagedStream as error:
                raise shard.fault(row, error) from None


def _read_all(shard: _Shard, row: int, file: BinaryIO, size: int) -> bytes:
    if len(data := decompression.read_up_to(file, size)) < size:
        raise shard.damaged(row, "the shard ends too soon")
    return data


def _unpacked(shard: _Shard, file: BinaryIO) -> BinaryIO:
    if shard.compression not in _UNPACKED_WHOLE:
        packed = decompression.by_suffix(f".{shard.compression}")
        return packed.opened(file) if packed else file
    if shard.size > LARGEST_WHOLE_SHARD:
        problem = f"a {shard.compression} shard of {shard.size:,} bytes is over the limit of 1 GiB."
        raise shard.fault(0, f"{problem} Write smaller shards, or use zstd.")
    arrow, data = extras.require("pyarrow", "tables"), file.read()
    # Arrow doesn't say how much it wrote, and would leave the rest as it found it.
    if shard.compression == "snappy" and not data.startswith(_varint(shard.size)):
        raise shard.damaged(0, f"the shard doesn't unpack to {shard.size:,} bytes")
    try:
        if shard.compression == "snappy":
            return io.BytesIO(arrow.decompress(data, shard.size, "snappy", asbytes=True))
        stream = arrow.CompressedInputStream(arrow.BufferReader(data), "brotli")
        return io.BytesIO(decompression.read_up_to(stream, shard.size + 1))
    except (OSError, arrow.ArrowInvalid) as error:
        reason = str(error).rstrip(".")
    # With no cause, since an OSError would put the blame on this host.
    raise shard.damaged(0, f"the {shard.compression} data is cut short or damaged ({reason})")


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
