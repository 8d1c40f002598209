"""`feedline worker`: more workers for a running service."""

import contextlib

import click

from feedline.cli import options
from feedline.protocol import addresses, system
from feedline.workers.pool import run_pool


@click.command()
@options.connect
@click.option(
    "--processes",
    type=click.IntRange(min=1),
    default=system.usable_cpus,
    show_default="one a CPU",
    help="Worker processes for each job.",
)
def worker(endpoint: str, processes: int) -> None:
    """Add workers to a service, until interrupted."""
    addresses.prepare(endpoint)
    if addresses.is_listening(endpoint):
        click.echo(f"Working for {endpoint}")
    else:
        click.echo(f"No service is at {endpoint} yet. Waiting for `feedline serve` to start one.")
    with contextlib.suppress(KeyboardInterrupt):
        run_pool(endpoint, processes)
