"""The command line of the benchmarks of formats. It needs only their own peers."""

from pathlib import Path

import click

from benchmarks import command_line, photos
from benchmarks.formats.suite import NAMES, run_formats


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@command_line.images
@command_line.rounds
@command_line.seconds
@command_line.only
def main(
    names: tuple[str, ...], images: Path | None, rounds: int, seconds: float, only: tuple[str, ...]
) -> None:
    """Time Feedline and each format's own loader, on the named workloads or on all of them."""
    console = command_line.plain_console()
    console.print(command_line.machine())
    with photos.class_folders(images) as photo_folder:
        run_formats(names or NAMES, console, photo_folder, rounds, seconds, only)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.formats")
