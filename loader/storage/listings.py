"""Checks the cached files of a store's folder with one listing, in place of a request for each.

A host's processes share a listing through the disk cache. It only confirms versions: a file that
it lacks, or shows in another version, is asked for by itself.
"""

import hashlib
import math
import os
import threading
import time
from array import array
from bisect import bisect_left
from collections import Counter
from concurrent.futures import Future, wait
from functools import lru_cache

from feedline.storage import clients, threads, urls, versions
from feedline.storage.disk_cache import DiskCache
from feedline.storage.options import JobEpoch, job_epoch

# A folder is listed once so many of its files have been asked for, or so small a share of them.
_FEW_FILES, _FILES_A_REQUEST = 4, 256
# Reads wait so long for a listing, and then ask for their own files until it has come.
_WAITED_SECONDS = 2
# A source may name a few files in a folder of millions.
_LISTING_SECONDS = 20

# The number of files in each folder that was listed. It is infinite if the listing failed.
_sizes: dict[str, float] = {}


def confirms(url: str, version: str, cache: DiskCache) -> bool:
    """Whether a listing made during this epoch has the file in this version."""
    if not (job := job_epoch.get()) or not clients.lists_versions(url):
        return False
    folder, _, name = url.rpartition("/")
    return _epoch_of(job).listed(f"{folder}/", cache).has(name, version)


def _digest(name: str, version: str | None) -> int:
    text = f"{name}/{version}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


class _Listed:
    """Sorted digests of names with their versions, so that a million files take 8 MB."""

    def __init__(self, packed: bytes = b"") -> None:
        self._digests = memoryview(packed).cast("Q")

    def has(self, name: str, version: str) -> bool:
        at = bisect_left(self._digests, digest := _digest(name, version))
        return at < len(self._digests) and self._digests[at] == digest


class _Epoch:
    """The listings that began after this process's first cached read in a job's epoch."""

    def __init__(self, job: JobEpoch) -> None:
        self._job, self._lock = job, threading.Lock()
        self._begin()

    def _begin(self) -> None:
        self._began, self._asked = time.time(), Counter[str]()
        self._listings: dict[str, tuple[Future[_Listed], float]] = {}

    def listed(self, folder: str, cache: DiskCache) -> _Listed:
        """Nothing, where a listing isn't worth its cost or hasn't come yet."""
        with self._lock:
            if not 0 <= time.time() - self._began < versions.TRUSTED_SECONDS:
                self._begin()
            if folder not in self._listings:
                self._asked[folder] += 1
                most = max(_FEW_FILES, _sizes.get(folder, 0) / _FILES_A_REQUEST)
                if self._asked[folder] <= most and not self._is_new(cache.stamp_of(_key(folder))):
                    return _Listed()
                started = threads.started(self._shared, folder, cache)
                self._listings[folder] = started, time.monotonic() + _WAITED_SECONDS
            listing, deadline = self._listings[folder]
        is_here = listing.done() or wait([listing], max(deadline - time.monotonic(), 0)).done
        return listing.result() if is_here else _Listed()

    def _is_new(self, stamp: str | None) -> bool:
        try:
            return self._began <= float(stamp or 0) <= time.time()
        except ValueError:  # the entry is damaged
            return False

    def _shared(self, folder: str, cache: DiskCache) -> _Listed:
        def make() -> tuple[bytes, str]:
            began, found = time.time(), urls.optional_listing(folder, _LISTING_SECONDS)
            _sizes[folder] = math.inf if found is None else len(found)
            digests = sorted(_digest(name, stat.version) for name, stat in (found or {}).items())
            return array("Q", digests).tobytes(), repr(began)

        packed, _ = cache.get_or_replace(_key(folder), make, self._is_new, self._job.began)
        return _Listed(b"" if len(packed) % 8 else packed)


def _key(folder: str) -> str:
    return f"listing of {folder}"


_epochs_lock = threading.Lock()
# A worker has tasks of several jobs, and of two epochs of each, in turns.
_epochs = lru_cache(16)(_Epoch)


def _epoch_of(job: JobEpoch) -> _Epoch:
    with _epochs_lock:  # or each thread of a batch might make its own
        return _epochs(job)


def _forget() -> None:
    """A fork has none of the threads that list, or that hold the lock."""
    global _epochs_lock
    _epochs_lock = threading.Lock()
    _epochs.cache_clear()


os.register_at_fork(after_in_child=_forget)
