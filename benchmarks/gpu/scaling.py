"""How Feedline's speed grows with its workers, and which process limits it."""

import time
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import psutil

import feedline as fl
from benchmarks.gpu.machine import bare_rates
from benchmarks.gpu.options import Options
from benchmarks.gpu.report import Table, medians, noting_failure, spread
from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.timing import cpu_seconds, family
from feedline.cli.status import fetch_report
from feedline.client.device.arrays import map_arrays

# Of the time of a measurement.
_WARM_UP_SHARE, _BARE_SHARE = 0.5, 0.3
_PATIENCE_SECONDS = 30


class Measurement(NamedTuple):
    batches_a_second: float
    # Each is the share of one CPU that it used.
    mean_worker: float
    trainer: float
    coordinator: float
    sequencer: float


def run_scaling(options: Options, names: Sequence[str], counts: Sequence[int]) -> list[str]:
    """Returns the names of the workloads that failed. `counts` must rise."""
    failures: list[str] = []
    with noting_failure("bare processes", failures):
        _run_bare(options, counts)
    for name in names:
        with noting_failure(name, failures):
            _run_workload(name, options, counts)
    return failures


def _growth(speeds: Sequence[float], counts: Sequence[int]) -> tuple[str, str]:
    """Of the latest speed over the first."""
    speed_up = speeds[-1] / speeds[0]
    return f"{speed_up:.2f}", f"{speed_up * counts[0] / counts[len(speeds) - 1]:.0%}"


def _run_bare(options: Options, counts: Sequence[int]) -> None:
    table = Table(
        "scaling: bare processes, on a Python loop and on a copy in memory",
        *("Processes", "Loop's speed-up", "Of linear", "Copied GB/s", "Speed-up", "Of linear"),
    )
    loops, copies = [], []
    rates = bare_rates(counts, options.sizes.copied_bytes, options.seconds * _BARE_SHARE)
    for count, rate in zip(counts, rates, strict=True):
        loops.append(rate.loops)
        copies.append(rate.copied_bytes)
        copied = f"{rate.copied_bytes / 1e9:.1f}"
        table.print_row(count, *_growth(loops, counts), copied, *_growth(copies, counts))


def _run_workload(name: str, options: Options, counts: Sequence[int]) -> None:
    workload, speeds = WORKLOADS[name], []
    seconds = options.seconds * workload.time_factor
    table = Table(
        f"scaling: {name}. The last four columns are each one's use of a CPU.",
        *("Workers", f"  {workload.unit}/s", "Spread", "Speed-up", "Of linear", "GB/s"),
        *("A worker", "Trainer", "Coordinator", "Sequencer"),
    )
    with workload.open(options) as pipe, fl.Loader(pipe, workers=counts[0]) as loader:
        batches, sizes = chain.from_iterable(repeat(loader)), list[int]()
        map_arrays(lambda array: sizes.append(array.nbytes), next(batches))
        for count in counts:
            roles = _scaled(loader, batches, count)
            _take(batches, count, seconds * _WARM_UP_SHARE, workload.warm_up_batches)
            rounds = [_measure(batches, roles, seconds) for _ in range(options.rounds)]
            speed, *uses = medians(rounds)
            speeds.append(speed)
            table.print_row(
                count,
                f"{speed * workload.units_a_batch:,.0f}",
                spread([each.batches_a_second for each in rounds]),
                *_growth(speeds, counts),
                f"{speed * sum(sizes) / 1e9:.3f}",
                *(f"{use:.0%}" for use in uses),
            )


class _Roles(NamedTuple):
    workers: list[psutil.Process]
    trainer: list[psutil.Process]
    # With the job process, which only waits.
    coordinator: list[psutil.Process]
    sequencer: list[psutil.Process]


def _scaled(loader: Any, batches: Iterator[Any], workers: int) -> _Roles:
    """Take batches until the loader has so many workers."""
    loader.scale(workers)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        (job,) = fetch_report(loader._executor.service.endpoint)["jobs"]
        if len(job["workers"]) == workers:
            pool, sequencers = (
                [psutil.Process(each["pid"]) for each in job[kind]]
                for kind in ("workers", "sequencers")
            )
            trainer, *children = family()
            others = [child for child in children if child not in pool + sequencers]
            return _Roles(pool, [trainer], others, sequencers)
        next(batches)
    raise TimeoutError(f"{workers} workers didn't start in {_PATIENCE_SECONDS} s.")


def _take(batches: Iterator[Any], workers: int, seconds: float, least_each: int = 1) -> float:
    """Returns batches a second. Workers finish in bursts, so it takes whole bursts."""
    taken, began = 0, time.perf_counter()
    while taken < least_each * workers or time.perf_counter() - began < seconds:
        for _ in range(workers):
            next(batches)
        taken += workers
    return taken / (time.perf_counter() - began)


def _measure(batches: Iterator[Any], roles: _Roles, seconds: float) -> Measurement:
    def used() -> list[float]:
        return [cpu_seconds(processes) for processes in roles]

    began, before = time.perf_counter(), used()
    speed = _take(batches, len(roles.workers), seconds)
    elapsed, after = time.perf_counter() - began, used()
    pool, *others = ((new - old) / elapsed for old, new in zip(before, after, strict=True))
    return Measurement(speed, pool / len(roles.workers), *others)
