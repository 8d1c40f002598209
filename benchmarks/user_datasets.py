"""Data sets as users write them, read one sample at a time. They import no peer's library.

They return NumPy arrays, with which torch's DataLoader too is faster than with tensors.
"""

import time

import numpy as np
from numpy.typing import NDArray

from benchmarks import mnist
from benchmarks.peers.epochs import stacked
from benchmarks.workload import Batch, Setup

Sample = tuple[NDArray[np.float32], int]


class SmallImages:
    """Fashion-MNIST, normalized as each image is read."""

    def __init__(self, setup: Setup) -> None:
        self.images, self.labels = mnist.read_arrays(setup.mnist_folder)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        image = self.images[index].astype(np.float32) / 255
        return (image - mnist.MEAN) / mnist.STDDEV, int(self.labels[index])


class VectorizedImages(SmallImages):
    def read_many(
        self, indices: NDArray[np.int64]
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        images = self.images.take(indices, 0).astype(np.float32)
        images *= 1 / (255 * mnist.STDDEV)
        images -= mnist.MEAN / mnist.STDDEV
        return images, self.labels.take(indices)


class LargeImages:
    """Ready images, 600 MB in all so that they don't stay in the processor's cache."""

    def __init__(self, setup: Setup) -> None:
        self.images = np.random.default_rng(0).random((1024, 3, 224, 224), np.float32)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        return self.images[index], index


class PythonWork:
    """Tiny samples that each take about 0.5 ms of the interpreter's time."""

    # A count and not a deadline: a worker that loses its core must not get the work for free.
    STEPS = 3400

    def __init__(self, setup: Setup) -> None:
        self.length = 2048

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Sample:
        state = int(index)
        for _ in range(self.STEPS):
            state = (state * 1103515245 + 12345) % 2**31
        return np.full(16, state / 2**31, np.float32), index


class Skewed:
    """Samples that wait, as on storage. One in a hundred takes a hundred times as long."""

    def __init__(self, setup: Setup) -> None:
        self.length = 1000

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Sample:
        time.sleep(0.0005 if index % 100 else 0.05)
        return np.full(16, index / self.length, np.float32), index


def is_bright(sample: Sample) -> bool:
    """True for a little over half of Fashion-MNIST."""
    return bool(sample[0].sum() > -100)


class BrightImages(SmallImages):
    """For peers that call Python once for many samples."""

    def read_many(self, indices: NDArray[np.int64]) -> Batch:
        return stacked(list(filter(is_bright, map(self.__getitem__, indices.tolist()))))


class Sentences:
    """Token sequences, cut from one array. Most are short, as in real text."""

    def __init__(self, setup: Setup) -> None:
        rng = np.random.default_rng(0)
        lengths = rng.lognormal(4, 0.8, 50_000).clip(1, 512).astype(np.int64)
        self.starts = np.concatenate([[0], lengths.cumsum()])
        self.tokens = rng.integers(1, 50_000, self.starts[-1])

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        return self.tokens[self.starts[index] : self.starts[index + 1]]

    def read_many(self, indices: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        return list(map(self.__getitem__, indices.tolist()))


class JoinedSentences(Sentences):
    """For peers with processes, which are slow to send many small arrays."""

    def read_many(self, indices: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        sentences = super().read_many(indices)
        return [np.concatenate(sentences), np.cumsum([0, *map(len, sentences)])]
