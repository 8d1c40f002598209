"""Feedline's built-ins against code that was vectorized by hand."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks import mnist
from benchmarks.contenders import FEEDLINE, Over, feedline_loader, torch_loader
from benchmarks.peers import tf_data
from benchmarks.user_datasets import VectorizedImages
from benchmarks.workload import WORKERS, Batch, Contender, OpenLoader, Setup, Workload
from feedline import datasets, transforms

BATCH_SIZE = 256
TARGET = 1.15


class TensorBatches:
    """Reads and normalizes a whole batch with a few tensor operations."""

    def __init__(self, setup: Setup) -> None:
        self.images, self.labels = map(torch.from_numpy, mnist.read_arrays(setup.mnist_folder))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, indices: torch.Tensor) -> Batch:
        # index_select is much faster than indexing with brackets.
        images = self.images.index_select(0, indices).float()
        images.mul_(1 / (255 * mnist.STDDEV)).sub_(mnist.MEAN / mnist.STDDEV)
        return images, self.labels.index_select(0, indices)

    def __getitems__(self, indices: list[int]) -> Batch:
        return self[torch.from_numpy(np.array(indices))]


class TensorBatchSampler:
    """Gives each batch's indices as a tensor, so that no Python code runs once a sample."""

    def __init__(self, length: int, shuffle: bool) -> None:
        self.length = length
        self.shuffle = shuffle

    def __iter__(self) -> Iterator[torch.Tensor]:
        order = torch.randperm(self.length) if self.shuffle else torch.arange(self.length)
        yield from order.split(BATCH_SIZE)


def open_feedline(setup: Setup) -> OpenLoader:
    images = datasets.MNIST(setup.mnist_folder)
    pipe = images.shuffle() if setup.shuffle else images
    return feedline_loader(pipe.map(transforms.Normalize(mnist.MEAN, mnist.STDDEV)), BATCH_SIZE)


def open_torch_getitems(setup: Setup, workers: int) -> OpenLoader:
    return torch_loader(
        TensorBatches(setup),
        workers,
        batch_size=BATCH_SIZE,
        shuffle=setup.shuffle,
        collate_fn=tuple,
    )


def open_torch_sampler(setup: Setup) -> OpenLoader:
    dataset = TensorBatches(setup)
    sampler = TensorBatchSampler(len(dataset), setup.shuffle)
    return torch_loader(dataset, workers=0, batch_size=None, sampler=sampler, collate_fn=tuple)


ARRAYS = Workload(
    "arrays",
    "Fashion-MNIST: shuffle, normalize, batch 256, vectorized",
    feedline=Contender(FEEDLINE, open_feedline),
    peers=(
        Contender("torch __getitems__, 0 workers", partial(open_torch_getitems, workers=0), TARGET),
        Contender("torch batch sampler, 0 workers", open_torch_sampler, TARGET),
        Contender(
            f"torch __getitems__, {WORKERS} workers",
            partial(open_torch_getitems, workers=WORKERS),
            TARGET,
        ),
        Over(VectorizedImages, BATCH_SIZE).grain(TARGET, processes=WORKERS),
        Over(VectorizedImages, BATCH_SIZE).spdl(TARGET, threads=1),
        Contender("tf.data", partial(tf_data.open_arrays, BATCH_SIZE), TARGET),
    ),
)
