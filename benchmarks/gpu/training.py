"""How fast ResNet-18 trains behind each loader."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import click
import torch
import torchvision

from benchmarks.agreement import Disagreement
from benchmarks.gpu.contenders import Batches, Feed, opened
from benchmarks.gpu.options import Options
from benchmarks.gpu.report import Table, medians, noting_failure, spread
from benchmarks.photo_recipe import TOLERANCE, torchvision_dataset
from benchmarks.timing import cpu_seconds, family
from benchmarks.workload import Setup

RESIDENT = "resident"
_CHECKED_IMAGES = 16
_TUNING_STEPS = 3
# No contender keeps more batches ready than this many a worker, and a few.
_AHEAD_A_WORKER, _AHEAD_SPARE = 2, 6


class Measurement(NamedTuple):
    images_a_second: float
    waited_a_step: float
    # Of all processes.
    busy_cores: float


class Trainer:
    def __init__(self, feed: Feed) -> None:
        torch.backends.cudnn.benchmark = True
        self._feed = feed
        self._model = torchvision.models.resnet18()
        self._model.to(feed.device, memory_format=torch.channels_last)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.01, momentum=0.9)

    def train(self, batches: Batches, steps: int) -> float:
        """Returns the seconds spent in `next`. Reading the loss waits for the device."""
        waited = 0.0
        for _ in range(steps):
            began = time.perf_counter()
            images, labels = next(batches)
            waited += time.perf_counter() - began
            with torch.autocast(self._feed.device, torch.bfloat16, enabled=self._feed.is_cuda):
                loss = torch.nn.functional.cross_entropy(self._model(images), labels)
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            loss.item()
        return waited


def run_training(options: Options, names: Sequence[str], workers: int) -> list[str]:
    """Returns the names of the contenders that failed."""
    if options.device == "cuda" and not torch.cuda.is_available():
        raise click.ClickException("torch finds no GPU. To try the benchmark, pass --device cpu.")
    # As under torchrun. Otherwise idle threads of the trainer would spin on the workers' cores.
    torch.set_num_threads(1)
    feed = Feed(
        Setup(None, options.photo_folder), options.sizes.batch_size, workers, options.device
    )
    failures: list[str] = []
    for name in names:
        with noting_failure(name, failures):
            check_images(name, feed)
    trainer = Trainer(feed)
    with opened(RESIDENT, feed) as batches:
        trainer.train(batches, _TUNING_STEPS)

    device = torch.cuda.get_device_name() if feed.is_cuda else "the CPU"
    table = Table(
        f"training: ResNet-18, batch {feed.batch_size}, {workers} workers, "
        f"torch {torch.__version__} on {device}",
        *("Loader", "Images/s", "Waited ms/step", "Busy cores"),
    )
    results: dict[str, list[Measurement]] = defaultdict(list)
    for number in range(options.rounds):
        # Taking turns, in alternating order, spreads the machine's slow spells over everyone.
        for name in [RESIDENT, *names][:: -1 if number % 2 else 1]:
            if name not in failures:
                with noting_failure(name, failures):
                    results[name].append(found := measure(name, feed, trainer, options))
                    speed, waited, cores = found
                    table.print_row(name, f"{speed:,.0f}", f"{waited * 1e3:.2f}", f"{cores:.1f}")
    if RESIDENT in results:
        _print_summary(results)
    return failures


def check_images(name: str, feed: Feed) -> None:
    """With the order and the augmentation fixed, the first batch must be torchvision's."""
    setup = replace(feed.setup, shuffle=False)
    dataset = torchvision_dataset(setup)
    wanted, wanted_labels = torch.utils.data.default_collate(
        [dataset[index] for index in range(_CHECKED_IMAGES)]
    )
    with opened(name, Feed(setup, _CHECKED_IMAGES, 1, feed.device)) as batches:
        images, labels = next(batches)
        if images.shape != wanted.shape or not labels.cpu().equal(wanted_labels):
            raise Disagreement(f"{name} gives the shape {images.shape} and the labels {labels}.")
        if not images.is_contiguous(memory_format=torch.channels_last):
            raise Disagreement(f"{name} gives images that aren't channels-last.")
        if not (gap := (images.cpu().float() - wanted).abs().mean().item()) <= TOLERANCE:
            raise Disagreement(f"{name} differs by {gap:.3f}, which is over {TOLERANCE:.3f}.")


def measure(name: str, feed: Feed, trainer: Trainer, options: Options) -> Measurement:
    """Time steps in steady state.

    Batches are first taken without training, for a whole pass. That fills any cache, and uses up
    what was prefetched during start-up. Training then never pauses, so a loader is only as far
    ahead as it got beside the steps. Workers finish in bursts, so steps are timed in whole bursts.
    """
    burst = feed.workers
    with opened(name, feed) as batches:
        ahead = _AHEAD_A_WORKER * feed.workers + _AHEAD_SPARE
        for _ in range(max(options.sizes.photos // feed.batch_size, ahead)):
            next(batches)
        processes = family()
        trainer.train(batches, 2 * burst)

        steps, waited = 0, 0.0
        began, cpu = time.perf_counter(), cpu_seconds(processes)
        while not steps or time.perf_counter() - began < options.seconds:
            waited += trainer.train(batches, burst)
            steps += burst
        elapsed, cpu = time.perf_counter() - began, cpu_seconds(processes) - cpu
    return Measurement(steps * feed.batch_size / elapsed, waited / steps, cpu / elapsed)


def _print_summary(results: dict[str, list[Measurement]]) -> None:
    speeds = {name: medians(rounds).images_a_second for name, rounds in results.items()}
    ours = [name for name in results if name.startswith("feedline")]
    table = Table(
        "Medians of the rounds. The last columns are Feedline's speed over the peer's.",
        *("Loader", "Images/s", "Spread", "Of resident", "Waited ms/step", *ours),
    )
    for name, rounds in results.items():
        is_peer = name not in (RESIDENT, *ours)
        table.print_row(
            name,
            f"{speeds[name]:,.0f}",
            spread([each.images_a_second for each in rounds]),
            f"{speeds[name] / speeds[RESIDENT]:.1%}",
            f"{medians(rounds).waited_a_step * 1e3:.2f}",
            *(f"{speeds[own] / speeds[name]:.2f}" if is_peer else "" for own in ours),
        )
