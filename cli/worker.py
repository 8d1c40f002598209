"""`feedline worker`: more workers for a running service."""

import contextlib
import signal

import click

from feedline.cli import options
from feedline.protocol import addresses, messages, system
from feedline.protocol.addresses import Endpoint
from feedline.workers.pool import Pool


@click.command()
@options.connect
@click.option(
    "--processes",
    type=click.IntRange(1, messages.MOST_PROCESSES),
    default=system.usable_cpus,
    show_default="one a CPU",
    help="Worker processes for each job.",
)
def worker(endpoint: Endpoint, processes: int) -> None:
    """Add workers to a service, until interrupted. On SIGTERM they finish their tasks first."""
    addresses.prepare(endpoint)
    pool = Pool(endpoint, processes)
    signal.signal(signal.SIGTERM, lambda *_: pool.drain())
    if addresses.is_listening(endpoint):
        click.echo(f"Working for {endpoint}")
    else:
        click.echo(f"No service is at {endpoint} yet. Waiting for `feedline serve` to start one.")
    with contextlib.suppress(KeyboardInterrupt):
        pool.run()
