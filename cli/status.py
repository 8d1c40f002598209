"""`feedline status` and `feedline top`: what a service is doing."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

import click
from rich import filesize
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from feedline.cli import options
from feedline.cli.tables import table
from feedline.protocol import addresses, messages, sockets
from feedline.protocol.addresses import Endpoint
from feedline.protocol.errors import ServiceError

_CLIENT_HEADINGS = "Client of", "Rank", "Host", "PID", "Epoch", "Step", "Waited"


def fetch_report(endpoint: Endpoint) -> dict[str, Any]:
    answer = sockets.ask(endpoint, messages.AskStatus())
    assert isinstance(answer, messages.Status)
    return answer.report


def fetch_all(endpoint: Endpoint) -> dict[str, Any]:
    """The service's report. The local one also has this user's shared jobs on this host."""
    reports = []
    for shared in (
        addresses.shared_endpoints() if endpoint == addresses.resolve(addresses.LOCAL) else ()
    ):
        with contextlib.suppress(ServiceError):  # it has just ended
            reports.append(fetch_report(shared))
    if not reports or addresses.is_listening(endpoint):
        reports.insert(0, fetch_report(endpoint))
    return {kind: [each for report in reports for each in report[kind]] for kind in reports[0]}


def cache_fill(job: dict[str, Any]) -> str:
    sizes = filesize.decimal(job["cached"]), filesize.decimal(job["cache_room"])
    return " of ".join(sizes) if job["cache_room"] else ""


def clients_table(report: dict[str, Any]) -> Table | str:
    rows = [
        (
            job["name"],
            f"{client['rank']} of {client['world_size']}" if client["world_size"] else "",
            client["host"],
            client["pid"],
            client["epoch"],
            f"{client['step']:,}",
            f"{client['waited']:,.1f} s",
        )
        for job in report["jobs"]
        for client in sorted(job["clients"], key=lambda client: (client["rank"], client["pid"]))
    ]
    return table("No clients.", _CLIENT_HEADINGS, rows)


@click.command()
@options.connect
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def status(endpoint: Endpoint, as_json: bool) -> None:
    """Show a service's worker pools, jobs and clients."""
    report = {"address": endpoint.url, **fetch_all(endpoint)}
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    pools = [(pool["host"], pool["pid"], pool["processes"]) for pool in report["pools"]]
    jobs = [
        (
            job["name"],
            len(job["workers"]),
            f"{job['tasks']:,}",
            filesize.decimal(job["bytes"]),
            job["retries"],
            cache_fill(job),
            " > ".join(job["graph"]),
        )
        for job in report["jobs"]
    ]
    click.echo(f"Service at {endpoint}")
    Console().print(
        "",
        table("No worker pools.", ("Pool on", "PID", "Processes"), pools),
        "",
        table("No jobs.", ("Job", "Workers", "Tasks", "Sent", "Retries", "Cache", "Pipe"), jobs),
        "",
        clients_table(report),
        sep="\n",
    )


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
