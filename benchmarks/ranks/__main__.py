"""The command line of the benchmarks of several ranks. It needs neither torch nor a peer."""

from pathlib import Path

import click

from benchmarks import command_line, photos
from benchmarks.ranks.suite import BENCHMARKS, run_benchmarks


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@command_line.images
@command_line.rounds
@command_line.scale
def main(names: tuple[str, ...], images: Path | None, rounds: int, scale: float) -> None:
    """Measure several ranks beside one, on the named benchmarks or on all of them."""
    console = command_line.plain_console()
    console.print(f"{command_line.machine()}\n")
    with photos.class_folders(images) as photo_folder:
        chosen = [BENCHMARKS[name] for name in names or BENCHMARKS]
        run_benchmarks(chosen, console, photo_folder, rounds, scale)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.ranks")
