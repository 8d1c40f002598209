"""Sizing one job's workers on this host: it measures the host, and does what the sizer decides."""

import contextlib
import math
import time

import psutil

from feedline.protocol import system
from feedline.protocol.totals import Totals
from feedline.workers.pool_size import PoolSize
from feedline.workers.sizing import Room, Sizer

# CPUs count as full while less than this is idle: a part of them all, and at least a part of one.
_RESERVED_SHARE, _LEAST_RESERVED = 0.1, 0.25
# Adding up a large process's memory takes milliseconds, which may be the trainer's.
_MEMORY_SECONDS = 5
# A worker's own, and ZeroMQ's two.
_FEWEST_THREADS = 3


class Gauge:
    """Measures the host, and one worker, which stands for all since they take tasks in turn."""

    def __init__(self, served_ranks: int = 1) -> None:
        self._ranks = max(system.local_ranks() / served_ranks, 1)
        self._read_at, self._weighed_at = time.monotonic(), -math.inf
        self._unused = system.unused_cpu_seconds()
        self._worker_seconds: dict[int, float] = {}
        self._memory_each = 0

    def read(self, worker: int, with_memory: bool) -> Room:
        """Its ranks' part of the room since the last reading. `worker` is a process id.

        Memory and threads cost more to measure, and have no limit unless `with_memory`.
        """
        then, self._read_at = self._read_at, time.monotonic()
        seconds = max(self._read_at - then, 1e-3)
        before, self._unused = self._unused, system.unused_cpu_seconds()
        idle = min(now - before.get(limit, now) for limit, now in self._unused.items()) / seconds
        reserved = max(_RESERVED_SHARE * system.usable_cpus(), _LEAST_RESERVED)
        cpus = max(idle - reserved, 0) / self._ranks
        cpus_each, threads_each = 1.0, _FEWEST_THREADS  # unless they can be measured
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(worker)
            threads_each = max(process.num_threads(), threads_each)
            used = sum(process.cpu_times()[:4])  # with the programs that it has run
            if worker in self._worker_seconds:
                cpus_each = (used - self._worker_seconds[worker]) / seconds
            self._worker_seconds = {worker: used}
            if with_memory and self._read_at - self._weighed_at >= _MEMORY_SECONDS:
                self._weighed_at, self._memory_each = self._read_at, process.memory_info().rss
                # Only its own pages, where the system tells: the rest is shared with any new fork.
                self._memory_each = process.memory_full_info().uss
        memory = system.free_memory() / self._ranks if with_memory else math.inf
        threads = system.free_threads() / self._ranks if with_memory else math.inf
        return Room(cpus, memory, cpus_each, self._memory_each, threads, threads_each)


class LocalSizing:
    """Sets a job's `PoolSize`, from its present count up to `most`."""

    def __init__(self, pool_size: PoolSize, most: int) -> None:
        self.sizer = Sizer(pool_size.get(), most)
        self._pool_size = pool_size
        self._gauge: Gauge | None = None

    def follow(self, totals: Totals, others: int = 0) -> None:
        """`others` is the number of the job's workers in other pools."""
        running, worker = self._pool_size.running
        if (cut := self._pool_size.cut).wanted == self.sizer.size > self.sizer.least:
            self.sizer.settle_for(cut.kept, cut.was_refused)
            self._pool_size.set(self.sizer.size, self.sizer.least)
        window = self.sizer.window(totals)
        if not running:
            return
        if not self._gauge:
            self._gauge = Gauge(self._pool_size.ranks or 1)
            self._gauge.read(worker, with_memory=False)
        elif window:
            size = self.sizer.size
            room = self._gauge.read(worker, window.waits or size > self.sizer.least)
            if self.sizer.decide(window, room, running, others) != size:
                self._pool_size.set(self.sizer.size, self.sizer.least)
