"""Measuring samples a second in steady state."""

import time
from collections.abc import Iterable

from benchmarks.workload import Batch, Contender, Setup

MINIMUM_EPOCHS = 2
WARM_UP_SECONDS = 2


def samples_per_second(contender: Contender, setup: Setup, seconds: float) -> float:
    """Time whole epochs, back to back, for at least `seconds`.

    The clock starts straight after the warm-up epochs and stops at the end of an epoch. So a
    loader has had no pause in which to get ahead, and leaves as much prefetched as it found.
    """
    with contender.open(setup) as loader:
        start = time.perf_counter()
        _consume_epoch(loader)
        while time.perf_counter() - start < WARM_UP_SECONDS:
            _consume_epoch(loader)
        samples = epochs = 0
        start = time.perf_counter()
        while epochs < MINIMUM_EPOCHS or time.perf_counter() - start < seconds:
            samples += _consume_epoch(loader)
            epochs += 1
        return samples / (time.perf_counter() - start)


def _consume_epoch(loader: Iterable[Batch]) -> int:
    return sum(len(batch[0]) for batch in loader)
