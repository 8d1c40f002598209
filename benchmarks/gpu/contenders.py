"""The loaders that feed the model. Each gives normalized batches on the device, without end.

An epoch's end would cost torch's DataLoader a stall that is rare on a real data set. So all read
pass after pass over the photographs, each shuffled anew, as one long epoch.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

import feedline as fl
from benchmarks.opencv_photos import MEAN, SIZE, STDDEV, OpenCVPhotos
from benchmarks.peers.epochs import index_batches
from benchmarks.photo_recipe import cropped_photos, torchvision_dataset
from benchmarks.photos import CLASSES
from benchmarks.workload import Setup
from feedline import vision

Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]
_RESIDENT_BATCHES = 8
_TIMEOUT_SECONDS = 60
_SPDL_SINK = 3


class Feed(NamedTuple):
    """What a contender is asked for."""

    setup: Setup
    batch_size: int
    workers: int
    device: str

    @property
    def is_cuda(self) -> bool:
        return self.device == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.is_cuda else torch.float32

    def normalizer(self) -> Any:
        return vision.NormalizeOnDevice(MEAN, STDDEV, self.dtype)


class BytePhotos(OpenCVPhotos):
    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.augmented(index), self.files[index][1]


def resident(feed: Feed) -> Batches:
    def batch() -> tuple[torch.Tensor, torch.Tensor]:
        images = torch.randn(feed.batch_size, SIZE, SIZE, 3, dtype=feed.dtype, device=feed.device)
        labels = torch.randint(CLASSES, (feed.batch_size,), device=feed.device)
        return images.permute(0, 3, 1, 2), labels

    yield from cycle([batch() for _ in range(_RESIDENT_BATCHES)])


def feedline(feed: Feed, cached: bool = False) -> Batches:
    pipe = cropped_photos(feed.setup, cached).repeat().batch(feed.batch_size).collate()
    with fl.Loader(
        pipe, workers=feed.workers, output="torch", device=feed.device, on_device=feed.normalizer()
    ) as loader:
        yield from loader


def _from_data_loader(dataset: Any, feed: Feed) -> Batches:
    gc.collect()  # a forked worker would abort if it freed another contender's CUDA tensors
    indices = index_batches(len(dataset), feed.batch_size, feed.setup.shuffle)
    loader = DataLoader(
        dataset,
        batch_sampler=(batch.tolist() for batch in indices),
        num_workers=feed.workers,
        pin_memory=feed.is_cuda,
        persistent_workers=True,
        multiprocessing_context="fork",
        timeout=_TIMEOUT_SECONDS,
    )
    for images, labels in loader:
        yield images.to(feed.device, non_blocking=True), labels.to(feed.device, non_blocking=True)


def torch_example(feed: Feed) -> Batches:
    """As in torch's ImageNet example: torchvision's recipe, and float32 batches."""
    for images, labels in _from_data_loader(torchvision_dataset(feed.setup), feed):
        yield images.contiguous(memory_format=torch.channels_last), labels


def torch_tuned(feed: Feed) -> Batches:
    normalize = feed.normalizer()
    for images, labels in _from_data_loader(BytePhotos(feed.setup), feed):
        yield normalize(images), labels


def spdl(feed: Feed) -> Batches:
    """Threads write each batch into pinned memory, and one more copies it on its own stream."""
    from spdl.io import transfer_tensor_h2d
    from spdl.pipeline import PipelineBuilder

    photos = BytePhotos(feed.setup)
    normalize = feed.normalizer()

    def read(indices: Any) -> tuple[torch.Tensor, torch.Tensor]:
        shape = len(indices), SIZE, SIZE, 3
        images, labels = torch.empty(shape, dtype=torch.uint8, pin_memory=feed.is_cuda), []
        for row, index in zip(images.numpy(), indices.tolist(), strict=True):
            row[...], label = photos[index]
            labels.append(label)
        return images, torch.tensor(labels)

    def transfer(batch: Any) -> Any:
        # It must hold on to every batch that the sink or the trainer may still have.
        return transfer_tensor_h2d(batch, num_caches=_SPDL_SINK + 3) if feed.is_cuda else batch

    with ThreadPoolExecutor(feed.workers) as readers, ThreadPoolExecutor(1) as copier:
        pipeline = (
            PipelineBuilder()
            .add_source(index_batches(len(photos), feed.batch_size, feed.setup.shuffle))
            # More tasks than threads, so that keeping the order idles none.
            .pipe(read, concurrency=2 * feed.workers, executor=readers, output_order="input")
            .pipe(transfer, executor=copier)
            .add_sink(_SPDL_SINK)
            .build(num_threads=1, max_failures=0, use_thread_output_queue=True)
        )
        with pipeline.auto_stop():
            for images, labels in pipeline.get_iterator(timeout=_TIMEOUT_SECONDS):
                yield normalize(images), labels


_CONTENDERS: dict[str, Callable[[Feed], Any]] = {
    "resident": resident,
    "feedline-cached": partial(feedline, cached=True),
    "feedline": feedline,
    "torch": torch_example,
    "torch-tuned": torch_tuned,
    "spdl": spdl,
}


def opened(name: str, feed: Feed) -> contextlib.AbstractContextManager[Batches]:
    """Leaving the context stops the contender's workers."""
    return contextlib.closing(_CONTENDERS[name](feed))
