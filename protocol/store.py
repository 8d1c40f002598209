"""Numbered records in memory that a process shares with its forks. Records never change."""

import fcntl
import mmap
import os
import struct
import weakref
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

from feedline.protocol import local_ranks, system
from feedline.protocol.errors import FeedlineError
from feedline.protocol.messages import Frame
from feedline.protocol.slots import ALIGNMENT, MADV_POPULATE_WRITE, aligned

# The file is sparse: two words of state, a word for each record's offset, then the records.
_USED, _IS_FULL, _FIRST_OFFSET = 0, 1, 2
# The bytes of the file that stand for two locks. The kernel frees one if its holder dies.
_RESERVING, _WRITING = 0, 1
_WORD = struct.Struct("Q")
_LARGEST_TABLE_BYTES = _WORD.size << 32


class Store:
    """Holds up to `max_bytes`, or this rank's part of half of the memory that is free.

    A pickled one arrives empty. Under a limit on the process it is smaller, and may have no place
    for high numbers.
    """

    def __init__(self, max_bytes: int | None) -> None:
        self._max_bytes = max_bytes
        self._descriptor = system.anonymous_file("feedline-cache")
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        wanted = (
            system.free_memory() // 2 // local_ranks.count() if max_bytes is None else max_bytes
        )
        most = system.mappable_bytes()
        self._room = min(wanted, most - most // 8)
        table_bytes = min(most - self._room, _LARGEST_TABLE_BYTES)
        self._start = max(table_bytes - table_bytes % ALIGNMENT, ALIGNMENT)
        self._most_records = self._start // _WORD.size - _FIRST_OFFSET
        try:
            os.ftruncate(self._descriptor, self._start + self._room)
            self._mapping = mmap.mmap(self._descriptor, 0)
        except OSError as error:
            raise FeedlineError(
                f"cache can't set aside {self._start + self._room:,} bytes of shared memory "
                f"({error.strerror}). Pass a smaller max_bytes, raise `ulimit -v` and `ulimit -f`, "
                "or leave the cache out."
            ) from None
        self._memory = memoryview(self._mapping)
        self._words = self._memory[: self._start].cast("Q")

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._max_bytes,)

    @property
    def fill(self) -> tuple[int, int]:
        """The bytes that it holds, and those that it may."""
        return self._words[_USED], self._room

    def get(self, number: int) -> list[Frame] | None:
        """The record's frames, read-only."""
        offset = self._words[_FIRST_OFFSET + number] if number < self._most_records else 0
        if not offset:
            return None
        record = self._memory[offset:].toreadonly()
        (count,) = _WORD.unpack_from(record)
        sizes = struct.unpack_from(f"{count}Q", record, _WORD.size)
        return [record[start : start + n] for start, n in zip(_starts(sizes), sizes, strict=False)]

    def put(self, number: int, make_frames: Callable[[], list[Frame]]) -> None:
        """Keep a record if there is room."""
        words = self._words
        if words[_IS_FULL] or number >= self._most_records or words[_FIRST_OFFSET + number]:
            return
        frames = make_frames()
        sizes = list(map(len, frames))
        *starts, size = _starts(sizes)
        if (offset := self._reserve(size)) is None:
            return
        header = struct.pack(f"{len(sizes) + 1}Q", len(sizes), *sizes)
        self._write(offset, size, zip([0, *starts], [header, *frames], strict=True))
        # Last, so that a worker killed on the way leaves no half record.
        words[_FIRST_OFFSET + number] = offset

    def _write(self, offset: int, size: int, pieces: Iterable[tuple[int, Frame]]) -> None:
        """`pwrite` costs half as much as the mapping's fresh pages, but only one runs at a time."""
        if not self._try_lock(_WRITING) and self._populated(offset, size):
            for start, piece in pieces:
                self._memory[offset + start : offset + start + len(piece)] = piece
            return
        try:
            for start, piece in pieces:
                while len(piece):
                    written = os.pwrite(self._descriptor, piece, offset + start)
                    start, piece = start + written, memoryview(piece)[written:]
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _WRITING)

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError:
            return False
        return True

    def _populated(self, offset: int, size: int) -> bool:
        """False before Linux 5.14, and on a full disk, where touching the pages would be fatal."""
        start = offset - offset % mmap.PAGESIZE
        try:
            self._mapping.madvise(MADV_POPULATE_WRITE, start, offset + size - start)
        except OSError:
            return False
        return True

    def _reserve(self, size: int) -> int | None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, _RESERVING)
        try:
            used = self._words[_USED]
            if used + size > self._room:
                self._words[_IS_FULL] = size < self._room // 100
                return None
            self._words[_USED] = used + size
            return self._start + used
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _RESERVING)


def _starts(sizes: Any) -> list[int]:
    """Where each frame of a record begins, and where the record ends."""
    return list(accumulate(map(aligned, sizes), initial=aligned(_WORD.size * (len(sizes) + 1))))
