"""Workloads that lose random access. torch runs them as iterable data sets, sharded by worker."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

import feedline as fl
from benchmarks.contenders import FEEDLINE, feedline_loader, torch_loader
from benchmarks.user_datasets import Sentences, SmallImages, is_bright
from benchmarks.workload import WORKERS, Contender, OpenLoader, Setup, Workload
from feedline.batchify import Pad

IMAGE_BATCH = 256
BOUNDARIES = [32, 64, 128, 256]
BATCH_SIZES = [256, 128, 64, 32, 16]


class Sharded(IterableDataset):
    """Each worker puts its share of the samples through `process`."""

    def __init__(
        self, samples: Any, shuffle: bool, process: Callable[[Iterable[Any]], Iterator[Any]]
    ) -> None:
        self.samples = samples
        self.shuffle = shuffle
        self.process = process
        self.epoch = 0

    def __iter__(self) -> Iterator[Any]:
        self.epoch += 1
        order = np.arange(len(self.samples))
        if self.shuffle:
            np.random.default_rng(self.epoch).shuffle(order)
        worker = get_worker_info()
        share = order[worker.id :: worker.num_workers].tolist()
        return self.process(map(self.samples.__getitem__, share))


def _source(samples: Any, setup: Setup) -> fl.Pipe:
    return fl.source(samples).shuffle() if setup.shuffle else fl.source(samples)


def open_feedline_filtered(setup: Setup) -> OpenLoader:
    return feedline_loader(_source(SmallImages(setup), setup).filter(is_bright), IMAGE_BATCH)


def open_torch_filtered(setup: Setup) -> OpenLoader:
    images = Sharded(SmallImages(setup), setup.shuffle, lambda samples: filter(is_bright, samples))
    return torch_loader(images, WORKERS, batch_size=IMAGE_BATCH)


def open_feedline_tokens(setup: Setup) -> OpenLoader:
    buckets = _source(Sentences(setup), setup).bucket_by_length(len, BOUNDARIES, BATCH_SIZES)
    return fl.Loader(buckets.collate(Pad(return_lengths=True)), workers=WORKERS)


def _buckets(sentences: Iterable[NDArray[Any]]) -> Iterator[list[NDArray[Any]]]:
    buckets: list[list[NDArray[Any]]] = [[] for _ in BATCH_SIZES]
    for sentence in sentences:
        number = bisect.bisect(BOUNDARIES, len(sentence))
        buckets[number].append(sentence)
        if len(buckets[number]) == BATCH_SIZES[number]:
            yield buckets[number]
            buckets[number] = []
    yield from filter(None, buckets)


def _padded(sentences: list[NDArray[Any]]) -> tuple[NDArray[Any], NDArray[Any]]:
    lengths = np.array([len(sentence) for sentence in sentences])
    tokens = np.zeros((len(sentences), lengths.max()), sentences[0].dtype)
    tokens[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(sentences)
    return tokens, lengths


def open_torch_tokens(setup: Setup) -> OpenLoader:
    batches = Sharded(Sentences(setup), setup.shuffle, lambda s: map(_padded, _buckets(s)))
    return torch_loader(batches, WORKERS, batch_size=None)


def open_torch_tokens_as_arrays(setup: Setup) -> OpenLoader:
    batches = Sharded(Sentences(setup), setup.shuffle, lambda s: map(_padded, _buckets(s)))
    return torch_loader(batches, WORKERS, batch_size=None, collate_fn=tuple)


FILTERED = Workload(
    "filtered",
    "Fashion-MNIST through a per-sample __getitem__, filtered by brightness, batch 256",
    feedline=Contender(FEEDLINE, open_feedline_filtered),
    peers=(Contender(f"torch, {WORKERS} workers", open_torch_filtered, 1.5),),
    same_batches=False,
)
TOKENS = Workload(
    "tokens",
    "sequences of 1 to 512 tokens, bucketed by length and padded",
    feedline=Contender(FEEDLINE, open_feedline_tokens),
    peers=(
        Contender(f"torch, {WORKERS} workers", open_torch_tokens, 1.5),
        Contender(f"torch, {WORKERS} workers, no tensors", open_torch_tokens_as_arrays),
    ),
    same_batches=False,
)
