"""Reading local files. Each read is checked once it is done, since a write sets the time first."""

import io
import os
import stat
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from feedline.storage import pins, urls

T = TypeVar("T")


def with_descriptor(path: str, action: Callable[[int], T]) -> T:
    """`action` reads the file. A pinned one must be its version afterwards."""

    def checked() -> T:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            result = action(descriptor)
            pins.check_local(path, os.fstat(descriptor))
            return result
        finally:
            os.close(descriptor)

    return urls.retried(path, checked)


def read_at(descriptor: int, offset: int, size: int) -> bytes:
    """Fewer bytes only at the file's end. One call gives at most 2 GiB, and less on some mounts."""
    data = os.pread(descriptor, size, offset)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data


def read(path: str, offset: int, size: int | None) -> bytes:
    def rest() -> bytes:
        with _SteadyFile(path) as file:
            if offset:
                file.seek(offset)
            return file.readall()

    if size is None:
        return urls.retried(path, rest)
    return with_descriptor(path, lambda descriptor: read_at(descriptor, offset, size))


def opened(path: str) -> BinaryIO:
    return urls.retried(path, lambda: io.BufferedReader(_SteadyFile(path)))


class _SteadyFile(io.FileIO):
    """It raises, rather than give bytes that were written since it was opened."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._path, self._status = path, os.fstat(self.fileno())
        try:
            pins.check_local(path, self._status)
        except pins.FileChanged:
            self.close()
            raise

    def readinto(self, buffer: Any, /) -> int | None:
        count = super().readinto(buffer)
        self._check()
        return count

    def readall(self) -> bytes:
        data = super().readall()
        self._check()
        return data

    def _check(self) -> None:
        now, then = os.fstat(self.fileno()), self._status
        has_changed = now.st_mtime_ns != then.st_mtime_ns or now.st_size != then.st_size
        if has_changed and stat.S_ISREG(now.st_mode):
            raise pins.changed(self._path)
