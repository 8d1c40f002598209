"""What this process has lately learnt of remote files, so that it needn't ask before each read.

A new source, a new job and a new epoch all ask again.
"""

import os
import time
from concurrent.futures import Future

from feedline.storage import hub, threads, urls
from feedline.storage.disk_options import JobEpoch, job_epoch
from feedline.storage.urls import Stat

# A shuffle over many cached files would otherwise spend its time asking.
_TRUSTED_SECONDS = 600
_MOST_ASKED = 100_000

_known: dict[str, tuple[Stat, JobEpoch | None, float]] = {}
_listed: dict[str, Future[None]] = {}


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


def recent(url: str, seconds: float = _TRUSTED_SECONDS) -> Stat:
    # A pattern is asked for as a file before it is listed.
    if (
        threads.is_making_source()
        and url not in _known
        and hub.is_repository(url)
        and "*" not in url
    ):
        _note_neighbours(url)
    if known := _known.get(url):
        stat, learnt_for, learnt_at = known
        is_recent = time.monotonic() - learnt_at < seconds or threads.is_making_source()
        if is_recent and learnt_for == job_epoch.get():
            return stat
    return current(url)


def _note_neighbours(url: str) -> None:
    """A request for each of a source's files would use up the Hub's quota. One thread lists."""
    folder, own = url[: url.rindex("/") + 1], Future[None]()
    if (listed := _listed.setdefault(folder, own)) is own:
        try:
            for name, stat in urls.listing(folder).items() if hub.is_repository(folder) else ():
                note(folder + name, stat)
        finally:
            own.set_result(None)
    listed.result()
