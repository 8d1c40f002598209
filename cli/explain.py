"""`feedline explain`: a pipe's plan."""

import click

from feedline.cli.pipe_argument import load_pipe


@click.command()
@click.argument("pipe")
def explain(pipe: str) -> None:
    """Print the stages of PIPE, given as module:name or file.py:name, and where each runs."""
    load_pipe(pipe).explain()
