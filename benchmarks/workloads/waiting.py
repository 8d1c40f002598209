"""A user's read that waits, with as many calls in flight in Feedline as in SPDL."""

from collections.abc import Callable
from functools import partial
from typing import Any

import feedline as fl
from benchmarks.contenders import FEEDLINE, feedline_loader
from benchmarks.peers.epochs import stacked
from benchmarks.peers.spdl import open_overlapped
from benchmarks.slow.reads import BATCH_SIZE, DELAY_SECONDS, IN_FLIGHT, read, read_async
from benchmarks.workload import WORKERS, Contender, OpenLoader, Setup, Workload

SAMPLES, _EACH_WORKER = 4096, IN_FLIGHT // WORKERS


def open_feedline(function: Callable[[int], Any], setup: Setup) -> OpenLoader:
    pipe = fl.source(range(SAMPLES))
    pipe = pipe.shuffle() if setup.shuffle else pipe
    return feedline_loader(pipe.map(function, concurrency=_EACH_WORKER), BATCH_SIZE)


def _workload(name: str, kind: str, function: Callable[[int], Any]) -> Workload:
    spdl = partial(open_overlapped, function, stacked, SAMPLES, BATCH_SIZE, IN_FLIGHT)
    return Workload(
        name,
        f"{kind} that sleeps {DELAY_SECONDS * 1e3:.0f} ms, batch {BATCH_SIZE}",
        Contender(f"{FEEDLINE}, {_EACH_WORKER} calls each", partial(open_feedline, function)),
        peers=(Contender(f"SPDL, {IN_FLIGHT} calls", spdl, 1),),
    )


WAITING = (
    _workload("waiting", "a function", read),
    _workload("waiting-async", "an async def", read_async),
)
