"""`feedline status` and `feedline top`: what a service is doing.

MERGED: A service's status in Prometheus's format.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
from rich import filesize
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from feedline import lazy
from feedline.cli import options
from feedline.cli.options import table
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


_REFRESH_SECONDS = 2
_JOB_COUNTERS = {
    "tasks": "Tasks done.",
    "bytes": "Bytes of results.",
    "retries": "Tasks given out again after their worker was lost.",
}
_USAGE_GAUGES = {
    "cpus": ("cpus", "CPUs in use."),
    "memory": ("memory_bytes", "Proportional set size."),
}


class Metrics:
    """An HTTP server in a thread. It reads only the copy of the report that `refresh` takes."""

    def __init__(self, address: str, take_report: Callable[[], dict[str, Any]]) -> None:
        client = lazy.require("prometheus_client", "metrics")
        self._kinds = lazy.require("prometheus_client.core", "metrics")
        self._take_report = take_report
        self._report, self._taken_at = take_report(), time.monotonic()
        registry = client.CollectorRegistry()
        registry.register(self)
        host, _, port = address.rpartition(":")
        try:
            if not host:
                raise ValueError("it has no host")
            server, _ = client.start_http_server(int(port), host.strip("[]"), registry)
        except (OSError, ValueError, OverflowError) as error:
            raise ServiceError(
                f"Can't serve metrics at {address!r}: {error}. Give a free HOST:PORT."
            ) from None
        self.url = f"http://{host}:{server.server_port}/metrics"

    def refresh(self) -> None:
        if time.monotonic() - self._taken_at >= _REFRESH_SECONDS:
            self._report, self._taken_at = self._take_report(), time.monotonic()

    def collect(self) -> Iterator[Any]:
        gauge, counter = self._kinds.GaugeMetricFamily, self._kinds.CounterMetricFamily
        jobs, pools = self._report["jobs"], self._report["pools"]
        yield gauge("feedline_pools", "Pools of workers.", len(pools))
        yield gauge("feedline_jobs", "Open jobs.", len(jobs))
        # Prometheus keeps the label "job" for itself.
        workers = gauge("feedline_workers", "Connected workers.", labels=["name"])
        for job in jobs:
            workers.add_metric([job["name"]], len(job["workers"]))
        yield workers
        for field, text in _JOB_COUNTERS.items():
            family = counter(f"feedline_{field}", text, labels=["name"])
            for job in jobs:
                family.add_metric([job["name"]], job[field])
            yield family
        for field, (name, text) in _USAGE_GAUGES.items():
            family = gauge(f"feedline_{name}", text, labels=["name", "host", "pid"])
            for pool in pools:
                for job, usage in pool["usage"].items():
                    family.add_metric([job, pool["host"], str(pool["pid"])], usage[field])
            yield family
