"""A video file's bytes by range, whether they are in memory or at a path or URL."""

import io
import os
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

from feedline.storage import files
from feedline.transforms.base import encoded_bytes

# Neighbouring headers come with one read.
_LEAST_READ = 4096


class InMemory:
    # What tells this version of the file from all other files, if that takes no reading.
    identity: tuple[str, str] | None = None

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, part: slice) -> bytes:
        return self._data[part]

    def whole(self) -> bytes:
        return self._data

    def ranges(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        return [self._data[start:stop] for start, stop in ranges]

    def opened(self) -> AbstractContextManager[BinaryIO]:
        return io.BytesIO(self._data)


class Stored:
    """One version of the file, which is open only during a read."""

    def __init__(self, path: str) -> None:
        # In this order, a file replaced in between fails its reads. It never gets the old index.
        self.path = files.pinned(path)
        self.identity = str(path), files.version(path)
        self._held_at, self._held = 0, b""

    def __len__(self) -> int:
        return files.size_of(self.path)

    def __getitem__(self, part: slice) -> bytes:
        start, stop = part.start or 0, part.stop
        if start < self._held_at or stop > self._held_at + len(self._held):
            self._held = files.read(self.path, start, max(stop - start, _LEAST_READ))
            self._held_at = start
        return self._held[start - self._held_at : stop - self._held_at]

    def whole(self) -> bytes:
        return files.read(self.path)

    def ranges(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        return files.read_exactly([(self.path, start, stop) for start, stop in ranges])

    def opened(self) -> AbstractContextManager[BinaryIO]:
        return files.reading(self.path)


File = InMemory | Stored


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def video_file(data: Any) -> File:
    if is_path(data):
        return Stored(data if isinstance(data, str) else os.fsdecode(data))
    return InMemory(encoded_bytes(data, "a video"))
