"""Whether eight ranks tokenize and pack a corpus for the price of one, without being told to."""

import os
import socket
from functools import partial

import feedline as fl
from benchmarks.language.real_text import RealText, real_text
from benchmarks.language.text_loaders import pretraining_pipe
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup, ratios
from benchmarks.ranks.corpus import ROW_LENGTH
from benchmarks.ranks.runs import Run, require_same_rows, run_together
from benchmarks.ranks.sequencer import RANKS
from benchmarks.ranks.trainer import Schedule


def _open(corpus: RealText, rank: int, world_size: int, port: int) -> fl.Loader:
    """The loader has no argument, and finds what `torchrun` sets."""
    os.environ.update(
        dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    return fl.Loader(pretraining_pipe(corpus))


def _run(corpus: RealText, world_size: int) -> Run:
    # The port only names the run. It is held, so that no other run has it.
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]
        loaders = [partial(_open, corpus, rank, world_size, port) for rank in range(world_size)]
        return run_together(loaders, Schedule())


def _measure(setup: Setup) -> list[Figure]:
    corpus = real_text(setup)
    runs = {f"world size {size}": partial(_run, corpus, size) for size in (1, RANKS)}
    one, many = setup.in_turns(runs)
    require_same_rows(*one, *many)

    def nanoseconds(run: Run, seconds: float) -> float:
        return seconds / run.rows / ROW_LENGTH * 1e9

    def meeting(run: Run) -> float:
        return sum(report.barrier_cpu_seconds for report in run.measured)

    def cpu(rounds: list[Run]) -> list[float]:
        return [nanoseconds(run, run.cpu_seconds - meeting(run)) for run in rounds]

    return [
        Figure("CPU ns a token, 1 rank", cpu(one)),
        Figure(f"CPU ns a token, {RANKS} ranks", cpu(many)),
        Figure("  over that of 1 rank", ratios(cpu(many), cpu(one)), at_most=1.15),
        Figure("  left out: the barrier's own", [nanoseconds(run, meeting(run)) for run in many]),
    ]


PRETRAIN_RANKS = Benchmark(
    "pretrain-ranks", "pretrain's pipe in a loader with no argument; the second epoch", _measure
)
