"""`feedline scale`: more or fewer workers in a running pool."""

import socket

import click

from feedline.cli import options
from feedline.cli.reports import fetch_report
from feedline.protocol import messages, sockets
from feedline.protocol.addresses import Endpoint
from feedline.protocol.errors import ServiceError


@click.command()
@click.argument("processes", type=click.IntRange(0, messages.MOST_PROCESSES))
@options.connect
@click.option("--host", default=socket.gethostname, help="The pool's host, if not this machine.")
@click.option("--pid", type=int, help="Which pool, if the host has several.")
def scale(processes: int, endpoint: Endpoint, host: str, pid: int | None) -> None:
    """Give a pool PROCESSES workers for each job. Those that leave finish their tasks first."""
    pools = [(pool["host"], pool["pid"]) for pool in fetch_report(endpoint)["pools"]]
    chosen = [pool for pool in pools if pool[0] == host and pid in (None, pool[1])]
    if len(chosen) != 1:
        listed = ", ".join(f"--host {name} --pid {number}" for name, number in pools)
        remedy = f"Choose one of: {listed}." if pools else "Start one with `feedline worker`."
        raise ServiceError(f"{len(chosen)} of the service's pools fit. {remedy}")
    sockets.ask(endpoint, messages.Scale(processes, *chosen[0]))
    click.echo(f"The pool {chosen[0][1]} on {host} now has {processes} workers for each job.")
