"""Overlapping reads that wait, as for a server or a slow mount. Fast files get no threads.

Reads are grouped by their `place`: a URL, which always waits, or a local folder, which is timed.
"""

import contextlib
import resource
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from feedline.storage import threads
from feedline.storage.urls import is_url

S = TypeVar("S")
T = TypeVar("T")

MOST_AT_ONCE = 64
# A shorter wait doesn't pay for handing the read to a thread.
_LEAST_WAIT = 0.0005
# Reads in threads can't be timed, since they also wait for the GIL. So one is made alone after
# this many times the last wait, which finds out when the files have come into the page cache.
_WAITS_BETWEEN_PROBES = 300
# A longer one, as when the job was suspended, doesn't put that off further.
_LONGEST_USUAL_WAIT = 0.5
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class Pace:
    """Whether the reads of a place wait. It is told the times, and has no clock of its own."""

    def __init__(self) -> None:
        self.is_slow = False
        self._probe_at = 0.0
        # How much longer the latest reads have waited than threads would have cost.
        self._excess = 0.0

    def wants_timing(self, now: float) -> bool:
        """Whether the next read should be made alone."""
        return not self.is_slow or now >= self._probe_at

    def note(self, waited: float, now: float) -> None:
        """One wait may be chance. A second, before fast reads have made up for it, is not."""
        self.is_slow = waited > _LEAST_WAIT and self._excess > 0
        self._excess = max(self._excess + waited - _LEAST_WAIT, 0)
        if self.is_slow:
            self._excess = waited
            self._probe_at = now + _WAITS_BETWEEN_PROBES * min(waited, _LONGEST_USUAL_WAIT)


@lru_cache(maxsize=4096)
def _pace_of(place: str) -> Pace:
    """It is kept apart from the sources, whose attributes must not change as they are read."""
    return Pace()


class _Clocks(NamedTuple):
    wall: float
    cpu: float
    # How often the thread has given up its CPU, and how often that was taken from it.
    sleeps: int
    preemptions: int

    @classmethod
    def now(cls) -> "_Clocks":
        usage = resource.getrusage(_THIS_THREAD)
        return cls(time.perf_counter(), time.thread_time(), usage.ru_nvcsw, usage.ru_nivcsw)

    def waited_since(self, then: "_Clocks") -> float:
        """Waiting for a CPU doesn't count, since threads would only add to it."""
        if self.sleeps == then.sleeps and self.preemptions > then.preemptions:
            return 0.0
        return self.wall - then.wall - (self.cpu - then.cpu)


def is_slow(place: str) -> bool:
    return is_url(place) or _pace_of(place).is_slow


def gathered(read: Callable[[S], T], items: Sequence[S], place: str) -> list[T]:
    """`read` of each item, in order: in a plain loop, and side by side once the reads wait."""
    results = [] if is_url(place) else _while_fast(read, items, _pace_of(place))
    if len(results) < len(items):
        results += _moved(threads.side_by_side(read, items[len(results) :], MOST_AT_ONCE))
    return results


def _while_fast(read: Callable[[S], T], items: Sequence[S], pace: Pace) -> list[T]:
    results, then = list[T](), _Clocks.now()
    began = then.wall
    for item in items:
        if not pace.wants_timing(began):
            break
        results.append(read(item))
        ended, waited = time.perf_counter(), 0.0
        # The other clocks cost system calls, which a quick read is spared.
        if ended - began > _LEAST_WAIT:
            now = _Clocks.now()
            waited, then = min(now.waited_since(then), ended - began), now
        pace.note(waited, ended)
        began = ended
    return results


def _moved(results: list[T]) -> list[T]:
    """A thread may hold its list a moment longer, and the samples would be taken for buffers."""
    own = results.copy()
    results.clear()
    return own


class Begun(dict[Hashable, Future[Any]]):
    """What has been begun ahead of its turn, by the key under which its reader will ask for it."""

    # Whether any of the reads that were announced to it waits.
    has_slow_reads = False


_begun: ContextVar[Begun | None] = ContextVar("begun", default=None)


@contextlib.contextmanager
def reading_ahead(begun: Begun) -> Iterator[None]:
    """Within it, reads are begun into `begun` and taken from there."""
    token = _begun.set(begun)
    try:
        yield
    finally:
        _begun.reset(token)


def begin(key: Hashable, read: Callable[[], list[Any]], place: str) -> None:
    """If the place's reads wait, call `read` in the background, for `taken` to give its result."""
    begun = _begun.get()
    if begun is None or not is_slow(place):
        return
    begun.has_slow_reads = True
    if key in begun:
        return
    is_probe = not is_url(place) and _pace_of(place).wants_timing(time.perf_counter())
    begun[key] = threads.started(read)
    if is_probe:
        # The probe must not compete for the GIL. One that hangs is left to its reader's timeout.
        wait([begun[key]], _LONGEST_USUAL_WAIT)


def keep(key: Hashable, make: Callable[[], list[T]]) -> list[T]:
    """Have `make`'s result now, made in this thread, for `taken` to give its result later."""
    future = Future[list[T]]()
    future.set_result(made := taken(key, make))
    if (begun := _begun.get()) is not None:
        begun[key] = future
    return made


def taken(key: Hashable, read: Callable[[], list[T]]) -> list[T]:
    """The result or the error of what was begun under this key, or else of `read`."""
    future = (_begun.get() or Begun()).pop(key, None)
    return _moved(future.result()) if future else read()
