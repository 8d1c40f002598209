"""Finding and reading files, which are local paths or fsspec URLs. Formats need only this."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

from feedline.errors import UnreachableError
from feedline.storage import local_files, patterns, pins, remote_ranges, remote_stream, versions
from feedline.storage.options import StorageOptions as StorageOptions
from feedline.storage.options import labelled as labelled
from feedline.storage.patterns import Path as Path
from feedline.storage.patterns import Paths as Paths
from feedline.storage.patterns import expand as expand
from feedline.storage.patterns import located as located
from feedline.storage.patterns import matched as matched
from feedline.storage.remote_stream import expect as expect
from feedline.storage.threads import each as each
from feedline.storage.threads import gathered as gathered
from feedline.storage.urls import is_url as is_url
from feedline.storage.urls import retried as retried
from feedline.storage.urls import shown as shown
from feedline.storage.urls import split_query as split_query


def exists(path: str) -> bool:
    if not is_url(path):
        return os.path.isfile(path)
    return (stat := patterns.stat_if_there(path)) is not None and not stat.is_folder


def pinned(path: str) -> str:
    """The path of the file as it is now. Reading another version there raises `FileChanged`."""
    if type(path) is pins.PinnedPath:
        return path
    if is_url(path):
        return pins.PinnedPath(path, versions.recent(path))
    return pins.PinnedPath(path, pins.local_stat(retried(path, lambda: os.stat(path))))


def all_pinned(paths: Sequence[str]) -> list[str]:
    return each(pinned, paths)


def check_mapped(path: str) -> None:
    """For a pinned local file that is read through a memory map, which shows every change."""
    pins.check_local(path, retried(path, lambda: os.stat(path)))


def size_of(path: str) -> int:
    if type(path) is pins.PinnedPath and is_url(path):
        return remote_ranges.size_in(path, path.stat)
    if not is_url(path):
        return retried(path, lambda: os.path.getsize(path))
    return remote_ranges.size_in(path, versions.recent(path))


def version(path: str) -> str:
    """A text that changes when the file does. If the server gives no sign, it always does."""
    if is_url(path):
        return versions.recent(path).version or secrets.token_hex(8)
    stat = retried(path, lambda: os.stat(path))
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def read(path: str, offset: int = 0, size: int | None = None) -> bytes:
    """`size` bytes, or all, from `offset`. Fewer only at the file's end."""
    if size == 0:
        return b""
    reader = remote_ranges.read if is_url(path) else local_files.read
    return reader(path, offset, size)


def opened(path: str) -> BinaryIO:
    """A buffered, seekable file. A remote one reads ahead, and outlasts a dropped connection.

    All that it gives is of one version of the file, or it raises `FileChanged`.
    """
    return remote_stream.opened(path) if is_url(path) else local_files.opened(path)


@contextmanager
def reading(path: str) -> Iterator[BinaryIO]:
    """The open file. If the disk fails meanwhile, the error names it."""
    try:
        with opened(path) as file:
            yield file
    except OSError as error:
        problem = f"can't be read ({error}). Check its disk."
        raise UnreachableError(f"{shown(path)} {problem}") from error
