"""The command line of the benchmark."""

from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

import click

from benchmarks import command_line, mnist, photos
from benchmarks.agreement import Disagreement
from benchmarks.formats.suite import NAMES as FORMATS
from benchmarks.formats.suite import run_formats
from benchmarks.language.late_resume import LATE_RESUME
from benchmarks.language.pretrain import PRETRAIN
from benchmarks.language.pretrain_ranks import PRETRAIN_RANKS
from benchmarks.language.save import SAVE
from benchmarks.language.saved_epoch import SAVED_EPOCH
from benchmarks.language.saved_open import SAVED_OPEN
from benchmarks.language.token_file import TOKEN_FILE
from benchmarks.packing import PACKING
from benchmarks.ranks.suite import BENCHMARKS as RANKS
from benchmarks.ranks.suite import run_benchmarks
from benchmarks.report import LEGEND, results_table
from benchmarks.runner import run_workload
from benchmarks.slow.photos import HTTP, MOUNT, S3
from benchmarks.slow.second_loader import SECOND_LOADER
from benchmarks.slow.sizing import SIZING
from benchmarks.workload import Setup
from benchmarks.workloads import WORKLOADS
from feedline.protocol.errors import FeedlineError

_LIBRARIES = "numpy", "torch", "grain", "spdl", "tensorflow-cpu", "webdataset", "litdata"
_LANGUAGE = PACKING, TOKEN_FILE, LATE_RESUME
_TEXT = PRETRAIN, PRETRAIN_RANKS, SAVE, SAVED_EPOCH, SAVED_OPEN
_SLOW_STORAGE = SIZING, MOUNT, HTTP, S3, SECOND_LOADER
BENCHMARKS = RANKS | {each.name: each for each in _TEXT + _LANGUAGE + _SLOW_STORAGE}


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice([*WORKLOADS, *FORMATS, *BENCHMARKS]))
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help=f"Fashion-MNIST's folder. By default {mnist.DEBIAN_FOLDER}, or else generated images.",
)
@command_line.images
@command_line.rounds
@command_line.seconds
@command_line.only
@command_line.scale
def main(
    names: tuple[str, ...],
    data: Path | None,
    images: Path | None,
    rounds: int,
    seconds: float,
    only: tuple[str, ...],
    scale: float,
) -> None:
    """Time Feedline and its peers on the named workloads, or on all of them."""
    console = command_line.plain_console()
    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    console.print(f"{command_line.machine()}, {libraries}")
    names, results = names or (*WORKLOADS, *FORMATS, *BENCHMARKS), {}
    with (
        nullcontext(data) if data else mnist.default_folder() as folder,
        photos.class_folders(images) as photo_folder,
    ):
        console.print(f"Images from {folder}, photographs {images or 'generated'}\n")
        for name in filter(WORKLOADS.__contains__, names):
            workload = WORKLOADS[name].with_only(only)
            try:
                # A spinner that redraws often would take time from the loader being measured.
                with console.status(name, refresh_per_second=1) as status:
                    results[name] = run_workload(
                        workload, Setup(folder, photo_folder), rounds, seconds, status.update
                    )
            except (Disagreement, FeedlineError) as error:
                raise click.ClickException(str(error)) from error
            console.print(results_table(workload, results[name]))
        if results:
            console.print(LEGEND, end="\n\n")
        if of_formats := [name for name in names if name in FORMATS]:
            run_formats(of_formats, console, photo_folder, rounds, seconds, only)
        if chosen := [BENCHMARKS[name] for name in names if name in BENCHMARKS]:
            run_benchmarks(chosen, console, photo_folder, rounds, scale)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
