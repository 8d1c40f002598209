"""`feedline demo`: train a small classifier on batches from a loader's workers."""

import math
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from threadpoolctl import threadpool_limits

import feedline as fl
from feedline import datasets, transforms
from feedline.datasets.arrays.array_files import write_idx
from feedline.errors import DataError

Floats = NDArray[np.float32]
Labels = NDArray[np.int64]

CLASSES = 10
HIDDEN_UNITS = 128
MOMENTUM = 0.9
EPOCHS = 3
BATCH_SIZE = 128
LEARNING_RATE = 0.03
# Fashion-MNIST's statistics, which are near enough for other grey images.
MEAN, STDDEV = 0.286, 0.353


def write_demo_data(folder: Path, train_count: int = 20_000, test_count: int = 2_000) -> None:
    """Write 28 x 28 images, each its class's pattern of blocks under heavy noise."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 24, (CLASSES, 7, 7), np.uint8)
    patterns = blocks.repeat(4, axis=1).repeat(4, axis=2)
    for prefix, count in (("train", train_count), ("t10k", test_count)):
        labels = rng.integers(0, CLASSES, count, np.uint8)
        images = patterns[labels] + rng.integers(0, 160, (count, 28, 28), np.uint8)
        write_idx(folder / f"{prefix}-images-idx3-ubyte", images)
        write_idx(folder / f"{prefix}-labels-idx1-ubyte", labels)


class Classifier:
    """One hidden layer of rectifiers, trained on cross-entropy by SGD with momentum."""

    def __init__(self, pixels: int, classes: int) -> None:
        rng = np.random.default_rng(0)
        self._parameters: list[Floats] = [
            rng.standard_normal((pixels, HIDDEN_UNITS), np.float32) / math.sqrt(pixels),
            np.zeros(HIDDEN_UNITS, np.float32),
            rng.standard_normal((HIDDEN_UNITS, classes), np.float32) / math.sqrt(HIDDEN_UNITS),
            np.zeros(classes, np.float32),
        ]
        self._velocities = [np.zeros_like(parameter) for parameter in self._parameters]

    def predict(self, images: Floats) -> Labels:
        *_, scores = self._forward(images)
        return np.asarray(scores.argmax(axis=1))

    def learn(self, images: Floats, labels: Labels, learning_rate: float) -> float:
        """Take one step on a batch, and return its loss before the step."""
        inputs, hidden, scores = self._forward(images)
        scores -= scores.max(axis=1, keepdims=True)  # so that exp can't overflow
        log_probabilities = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
        correct = (np.arange(len(labels)), labels)

        score_error = np.exp(log_probabilities)
        score_error[correct] -= 1
        score_error /= len(labels)
        _, _, output_weights, _ = self._parameters
        hidden_error = (score_error @ output_weights.T) * (hidden > 0)
        hidden_gradients = inputs.T @ hidden_error, hidden_error.sum(axis=0)
        gradients = *hidden_gradients, hidden.T @ score_error, score_error.sum(axis=0)

        for number, gradient in enumerate(gradients):
            self._velocities[number] *= MOMENTUM
            self._velocities[number] += gradient
            self._parameters[number] -= learning_rate * self._velocities[number]
        return -float(log_probabilities[correct].mean())

    def _forward(self, images: Floats) -> tuple[Floats, Floats, Floats]:
        """The values of each layer."""
        hidden_weights, hidden_bias, output_weights, output_bias = self._parameters
        inputs = images.reshape(len(images), -1)
        hidden = np.maximum(inputs @ hidden_weights + hidden_bias, 0)
        return inputs, hidden, hidden @ output_weights + output_bias


@click.command()
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A folder with the four IDX files of MNIST or Fashion-MNIST. Without it, the demo "
    "generates a small data set.",
)
def demo(data: Path | None) -> None:
    """Train a small classifier, with no download."""
    if data is not None:
        _train_and_test(data, f"images from {click.format_filename(data)}")
        return
    with tempfile.TemporaryDirectory(prefix="feedline-demo-") as folder:
        write_demo_data(Path(folder))
        _train_and_test(Path(folder), "generated images")


def _train_and_test(folder: Path, description: str) -> None:
    # Both are opened first, so that a bad test file is reported before the training and not after.
    train_set = datasets.MNIST(folder, train=True)
    test_set = datasets.MNIST(folder, train=False)
    _check_usable(folder, train_set, test_set)
    click.echo(f"Training for {EPOCHS} epochs on {len(train_set):,} {description}")

    classes = 1 + max(int(labels.max()) for _, labels in train_set.batch(1024).collate())
    model = Classifier(train_set[0].data.size, classes)
    normalize = transforms.Normalize(MEAN, STDDEV)
    train_pipe = train_set.shuffle().map(normalize).batch(BATCH_SIZE).collate()
    test_pipe = test_set.map(normalize).batch(BATCH_SIZE).collate()

    # Idle BLAS threads spin, and would take the cores from the workers.
    with threadpool_limits(limits=1):
        with fl.Loader(train_pipe, seed=0) as loader:
            speed = _train(model, loader)
        with fl.Loader(test_pipe, seed=0) as loader:
            correct = sum(int((model.predict(images) == labels).sum()) for images, labels in loader)

    click.echo(f"Test accuracy: {correct / len(test_set):.1%} on {len(test_set):,} images")
    click.echo(f"Speed: {speed:,.0f} samples a second, with start-up and training included")


def _check_usable(folder: Path, train_set: datasets.MNIST, test_set: datasets.MNIST) -> None:
    if not len(train_set) or not len(test_set):
        raise DataError(f"The demo needs at least one training and one test image in {folder}.")
    train_shape, test_shape = train_set[0].data.shape, test_set[0].data.shape
    if train_shape != test_shape:
        raise DataError(
            f"The training images in {folder} have the shape {train_shape}, but the test images "
            f"{test_shape}. Use the four files of one data set."
        )


def _train(model: Classifier, loader: fl.Loader) -> float:
    """Train `model` under a progress bar, and return the samples a second."""
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    steps = EPOCHS * len(loader)
    step = samples = 0
    start = time.perf_counter()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task("Starting workers", total=steps)
        for epoch in range(1, EPOCHS + 1):
            for images, labels in loader:
                loss = model.learn(images, labels, LEARNING_RATE * (1 - step / steps))
                step += 1
                samples += len(labels)
                progress.update(bar, completed=step, description=f"Epoch {epoch}, loss {loss:.2f}")
    return samples / (time.perf_counter() - start)
