"""`feedline status`: what a service is doing."""

import contextlib
import json
from typing import Any

import click
from rich import filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from feedline.cli import options
from feedline.protocol import addresses, messages
from feedline.protocol.errors import ServiceError
from feedline.protocol.sockets import Link, LinkLost

_PATIENCE_SECONDS = 5


@click.command()
@options.connect
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def status(endpoint: str, as_json: bool) -> None:
    """Show a service's worker pools and jobs."""
    report = {"address": endpoint, **_ask(endpoint)}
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
            " > ".join(job["graph"]),
        )
        for job in report["jobs"]
    ]
    click.echo(f"Service at {endpoint}")
    _print("No worker pools.", ("Pool on", "PID", "Processes"), pools)
    _print("No jobs.", ("Job", "Workers", "Tasks", "Sent", "Retries", "Pipe"), jobs)


def _ask(endpoint: str) -> dict[str, Any]:
    addresses.require_service(endpoint)
    with contextlib.closing(Link(endpoint)) as link, contextlib.suppress(LinkLost):
        link.send(messages.AskStatus())
        match link.receive(_PATIENCE_SECONDS):
            case messages.Status(report), _:
                return report
    raise ServiceError(f"The service at {endpoint} doesn't answer. Start `feedline serve` again.")


def _print(if_empty: str, headings: tuple[str, ...], rows: list[Any]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console().print("", table if rows else if_empty, sep="\n")
