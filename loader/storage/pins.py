"""Holding a source to the versions of its files in which it found offsets, counts or types."""

import os
from typing import Any, Self

from feedline.errors import UnreachableError
from feedline.storage.disk_options import job_epoch
from feedline.storage.urls import Stat, shown

# For a service's worker, the version of its own copy of each pinned file.
_own_copies: dict[tuple[str, Stat], Stat] = {}


class FileChanged(UnreachableError):
    """A file is no longer the version whose reading has begun."""


class PinnedPath(str):
    """A path or URL at which only the version `stat` may be read.

    Two hosts' copies of a file differ in their times, so only its text and size describe the data.
    """

    stat: Stat

    def __new__(cls, path: str, stat: Stat) -> Self:
        pinned = super().__new__(cls, path)
        pinned.stat = stat
        return pinned

    def __reduce__(self) -> tuple[Any, ...]:
        return PinnedPath, (str(self), self.stat)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __fspath__(self) -> str:
        return str(self)


def changed(path: str, has_shrunk: bool = False) -> FileChanged:
    return FileChanged(
        f"{shown(path)} has {'shrunk' if has_shrunk else 'changed'}, and a file that changed while "
        "it was read would give parts of two versions. Make the data set again once it is written."
    )


def local_stat(status: os.stat_result) -> Stat:
    """Unlike the time of the inode's change, this outlasts a new link or mode."""
    return Stat(status.st_size, str(status.st_mtime_ns), False)


def check_local(path: str, status: os.stat_result) -> None:
    if type(path) is PinnedPath and (now := local_stat(status)) != path.stat:
        job = job_epoch.get()
        may_be_copy = job and job.options.yields_to_environment and now.size == path.stat.size
        if not may_be_copy or _own_copies.setdefault((path, path.stat), now) != now:
            raise changed(path, status.st_size < (path.stat.size or 0))
