"""What the machine gives to bare processes: its CPUs may share cores, and all share its memory."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.synchronize import Barrier
from typing import Any, NamedTuple

import numpy as np

_START_SECONDS = 0.05
_PATIENCE_SECONDS = 60
_LOOP_STEPS = 10_000
_buffers: Any = None


class Rates(NamedTuple):
    """A second, of all processes together."""

    loops: float
    copied_bytes: float


def _prepare(size: int, ready: Barrier) -> None:
    global _buffers
    _buffers = np.ones((2, size), np.uint8)
    ready.wait()


def _compute() -> int:
    sum(number * number for number in range(_LOOP_STEPS))
    return 1


def _copy() -> int:
    _buffers[0] = _buffers[1]
    return int(_buffers[0].nbytes)


def _rate(work: Callable[[], int], start: float, seconds: float) -> float:
    time.sleep(max(start - time.monotonic(), 0))
    done, began = 0, time.monotonic()
    while not done or time.monotonic() < start + seconds:
        done += work()
    return done / (time.monotonic() - began)


def bare_rates(counts: Sequence[int], copied_bytes: int, seconds: float) -> Iterator[Rates]:
    """For each count of processes, which all work at the same time."""
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(max(counts) + 1)
    with context.Pool(max(counts), _prepare, (copied_bytes, ready)) as pool:
        ready.wait(_PATIENCE_SECONDS)

        def together(work: Callable[[], int], count: int) -> float:
            start = time.monotonic() + _START_SECONDS
            return sum(pool.starmap(_rate, [(work, start, seconds)] * count, chunksize=1))

        for count in counts:
            yield Rates(together(_compute, count), together(_copy, count))
