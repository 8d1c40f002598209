"""`feedline demo`: train a small classifier on batches from a loader's workers."""

import tempfile
import time
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from threadpoolctl import threadpool_limits

import feedline as fl
from feedline import datasets, transforms
from feedline.cli.demo_data import write_demo_data
from feedline.cli.demo_model import Classifier
from feedline.errors import DataError

EPOCHS = 3
BATCH_SIZE = 128
LEARNING_RATE = 0.03
# Fashion-MNIST's statistics, which are near enough for other grey images.
MEAN, STDDEV = 0.286, 0.353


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
    progress = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
    )
    steps = EPOCHS * len(loader)
    step = samples = 0
    start = time.perf_counter()
    with progress:
        bar = progress.add_task("Starting workers", total=steps)
        for epoch in range(1, EPOCHS + 1):
            for images, labels in loader:
                loss = model.learn(images, labels, LEARNING_RATE * (1 - step / steps))
                step += 1
                samples += len(labels)
                progress.update(bar, completed=step, description=f"Epoch {epoch}, loss {loss:.2f}")
    return samples / (time.perf_counter() - start)
