"""Reading remote files in few requests, through the disk cache if there is one.

The cache keeps a file in chunks, so that the first sample needn't wait for the whole file, and a
few rows of a large one don't cost all of it. A chunk is stamped with the file's version.

Every read ends in `RemoteVersion`. What is fetched ahead depends on what the reader knows:

| The reader | Uses | Which fetches ahead |
|---|---|---|
| Wants one range | `read` | The next chunks, into the cache |
| Goes straight on | `opened` | The next chunks, into memory and the cache |
| Knows its next files | `expect` | Their beginnings, into the cache or else into memory |
| Knows its ranges, and reads them bit by bit | `RangesFile` | The rest of each run of ranges |
"""

import contextlib
import io
import math
import os
import time
import warnings
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from typing import Any, BinaryIO

from feedline.errors import DataError, FeedlineWarning
from feedline.storage import clients, disk_cache, listings, threads, urls, versions
from feedline.storage.beginnings import Beginning, Beginnings
from feedline.storage.options import job_epoch
from feedline.storage.urls import Stat, shown
from feedline.storage.versions import FileChanged, PinnedPath

# The offsets of a first byte and of the one after the last.
Extent = tuple[int, int]

CHUNK_BYTES = 4 << 20
# Ranges this near are read as one, since a request costs as much as so many bytes do.
_LARGEST_GAP, _LONGEST_RUN = 128 << 10, 4 << 20
# The chunks that go to the cache in the background after a read.
_CHUNKS_AHEAD = 4
# The chunks fetched of a file before its turn. In a small cache, many would evict one another.
_BEGINNING_CHUNKS, _BEGINNINGS_A_CACHE = 8, 64
_IMPORTED_AT = time.time()

# The least that a read asks the server for.
_BUFFER_BYTES = 64 << 10
# A reader that skips no more than this, as from one record's header to the next, goes straight on.
_LARGEST_SKIP = 1 << 20
# Chunks ahead in one file. It doubles whenever the reader has had to wait.
_FIRST_AHEAD, _MOST_AHEAD = 2, 8
# While the process holds so many chunks, each file gets only its current chunk and the next.
_MOST_HELD = 16
_CLOSING_SECONDS = 1
# A file is opened with a version that is at most this old, so that `expect` can ask for it.
_FRESH_SECONDS = 5

# A request's latency costs more than this many bytes do, so short reads may be rounded out to it.
PIECE_BYTES = 1 << 20
PIECES_KEPT = 32
# How much of its ranges a `RangesFile` holds at a time, over all of them.
HELD_BYTES = 16 << 20

_chunks_under_way, _files_under_way = threads.Prefetches(8), threads.Prefetches(12)
# More files at once would take the CPU and the network from those that are being read.
_later_chunks = threads.Turns(2)
# Their replies show no version, or they know no ranges.
_unsuited_servers: set[str] = set()


def size_in(url: str, stat: Stat) -> int:
    if stat.is_folder:
        raise DataError(f"{shown(url)} is a folder. Name files, or a pattern such as 'data/*'.")
    if stat.size is None:
        raise DataError(f"The server doesn't say how long {shown(url)} is. Download it first.")
    return stat.size


@dataclass
class Run:
    """Near ranges of a file, which share requests. `members` are their numbers."""

    start: int
    stop: int
    members: list[int]


def runs_of(extents: Sequence[Extent], gap: int = 0, longest: int = 0) -> list[Run]:
    """Joins ranges that are at most `gap` bytes apart, into runs of at most `longest` bytes."""
    gap, longest, runs = gap or _LARGEST_GAP, longest or _LONGEST_RUN, list[Run]()
    for number in sorted(range(len(extents)), key=extents.__getitem__):
        start, stop = extents[number]
        if not runs or start - runs[-1].stop > gap or stop - runs[-1].start > longest:
            runs.append(Run(start, stop, []))
        runs[-1].stop = max(runs[-1].stop, stop)
        runs[-1].members.append(number)
    return runs


def read(url: str, offset: int, size: int | None) -> bytes:
    cache = disk_cache.current()
    if type(url) is PinnedPath:
        # Each reply shows its version, but a read from the cache has none.
        version = RemoteVersion(url, _recent(url, cache) if cache else url.stat)
        return version.read(offset, version.size if size is None else size)
    if cache and not offset and size is None and (data := _first_download(url, cache)) is not None:
        return data
    if cache and (stat := _recent(url, cache)).size is not None:
        with contextlib.suppress(FileChanged):  # one request can't mix two versions
            if (version := RemoteVersion(url, stat)).cache:
                return version.read(offset, stat.size + 1 if size is None else size)
    return urls.fetch(url, offset, size).data


def _key(url: str, number: int) -> str:
    return f"chunk {number} of {CHUNK_BYTES} in {url}"


def _recent(url: str, cache: disk_cache.DiskCache) -> Stat:
    if stat := versions.remembered(url):
        return stat
    if (kept := cache.stamp_of(_key(url, 0))) and listings.confirms(url, kept, cache):
        return Stat.of_version(kept)
    return versions.recent(url)


def _first_download(url: str, cache: disk_cache.DiskCache) -> bytes | None:
    """All of a small file that the cache lacks, in one request, whose reply shows the version.

    Of a larger file, it only keeps the first chunk.
    """
    key, server = _key(url, 0), "/".join(url.split("/", 3)[:3])
    is_suited = server not in _unsuited_servers and clients.replies_with_versions(url)
    if not is_suited or versions.remembered(url) or cache.has(key):
        return None
    whole = None

    def download() -> tuple[bytes, str]:
        nonlocal whole
        reply = urls.fetch(url, 0, CHUNK_BYTES)
        length, total = len(reply.data), reply.span.rpartition("/")[2]
        is_all = total == str(length) if total else reply.is_delimited and length < CHUNK_BYTES
        if not reply.mark:
            _unsuited_servers.update([server] if length else [])
            return b"", ""
        stat = Stat.marked(length, reply.mark) if is_all else versions.current(url)
        whole = reply.data if is_all else None
        is_chunk = stat.has_mark(reply.mark) and length == min(stat.size or 0, CHUNK_BYTES)
        is_kept = is_chunk and (stat.size or 0) <= cache.most_bytes
        return reply.data, (stat.version or "") if is_kept else ""

    try:
        # Another process's download may be older than this epoch, so it is checked as any other.
        cache.get_or_replace(key, download, bool)
    except urls.NoRanges:
        _unsuited_servers.add(server)
    return whole


class RemoteVersion:
    """One version of a remote file. Its methods may be called from any thread."""

    def __init__(self, url: str, stat: Stat) -> None:
        if type(url) is PinnedPath and stat != url.stat:
            raise versions.changed(url)
        self.size = size_in(url, stat)
        self.chunks = math.ceil(self.size / CHUNK_BYTES)
        self._url, self.stat = url, stat
        cache, job = disk_cache.current(), job_epoch.get()
        if cache and not stat.version:
            warnings.warn(
                f"{'/'.join(shown(url).split('/')[:3])} gives no ETag or time for its files, so a "
                "change couldn't be noticed, and the disk cache doesn't keep them.",
                FeedlineWarning,
                stacklevel=1,
            )
        self.cache = cache if cache and stat.version and self.size <= cache.most_bytes else None
        self._job_began = job.began if job else _IMPORTED_AT

    def read(self, offset: int, size: int) -> bytes:
        if (stop := min(offset + size, self.size)) <= offset:
            return b""
        if not self.cache:
            return self._fetch(offset, stop - offset)
        numbers = range(offset // CHUNK_BYTES, (stop - 1) // CHUNK_BYTES + 1)
        parts = {number: self._overlap(number, offset, stop) for number in numbers}
        pieces = [entry.read(*parts[n]) if (entry := self._entry(n)) else None for n in numbers]
        missing = [number for number, piece in zip(numbers, pieces, strict=True) if not piece]
        # Looking once a chunk is enough to stay ahead of a reader that goes straight on.
        if (missing or offset <= numbers[-1] * CHUNK_BYTES) and not threads.is_making_source():
            self._fill_ahead(numbers.stop)
        fetched = iter(threads.side_by_side(lambda n: self._new_piece(n, *parts[n]), missing))
        return b"".join([piece or next(fetched) for piece in pieces])

    def chunk(
        self,
        number: int,
        spared_since: float = math.inf,
        on_arrival: Callable[[bytes], Any] = id,
        is_read: bool = True,
    ) -> bytes:
        """`on_arrival` gets a download before it is written to the cache.

        Unless `is_read`, the chunk is only wanted in the cache, and isn't copied out of it.
        """

        def download() -> bytes:
            on_arrival(data := self._fetch(number * CHUNK_BYTES, self._length(number)))
            return data

        if not self.cache:
            return download()
        key, stamp = self._key(number), str(self.stat.version)
        found = self.cache.get_or_replace(
            key, lambda: (download(), stamp), stamp.__eq__, spared_since, is_read
        )
        return found[0]

    def has_cached(self, number: int) -> bool:
        return bool(self.cache and self.cache.stamp_of(self._key(number)) == self.stat.version)

    def open_cached(self, number: int) -> io.FileIO | None:
        return entry.file if (entry := self._entry(number)) else None

    def _entry(self, number: int) -> disk_cache.Entry | None:
        stamp = str(self.stat.version)
        return self.cache.open(self._key(number), stamp.__eq__) if self.cache else None

    def keep_beginning(self, chunks: int) -> None:
        if self.cache:
            most = self.cache.most_bytes // (_BEGINNINGS_A_CACHE * CHUNK_BYTES)
            for number in range(min(self.chunks, chunks, most)):
                self.chunk(number, is_read=False)

    def _key(self, number: int) -> str:
        return _key(self._url, number)

    def _length(self, number: int) -> int:
        return min(CHUNK_BYTES, self.size - number * CHUNK_BYTES)

    def _overlap(self, number: int, offset: int, stop: int) -> tuple[int, int]:
        """Where a range starts within a chunk, and how many of its bytes lie there."""
        start = max(offset - number * CHUNK_BYTES, 0)
        return start, min(stop - number * CHUNK_BYTES, self._length(number)) - start

    def _new_piece(self, number: int, start: int, size: int) -> bytes:
        assert self.cache
        length = self._length(number)
        if 2 * size >= length:
            return self.chunk(number)[start : start + size]
        # A small read evicts nothing that its job uses. With more data than room, each of a
        # shuffle's records would otherwise cost a whole chunk.
        if not threads.is_making_source() and self.cache.has_room(length, self._job_began):
            return self.chunk(number, self._job_began)[start : start + size]
        return self._fetch(number * CHUNK_BYTES + start, size)

    def _fill_ahead(self, first: int) -> None:
        assert self.cache
        for number in range(first, min(first + _CHUNKS_AHEAD, self.chunks)):
            if _chunks_under_way.admits(key := self._key(number)) and not self.has_cached(number):
                if not self.cache.has_room(self._length(number), self._job_began):
                    return
                keep = partial(self.chunk, number, self._job_began, is_read=False)
                _chunks_under_way.start(key, keep)

    def _fetch(self, offset: int, size: int) -> bytes:
        """The store is asked for the version only where a reply doesn't show it."""
        data = b""
        while len(data) < size:
            reply = urls.fetch(self._url, offset + len(data), size - len(data))
            data += reply.data
            is_known = self.stat.has_mark(reply.mark) if self.stat.version else len(data) == size
            if (not is_known and versions.current(self._url) != self.stat) or not reply.data:
                raise versions.changed(self._url)
        return data


def opened(url: str) -> BinaryIO:
    beginning, version, first = _beginnings.take(url), _fresh(url), b""
    if beginning and beginning[0] == version.stat:
        first = beginning[1]
    return io.BufferedReader(_Stream(version, first), _BUFFER_BYTES)


def expect(here: list[str], later: list[str]) -> None:
    """This process opens the files `here` now. The `later` ones may go to other processes."""
    if not disk_cache.current():
        _beginnings.expect(here, later)
        return
    for url in here[1:] + later:
        if _files_under_way.admits(url):
            _files_under_way.start(url, _keep_beginning, url, url in here)


def _keep_beginning(url: str, is_due: bool) -> None:
    """A later file's first chunk hides the wait for the server, and its others are in no hurry."""
    (version := _fresh(url)).keep_beginning(_BEGINNING_CHUNKS if is_due else 1)
    if not is_due and version.chunks > 1:
        with _later_chunks:
            version.keep_beginning(_BEGINNING_CHUNKS)


def _beginning(url: str) -> Beginning:
    version = _fresh(url)
    return version.stat, version.chunk(0) if version.stat.version else b""


_beginnings = Beginnings(_beginning)


def _fresh(url: str) -> RemoteVersion:
    return RemoteVersion(url, versions.recent(url, _FRESH_SECONDS))


class _Download:
    def __init__(self, version: RemoteVersion, number: int) -> None:
        self._arrived = Future[bytes]()
        self.stored = threads.started(version.chunk, number, math.inf, self._arrived.set_result)
        _held.add(self)

    def soonest(self) -> bytes:
        """The chunk as soon as it is here, which may be before it is in the cache."""
        wait([self._arrived, self.stored], return_when=FIRST_COMPLETED)
        return (self.stored if self.stored.done() else self._arrived).result()


_held = weakref.WeakSet[_Download]()


class _Seekable(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position


class _Stream(_Seekable):
    """Downloads chunks ahead of a reader that goes straight on. Cached ones are read in place."""

    def __init__(self, version: RemoteVersion, first_chunk: bytes) -> None:
        super().__init__(version.size)
        self._version, self._first_chunk = version, first_chunk
        self._last_stop = -math.inf
        self._downloads: dict[int, _Download] = {}
        self._ahead = 0
        # The chunk that is being read, and its number.
        self._chunk: io.BytesIO | io.FileIO = io.BytesIO()
        self._number = -1

    def readinto(self, buffer: Any) -> int:
        target = rest = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        while rest:
            count = self._fill(rest)
            self._last_stop = self._position = self._position + count
            rest = rest[count:]
        return len(target)

    def close(self) -> None:
        # So that the last chunk is in the cache if the process ends now.
        if download := self._downloads.get(self._number):
            wait([download.stored], _CLOSING_SECONDS)
        self._downloads, self._first_chunk = {}, b""
        self._chunk.close()
        super().close()

    def _fill(self, target: memoryview) -> int:
        """Reads at least one byte into `target`, and returns how many."""
        number, start = divmod(self._position, CHUNK_BYTES)
        if number != self._number and (number in self._downloads or self._goes_straight_on()):
            self._enter(number)
        if number == self._number:
            with contextlib.suppress(OSError):  # the cache's disk has failed, so ask the server
                self._chunk.seek(start)
                # In the cache, a stamp follows the chunk.
                if count := self._chunk.readinto(target[: CHUNK_BYTES - start]):
                    return count
        data = self._version.read(self._position, len(target))
        target[: len(data)] = data
        return len(data)

    def _goes_straight_on(self) -> bool:
        if self._position:
            return 0 <= self._position - self._last_stop <= _LARGEST_SKIP
        # A source that is being made may want only a header. A small file still comes whole, as
        # a server that knows no ranges sends it.
        return not threads.is_making_source() or self._version.size <= CHUNK_BYTES

    def _enter(self, number: int) -> None:
        first, self._first_chunk, old = self._first_chunk, b"", self._downloads
        cached = io.BytesIO(first) if first and not number else self._version.open_cached(number)
        must_wait = not (cached or (number in old and old[number].stored.done()))
        if not self._position:
            self._ahead = _FIRST_AHEAD
        elif number == self._number + 1 and must_wait:
            self._ahead = min(max(2 * self._ahead, 1), _MOST_AHEAD)
        wanted = range(number, min(number + self._ahead + 1, self._version.chunks))
        self._downloads = old = {n: old[n] for n in wanted if n in old}
        self._chunk.close()
        self._number = -1
        for n in wanted:
            has_place = n <= number + 1 or len(_held) < _MOST_HELD
            is_cached = cached if n == number else self._version.has_cached(n)
            if has_place and not is_cached and n not in old:
                self._downloads[n] = _Download(self._version, n)
        self._chunk, self._number = cached or io.BytesIO(self._downloaded(number)), number

    def _downloaded(self, number: int) -> bytes:
        # Out of the dict while it may fail, so that another read would try again.
        download = self._downloads.pop(number)
        data = download.soonest() if self._last_stop < 0 else download.stored.result()
        self._downloads[number] = download
        return data


def all_fit(sizes: Iterable[int]) -> bool:
    """Whether `Pieces` has room for all of the files of these sizes."""
    return sum(math.ceil(size / PIECE_BYTES) for size in sizes) <= PIECES_KEPT


class Pieces:
    """Reads remote files. A short read fetches and keeps the piece that it lies in."""

    def __init__(self, keeps_all: bool) -> None:
        self._keeps_all = keeps_all
        self._piece = lru_cache(PIECES_KEPT)(read)
        self._last = "", 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Pieces, (self._keeps_all,)

    def read(self, url: str, size: int, start: int, stop: int) -> bytes:
        """From a file of `size` bytes."""
        stop, short = min(stop, size), PIECE_BYTES // 4
        (last_url, last_stop), self._last = self._last, (url, stop)
        goes_on = url == last_url and 0 <= start - last_stop <= PIECE_BYTES
        # In a shuffle of much data, a piece would be gone before more of it was wanted.
        is_reused = self._keeps_all or goes_on or size <= short
        if not is_reused or (stop - start > short and size > PIECE_BYTES):
            return read(url, start, stop - start) if stop > start else b""
        pieces = []
        for first in range(start - start % PIECE_BYTES, stop, PIECE_BYTES):
            piece = self._piece(url, first, min(PIECE_BYTES, size - first))
            pieces.append(piece[max(start - first, 0) : stop - first])
        return b"".join(pieces)


@dataclass
class _Window:
    """What is `held` of a run, from `offset` on. A fetch adds `step` bytes."""

    run: Run
    step: int
    offset: int
    held: bytes = b""


class RangesFile(_Seekable):
    """A remote file whose `extents` are read in turns, each from its start to its end.

    The columns of a row group are read so. `extents` is called at the first read.
    """

    def __init__(
        self, pieces: Pieces, url: str, size: int, extents: Callable[[], list[Extent]]
    ) -> None:
        super().__init__(size)
        self._fetch, self._extents = partial(pieces.read, url, size), extents

    @cached_property
    def _windows(self) -> list[_Window]:
        extents = self._extents()
        total = max(sum(stop - start for start, stop in extents), 1)
        longest = HELD_BYTES if total <= HELD_BYTES else PIECE_BYTES
        # The runs advance together, each at a pace that follows its size.
        return [
            _Window(run, max(longest, HELD_BYTES * (run.stop - run.start) // total), run.start)
            for run in runs_of(extents, PIECE_BYTES // 4, longest)
        ]

    def read(self, size: int = -1) -> bytes:
        start, stop = self._position, self._position + size
        number = bisect_right(self._windows, start, key=attrgetter("run.start")) - 1
        if number < 0 or start < (window := self._windows[number]).offset:
            data = self._fetch(start, stop)
        else:
            if stop > (end := window.offset + len(window.held)):
                run = window.run
                # A run that fits in one step has several extents, which are read in any order.
                first = window.offset if window.step >= run.stop - run.start else start
                end = max(end, first)
                more = self._fetch(end, max(stop, min(end + window.step, run.stop)))
                window.offset, window.held = first, window.held[first - window.offset :] + more
            data = window.held[start - window.offset : stop - window.offset]
        self._position += len(data)
        return data
