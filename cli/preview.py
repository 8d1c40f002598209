"""`feedline preview`: what a pipe gives, as pictures with captions or else as a table."""

from pathlib import Path

import click
from rich.console import Console

from feedline.cli.options import PIPE_HELP, given, load_pipe, own_loader
from feedline.preview.first_samples import MOST_SAMPLES, of_loader


@click.command(context_settings={"show_default": True}, epilog=PIPE_HELP)
@click.argument("pipe")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="grid.png",
    help="Where to draw.",
)
@click.option("--count", type=click.IntRange(1, MOST_SAMPLES), default=16, help="How many samples.")
@click.option("--seed", type=int, default=0, help="Of the order and the augmentation.")
def preview(pipe: str, output: Path, count: int, seed: int) -> None:
    """Draw the first images, clips or sounds of PIPE, or print a table of samples."""
    with own_loader(load_pipe(pipe), workers=0, **given(seed=seed)) as loader:
        shown = of_loader(loader, count)
    if not shown.count:
        raise click.ClickException(f"{pipe} is empty.")
    if shown.picture is None:
        Console().print(shown.table())
        return
    try:
        shown.save(output)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"Can't write {output}: {error}.") from error
    click.echo(f"Drew {shown.count} {shown.noun} in {click.format_filename(output)}")
