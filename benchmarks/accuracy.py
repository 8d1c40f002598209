"""Whether a model learns as well with Feedline's augmentations as with torchvision's."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import click
import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import transforms as tv

import feedline as fl
from benchmarks import mnist
from feedline import vision

BATCH_SIZE, HELD_OUT = 64, 10_000


def _augmentations(library: Any) -> list[Any]:
    """Both libraries have the same names and arguments. The last one is the erasing."""
    return [
        library.RandomCrop(28, padding=2),
        library.RandomHorizontalFlip(),
        library.RandAugment(),
        library.RandomErasing(0.25),
    ]


def _plain(images: Any, seed: int) -> Iterable[Any]:
    return torch.from_numpy(images).split(BATCH_SIZE)


def _with_feedline(images: Any, seed: int) -> Iterator[Any]:
    pipe = fl.source(images[:, 0, :, :, None])
    for step in _augmentations(vision):
        pipe = pipe.map(step)
    with fl.Loader(pipe.batch(BATCH_SIZE).collate(), workers=0, seed=seed) as loader:
        for batch in loader:
            yield torch.tensor(np.asarray(batch)).permute(0, 3, 1, 2)


def _with_torchvision(images: Any, seed: int) -> Iterator[Any]:
    """It draws from torch's generator, which has the seed."""
    *steps, erasing = _augmentations(tv)
    augment = tv.Compose([Image.fromarray, *steps, tv.PILToTensor(), erasing])
    for batch in _plain(images, seed):
        yield torch.stack([augment(image[0].numpy()) for image in batch])


_WAYS = {"Feedline": _with_feedline, "torchvision": _with_torchvision, "No augmentation": _plain}


def _model() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*block(1, 16), *block(16, 32), *head)


def _inputs(images: Any) -> Any:
    return (images.contiguous() / 255 - mnist.MEAN) / mnist.STDDEV


def _accuracy(way: Any, images: Any, labels: Any, steps: int, seed: int) -> float:
    """A seed gives each way the same first weights, and the same images in the same order."""
    torch.manual_seed(seed)
    model, rng = _model(), np.random.default_rng(seed)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    epochs = chain.from_iterable(map(rng.permutation, repeat(len(images) - HELD_OUT)))
    order = np.fromiter(islice(epochs, steps * BATCH_SIZE), np.int64)
    targets = torch.from_numpy(labels[order]).split(BATCH_SIZE)
    for batch, target in zip(way(images[order], seed), targets, strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(_inputs(batch)), target).backward()
        optimizer.step()
        schedule.step()
    model.eval()
    with torch.no_grad():
        scores = torch.cat([model(_inputs(batch)) for batch in _plain(images[-HELD_OUT:], seed)])
    return 100 * float(np.mean(scores.argmax(1).numpy() == labels[-HELD_OUT:]))


@click.command(context_settings={"show_default": True})
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=mnist.DEBIAN_FOLDER,
    help="Fashion-MNIST's folder.",
)
@click.option("--steps", type=click.IntRange(min=10), default=200, help="Batches for each model.")
@click.option("--seeds", type=click.IntRange(min=2), default=4, help="Models for each library.")
def main(data: Path, steps: int, seeds: int) -> None:
    """Train a small network on Fashion-MNIST with crop, flip, RandAugment and erasing."""
    torch.set_num_threads(1)
    images, labels = mnist.read_arrays(data)
    click.echo(f"Accuracy in % on {HELD_OUT:,} held-out images, after {steps} steps")
    for name, way in _WAYS.items():
        results = [_accuracy(way, images, labels, steps, seed) for seed in range(seeds)]
        each = " ".join(f"{result:.2f}" for result in results)
        click.echo(f"{name:16} mean {mean(results):.2f}, deviation {stdev(results):.2f}: {each}")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.accuracy")
