"""`feedline serve`: a coordinator, with workers on this machine."""

import contextlib
import logging
import signal

import click

from feedline.cli import options
from feedline.cli.metrics import Metrics
from feedline.coordinator.server import Server
from feedline.protocol import addresses, messages, system
from feedline.protocol.addresses import Endpoint
from feedline.workers.pool import run_pool
from feedline.workers.processes import Child

_log = logging.getLogger("feedline")


@click.command()
@click.option(
    "--bind",
    metavar="ADDRESS",
    multiple=True,
    default=[addresses.LOCAL],
    show_default=True,
    help="Where to listen: local, tcp://HOST:PORT, or ipc://PATH in a folder that only you can "
    "enter. It may be given several times.",
)
@options.key
@click.option(
    "--workers",
    type=click.IntRange(0, messages.MOST_PROCESSES),
    default=system.usable_cpus,
    show_default="one a CPU",
    help="Worker processes for each job.",
)
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics here, over HTTP.")
def serve(bind: tuple[str, ...], key: str | None, workers: int, metrics: str | None) -> None:
    """Run a coordinator and local workers, until interrupted."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    endpoints = [addresses.resolve(address, key) for address in bind]
    for endpoint in endpoints:
        addresses.claim(endpoint)
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        server = stack.enter_context(contextlib.closing(Server(endpoints)))
        exporter = Metrics(metrics, server.report) if metrics else None
        pools = (
            [Child("pool", run_pool, _from_here(server.endpoints[0]), workers)] if workers else []
        )
        for pool in pools:
            stack.callback(pool.stop)
        for endpoint in server.endpoints:
            click.echo(f"Serving at {endpoint}")
        if exporter:
            click.echo(f"Metrics at {exporter.url}")

        def look_after() -> None:
            if exporter:
                exporter.refresh()
            for news in filter(None, map(Child.revive, pools)):
                _log.warning("%s", news)

        server.run(look_after)


def _from_here(endpoint: Endpoint) -> Endpoint:
    return endpoint._replace(url=endpoint.url.replace("://*:", "://127.0.0.1:"))
