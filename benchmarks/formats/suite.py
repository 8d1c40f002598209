"""Every benchmark of formats, by name, and running them."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from benchmarks.agreement import Disagreement
from benchmarks.formats.remote import REMOTE
from benchmarks.formats.workloads import FORMATS
from benchmarks.ranks import benchmark
from benchmarks.ranks.report import figures_table
from benchmarks.report import LEGEND, results_table
from benchmarks.runner import run_workload
from benchmarks.workload import Setup
from feedline.protocol.errors import FeedlineError

NAMES = (*FORMATS, REMOTE.name)
_LIBRARIES = (
    "torch",
    "pyarrow",
    "webdataset",
    "mosaicml-streaming",
    "datasets",
    "megatron-core",
    "ray",
)


def run_formats(
    names: Iterable[str],
    console: Console,
    photo_folder: Path,
    rounds: int,
    seconds: float,
    only: Sequence[str],
) -> None:
    def table(name: str, folder: Path, show_progress: Callable[[str], None]) -> Table:
        if name == REMOTE.name:
            figures = REMOTE.measure(
                benchmark.Setup(folder, photo_folder, rounds, 1, show_progress)
            )
            return figures_table(REMOTE, figures)
        write, workload = FORMATS[name]
        workload = workload.with_only(only)
        write(folder, photo_folder)
        setup = Setup(None, photo_folder, format_folder=folder)
        results = run_workload(workload, setup, rounds, seconds, show_progress)
        return results_table(workload, results)

    console.print(", ".join(f"{name} {version(name)}" for name in _LIBRARIES), end="\n\n")
    for name in names:
        with (
            tempfile.TemporaryDirectory(prefix="feedline-formats-") as folder,
            console.status(name, refresh_per_second=1) as status,
        ):
            try:
                result = table(name, Path(folder), status.update)
            except (Disagreement, FeedlineError) as error:
                raise click.ClickException(str(error)) from error
        console.print(result)
    console.print(LEGEND, end="\n\n")
