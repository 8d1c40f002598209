"""What a large shuffle buffer costs a trainer that saves its state, and one that doesn't."""

from functools import partial
from operator import itemgetter
from pathlib import Path
from statistics import median

import numpy as np

import feedline as fl
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup, ratios
from benchmarks.ranks.runs import Run, all_ranks, require_same_rows, run_together
from benchmarks.ranks.trainer import Schedule
from feedline import datasets

LARGE_BUFFER, SMALL_BUFFER = 100_000, 1000
_ROWS, _ROW_GROUP, _BATCH_SIZE, _SAVES = 220_000, 2000, 256, 8


def _write_rows(path: Path, rows: int) -> None:
    # Imported here, since a trainer doesn't need it.
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"number": np.arange(rows)}), path, row_group_size=_ROW_GROUP)


def _pipe(path: Path, buffer_size: int) -> fl.Pipe:
    numbers = datasets.Parquet(path).map(itemgetter("number"))
    # After a skip the shuffle stays a buffer, which is what makes a state large.
    return numbers.skip(0).shuffle(buffer_size).batch(_BATCH_SIZE).collate()


def _run(path: Path, buffer_size: int, saves_every: int) -> Run:
    loaders = all_ranks(partial(_pipe, path, buffer_size), 1)
    return run_together(loaders, Schedule(saves_every=saves_every))


def _measure(setup: Setup) -> list[Figure]:
    rows = setup.scaled(_ROWS, LARGE_BUFFER * 3 // 2)
    _write_rows(path := setup.folder / "numbers.parquet", rows)
    saves_every = rows // _BATCH_SIZE // _SAVES
    small, large = setup.in_turns(
        {
            "small buffer": partial(_run, path, SMALL_BUFFER, saves_every),
            "large buffer": partial(_run, path, LARGE_BUFFER, saves_every),
        }
    )
    require_same_rows(*small, *large)
    # Rounds, then calls, then the first and the repeated call.
    saves = np.array([run.warm_up[0].save_seconds for run in large])
    firsts, repeats = (1e3 * saves[..., column] for column in (0, 1))
    with_small, with_large = ([r.trainer_cpu_a_step * 1e3 for r in each] for each in (small, large))
    unsaved = "Trainer's CPU ms a step without state_dict(), buffer of"
    return [
        # Whichever call is the first to meet a new save point is among these.
        Figure("state_dict() ms, slowest call", list(map(max, firsts)), at_most=50),
        Figure("state_dict() ms, median call", list(map(median, firsts)), at_most=50),
        Figure("state_dict() ms, again at the same step", list(map(median, repeats))),
        Figure(f"{unsaved} {SMALL_BUFFER:,}", with_small),
        Figure(f"{unsaved} {LARGE_BUFFER:,}", with_large),
        # It should cost nothing. The margin is for the noise of two short runs.
        Figure("  over that with the small buffer", ratios(with_large, with_small), at_most=1.1),
    ]


STATE = Benchmark(
    "state",
    f"Parquet, buffer of {LARGE_BUFFER:,}, batch 256; {_SAVES} saves, then an epoch of none",
    _measure,
)
