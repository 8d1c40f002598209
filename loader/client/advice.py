"""Telling the user, once, what keeps the trainer waiting and what to try."""

import logging
from collections.abc import Callable

from feedline.client.stats import Stats
from feedline.protocol.totals import Totals
from feedline.workers.sizing import Limit

_log = logging.getLogger("feedline")
_SPAN_SECONDS, _LARGE_SHARE = 30, 0.25
# One long stall, as when a service restarts, says nothing of the pipe, and fills only one span.
_SLOW_SPANS = 2
_OVERLAP = (
    "If that part waits for storage or a network, give it concurrency= or make it an async def."
)
_ADVICE = {
    Limit.CPUS: "The CPUs are full, so more workers wouldn't help. Make that part cheaper, put "
    "cache() after it if its results never change, or add machines with `feedline worker`.",
    Limit.MEMORY: f"There is no memory for more workers. {_OVERLAP}",
    Limit.COUNT: "The workers are all busy, and as many as they may be. Give a higher count, or "
    f"leave out workers= for a pool that sizes itself. {_OVERLAP}",
    Limit.PROCESSES: "The system allows no more processes. Raise `ulimit -u`, or the container's "
    f"pids.max. {_OVERLAP}",
    Limit.CONTENTION: "More workers didn't help, so they wait for something that they share, such "
    "as a disk, a server or a lock. Try cache(), cache_dir= for remote files, or faster storage.",
    Limit.ELSEWHERE: "The workers are often idle, so more wouldn't help. Raise prefetch= if you "
    "set it, batch in the pipe, and load data in a map after any sequence operations.",
    Limit.UNKNOWN: "`feedline top` shows whether the service's CPUs are full. If so, add "
    f"machines with `feedline worker`, or put cache() after that part. {_OVERLAP}",
}


class WaitAdvice:
    """Looks at the trainer's waiting a span at a time, from the first batch on."""

    def __init__(self) -> None:
        self._start: Totals | None = None
        self._slow_spans = 0
        self._has_spoken = False

    def follow(self, totals: Totals, limit: Limit | None, stats: Callable[[], Stats]) -> None:
        """Without a `limit` the pool is still growing, which may end the waiting."""
        self._start = self._start or totals
        span = totals.since(self._start)
        if self._has_spoken or span.elapsed < _SPAN_SECONDS:
            return
        self._start, share = totals, span.waited / span.elapsed
        self._slow_spans = self._slow_spans + 1 if share >= _LARGE_SHARE else 0
        if limit and self._slow_spans >= _SLOW_SPANS:
            self._has_spoken, so_far = True, stats()
            work = so_far.operations | {"transfer": so_far.transfer, "bookkeeping": so_far.other}
            _log.warning(
                f"The trainer waits for batches {share:.0%} of its time. The largest part of the "
                f"work is {max(work, key=work.__getitem__)}. {_ADVICE[limit]} See loader.stats()."
            )
