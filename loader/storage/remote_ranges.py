"""Reading ranges of a remote file, through the disk cache if there is one.

The cache keeps a file in chunks, so that the first sample needn't wait for the whole file, and a
few rows of a large one don't cost all of it. A chunk's key names the file's version.
"""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Callable

from feedline.errors import DataError, FeedlineWarning
from feedline.storage import disk_cache, pins, threads, urls, versions
from feedline.storage.disk_options import job_epoch
from feedline.storage.pins import FileChanged, PinnedPath
from feedline.storage.urls import Stat, shown

CHUNK_BYTES = 4 << 20
# The chunks that go to the cache in the background: after one read, and at once in this process.
_CHUNKS_AHEAD, _MOST_UNDER_WAY = 4, 8
# Of a file whose turn will come. Fewer in a small cache, or they would evict one another.
_BEGINNING_CHUNKS, _BEGINNINGS_A_CACHE = 8, 64
_IMPORTED_AT = time.time()

_under_way: set[str] = set()
os.register_at_fork(after_in_child=_under_way.clear)


def size_in(url: str, stat: Stat) -> int:
    if stat.is_folder:
        raise DataError(f"{shown(url)} is a folder. Name files, or a pattern such as 'data/*'.")
    if stat.size is None:
        raise DataError(f"The server doesn't say how long {shown(url)} is. Download it first.")
    return stat.size


def read(url: str, offset: int, size: int | None) -> bytes:
    if type(url) is PinnedPath:
        # Each reply shows its version, but a read from the cache has none.
        version = RemoteVersion(url, versions.recent(url) if disk_cache.current() else url.stat)
        return version.read(offset, version.size if size is None else size)
    if disk_cache.current() and (stat := versions.recent(url)).size is not None:
        with contextlib.suppress(FileChanged):  # one request can't mix two versions
            if (version := RemoteVersion(url, stat)).is_cached:
                return version.read(offset, stat.size + 1 if size is None else size)
    return urls.fetch(url, offset, size).data


class RemoteVersion:
    """One version of a remote file. Its methods may be called from any thread."""

    def __init__(self, url: str, stat: Stat) -> None:
        if type(url) is PinnedPath and stat != url.stat:
            raise pins.changed(url)
        self.size = size_in(url, stat)
        self.chunks = math.ceil(self.size / CHUNK_BYTES)
        self._url, self._stat = url, stat
        cache, job = disk_cache.current(), job_epoch.get()
        if cache and not stat.version:
            warnings.warn(
                f"{'/'.join(shown(url).split('/')[:3])} gives no ETag or time for its files, so a "
                "change couldn't be noticed, and the disk cache doesn't keep them.",
                FeedlineWarning,
                stacklevel=1,
            )
        self._cache = cache if cache and stat.version and self.size <= cache.most_bytes else None
        self._job_began = job.began if job else _IMPORTED_AT

    @property
    def is_cached(self) -> bool:
        return self._cache is not None

    def read(self, offset: int, size: int) -> bytes:
        stop, end = offset + size, min(offset + size, self.size)
        if end <= offset:
            return b""
        if not self._cache:
            return self._fetch(offset, end - offset)
        numbers = range(offset // CHUNK_BYTES, (end - 1) // CHUNK_BYTES + 1)
        pieces = [self._cached_piece(number, offset, stop) for number in numbers]
        missing = [number for number, piece in zip(numbers, pieces, strict=True) if not piece]
        # Looking once a chunk is enough to stay ahead of a reader that goes straight on.
        if (missing or offset <= numbers[-1] * CHUNK_BYTES) and not threads.is_making_source():
            self._fill_ahead(numbers.stop)
        fetched = iter(threads.side_by_side(lambda n: self._new_piece(n, offset, stop), missing))
        return b"".join([piece or next(fetched) for piece in pieces])

    def chunk(
        self,
        number: int,
        on_arrival: Callable[[bytes], object] = id,
        spared_since: float = math.inf,
    ) -> bytes:
        """`on_arrival` gets a download before it is written to the cache."""

        def download() -> bytes:
            on_arrival(data := self._fetch(number * CHUNK_BYTES, self._length(number)))
            return data

        if not self._cache:
            return download()
        key, length = self._key(number), self._length(number)
        return self._cache.get_or_make(key, download, length, spared_since)

    def keep_beginning(self) -> None:
        if self._cache:
            most = self._cache.most_bytes // (_BEGINNINGS_A_CACHE * CHUNK_BYTES)
            for number in range(min(self.chunks, _BEGINNING_CHUNKS, most)):
                if not self._cache.has(self._key(number)):
                    self.chunk(number)

    def _key(self, number: int) -> str:
        return f"chunk {number} of {CHUNK_BYTES} in {self._stat.version} of {self._url}"

    def _length(self, number: int) -> int:
        return min(CHUNK_BYTES, self.size - number * CHUNK_BYTES)

    def _overlap(self, number: int, offset: int, stop: int) -> tuple[int, int]:
        """Where a range starts within a chunk, and how many of its bytes lie there."""
        start = max(offset - number * CHUNK_BYTES, 0)
        return start, min(stop - number * CHUNK_BYTES, self._length(number)) - start

    def _cached_piece(self, number: int, offset: int, stop: int) -> bytes | None:
        assert self._cache
        start, size = self._overlap(number, offset, stop)
        return self._cache.get(self._key(number), self._length(number), start, size)

    def _new_piece(self, number: int, offset: int, stop: int) -> bytes:
        assert self._cache
        (start, size), length = self._overlap(number, offset, stop), self._length(number)
        if 2 * size >= length:
            return self.chunk(number)[start : start + size]
        # A small read evicts nothing that its job uses. With more data than room, each of a
        # shuffle's records would otherwise cost a whole chunk.
        if not threads.is_making_source() and self._cache.has_room(length, self._job_began):
            return self.chunk(number, spared_since=self._job_began)[start : start + size]
        return self._fetch(number * CHUNK_BYTES + start, size)

    def _fill_ahead(self, first: int) -> None:
        assert self._cache
        for number in range(first, min(first + _CHUNKS_AHEAD, self.chunks)):
            key = self._key(number)
            if key in _under_way or self._cache.has(key):
                continue
            if len(_under_way) >= _MOST_UNDER_WAY:
                return
            if not self._cache.has_room(self._length(number), self._job_began):
                return
            _under_way.add(key)
            threads.started(self._fill, number)

    def _fill(self, number: int) -> None:
        """Its errors are dropped. Whoever needs the chunk will meet them."""
        try:
            self.chunk(number, spared_since=self._job_began)
        finally:
            _under_way.discard(self._key(number))

    def _fetch(self, offset: int, size: int) -> bytes:
        """The store is asked for the version only where a reply doesn't show it."""
        data = b""
        while len(data) < size:
            reply = urls.fetch(self._url, offset + len(data), size - len(data))
            data += reply.data
            is_known = self._stat.has_mark(reply.mark) if self._stat.version else len(data) == size
            if (not is_known and versions.current(self._url) != self._stat) or not reply.data:
                raise pins.changed(self._url)
        return data
