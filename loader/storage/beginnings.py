"""Without a disk cache, holds the beginnings of the files that this process is about to open.

No other process can use them, so a later file is fetched only if it is likely to come here: if
this process's last two turns came after equally many files, as when workers take turns.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from feedline.storage import threads
from feedline.storage.options import JobEpoch, job_epoch
from feedline.storage.urls import Stat

# A file's first bytes, and the version that they are of.
Beginning = tuple[Stat, bytes]
_Key = tuple[JobEpoch | None, str]

MOST_HELD = 8
_MOST_FORESEEN = 256


class Beginnings:
    def __init__(self, fetch: Callable[[str], Beginning]) -> None:
        self._fetch = fetch
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[_Key, Future[Beginning]] = {}
        # A later file's place among those of a turn, and the place that this turn had had.
        self._foreseen: dict[_Key, tuple[int, int | None]] = {}

    def expect(self, here: list[str], later: list[str]) -> None:
        """This process opens the first of `here` now, and the others next."""
        job = job_epoch.get()
        with self._lock:
            place, before = self._foreseen.pop((job, here[0]), (None, None))
            self._foreseen |= {(job, url): (number, place) for number, url in enumerate(later)}
            likely = later[place:][: len(here)] if place is not None and place == before else []
            for number, url in enumerate([*here, *likely][:MOST_HELD]):
                if download := self._held.pop((job, url), None):
                    self._held[job, url] = download  # as the newest
                elif number:
                    self._held[job, url] = threads.started(self._fetch, url)
            _keep_newest(self._foreseen, _MOST_FORESEEN)
            _keep_newest(self._held, MOST_HELD)

    def take(self, url: str) -> Beginning | None:
        with self._lock:
            download = self._held.pop((job_epoch.get(), url), None)
        # An earlier failure may have passed. One that is waited for has just had its retries.
        if not download or (download.done() and download.exception()):
            return None
        return download.result()


def _keep_newest(entries: dict[_Key, Any], most: int) -> None:
    for key in list(entries)[:-most]:
        del entries[key]
