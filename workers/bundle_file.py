"""Handing a bundle's frames to a job process: in a file in memory, or else through a socket."""

import fcntl
import io
import mmap
import os
import resource
import socket
import stat
import struct
from collections.abc import Iterator, Sequence

from feedline.protocol import system
from feedline.protocol.messages import Frame

_LENGTH = struct.Struct("<Q")
_WHOLE = b"whole"
# Arrays are used where they lie.
_ALIGNMENT = 64


def _next_start(end: int) -> int:
    """Where a frame begins if the one before ends at `end`. Its length lies between them."""
    start = end + _LENGTH.size
    return start + -start % _ALIGNMENT


def _pieces(frames: Sequence[Frame]) -> Iterator[Frame]:
    """The contents of a bundle's file, after the mark that says that the file is complete."""
    end = len(_WHOLE)
    for frame in frames:
        size, start = memoryview(frame).nbytes, _next_start(end)
        yield _LENGTH.pack(size).ljust(start - end, b"\0")
        yield frame
        end = start + size


def _size(frames: Sequence[Frame]) -> int:
    return len(_WHOLE) + sum(memoryview(piece).nbytes for piece in _pieces(frames))


def fits_in_file(frames: Sequence[Frame]) -> bool:
    """`ulimit -f` holds for files in memory too."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return limit == resource.RLIM_INFINITY or _size(frames) <= limit


def locked_file() -> io.FileIO:
    """A file in memory, for which `read` waits until `store` has filled it."""
    file = io.FileIO(system.anonymous_file("feedline-job"), "r+")
    fcntl.lockf(file, fcntl.LOCK_EX)
    return file


def store(frames: Sequence[Frame], locked: io.FileIO) -> None:
    with open(locked.fileno(), "wb", closefd=False) as file:
        file.seek(len(_WHOLE))
        file.writelines(_pieces(frames))
    os.pwrite(locked.fileno(), _WHOLE, 0)
    fcntl.lockf(locked, fcntl.LOCK_UN)


def send(frames: Sequence[Frame], connection: socket.socket) -> None:
    """In place of `store`. The connection's timeout holds for each pause, not for the whole."""
    with connection.makefile("wb") as file:
        file.write(_LENGTH.pack(_size(frames)) + _WHOLE)
        file.writelines(_pieces(frames))


def _contents(descriptor: int) -> memoryview | None:
    if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        with open(descriptor, "rb") as file:
            if len(length := file.read(_LENGTH.size)) < _LENGTH.size:
                return None
            memory = memoryview(mmap.mmap(-1, _LENGTH.unpack(length)[0], mmap.MAP_PRIVATE))
            return memory if file.readinto(memory) == len(memory) else None
    fcntl.lockf(descriptor, fcntl.LOCK_SH)
    if os.pread(descriptor, len(_WHOLE), 0) != _WHOLE:
        return None
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))


def read(descriptor: int) -> list[Frame] | None:
    """The frames that `store` or `send` wrote, unless they were cut short."""
    if (memory := _contents(descriptor)) is None:
        return None
    frames, end = [], len(_WHOLE)
    while end < len(memory):
        start = _next_start(end)
        end = start + _LENGTH.unpack_from(memory, end)[0]
        frames.append(memory[start:end])
    return frames
