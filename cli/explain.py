"""`feedline explain`: a pipe's plan."""

import click

from feedline.cli.pipe_argument import PIPE_HELP, load_pipe, own_loader
from feedline.plan.explain import explain as explained


@click.command(epilog=PIPE_HELP)
@click.argument("pipe")
def explain(pipe: str) -> None:
    """Print the stages of PIPE, and where each runs."""
    named = load_pipe(pipe)
    with own_loader(named, workers=0) as loader:
        click.echo(explained(loader._plan))
