"""How far a loader gets on reads that wait, when it is given no argument."""

import time

import feedline as fl
from benchmarks.isolation import in_bare_process
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup
from benchmarks.slow.reads import BATCH_SIZE, DELAY_SECONDS, read
from benchmarks.timing import family, family_pss
from benchmarks.workload import WORKERS

SECONDS, _LAST_SECONDS = 20, 5


def _reached() -> tuple[float, float, int]:
    """The speed in the last seconds, and at the end the megabytes and the processes."""
    start, samples = time.perf_counter(), 0
    with fl.Loader(fl.source(range(10**6)).map(read).batch(BATCH_SIZE).collate()) as loader:
        for batch in loader:
            if (elapsed := time.perf_counter() - start) > SECONDS:
                break
            if elapsed > SECONDS - _LAST_SECONDS:
                samples += len(batch[0])
        return samples / _LAST_SECONDS, family_pss() / 1e6, len(family())


def _measure(setup: Setup) -> list[Figure]:
    (rounds,) = setup.in_turns({"no argument": lambda: in_bare_process(_reached)})
    speeds, megabytes, processes = zip(*rounds, strict=True)
    gains = [speed * DELAY_SECONDS / WORKERS for speed in speeds]
    return [
        Figure(f"Samples/s, from second {SECONDS - _LAST_SECONDS} to {SECONDS}", speeds),
        Figure(f"  over that of {WORKERS} reads at a time", gains, at_least=20),
        Figure("PSS MB of all processes, at the end", megabytes, at_most=1000),
        Figure("Processes, at the end", processes),
    ]


SIZING = Benchmark("waiting-default", "waiting, with neither concurrency nor workers", _measure)
