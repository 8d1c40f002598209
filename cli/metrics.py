"""A service's status in Prometheus's format."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from feedline import extras
from feedline.protocol.errors import ServiceError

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
        client = extras.require("prometheus_client", "metrics")
        self._kinds = extras.require("prometheus_client.core", "metrics")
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
