"""The commands that run a service: `keygen`, `serve`, `worker` and `scale`."""

import contextlib
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from feedline.cli import options
from feedline.cli.status import Metrics
from feedline.coordinator.server import Server
from feedline.protocol import addresses, messages, sockets, system
from feedline.protocol.addresses import Endpoint, write_key
from feedline.protocol.errors import ServiceError
from feedline.workers.pool import Pool, run_pool
from feedline.workers.processes import Child


@click.command()
@click.argument("file", type=click.Path(dir_okay=False))
def keygen(file: str) -> None:
    """Write a new key to FILE, which only you can read."""
    write_key(file)
    click.echo(f"Wrote {click.format_filename(file)}. Whoever has it can run code on the workers.")


def _count_or_auto(
    least: int, _: click.Context, __: click.Parameter, text: str
) -> tuple[int, bool]:
    """The number of workers that a job starts with, and whether it may grow."""
    if text == "auto":
        return system.usable_cpus(), True
    if not (text.isdecimal() and least <= int(text) <= messages.MOST_PROCESSES):
        raise click.BadParameter(
            f"{text!r} is neither auto nor a number from {least} to {messages.MOST_PROCESSES}."
        )
    return int(text), False


def _processes_option(name: str, least: int) -> Callable[[Callable[..., None]], Any]:
    return click.option(
        name,
        type=str,
        callback=partial(_count_or_auto, least),
        metavar="N|auto",
        default=system.usable_cpus,
        show_default="one a CPU",
        help="Worker processes for each job. With auto, more are added while they help a trainer "
        "that waits.",
    )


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
@_processes_option("--workers", least=0)
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics here, over HTTP.")
def serve(
    bind: tuple[str, ...], key: str | None, workers: tuple[int, bool], metrics: str | None
) -> None:
    """Run a coordinator and local workers, until interrupted."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    endpoints = [addresses.resolve(address, key) for address in bind]
    for endpoint in endpoints:
        addresses.claim(endpoint)
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        server = stack.enter_context(contextlib.closing(Server(endpoints)))
        exporter = Metrics(metrics, server.report) if metrics else None
        pool = None
        if workers[0]:
            pool = Child("pool", run_pool, _from_here(server.endpoints[0]), *workers)
            stack.callback(pool.stop)
        for endpoint in server.endpoints:
            click.echo(f"Serving at {endpoint}")
        if exporter:
            click.echo(f"Metrics at {exporter.url}")

        def look_after() -> None:
            if exporter:
                exporter.refresh()
            if pool:
                pool.revive()

        server.run(look_after)


def _from_here(endpoint: Endpoint) -> Endpoint:
    return endpoint._replace(url=endpoint.url.replace("://*:", "://127.0.0.1:"))


@click.command()
@options.connect
@_processes_option("--processes", least=1)
def worker(endpoint: Endpoint, processes: tuple[int, bool]) -> None:
    """Add workers to a service, until interrupted. On SIGTERM they finish their tasks first."""
    addresses.prepare(endpoint)
    pool = Pool(endpoint, *processes)
    signal.signal(signal.SIGTERM, lambda *_: pool.drain())
    if addresses.is_listening(endpoint):
        click.echo(f"Working for {endpoint}")
    else:
        click.echo(f"No service is at {endpoint} yet. Waiting for `feedline serve` to start one.")
    with contextlib.suppress(KeyboardInterrupt):
        pool.run()


@click.command()
@click.argument("processes", type=options.PROCESSES)
@options.connect
@click.option("--host", default=socket.gethostname, help="The pool's host, if not this machine.")
@click.option("--pid", type=int, help="Which pool, if the host has several.")
def scale(processes: int, endpoint: Endpoint, host: str, pid: int | None) -> None:
    """Give a pool PROCESSES workers for each job. Those that leave finish their tasks first."""
    pools = [(pool["host"], pool["pid"]) for pool in sockets.fetch_report(endpoint)["pools"]]
    chosen = [pool for pool in pools if pool[0] == host and pid in (None, pool[1])]
    if len(chosen) != 1:
        listed = ", ".join(f"--host {name} --pid {number}" for name, number in pools)
        remedy = f"Choose one of: {listed}." if pools else "Start one with `feedline worker`."
        raise ServiceError(f"{len(chosen)} of the service's pools fit. {remedy}")
    sockets.ask(endpoint, messages.Scale(processes, *chosen[0]))
    click.echo(f"The pool {chosen[0][1]} on {host} now has {processes} workers for each job.")
