"""The ways in which users run a pipe, and the CPU time of an epoch in each."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

import feedline as fl
from benchmarks.isolation import feedline_command
from benchmarks.sweep.case import Work
from benchmarks.workload import WORKERS

FIRST_PASS, NO_WORKERS, OWN_WORKERS, SERVICE, DROP_IN = WAYS = (
    "first-pass",
    "no-workers",
    "workers",
    "service",
    "drop-in",
)
_LEAST_EPOCHS = 2


class Stopwatch(contextlib.ExitStack):
    """Gives CPU seconds an epoch. Leaving it stops the service that it may have started."""

    def __init__(self, folder: Path, seconds: float) -> None:
        super().__init__()
        self._folder, self._seconds = folder, seconds

    def plain(self, work: Work) -> float:
        return self._steady(work.plain, [os.getpid()])

    def feedline(self, work: Work, way: str) -> float | None:
        """None where the work can't be done in this way."""
        if way == FIRST_PASS:
            return _first_pass(work)
        if way == DROP_IN and not work.drop_in:
            return None
        with self._open(work, way) as loader:
            return self._steady(lambda: loader, [os.getpid()] if way == NO_WORKERS else None)

    def _open(self, work: Work, way: str) -> contextlib.AbstractContextManager[Iterable[Any]]:
        if way == DROP_IN and work.drop_in:
            from feedline.torch import DataLoader

            arguments = {"num_workers": WORKERS, "persistent_workers": True, **work.drop_in()}
            return contextlib.nullcontext(DataLoader(**arguments))
        if way == SERVICE:
            return fl.Loader(work.pipe(), address=self._address, seed=0)
        return fl.Loader(work.pipe(), workers=0 if way == NO_WORKERS else WORKERS, seed=0)

    @cached_property
    def _address(self) -> str:
        arguments = "serve", "--bind", f"ipc://{self._folder}/socket", "--workers", WORKERS
        return self.enter_context(feedline_command(*arguments)).readline().split()[-1]

    def _steady(self, epoch: Callable[[], Iterable[Any]], pids: list[int] | None) -> float:
        """Times whole epochs straight after a first, so as much is prefetched at both ends."""
        _drain(epoch())
        pids = pids or [os.getpid(), *(p.pid for p in psutil.Process().children(recursive=True))]
        if len(pids) > 1:
            # The workers got ahead while they were listed, and their slots are still new.
            _drain(epoch())
        before, began, epochs = dict(_cpu_seconds(pids)), time.perf_counter(), 0
        while epochs < _LEAST_EPOCHS or time.perf_counter() - began < self._seconds:
            _drain(epoch())
            epochs += 1
        return sum(seconds - before[pid] for pid, seconds in _cpu_seconds(before)) / epochs


def _first_pass(work: Work) -> float:
    began = time.process_time()
    with fl.Loader(work.pipe(), workers=0, seed=0, epochs=1) as loader:
        _drain(loader)
    return time.process_time() - began


def _drain(batches: Iterable[Any]) -> None:
    deque(batches, maxlen=0)


def _cpu_seconds(pids: Iterable[int]) -> Iterator[tuple[int, float]]:
    """From Linux's clock for each process, since psutil counts in steps of 10 ms."""
    for pid in pids:
        with contextlib.suppress(OSError):
            yield pid, time.clock_gettime(~pid << 3 | 2)
