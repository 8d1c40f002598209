"""torch's DataLoader at its best: each worker writes whole batches straight into shared memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

from benchmarks.contenders import shared_tensor, torch_loader
from benchmarks.peers.epochs import Epochs, index_batches
from benchmarks.workload import WORKERS, Batch, Setup

_BATCHES_AHEAD = 8


class _Batches:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, indices: Any) -> Batch:
        return tuple(self._dataset.read_many(indices, shared_tensor))


@contextlib.contextmanager
def open_torch_batches(make_dataset: Any, batch_size: int, setup: Setup) -> Iterator[Epochs]:
    """For a data set with `read_many(indices, empty)`, where `empty` makes the batch's arrays."""
    dataset = make_dataset(setup)
    options = {
        "sampler": index_batches(len(dataset), batch_size, setup.shuffle),
        "batch_size": None,
        "prefetch_factor": _BATCHES_AHEAD // WORKERS,
    }
    with torch_loader(_Batches(dataset), WORKERS, **options) as loader:
        yield Epochs(lambda: iter(loader), len(dataset), batch_size)
