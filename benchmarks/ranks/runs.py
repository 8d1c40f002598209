"""Running several trainers together, and measuring them from outside."""

import contextlib
import multiprocessing
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import click
import psutil

import feedline as fl
from benchmarks.ranks.trainer import Open, Report, Schedule, open_loader, train
from benchmarks.timing import cpu_seconds
from benchmarks.workload import WORKERS
from feedline.cli.status import fetch_report
from feedline.protocol import addresses

_LONGEST_PHASE_SECONDS = 300
_EXIT_SECONDS = 15
_LONGEST_SETTLING_SECONDS = 15
_POLL_SECONDS = 0.15
# The kernel reports CPU time in steps of 10 ms.
_IDLE_CPU_SECONDS = 0.025


class Run(NamedTuple):
    # One for each trainer.
    warm_up: list[Report]
    measured: list[Report]
    # Of all processes.
    cpu_seconds: float
    # What `observe` returned before and after the measured part.
    before: Any
    after: Any

    @property
    def rows(self) -> int:
        return sum(report.rows for report in self.measured)

    @property
    def cpu_a_row(self) -> float:
        return self.cpu_seconds / self.rows

    @property
    def trainer_cpu_a_step(self) -> float:
        return self.measured[0].cpu_seconds / self.measured[0].steps


def new_share_name() -> str:
    return f"bench-{uuid.uuid4().hex[:12]}"


def job_status(share: str) -> dict[str, Any]:
    """What `feedline status --json` says of the job."""
    (job,) = fetch_report(addresses.shared_endpoint(share))["jobs"]
    return dict(job)


def rank_of(build: Callable[[], fl.Pipe], rank: int, world_size: int, share: str | None) -> Open:
    """Ranks that don't share a pool divide its workers among them, but have at least one."""
    workers = WORKERS if share else max(WORKERS // world_size, 1)
    return partial(
        open_loader, build, rank=rank, world_size=world_size, share=share or False, workers=workers
    )


def all_ranks(
    build: Callable[[], fl.Pipe], world_size: int, share: str | None = None
) -> list[Open]:
    return [rank_of(build, rank, world_size, share) for rank in range(world_size)]


def run_together(
    loaders: Sequence[Open],
    schedule: Schedule,
    observe: Callable[[], Any] = lambda: None,
    settles: bool = True,
) -> Run:
    """Train on each loader in a new process.

    Both readings are taken while the trainers pause. With `settles` they wait until prefetching
    has come to rest, so that the measured part leaves as much work done ahead as it found.
    """
    # A fork server would have imported torch for the other benchmarks.
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(len(loaders), timeout=_LONGEST_PHASE_SECONDS)
    with contextlib.ExitStack() as stack:
        trainers, connections = [], []
        for open_ in loaders:
            ours, theirs = context.Pipe()
            process = context.Process(target=train, args=(open_, schedule, barrier, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            trainers.append(process)
            connections.append(stack.enter_context(ours))
        roots = [psutil.Process(process.pid) for process in trainers]

        def finish_phase() -> tuple[list[Report], float, Any]:
            reports = _reports(connections)
            cpu, observed = (_settled_cpu if settles else _cpu)(roots), observe()
            for connection in connections:
                connection.send(None)
            return reports, cpu, observed

        warm_up, cpu_before, before = finish_phase()
        measured, cpu_after, after = finish_phase()
        for process in trainers:
            process.join(_EXIT_SECONDS)
    return Run(warm_up, measured, cpu_after - cpu_before, before, after)


def _reports(connections: list[Connection]) -> list[Report]:
    reports: dict[Any, Report] = {}
    while pending := [each for each in connections if each not in reports]:
        if not (ready := wait(pending, _LONGEST_PHASE_SECONDS)):
            raise click.ClickException(f"No trainer finished in {_LONGEST_PHASE_SECONDS} s.")
        try:
            reports |= {each: each.recv() for each in pending if each in ready}
        except EOFError:
            raise click.ClickException("A trainer failed. Its error is above.") from None
    return [reports[each] for each in connections]


def _cpu(roots: list[psutil.Process]) -> float:
    return cpu_seconds([each for root in roots for each in (root, *root.children(recursive=True))])


def _settled_cpu(roots: list[psutil.Process]) -> float:
    deadline, earlier = time.monotonic() + _LONGEST_SETTLING_SECONDS, _cpu(roots)
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if (now := _cpu(roots)) - earlier < _IDLE_CPU_SECONDS:
            return now
        earlier = now
    raise click.ClickException("The loaders kept working while their trainers paused.")


def require_same(what: str, *results: Any) -> None:
    if any(result != results[0] for result in results):
        raise click.ClickException(f"The runs being compared differ in {what}.")


def require_same_rows(*runs: Run) -> None:
    """However their ranks divided them."""
    require_same("their number of rows", *(run.rows for run in runs))
    checksums = [
        sorted(each for report in run.warm_up + run.measured for each in report.checksums)
        for run in runs
    ]
    require_same("their rows", *checksums)
