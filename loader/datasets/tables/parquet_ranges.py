"""Fetching the parts of a remote Parquet file in few requests, and holding little of it."""

import io
import math
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from typing import Any

from feedline.storage import files

# A request's latency costs more than this many bytes do, so short reads may be rounded out to it.
PIECE_BYTES = 1 << 20
PIECES_KEPT = 32
# How much of one row group is held at a time, over all of its columns.
GROUP_BYTES = 16 << 20


def all_fit(lengths: Iterable[int]) -> bool:
    """Whether `Ranges` has room for files of these lengths."""
    return sum(math.ceil(length / PIECE_BYTES) for length in lengths) <= PIECES_KEPT


class Ranges:
    """Reads remote files. Short reads share a request with neighbours that will likely be read."""

    def __init__(self, keeps_all: bool) -> None:
        self._keeps_all = keeps_all
        self._pieces = lru_cache(PIECES_KEPT)(files.read)
        self._last = "", 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranges, (self._keeps_all,)

    def read(self, url: str, length: int, start: int, stop: int) -> bytes:
        """From a file of `length` bytes."""
        stop, short = min(stop, length), PIECE_BYTES // 4
        (last_url, last_stop), self._last = self._last, (url, stop)
        goes_on = url == last_url and 0 <= start - last_stop <= PIECE_BYTES
        # In a shuffle of much data, a piece would be gone before more of it was wanted.
        is_reused = self._keeps_all or goes_on or length <= short
        if not is_reused or (stop - start > short and length > PIECE_BYTES):
            return files.read(url, start, max(stop - start, 0))
        pieces = []
        for first in range(start - start % PIECE_BYTES, stop, PIECE_BYTES):
            piece = self._pieces(url, first, min(PIECE_BYTES, length - first))
            pieces.append(piece[max(start - first, 0) : stop - first])
        return b"".join(pieces)


@dataclass
class _Run:
    """Adjacent column chunks, of which `held` begins at `offset`. A fetch takes `step` bytes."""

    start: int
    stop: int
    step: int = 0
    offset: int = 0
    held: bytes = b""


class RowGroupFile(io.RawIOBase):
    """A remote file for reading these column chunks of one row group, each from start to end."""

    def __init__(
        self, ranges: Ranges, url: str, length: int, chunks: Callable[[], list[Any]]
    ) -> None:
        self._fetch = partial(ranges.read, url, length)
        self._length, self._position = length, 0
        self._chunks = chunks

    @cached_property
    def _runs(self) -> list[_Run]:
        return _runs(sorted(map(_extent, self._chunks())))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, stop = self._position, self._position + size
        number = bisect_right(self._runs, start, key=attrgetter("start")) - 1
        if number < 0 or start < self._runs[number].offset:
            data = self._fetch(start, stop)
        else:
            run = self._runs[number]
            if stop > (end := run.offset + len(run.held)):
                # A run that fits in one step has several columns, which are read in any order.
                first = run.offset if run.step >= run.stop - run.start else start
                end = max(end, first)
                more = self._fetch(end, max(stop, min(end + run.step, run.stop)))
                run.offset, run.held = first, run.held[first - run.offset :] + more
            data = run.held[start - run.offset : stop - run.offset]
        self._position += len(data)
        return data


def _extent(chunk: Any) -> tuple[int, int]:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or 1 << 62)
    return start, start + chunk.total_compressed_size


def _runs(chunks: list[tuple[int, int]]) -> list[_Run]:
    total, runs = sum(stop - start for start, stop in chunks), list[_Run]()
    longest = GROUP_BYTES if total <= GROUP_BYTES else PIECE_BYTES
    for start, stop in chunks:
        if runs and start - runs[-1].stop <= PIECE_BYTES // 4 and stop - runs[-1].start <= longest:
            runs[-1].stop = stop
        else:
            runs.append(_Run(start, stop, offset=start))
    for run in runs:
        # The columns advance together, each at a pace that follows its size.
        run.step = max(longest, GROUP_BYTES * (run.stop - run.start) // max(total, 1))
    return runs
