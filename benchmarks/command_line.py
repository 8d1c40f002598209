"""What the benchmarks' commands share."""

import platform
from pathlib import Path

import click
from rich.console import Console

from feedline.protocol.system import usable_cpus

images = click.option(
    "--images",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of JPEG photographs, at any depth. By default generated ones.",
)
rounds = click.option("--rounds", type=click.IntRange(min=1), default=3, help="Turns for each run.")
seconds = click.option(
    "--seconds", type=click.FloatRange(min=0), default=1.5, help="The least time for one turn."
)
scale = click.option(
    "--scale",
    type=click.FloatRange(min=0, min_open=True),
    default=1.0,
    help="Multiplies the data of benchmarks of ranks and text. Below 1, the figures are rough.",
)
only = click.option(
    "--only",
    multiple=True,
    help="In a workload, run only the peers with this in their names. Feedline always runs.",
)


def plain_console() -> Console:
    return Console(markup=False, emoji=False, highlight=False, width=140)


def machine() -> str:
    return f"{usable_cpus()} CPUs, Python {platform.python_version()}"
