"""Workloads that lose random access.

torch runs them as iterable data sets, sharded by worker. The other peers read many samples at a
time, which the trainer regroups; only tf.data has buckets of its own.
"""

import bisect
import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

import feedline as fl
from benchmarks.contenders import FEEDLINE, Over, feedline_loader, torch_loader
from benchmarks.peers import tf_data
from benchmarks.user_datasets import (
    BrightImages,
    JoinedSentences,
    Sentences,
    SmallImages,
    is_bright,
)
from benchmarks.workload import WORKERS, Batch, Contender, OpenLoader, Setup, Workload
from feedline import datasets
from feedline.batchify import Pad

IMAGE_BATCH = 256
BOUNDARIES = [32, 64, 128, 256]
BATCH_SIZES = [256, 128, 64, 32, 16]
_CHUNK = 1024
# As Hugging Face writes them.
_ROWS_A_RECORD_BATCH = 1000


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
        share = (order[worker.id :: worker.num_workers] if worker else order).tolist()
        return self.process(map(self.samples.__getitem__, share))


Regroup = Callable[[Iterable[Any]], Iterator[Batch]]


@dataclass
class _Regrouped:
    loader: Iterable[Any]
    regroup: Regroup

    def __iter__(self) -> Iterator[Batch]:
        return self.regroup(self.loader)


@contextlib.contextmanager
def _open_regrouped(peer: Contender, regroup: Regroup, setup: Setup) -> Iterator[_Regrouped]:
    with peer.open(setup) as loader:
        yield _Regrouped(loader, regroup)


def _regrouped(peer: Contender, regroup: Regroup) -> Contender:
    return replace(peer, open=partial(_open_regrouped, peer, regroup))


def _full_batches(short_batches: Iterable[Batch]) -> Iterator[Batch]:
    rest: Batch = ()
    for batch in short_batches:
        rest = list(map(np.concatenate, zip(rest, batch, strict=True))) if rest else batch
        while len(rest[0]) >= IMAGE_BATCH:
            yield [field[:IMAGE_BATCH] for field in rest]
            rest = [field[IMAGE_BATCH:] for field in rest]
    if len(rest[0]):
        yield rest


def _source(samples: Any, setup: Setup) -> fl.Pipe:
    return fl.source(samples).shuffle() if setup.shuffle else fl.source(samples)


def open_feedline_filtered(setup: Setup) -> OpenLoader:
    return feedline_loader(_source(SmallImages(setup), setup).filter(is_bright), IMAGE_BATCH)


def open_torch_filtered(workers: int, setup: Setup) -> OpenLoader:
    images = Sharded(SmallImages(setup), setup.shuffle, lambda samples: filter(is_bright, samples))
    return torch_loader(images, workers, batch_size=IMAGE_BATCH)


def _open_buckets(sentences: fl.Pipe) -> OpenLoader:
    buckets = sentences.bucket_by_length(len, BOUNDARIES, BATCH_SIZES)
    return fl.Loader(buckets.collate(Pad(return_lengths=True)), workers=WORKERS)


def open_feedline_tokens(setup: Setup) -> OpenLoader:
    return _open_buckets(_source(Sentences(setup), setup))


def open_feedline_ragged(setup: Setup) -> OpenLoader:
    sentences = Sentences(setup)
    return _open_buckets(_source(fl.Ragged(sentences.tokens, sentences.starts), setup))


def write_arrow_tokens(setup: Setup) -> None:
    import pyarrow as pa

    sentences = Sentences(setup)
    table = pa.table({"tokens": pa.ListArray.from_arrays(sentences.starts, sentences.tokens)})
    with pa.ipc.new_file(setup.format_folder / "tokens.arrow", table.schema) as writer:
        writer.write_table(table, _ROWS_A_RECORD_BATCH)


def open_feedline_arrow(setup: Setup) -> OpenLoader:
    rows = datasets.Arrow(setup.format_folder / "tokens.arrow")
    rows = rows.shuffle() if setup.shuffle else rows
    return _open_buckets(rows.map(itemgetter("tokens"), batched=True))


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


def _padded_buckets(sentences: Iterable[NDArray[Any]]) -> Iterator[Batch]:
    return map(_padded, _buckets(sentences))


def _buckets_of_chunks(chunks: Iterable[Any]) -> Iterator[Batch]:
    return _padded_buckets(chain.from_iterable(chunks))


def _buckets_of_joined(chunks: Iterable[Any]) -> Iterator[Batch]:
    return _padded_buckets(
        tokens[start:stop] for tokens, starts in chunks for start, stop in pairwise(starts.tolist())
    )


def open_torch_tokens(workers: int, collate_fn: Any, setup: Setup) -> OpenLoader:
    batches = Sharded(Sentences(setup), setup.shuffle, _padded_buckets)
    return torch_loader(batches, workers, batch_size=None, collate_fn=collate_fn)


_bright = Over(BrightImages, 2 * IMAGE_BATCH)

FILTERED = Workload(
    "filtered",
    "Fashion-MNIST through a per-sample __getitem__, filtered by brightness, batch 256",
    feedline=Contender(FEEDLINE, open_feedline_filtered),
    peers=(
        Contender(f"torch, {WORKERS} workers", partial(open_torch_filtered, WORKERS), 1.8),
        Contender("torch, 0 workers", partial(open_torch_filtered, 0), 1.8),
        _regrouped(_bright.grain(1.8, processes=WORKERS), _full_batches),
        _regrouped(_bright.spdl(1.8, threads=1), _full_batches),
        _regrouped(_bright.tf_data(1.8, threads=1), _full_batches),
    ),
    same_batches=False,
)
TOKENS = Workload(
    "tokens",
    "sequences of 1 to 512 tokens, bucketed by length and padded",
    feedline=Contender(FEEDLINE, open_feedline_tokens),
    peers=(
        Contender(f"torch, {WORKERS} workers", partial(open_torch_tokens, WORKERS, None), 1.5),
        Contender(f"torch, {WORKERS} workers, NumPy", partial(open_torch_tokens, WORKERS, tuple)),
        Contender("torch, 0 workers, NumPy", partial(open_torch_tokens, 0, tuple)),
        _regrouped(Over(JoinedSentences, _CHUNK).grain(processes=WORKERS), _buckets_of_joined),
        _regrouped(Over(Sentences, _CHUNK).spdl(1, threads=1), _buckets_of_chunks),
        Contender("tf.data", partial(tf_data.open_buckets, Sentences, BOUNDARIES, BATCH_SIZES)),
    ),
    same_batches=False,
)
RAGGED_TOKENS = replace(
    TOKENS,
    name="tokens-ragged",
    description=f"{TOKENS.description}; Feedline reads an fl.Ragged",
    feedline=Contender(FEEDLINE, open_feedline_ragged),
    peers=tuple(replace(peer, target=2) for peer in TOKENS.peers),
)
ARROW_TOKENS = replace(
    RAGGED_TOKENS,
    name="tokens-arrow",
    description=f"{TOKENS.description}; Feedline reads an Arrow file",
    feedline=Contender(FEEDLINE, open_feedline_arrow),
    write_files=write_arrow_tokens,
)
