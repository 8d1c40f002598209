"""A remote file as a file object, which reads ahead of a reader that goes straight on."""

import io
import math
import os
import weakref
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, BinaryIO

from feedline.storage import disk_cache, remote_ranges, threads, versions
from feedline.storage.remote_ranges import RemoteVersion

# The least that a read asks the server for.
_BUFFER_BYTES = 64 << 10
# A reader that skips no more than this, as from one record's header to the next, goes straight on.
_LARGEST_GAP = 1 << 20
# Chunks ahead in one file. It doubles whenever the reader has had to wait.
_FIRST_AHEAD, _MOST_AHEAD = 2, 8
# While the process holds so many, each file gets only the chunk that it is in and the next.
_MOST_HELD = 16
_CLOSING_SECONDS = 1
# A file is opened with a version that is at most this old, so that `expect` can ask for it.
_FRESH_SECONDS = 5
_MOST_EXPECTED = 12

_expected: set[str] = set()
os.register_at_fork(after_in_child=_expected.clear)


def opened(url: str) -> BinaryIO:
    return io.BufferedReader(_RemoteFile(_fresh(url)), _BUFFER_BYTES)


def expect(here: list[str], anywhere: list[str]) -> None:
    """Prepare in the background for files that this process, or any, will soon open.

    Errors are dropped. Whoever opens the file will meet them.
    """

    def prepare(url: str) -> None:
        try:
            _fresh(url).keep_beginning()
        finally:
            _expected.discard(url)

    for url in here + anywhere if disk_cache.current() else here:
        if url not in _expected and len(_expected) < _MOST_EXPECTED:
            _expected.add(url)
            threads.started(prepare, url)


def _fresh(url: str) -> RemoteVersion:
    return RemoteVersion(url, versions.recent(url, _FRESH_SECONDS))


class _Download:
    def __init__(self, version: RemoteVersion, number: int) -> None:
        self._arrived = Future[bytes]()
        self.stored = threads.started(version.chunk, number, self._arrived.set_result)
        _held.add(self)

    def soonest(self) -> bytes:
        """The chunk as soon as it is here, which may be before it is in the cache."""
        wait([self._arrived, self.stored], return_when=FIRST_COMPLETED)
        return (self.stored if self.stored.done() else self._arrived).result()


_held = weakref.WeakSet[_Download]()


class _RemoteFile(io.RawIOBase):
    def __init__(self, version: RemoteVersion) -> None:
        self._version = version
        self._position = 0
        self._last_stop = -math.inf
        self._downloads: dict[int, _Download] = {}
        self._ahead = 0
        # The chunk that is being read, and its number.
        self._chunk, self._number = memoryview(b""), -1

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._version.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target, done = memoryview(buffer).cast("B"), 0
        wanted = min(len(target), self._version.size - self._position)
        while done < wanted:
            data = self._some(wanted - done)
            target[done : done + len(data)] = data
            done += len(data)
            self._last_stop = self._position = self._position + len(data)
        return done

    def close(self) -> None:
        # So that the last chunk is in the cache if the process ends now.
        if download := self._downloads.get(self._number):
            wait([download.stored], _CLOSING_SECONDS)
        self._downloads, self._chunk = {}, memoryview(b"")
        super().close()

    def _some(self, wanted: int) -> bytes | memoryview:
        number, start = divmod(self._position, remote_ranges.CHUNK_BYTES)
        if number != self._number:
            if number not in self._downloads and not self._goes_straight_on():
                return self._version.read(self._position, wanted)
            self._enter(number)
        return self._chunk[start : start + wanted]

    def _goes_straight_on(self) -> bool:
        if self._position:
            return 0 <= self._position - self._last_stop <= _LARGEST_GAP
        # A source that is being made may want only a header. A small file still comes whole, as
        # a server that knows no ranges sends it.
        return not threads.is_making_source() or self._version.size <= remote_ranges.CHUNK_BYTES

    def _enter(self, number: int) -> None:
        is_first, old = self._last_stop < 0, self._downloads
        if not self._position:
            self._ahead = _FIRST_AHEAD
        elif number == self._number + 1 and not (number in old and old[number].stored.done()):
            self._ahead = min(max(2 * self._ahead, 1), _MOST_AHEAD)
        wanted = range(number, min(number + self._ahead + 1, self._version.chunks))
        self._downloads = old = {n: old[n] for n in wanted if n in old}
        self._chunk, self._number = memoryview(b""), -1
        for n in wanted:
            if n not in old and (n <= number + 1 or len(_held) < _MOST_HELD):
                self._downloads[n] = _Download(self._version, n)
        # Out of the dict while it may fail, so that another read would try again.
        download = self._downloads.pop(number)
        data = download.soonest() if is_first else download.stored.result()
        self._downloads[number], self._chunk, self._number = download, memoryview(data), number
