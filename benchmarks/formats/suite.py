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
from benchmarks.report import LEGEND, Results, results_table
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


def run_format(
    name: str,
    only: Sequence[str],
    photo_folder: Path,
    rounds: int,
    seconds: float,
    show_progress: Callable[[str], None],
) -> Results:
    write, workload = FORMATS[name]
    with tempfile.TemporaryDirectory(prefix="feedline-formats-") as folder:
        write(Path(folder), photo_folder)
        setup = Setup(None, photo_folder, format_folder=Path(folder))
        return run_workload(workload.with_only(only), setup, rounds, seconds, show_progress)


def run_formats(
    names: Iterable[str],
    console: Console,
    photo_folder: Path,
    rounds: int,
    seconds: float,
    only: Sequence[str],
) -> None:
    def table(name: str, show_progress: Callable[[str], None]) -> Table:
        if name != REMOTE.name:
            results = run_format(name, only, photo_folder, rounds, seconds, show_progress)
            return results_table(FORMATS[name].workload, results)
        with tempfile.TemporaryDirectory(prefix="feedline-formats-") as folder:
            setup = benchmark.Setup(Path(folder), photo_folder, rounds, 1, show_progress)
            return figures_table(REMOTE, REMOTE.measure(setup))

    console.print(", ".join(f"{name} {version(name)}" for name in _LIBRARIES), end="\n\n")
    for name in names:
        with console.status(name, refresh_per_second=1) as status:
            try:
                result = table(name, status.update)
            except (Disagreement, FeedlineError) as error:
                raise click.ClickException(str(error)) from error
        console.print(result)
    console.print(LEGEND, end="\n\n")
