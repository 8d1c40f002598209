"""The versions of files: what is known of them, and holding a source to those that it has seen.

A process remembers what it has lately learnt of remote files, so that it needn't ask before each
read. A new source, a new job and a new epoch all ask again. A source pins the files in which it
has found offsets, counts or types.
"""

import os
import time
from concurrent.futures import Future
from typing import Any, Self

from feedline.errors import UnreachableError
from feedline.storage import clients, threads, urls
from feedline.storage.options import JobEpoch, job_epoch
from feedline.storage.urls import Stat, shown

# A shuffle over many cached files would otherwise spend its time asking.
TRUSTED_SECONDS = 600
_MOST_ASKED = 100_000

_known: dict[str, tuple[Stat, JobEpoch | None, float]] = {}
_listed: dict[str, Future[None]] = {}
# For a service's worker, the version of its own copy of each pinned file.
_own_copies: dict[tuple[str, Stat], Stat] = {}


def forget() -> None:
    _known.clear()
    _listed.clear()


os.register_at_fork(after_in_child=forget)


def note(url: str, stat: Stat) -> None:
    _known[url] = stat, job_epoch.get(), time.monotonic()


def known_size(url: str) -> int | None:
    return _known[url][0].size if url in _known else None


def current(url: str) -> Stat:
    """What the store says now."""
    if len(_known) > _MOST_ASKED and not threads.is_making_source():
        forget()
    note(url, stat := urls.stat(url))
    return stat


def recent(url: str, seconds: float = TRUSTED_SECONDS) -> Stat:
    is_new = threads.is_making_source() and url not in _known
    # A pattern is asked for as a file before it is listed.
    if is_new and clients.is_repository(url) and "*" not in url:
        _note_neighbours(url)
    return remembered(url, seconds) or current(url)


def remembered(url: str, seconds: float = TRUSTED_SECONDS) -> Stat | None:
    """`recent`, if that takes no request."""
    if known := _known.get(url):
        stat, learnt_for, learnt_at = known
        is_recent = time.monotonic() - learnt_at < seconds or threads.is_making_source()
        if is_recent and learnt_for == job_epoch.get():
            return stat
    return None


def _note_neighbours(url: str) -> None:
    """A request for each of a source's files would use up the Hub's quota. One thread lists."""
    folder, own = url[: url.rindex("/") + 1], Future[None]()
    if (listed := _listed.setdefault(folder, own)) is own:
        try:
            for name, stat in urls.listing(folder).items() if clients.is_repository(folder) else ():
                note(folder + name, stat)
        finally:
            own.set_result(None)
    listed.result()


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
