"""Whether a resume or a remix costs more late in a run than early."""

import json
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np

import feedline as fl
from benchmarks.language.megatron import write_megatron
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup, ratios
from benchmarks.ranks.corpus import EOS, SHUFFLE_BUFFER
from benchmarks.ranks.runs import require_same
from benchmarks.workload import WORKERS
from feedline import datasets

# The early steps all resume from one save point near the start, so there is a later step too.
_EARLY, _SETTLED, _LATE = 100, 3000, 100_000
# A resume costs more the further it is from a save point, so several steps stand for each.
_OFFSETS = range(0, 1024, 64)
# Small, so that reaching the late step takes seconds.
_DOCUMENTS, _ROW_LENGTH, _BATCH_SIZE = 30_000, 32, 1
_BEFORE = {"web": 6, "code": 3, "books": 1}
_AFTER = {"web": 2, "code": 3, "books": 1, "math": 4}

Build = Callable[[dict[str, int]], fl.Pipe]


class _Stop(NamedTuple):
    state: str
    next_batch: list[Any]


def _packed(folder: Path, weights: dict[str, int]) -> fl.Pipe:
    inputs = {name: datasets.Tokens(folder / name).shuffle() for name in weights}
    mixed = fl.mix(inputs, weights, stop="never", size=len).shuffle(SHUFFLE_BUFFER)
    return mixed.pack(_ROW_LENGTH, eos=EOS).batch(_BATCH_SIZE).collate()


def _windows(folder: Path, weights: dict[str, int]) -> fl.Pipe:
    inputs = {name: datasets.Tokens(folder / name, _ROW_LENGTH).shuffle() for name in weights}
    return fl.mix(inputs, weights, stop="never").batch(_BATCH_SIZE).collate()


def _tokens(batch: Any) -> list[Any]:
    return list((batch["tokens"] if isinstance(batch, dict) else batch).tolist())


def _stops(build: Build, firsts: list[int]) -> list[list[_Stop]]:
    """Those of an unbroken run, at the offsets from each of these steps."""
    with fl.Loader(build(_BEFORE), workers=WORKERS) as loader:
        batches, done = iter(loader), 0

        def stop_at(step: int) -> _Stop:
            nonlocal done
            for _ in islice(batches, step - done):
                pass
            done = step + 1
            return _Stop(json.dumps(loader.state_dict()), _tokens(next(batches)))

        return [[stop_at(first + offset) for offset in _OFFSETS] for first in firsts]


def _resume_ms(build: Build, stop: _Stop, remix: bool, workers: int) -> float:
    """To the first batch: CPU time without workers, and else that on the clock."""
    clock = time.perf_counter if workers else time.process_time
    with fl.Loader(build(_AFTER if remix else _BEFORE), workers=workers) as loader:
        began = clock()
        loader.load_state_dict(json.loads(stop.state), remix=remix)
        batch = next(iter(loader))
        seconds = clock() - began
        if not remix:
            require_same("the batch after a resume", _tokens(batch), stop.next_batch)
    return seconds * 1e3


def _round(build: Build, stops: list[list[_Stop]], remix: bool, workers: int) -> list[float]:
    """Early and late take turns. Starting workers takes long, so they get only the first steps."""
    turns = list(zip(*stops, strict=True))[: 1 if workers else None]
    times = [[_resume_ms(build, stop, remix, workers) for stop in turn] for turn in turns]
    return list(map(mean, zip(*times, strict=True)))


def _measure(setup: Setup) -> list[Figure]:
    rng, figures = np.random.default_rng(0), []
    for name in _AFTER:
        lengths = rng.integers(1, 2 * _ROW_LENGTH, _DOCUMENTS)
        tokens = rng.integers(1, 50_000, lengths.sum())
        write_megatron(setup.folder / name, np.split(tokens, lengths.cumsum()[:-1]))
    for kind, pipe in (("By size, buffer, pack", _packed), ("Random access", _windows)):
        setup.show_progress(f"{kind}: going to step {_LATE:,}")
        stops = _stops(build := partial(pipe, setup.folder), [_EARLY, _SETTLED, _LATE])
        runs = {
            f"{kind}: {action}, {unit}": partial(_round, build, stops, action == "remix", workers)
            for action in ("resume", "remix")
            for workers, unit in ((WORKERS, "ms"), (0, "CPU ms without workers"))
        }
        for name, rounds in zip(runs, setup.in_turns(runs), strict=True):
            early, settled, late = zip(*rounds, strict=True)
            figures.append(Figure(f"{name}, at step {_EARLY}", early))
            # It should cost the same. The margin is for the noise of short runs.
            figures.append(Figure(f"  at step {_LATE:,}, over that", ratios(late, early), 1.1))
            figures.append(Figure(f"  and over that at {_SETTLED:,}", ratios(late, settled)))
        sizes = [mean(len(stop.state) for stop in each) for each in stops]
        figures.append(Figure(f"{kind}: the state's kB, at step {_EARLY}", [sizes[0] / 1e3]))
        figures.append(Figure(f"  at step {_LATE:,}", [sizes[-1] / 1e3]))
    return figures


LATE_RESUME = Benchmark(
    "late-resume", "a named mix of Megatron files; from a state to the first batch", _measure
)
