"""`feedline save`: run a pipe once, into a folder."""

import click

from feedline.cli.options import PIPE_HELP, PROCESSES, load_pipe
from feedline.client.loader import Loader
from feedline.errors import ArgumentError


def _limit(text: str) -> int | float | None:
    return None if text.lower() == "none" else int(text) if text.isdecimal() else float(text)


@click.command(epilog=PIPE_HELP.replace(", a Loader or a function giving either", " or a function"))
@click.argument("pipe")
@click.argument("path")
@click.option("--workers", type=PROCESSES, help="By default one for each core.")
@click.option("--connect", metavar="ADDRESS", help="Use the workers of a running service.")
@click.option("--overwrite", is_flag=True, help="Replace what another pipe or other data saved.")
@click.option("--skip-errors", is_flag=True, help="Leave out bad samples, and list them.")
@click.option(
    "--max-errors",
    type=_limit,
    default="100",
    metavar="LIMIT",
    show_default=True,
    help="The most that are left out: a number, a fraction or none.",
)
def save(
    pipe: str,
    path: str,
    workers: int | None,
    connect: str | None,
    overwrite: bool,
    skip_errors: bool,
    max_errors: int | float | None,
) -> None:
    """Save the elements of PIPE in the folder PATH, which datasets.Arrow(PATH) opens."""
    if isinstance(named := load_pipe(pipe), Loader):
        raise ArgumentError(
            f"{pipe} is a Loader, whose seed, ranks and batches aren't saved. Name a pipe."
        )
    saved = named.save(
        path,
        workers=workers,
        address=connect,
        overwrite=overwrite,
        on_error="skip" if skip_errors else "raise",
        max_errors=max_errors,
    )
    click.echo(f"{path} has {len(saved):,} elements.")
