"""`feedline serve`: a coordinator, with workers on this machine."""

import contextlib
import logging

import click

from feedline.coordinator.server import Server
from feedline.protocol import addresses, system
from feedline.workers.pool import run_pool
from feedline.workers.processes import Child

_log = logging.getLogger("feedline")


@click.command()
@click.option(
    "--bind",
    metavar="ADDRESS",
    default=addresses.LOCAL,
    show_default=True,
    help="Where to listen: local, or ipc://PATH in a folder that only you can enter.",
)
@click.option(
    "--workers",
    type=click.IntRange(min=0),
    default=system.usable_cpus,
    show_default="one a CPU",
    help="Worker processes for each job.",
)
def serve(bind: str, workers: int) -> None:
    """Run a coordinator and local workers, until interrupted."""
    endpoint = addresses.resolve(bind)
    addresses.claim(endpoint)
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        server = stack.enter_context(contextlib.closing(Server(endpoint)))
        pools = [Child("pool", run_pool, endpoint, workers)] if workers else []
        for pool in pools:
            stack.callback(pool.stop)
        click.echo(f"Serving at {endpoint}")

        def revive_pools() -> None:
            for news in filter(None, map(Child.revive, pools)):
                _log.warning("%s", news)

        server.run(revive_pools)
