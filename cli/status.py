"""What a service is doing: `feedline status`, `feedline top`, and metrics for Prometheus."""

import contextlib
import json
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import click
from rich import filesize
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from feedline import lazy
from feedline.cli.options import connect
from feedline.protocol import addresses
from feedline.protocol.addresses import Endpoint
from feedline.protocol.errors import ServiceError
from feedline.protocol.sockets import fetch_report
from feedline.terminal import Row, table

Report = dict[str, Any]
# What gives the cells of a job's or a pool's row that only one of the commands shows.
Figures = Callable[[Report], Row]


def fetch_all(endpoint: Endpoint) -> Report:
    """The service's report. The local one also has this user's shared jobs on this host."""
    reports = []
    if endpoint == addresses.resolve(addresses.LOCAL):
        for shared in addresses.shared_endpoints():
            with contextlib.suppress(ServiceError):  # it has just ended
                reports.append(fetch_report(shared))
    if not reports or addresses.is_listening(endpoint):
        reports.insert(0, fetch_report(endpoint))
    return {kind: [each for report in reports for each in report[kind]] for kind in reports[0]}


@click.command()
@connect
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def status(endpoint: Endpoint, as_json: bool) -> None:
    """Show a service's worker pools, jobs and clients."""
    report = {"address": endpoint.url, **fetch_all(endpoint)}
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    click.echo(f"Service at {endpoint}")
    Console().print(_tables(report, _totals, pool_figures=lambda pool: {}, before={"jobs": []}))


def _totals(job: Report) -> Row:
    return {"Tasks": f"{job['tasks']:,}", "Sent": filesize.decimal(job["bytes"])}


@click.command()
@connect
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
        rates = partial(_rates, report, before, now - then)
        tables = _tables(report, rates, lambda pool: _load(pool["usage"].values()), before)
        yield Group(Text(f"Service at {endpoint}"), tables)
        before, then = report, now


def _rates(report: Report, before: Report, seconds: float, job: Report) -> Row:
    name = job["name"]
    earlier = next((each for each in before["jobs"] if each["name"] == name), job)
    tasks, size = (max(job[field] - earlier[field], 0) / seconds for field in ("tasks", "bytes"))
    usages = [pool["usage"][name] for pool in report["pools"] if name in pool["usage"]]
    return {"Tasks/s": f"{tasks:,.0f}", "Data/s": filesize.decimal(int(size)), **_load(usages)}


def _load(usages: Collection[Report]) -> Row:
    cpus, memory = (sum(usage[name] for usage in usages) for name in ("cpus", "memory"))
    return {"CPU": f"{cpus:.0%}", "Memory": filesize.decimal(memory)}


def _share_waited(job: Report, client: Report, before: Report) -> str:
    """Since the report `before` if the client has told of anything since, or else in all."""
    waited, elapsed = client["waited"], client["elapsed"]
    for earlier in (each for each in before["jobs"] if each["name"] == job["name"]):
        for then in earlier["clients"]:
            is_same = all(then[field] == client[field] for field in ("host", "pid", "rank"))
            if is_same and then["elapsed"] < elapsed and then["waited"] <= waited:
                return f"{min((waited - then['waited']) / (elapsed - then['elapsed']), 1):.0%}"
    return f"{waited / elapsed:.0%}" if elapsed else ""


def _processes(pool: Report) -> str:
    return f"auto, from {pool['processes']}" if pool["auto"] else str(pool["processes"])


def _tables(report: Report, job_figures: Figures, pool_figures: Figures, before: Report) -> Group:
    """The pools, the jobs and the clients, each after an empty line."""
    pools = [
        {"Pool on": pool["host"], "PID": pool["pid"], "Processes": _processes(pool)}
        | pool_figures(pool)
        for pool in report["pools"]
    ]
    jobs = [
        {"Job": job["name"], "Workers": len(job["workers"])}
        | job_figures(job)
        | {"Retries": job["retries"], "Cache": _cache_fill(job), "Pipe": " > ".join(job["graph"])}
        for job in report["jobs"]
    ]
    clients = [
        {
            "Client of": job["name"],
            "Rank": f"{client['rank']} of {client['world_size']}" if client["world_size"] else "",
            "Waiting": _share_waited(job, client, before),
            "Host": client["host"],
            "PID": client["pid"],
            "Epoch": client["epoch"],
            "Step": f"{client['step']:,}",
            "Waited": f"{client['waited']:,.1f} s",
        }
        for job in report["jobs"]
        for client in sorted(job["clients"], key=lambda client: (client["rank"], client["pid"]))
    ]
    kinds = {"worker pools": pools, "jobs": jobs, "clients": clients}
    return Group(*(Group("", table(rows, f"No {kind}.")) for kind, rows in kinds.items()))


def _cache_fill(job: Report) -> str:
    sizes = filesize.decimal(job["cached"]), filesize.decimal(job["cache_room"])
    return " of ".join(sizes) if job["cache_room"] else ""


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

    def __init__(self, address: str, take_report: Callable[[], Report]) -> None:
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
