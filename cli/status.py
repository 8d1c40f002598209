"""`feedline status`: what a service is doing."""

import json
from typing import Any

import click
from rich import filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from feedline.cli import options
from feedline.protocol import messages, sockets
from feedline.protocol.addresses import Endpoint


@click.command()
@options.connect
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def status(endpoint: Endpoint, as_json: bool) -> None:
    """Show a service's worker pools and jobs."""
    report = {"address": endpoint.url, **fetch_report(endpoint)}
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
    Console().print(
        "",
        table("No worker pools.", ("Pool on", "PID", "Processes"), pools),
        "",
        table("No jobs.", ("Job", "Workers", "Tasks", "Sent", "Retries", "Pipe"), jobs),
        sep="\n",
    )


def fetch_report(endpoint: Endpoint) -> dict[str, Any]:
    answer = sockets.ask(endpoint, messages.AskStatus())
    assert isinstance(answer, messages.Status)
    return answer.report


def table(if_empty: str, headings: tuple[str, ...], rows: list[Any]) -> Table | str:
    filled = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        # Names come from users' code, and must not steer the terminal.
        filled.add_row(*(Text(repr(str(cell))[1:-1]) for cell in row))
    return filled if rows else if_empty
