"""The loop of one rank or trial, in a process of its own."""

import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from typing import Any, TypeAlias

import numpy as np

import feedline as fl

# Called in the trainer's process, so it must be made of functions from the top of a module.
Open: TypeAlias = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Schedule:
    """A warm-up epoch, then `epochs` measured ones."""

    epochs: int = 1
    # In place of epochs: so many steps to warm up, and so many measured.
    steps: tuple[int, int] | None = None
    # How long the trainer sleeps after each batch.
    step_seconds: float = 0
    # Checksums take CPU, so by default only the warm-up has them.
    checks_every_epoch: bool = False
    # The steps between two timed calls of `state_dict`. Only the warm-up has them.
    saves_every: int | None = None


@dataclass
class Report:
    """What one trainer did in the warm-up, or after it."""

    steps: int = 0
    rows: int = 0
    # Of its own process, with any threads that the loader has there.
    cpu_seconds: float = 0
    # The part of it that went into meeting the other trainers.
    barrier_cpu_seconds: float = 0
    waited_seconds: float = 0
    checksums: list[int] = field(default_factory=list)
    # Of each `state_dict`, and of another straight after it.
    save_seconds: list[tuple[float, float]] = field(default_factory=list)


def open_loader(build: Callable[[], fl.Pipe], **options: Any) -> fl.Loader:
    # Some baselines repeat work on purpose, and need no advice to share it.
    warnings.filterwarnings("ignore", message=".*share=.*")
    # The generated shards are equally long, though nobody can count them ahead.
    return fl.Loader(build(), equal_steps=False, **options)


def train(open_: Open, schedule: Schedule, barrier: Barrier, parent: Connection) -> None:
    """After the warm-up and after the rest, report to the parent and wait for its word.

    So no trainer closes, and takes a shared service with it, while another needs that.
    """
    with open_() as loader:
        for is_warm_up, batches in zip((True, False), _phases(loader, schedule), strict=True):
            report, began = Report(), time.process_time()
            asked_at = time.perf_counter()
            for batch in batches:
                report.waited_seconds += time.perf_counter() - asked_at
                fields = _fields(batch)
                # Rows that only fill a short last step are no data.
                rows = len(fields[0]) - (loader.info.padding if hasattr(loader, "info") else 0)
                report.steps += 1
                report.rows += rows
                if is_warm_up or schedule.checks_every_epoch:
                    report.checksums += [_checksum(fields, row) for row in range(rows)]
                if is_warm_up and schedule.saves_every and report.steps % schedule.saves_every == 0:
                    report.save_seconds.append((_time_save(loader), _time_save(loader)))
                if schedule.step_seconds:
                    time.sleep(schedule.step_seconds)
                if barrier.parties > 1:
                    cpu_before = time.thread_time()
                    barrier.wait()
                    report.barrier_cpu_seconds += time.thread_time() - cpu_before
                asked_at = time.perf_counter()
            report.cpu_seconds = time.process_time() - began
            parent.send(report)
            parent.recv()


def _phases(loader: Any, schedule: Schedule) -> list[Iterator[Any]]:
    if schedule.steps:
        batches = iter(loader)
        return [islice(batches, steps) for steps in schedule.steps]
    return [(batch for _ in range(epochs) for batch in loader) for epochs in (1, schedule.epochs)]


def _fields(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    return list(batch) if isinstance(batch, tuple | list) else [batch]


def _checksum(fields: list[Any], row: int) -> int:
    return zlib.crc32(b"".join(np.asarray(each[row]).tobytes() for each in fields))


def _time_save(loader: fl.Loader) -> float:
    began = time.perf_counter()
    loader.state_dict()
    return time.perf_counter() - began
