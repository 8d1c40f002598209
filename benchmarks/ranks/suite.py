"""Every benchmark of several ranks, by name, and running them."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console

from benchmarks.ranks.benchmark import Benchmark, Setup
from benchmarks.ranks.report import LEGEND, figures_table
from benchmarks.ranks.sequencer import SEQUENCER
from benchmarks.ranks.shards import FIXED_SHARDS
from benchmarks.ranks.shared_cache import SHARED_CACHE
from benchmarks.ranks.state import STATE
from benchmarks.ranks.sweep import SWEEP
from benchmarks.ranks.trainer_cpu import TRAINER_CPU

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (TRAINER_CPU, SEQUENCER, FIXED_SHARDS, SHARED_CACHE, SWEEP, STATE)
}


def run_benchmarks(
    benchmarks: Iterable[Benchmark],
    console: Console,
    photo_folder: Path,
    rounds: int,
    scale: float = 1,
) -> None:
    with tempfile.TemporaryDirectory(prefix="feedline-ranks-") as folder:
        for benchmark in benchmarks:
            with console.status(benchmark.name, refresh_per_second=1) as status:
                setup = Setup(Path(folder), photo_folder, rounds, scale, status.update)
                figures = benchmark.measure(setup)
            console.print(figures_table(benchmark, figures))
    console.print(LEGEND)
