"""The Fashion-MNIST training set, as the workloads that use it need it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feedline import datasets

MEAN, STDDEV = 0.2860, 0.3530
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


@contextmanager
def default_folder() -> Iterator[Path]:
    """Debian's copy, or else generated images of the same size and number."""
    if DEBIAN_FOLDER.is_dir():
        yield DEBIAN_FOLDER
        return
    # Not at the top: workers import this module, and would load the whole command line with it.
    from feedline.cli.demo import write_demo_data

    with tempfile.TemporaryDirectory(prefix="feedline-generated-mnist-") as folder:
        write_demo_data(Path(folder), train_count=60_000)
        yield Path(folder)


def read_arrays(folder: Path) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The images as bytes, with shape (samples, 1, height, width), and their labels."""
    images, labels = [], []
    for batch in datasets.MNIST(folder).batch(1024).collate():
        images.append(np.rint(batch.data * 255).astype(np.uint8))
        labels.append(batch.target.astype(np.int64))
    return np.concatenate(images), np.concatenate(labels)
