"""`feedline top`: a live view of a service."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import click
from rich import filesize
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from feedline.cli import options
from feedline.cli.reports import cache_fill, clients_table, fetch_all
from feedline.cli.tables import table
from feedline.protocol.addresses import Endpoint

_POOL_HEADINGS = "Pool on", "PID", "Processes", "CPU", "Memory"
_JOB_HEADINGS = "Job", "Workers", "Tasks/s", "Data/s", "CPU", "Memory", "Retries", "Cache", "Pipe"


@click.command()
@options.connect
@click.option("--once", is_flag=True, help="Print one view, of the next second, and exit.")
def top(endpoint: Endpoint, once: bool) -> None:
    """Watch a service's jobs, clients and pools: rates, CPU, memory and retries."""
    views = _views(endpoint)
    with contextlib.suppress(KeyboardInterrupt):
        if once:
            Console().print(next(views))
            return
        with Live(auto_refresh=False) as live:
            for view in views:
                live.update(view, refresh=True)


def _views(endpoint: Endpoint) -> Iterator[Group]:
    """One each second."""
    before, then = fetch_all(endpoint), time.monotonic()
    while True:
        time.sleep(1)
        report, now = fetch_all(endpoint), time.monotonic()
        title, jobs = Text(f"Service at {endpoint}\n"), _jobs(report, before, now - then)
        yield Group(title, _pools(report), "", jobs, "", clients_table(report))
        before, then = report, now


def _load(usages: list[dict[str, Any]]) -> tuple[str, str]:
    cpus, memory = (sum(usage[name] for usage in usages) for name in ("cpus", "memory"))
    return f"{cpus:.0%}", filesize.decimal(memory)


def _pools(report: dict[str, Any]) -> Any:
    rows = [
        (pool["host"], pool["pid"], pool["processes"], *_load(list(pool["usage"].values())))
        for pool in report["pools"]
    ]
    return table("No worker pools.", _POOL_HEADINGS, rows)


def _jobs(report: dict[str, Any], before: dict[str, Any], seconds: float) -> Any:
    earlier, rows = {job["name"]: job for job in before["jobs"]}, []
    for job in report["jobs"]:
        name = job["name"]
        tasks, size = ((job[n] - earlier.get(name, job)[n]) / seconds for n in ("tasks", "bytes"))
        rates = f"{max(tasks, 0):,.0f}", filesize.decimal(max(int(size), 0))
        load = _load([pool["usage"][name] for pool in report["pools"] if name in pool["usage"]])
        pipe = " > ".join(job["graph"])
        rows.append(
            (name, len(job["workers"]), *rates, *load, job["retries"], cache_fill(job), pipe)
        )
    return table("No jobs.", _JOB_HEADINGS, rows)
