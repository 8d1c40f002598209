"""`MDS`, the format of Mosaic Streaming."""

import io
import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np

from feedline import lazy
from feedline.datasets.blocks import BlockRows
from feedline.datasets.file_sources import IndexedFiles, checked_columns, place_of, varint
from feedline.datasets.records.mds_index import UNPACKED_WHOLE, Shard, read_index
from feedline.errors import DataError
from feedline.graph.failure import BadRow
from feedline.ops.sources import Source
from feedline.storage import compression, files, overlap

# For the compressions whose shards are unpacked in one piece.
LARGEST_WHOLE_SHARD = 1 << 30
# All offsets of a streamed shard are held while it is read.
MOST_STREAMED_SAMPLES = 1 << 26
# Offsets are read in pages, of which each process keeps some.
_PAGE_SAMPLES, _KEPT_BYTES = 4096, 16 << 20


class MDS(BlockRows):
    """A dict for each sample of Mosaic Streaming's MDS shards.

    Plain shards have random access, wherever they are. Compressed ones are streamed.

    | Encoding | Value |
    |---|---|
    | `bytes`, `str`, `json`, `int`, `str_int`, `str_float`, `str_decimal` | The Python value |
    | `uint8` to `float64`, `ndarray` | A NumPy scalar or array |
    | `jpeg`, `png` | The encoded bytes, for `vision.Decode` |
    | `pil` | An array of pixels. It needs Pillow. |
    | `list[jpeg]`, `list[png]`, `list[pil]`, `jpeg_array` | A list of those |
    | `pkl`, or any other | Refused, since nothing is unpickled. If `columns` names it, its bytes. |

    Args:
        path: The folder with `index.json`, which may be a merged one. Only that is read at first.
        columns: The columns to keep, by default all.

    Examples:
        >>> shards = datasets.MDS("s3://bucket/train", columns=["image", "label"])  # doctest: +SKIP
        >>> pipe = shards.shuffle().map(vision.Decode(), input_col="image")  # doctest: +SKIP

    Notes:
        Shards may be compressed with `zstd`, `gz`, `bz2`, `br` or `snappy`. The last two need
        pyarrow, and such a shard is unpacked whole, up to 1 GiB. A sample may have 1 GiB, a
        streamed shard 2²⁶ samples, a list 2²⁰ items, and a `pil` image 2²⁸ pixels. A sample that is
        cut, or whose sizes don't add up, is a bad sample, named by shard and number.
    """

    def __init__(
        self,
        path: files.Path,
        columns: Sequence[str] | None = None,
        *,
        storage_options: files.StorageOptions = None,
    ) -> None:
        folder = files.located("MDS", path, storage_options)
        shards = read_index(folder, checked_columns("MDS", columns))
        if any(shard.compression in UNPACKED_WHOLE for shard in shards):
            lazy.require("pyarrow", "tables")  # now, or each shard would be a bad sample
        is_plain = not any(shard.compression for shard in shards)
        indexed = Source(MDSSamples(shards), "MDS") if is_plain else None
        super().__init__(range(len(shards)), _Reader(shards), indexed)
        self._column_names = [name for name, _, _ in shards[0].layout.columns] if shards else []


class MDSSamples(IndexedFiles):
    _unit = "sample"

    def __init__(self, shards: list[Shard]) -> None:
        super().__init__([shard.path for shard in shards], [shard.samples for shard in shards])
        # A remote shard is pinned at its first use, so that making the source asks for none.
        self._shards = [_pinned(shard) if os.path.isfile(shard.path) else shard for shard in shards]
        self._checked: dict[int, Shard] = {}
        self._pages: dict[tuple[int, int], memoryview] = {}
        self._kept_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checked": {}, "_pages": {}, "_kept_bytes": 0}

    def _read(self, indices: list[int]) -> list[Any]:
        places = self._places(indices)
        if new := sorted({number for number, _ in places} - self._checked.keys()):
            shards = [self._shards[number] for number in new]
            checked = overlap.gathered(_checked, shards, place_of(shards[0].path))
            self._checked.update(zip(new, checked, strict=True))
        pages, ranges = self._pages_of(places), []
        for number, row in places:
            shard, (page, at) = self._checked[number], divmod(row, _PAGE_SAMPLES)
            words = pages[number, page]
            try:
                start, stop = words[at + 1], words[at + 2]
            except IndexError:
                raise shard.damaged(row, "the shard ends within its offsets") from None
            shard.check_bounds(row, start, stop)
            ranges.append((shard.path, start, stop))
        samples, found = [], files.read_ranges(ranges)
        for (number, row), (_, start, stop), data in zip(places, ranges, found, strict=True):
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
            shard, start = self._checked[number], 4 * page * _PAGE_SAMPLES
            ranges.append((shard.path, start, min(start + 4 * (_PAGE_SAMPLES + 2), shard.head)))
        for key, data in zip(missing, files.read_ranges(ranges), strict=True):
            if key[1] == 0:
                self._shards[key[0]].check_count(rows[key], data[:4])
            if self._kept_bytes + len(data) > _KEPT_BYTES:
                self._pages, self._kept_bytes = {}, 0
            self._kept_bytes += len(data)
            self._pages[key] = pages[key] = _words(data)
        return pages


def _pinned(shard: Shard) -> Shard:
    return shard._replace(path=files.pinned(shard.path))


def _checked(shard: Shard) -> Shard:
    shard.check_local()
    return _pinned(shard)


def _words(data: bytes) -> memoryview:
    return np.frombuffer(data, "<u4", len(data) // 4).astype(np.uint32, copy=False).data


class _Reader:
    def __init__(self, shards: list[Shard]) -> None:
        self.__name__ = "MDS"
        self._shards = shards

    def start_of(self, number: int) -> tuple[str, int]:
        return self._shards[number].path, 0

    def __call__(self, number: int) -> Iterator[Any]:
        shard, row = self._shards[number], 0
        if shard.samples > MOST_STREAMED_SAMPLES:
            problem = f"{shard.samples:,} samples are over the limit of {MOST_STREAMED_SAMPLES:,}"
            raise shard.fault(0, f"{problem} for a streamed shard. Write smaller shards.")
        # Mosaic deletes a downloaded shard once it has unpacked it.
        if shard.compression and not os.path.exists(shard.path):
            unpacked = shard.path.removesuffix(f".{shard.compression}")
            if os.path.exists(unpacked):
                shard = shard._replace(path=unpacked, compression="", hashes=shard.unpacked_hashes)
        shard.check_local()
        with files.reading(shard.path) as raw:
            try:
                file = _unpacked(shard, shard.checking(raw))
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
            except compression.DamagedStream as error:
                raise shard.fault(row, error) from None


def _read_all(shard: Shard, row: int, file: BinaryIO, size: int) -> bytes:
    if len(data := compression.read_up_to(file, size)) < size:
        raise shard.damaged(row, "the shard ends too soon")
    return data


def _unpacked(shard: Shard, file: BinaryIO) -> BinaryIO:
    if shard.compression not in UNPACKED_WHOLE:
        return compression.decompressed(file, f".{shard.compression}")
    if shard.size > LARGEST_WHOLE_SHARD:
        problem = f"a {shard.compression} shard of {shard.size:,} bytes is over the limit of 1 GiB."
        raise shard.fault(0, f"{problem} Write smaller shards, or use zstd.")
    arrow, data = lazy.require("pyarrow", "tables"), file.read()
    try:
        if shard.compression == "snappy":
            # Arrow doesn't say how much it wrote, and would leave the rest as it found it.
            if varint(data, 0, len(data))[0] != shard.size:
                raise ValueError(f"the shard doesn't unpack to {shard.size:,} bytes")
            return io.BytesIO(arrow.decompress(data, shard.size, "snappy", asbytes=True))
        stream = arrow.CompressedInputStream(arrow.BufferReader(data), "brotli")
        return io.BytesIO(compression.read_up_to(stream, shard.size + 1))
    except (OSError, ValueError) as error:
        reason = str(error).rstrip(".")
    # With no cause, since an OSError would put the blame on this host.
    raise shard.damaged(0, f"the {shard.compression} data is cut short or damaged ({reason})")
