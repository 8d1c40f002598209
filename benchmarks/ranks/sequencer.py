"""How many tokens one sequencer shuffles, packs and hands to the ranks."""

from functools import partial
from pathlib import Path

import numpy as np
import psutil

import feedline as fl
from benchmarks.ranks import corpus
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup
from benchmarks.ranks.runs import (
    Run,
    all_ranks,
    job_status,
    new_share_name,
    require_same_rows,
    run_together,
)
from benchmarks.ranks.trainer import Schedule
from benchmarks.timing import cpu_seconds

RANKS = 8
_PASSES = 5


def _write_tokens(folder: Path, text: corpus.Corpus) -> Path:
    texts = corpus.generated_texts(text.documents)
    documents = [corpus.tokenize(text.tokenizer, {"text": each}) for each in texts]
    ends = np.cumsum([len(tokens) for tokens in documents])
    np.savez(path := folder / "tokens.npz", tokens=np.concatenate(documents), ends=ends)
    return path


def _pipe(path: Path) -> fl.Pipe:
    with np.load(path) as saved:
        documents = np.split(saved["tokens"], saved["ends"][:-1])
    return corpus.packed(fl.source(documents).repeat(_PASSES))


def _sequencer_cpu(share: str) -> float:
    return cpu_seconds([psutil.Process(each["pid"]) for each in job_status(share)["sequencers"]])


def _run(path: Path, world_size: int) -> Run:
    loaders = all_ranks(partial(_pipe, path), world_size, share := new_share_name())
    return run_together(loaders, Schedule(), partial(_sequencer_cpu, share))


def _measure(setup: Setup) -> list[Figure]:
    text = corpus.write_corpus(setup.folder, setup.scaled(corpus.DOCUMENTS, 400))
    path = _write_tokens(setup.folder, text)
    one, many = setup.in_turns(
        {"1 rank": partial(_run, path, 1), f"{RANKS} ranks": partial(_run, path, RANKS)}
    )
    require_same_rows(*one, *many)

    def speeds(rounds: list[Run]) -> list[float]:
        return [run.rows * corpus.ROW_LENGTH / (run.after - run.before) / 1e6 for run in rounds]

    name = "Million tokens a CPU second of the sequencer"
    return [
        Figure(f"{name}, 1 rank", speeds(one)),
        Figure(f"{name}, {RANKS} ranks", speeds(many), at_least=100),
        Figure(
            f"Million tokens a CPU second of all processes, {RANKS} ranks",
            [corpus.ROW_LENGTH / run.cpu_a_row / 1e6 for run in many],
        ),
        Figure(
            "Trainer's CPU ms a step with no pause between steps, 1 rank",
            [run.trainer_cpu_a_step * 1e3 for run in one],
        ),
    ]


SEQUENCER = Benchmark(
    "sequencer", "packed text with share, on tokens made beforehand; the second epoch", _measure
)
