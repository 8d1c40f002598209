"""`feedline status`: what a service is doing."""

import json

import click
from rich import filesize
from rich.console import Console

from feedline.cli import options
from feedline.cli.reports import cache_fill, clients_table, fetch_all
from feedline.cli.tables import table
from feedline.protocol.addresses import Endpoint


@click.command()
@options.connect
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def status(endpoint: Endpoint, as_json: bool) -> None:
    """Show a service's worker pools, jobs and clients."""
    report = {"address": endpoint.url, **fetch_all(endpoint)}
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
            cache_fill(job),
            " > ".join(job["graph"]),
        )
        for job in report["jobs"]
    ]
    click.echo(f"Service at {endpoint}")
    Console().print(
        "",
        table("No worker pools.", ("Pool on", "PID", "Processes"), pools),
        "",
        table("No jobs.", ("Job", "Workers", "Tasks", "Sent", "Retries", "Cache", "Pipe"), jobs),
        "",
        clients_table(report),
        sep="\n",
    )
