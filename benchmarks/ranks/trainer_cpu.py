"""What a step costs the trainer's own process, as the world grows."""

from functools import partial

from benchmarks.ranks import corpus
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup, ratios
from benchmarks.ranks.runs import Run, new_share_name, rank_of, require_same, run_together
from benchmarks.ranks.trainer import Schedule

WORLD_SIZE = 64
# Twice what two cores need to make a step of all ranks, so that the trainer needn't wait. Both
# runs keep this pace, since a process that has slept finds the CPU's caches cold.
STEP_SECONDS = 0.6
_WARM_UP_STEPS, _STEPS, _DOCUMENTS = 4, 10, 400


def _run(text: corpus.Corpus, world_size: int, steps: int) -> Run:
    build = partial(corpus.repeating_pipe, text)
    schedule = Schedule(steps=(_WARM_UP_STEPS, steps), step_seconds=STEP_SECONDS)
    # Only the trainer's own CPU counts, so there is no need to wait for the prefetching.
    return run_together([rank_of(build, 0, world_size, new_share_name())], schedule, settles=False)


def _measure(setup: Setup) -> list[Figure]:
    text = corpus.write_corpus(setup.folder, _DOCUMENTS)
    steps = setup.scaled(_STEPS, 3)
    small, large = setup.in_turns(
        {f"world size {size}": partial(_run, text, size, steps) for size in (1, WORLD_SIZE)}
    )
    # Rank 0's other rows depend on the world size.
    require_same("their first row", *(run.warm_up[0].checksums[0] for run in small + large))
    require_same("their number of rows", *(run.rows for run in small + large))
    one, many = ([run.trainer_cpu_a_step * 1e3 for run in rounds] for rounds in (small, large))
    return [
        Figure("Trainer's CPU ms a step, world size 1", one),
        Figure(f"Trainer's CPU ms a step, world size {WORLD_SIZE}", many, at_most=0.3),
        Figure("  over that at world size 1", ratios(many, one), at_most=1.5),
        # Unless this is about nothing, the machine was too slow for the two runs to be alike.
        Figure(
            f"Waited ms a step, world size {WORLD_SIZE}",
            [run.measured[0].waited_seconds / steps * 1e3 for run in large],
        ),
    ]


TRAINER_CPU = Benchmark(
    "trainer-cpu",
    f"packed text with share, tokens remembered; rank 0 alone, a step each {STEP_SECONDS} s",
    _measure,
)
