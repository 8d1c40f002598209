"""What a process's second loader, as for validation, takes to start."""

import time
from functools import partial

from benchmarks import workload
from benchmarks.isolation import in_fresh_process
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup
from benchmarks.workloads.photos import with_torchvision


def _first_batches(contender: workload.Contender, setup: workload.Setup) -> tuple[float, float]:
    def seconds() -> float:
        start = time.perf_counter()
        with contender.open(setup) as loader:
            next(iter(loader))
            return time.perf_counter() - start

    return seconds(), seconds()


def _measure(setup: Setup) -> list[Figure]:
    run = partial(in_fresh_process, _first_batches, setup=workload.Setup(None, setup.photo_folder))
    contenders = {"Feedline": with_torchvision.feedline(), "torch": with_torchvision.torch()}
    results = setup.in_turns({name: partial(run, each) for name, each in contenders.items()})
    ours, theirs = (list(zip(*rounds, strict=True)) for rounds in results)
    return [
        Figure("Feedline, first loader", ours[0]),
        Figure("Feedline, second loader", ours[1], at_most=0.5),
        Figure("torch, first loader", theirs[0]),
        Figure("torch, second loader", theirs[1]),
    ]


SECOND_LOADER = Benchmark(
    "second-loader", "seconds to the first batch of photos, with torchvision's data set", _measure
)
