"""Finding and reading files, which are local paths or fsspec URLs. Formats need only this."""

import io
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from stat import S_ISREG
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline.errors import DataError, UnreachableError
from feedline.storage import overlap, remote, threads, versions
from feedline.storage.options import StorageOptions as StorageOptions
from feedline.storage.options import labelled as labelled
from feedline.storage.patterns import Path as Path
from feedline.storage.patterns import Paths as Paths
from feedline.storage.patterns import as_listed as as_listed
from feedline.storage.patterns import exists as exists
from feedline.storage.patterns import expand as expand
from feedline.storage.patterns import located as located
from feedline.storage.patterns import matched as matched
from feedline.storage.remote import expect as expect
from feedline.storage.threads import each as each
from feedline.storage.urls import is_url as is_url
from feedline.storage.urls import retried as retried
from feedline.storage.urls import shown as shown
from feedline.storage.urls import split_query as split_query

T = TypeVar("T")
# A file, and the offsets of a first byte and of the one after the last.
Range = tuple[str, int, int]
_Target = tuple[str, int, NDArray[Any]]


def _with_descriptor(path: str, action: Callable[[int], T]) -> T:
    """`action` reads the local file. If the path is pinned, its version is checked afterwards."""

    def checked() -> T:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            result = action(descriptor)
            if type(path) is versions.PinnedPath:
                versions.check_local(path, os.fstat(descriptor))
            return result
        finally:
            os.close(descriptor)

    return retried(path, checked)


def _with_each_descriptor(
    by_file: dict[str, list[T]], action: Callable[[list[T], int], None]
) -> None:
    """`action` does some reads of one local file. Where reads wait, threads share a file."""
    if not by_file:
        return
    place, shares = os.path.dirname(next(iter(by_file))), list(by_file.items())
    if overlap.is_slow(place):
        size = -(-sum(map(len, by_file.values())) // overlap.MOST_AT_ONCE)
        shares = [(p, own[n : n + size]) for p, own in shares for n in range(0, len(own), size)]
    overlap.gathered(lambda s: _with_descriptor(s[0], partial(action, s[1])), shares, place)


def _read_at(descriptor: int, offset: int, size: int) -> bytes:
    """Fewer bytes only at the file's end. One call gives at most 2 GiB, and less on some mounts."""
    data = os.pread(descriptor, size, offset)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data


def _read_rest(path: str, offset: int, descriptor: int) -> bytes:
    """With few system calls: where reads overlap, each of them hands the GIL to another thread."""
    status = os.fstat(descriptor)
    if offset:
        os.lseek(descriptor, offset, os.SEEK_SET)
    size = max(status.st_size - offset, 0)
    data = os.read(descriptor, size)
    if not size or len(data) < size:  # a pipe, a file of /proc, or a read that was cut short
        data = b"".join([data, *iter(partial(os.read, descriptor, max(size, 1 << 16)), b"")])
    _check_unchanged(path, status, descriptor)
    return data


def _check_unchanged(path: str, then: os.stat_result, descriptor: int) -> None:
    now = os.fstat(descriptor)
    has_changed = now.st_mtime_ns != then.st_mtime_ns or now.st_size != then.st_size
    if has_changed and S_ISREG(now.st_mode):
        raise versions.changed(path)


class _SteadyFile(io.FileIO):
    """A local file that raises, rather than give bytes that were written since it was opened.

    Each read is checked once it is done, since a write sets the file's time first.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._path, self._status = path, os.fstat(self.fileno())
        try:
            versions.check_local(path, self._status)
        except versions.FileChanged:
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
        _check_unchanged(self._path, self._status, self.fileno())


def local_status(path: str) -> os.stat_result:
    return retried(path, lambda: os.stat(path))


def pinned(path: str) -> versions.PinnedPath:
    """The path of the file as it is now. Reading another version there raises `FileChanged`."""
    if type(path) is versions.PinnedPath:
        return path
    stat = versions.recent(path) if is_url(path) else versions.local_stat(local_status(path))
    return versions.PinnedPath(path, stat)


def all_pinned(paths: Sequence[str]) -> list[str]:
    return each(pinned, paths)


def check_mapped(path: str) -> None:
    """For a pinned local file that is read through a memory map, which shows every change."""
    versions.check_local(path, local_status(path))


def size_of(path: str) -> int:
    return remote.size_in(path, pinned(path).stat) if is_url(path) else local_status(path).st_size


def version(path: str) -> str:
    """A text that changes when the file does. If the server gives no sign, it always does."""
    if is_url(path):
        return versions.recent(path).version or secrets.token_hex(8)
    stat = local_status(path)
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def read(path: str, offset: int = 0, size: int | None = None) -> bytes:
    """`size` bytes, or all, from `offset`. Fewer only at the file's end."""
    if size == 0:
        return b""
    if is_url(path):
        return remote.read(path, offset, size)
    if size is not None:
        return _with_descriptor(path, lambda descriptor: _read_at(descriptor, offset, size))
    return _with_descriptor(path, partial(_read_rest, path, offset))


def opened(path: str) -> BinaryIO:
    """A buffered, seekable file. A remote one reads ahead, and outlasts a dropped connection.

    All that it gives is of one version of the file, or it raises `FileChanged`.
    """
    if is_url(path):
        return remote.opened(path)
    return retried(path, lambda: io.BufferedReader(_SteadyFile(path)))


@contextmanager
def reading(path: str) -> Iterator[BinaryIO]:
    """The open file. If the disk fails meanwhile, the error names it."""
    try:
        with opened(path) as file:
            yield file
    except OSError as error:
        raise UnreachableError(f"{shown(path)} can't be read ({error}). Check its disk.") from error


def read_ranges(ranges: Sequence[Range], joins: bool = True) -> list[bytes]:
    """The bytes of each range, which are fewer only at a file's end.

    With `joins`, near ranges of a remote file share a request, which also fetches what is between.
    """
    results = [b""] * len(ranges)
    by_file: dict[str, list[int]] = {}
    for number, (path, _, _) in enumerate(ranges):
        by_file.setdefault(path, []).append(number)

    def read_local(numbers: list[int], descriptor: int) -> None:
        for number in numbers:
            _, start, stop = ranges[number]
            results[number] = _read_at(descriptor, start, stop - start)

    def read_remote(request: tuple[list[int], remote.Run]) -> None:
        numbers, run = request
        data = read(ranges[numbers[0]][0], run.start, run.stop - run.start)
        for number in numbers:
            _, start, stop = ranges[number]
            results[number] = data[start - run.start : stop - run.start]

    requests, local = [], {}
    for path, numbers in by_file.items():
        if not is_url(path):
            local[path] = numbers
        elif joins:
            runs = remote.runs_of([ranges[number][1:] for number in numbers])
            requests += [([numbers[member] for member in run.members], run) for run in runs]
        else:
            requests += [([number], remote.Run(*ranges[number][1:], [0])) for number in numbers]
    _with_each_descriptor(local, read_local)
    threads.side_by_side(read_remote, requests, overlap.MOST_AT_ONCE)
    return results


def read_exactly(ranges: Sequence[Range]) -> list[bytes]:
    """`read_ranges`, for ranges that were within their files when the source was made."""
    found = read_ranges(ranges)
    for (path, start, stop), data in zip(ranges, found, strict=True):
        if len(data) < stop - start:
            raise DataError(f"{shown(path)} has shrunk. Copy it again.")
    return found


def read_into(targets: Sequence[_Target]) -> None:
    """Fill each contiguous 1-D array from its file and offset. Local bytes are copied only once."""
    by_file: dict[str, list[_Target]] = {}
    for target in targets:
        by_file.setdefault(target[0], []).append(target)
    unfilled = [target for url in list(filter(is_url, by_file)) for target in by_file.pop(url)]

    def fill(own: list[_Target], descriptor: int) -> None:
        unfilled.extend([t for t in own if os.preadv(descriptor, [t[2].data], t[1]) < t[2].nbytes])

    _with_each_descriptor(by_file, fill)
    ranges = [(path, start, start + array.nbytes) for path, start, array in unfilled]
    for (_, _, array), data in zip(unfilled, read_exactly(ranges), strict=True):
        array[:] = np.frombuffer(data, array.dtype)
