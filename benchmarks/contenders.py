"""Each library's loader over a user's data set, so that a workload need only name the data set."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

import feedline as fl
import feedline.torch
from benchmarks.peers import tf_data
from benchmarks.peers.grain import open_grain
from benchmarks.peers.spdl import open_spdl
from benchmarks.workload import WORKERS, Contender, OpenLoader, Setup

FEEDLINE = f"Feedline, {WORKERS} workers"


def feedline_loader(pipe: Any, batch_size: int) -> OpenLoader:
    return fl.Loader(pipe.batch(batch_size).collate(), workers=WORKERS, seed=0)


def torch_loader(dataset: Any, workers: int, kind: Any = DataLoader, **options: Any) -> OpenLoader:
    if workers:
        # Forked workers share the data set's memory. The default would follow this process's own
        # start method, and copy it.
        options |= {"persistent_workers": True, "multiprocessing_context": "fork"}
    return nullcontext(kind(dataset, num_workers=workers, **options))


def shared_tensor(shape: tuple[int, ...], dtype: Any) -> Any:
    """As torch's own collation does, so that a worker needn't copy the batch to send it."""
    storage = torch.UntypedStorage._new_shared(int(np.prod(shape)) * dtype.itemsize)
    return torch.from_numpy(np.empty(0, dtype)).set_(storage, 0, shape)


class Over(NamedTuple):
    """Makes the contenders that shuffle, batch and collate this data set."""

    make_dataset: Callable[[Setup], Any]
    batch_size: int

    def feedline(self) -> Contender:
        return Contender(FEEDLINE, self._open_feedline)

    def drop_in(self) -> Contender:
        return Contender(FEEDLINE, partial(self._open_torch, WORKERS, feedline.torch.DataLoader))

    def torch(
        self, workers: int = WORKERS, target: float | None = None, note: str = ""
    ) -> Contender:
        opener = partial(self._open_torch, workers, DataLoader)
        return Contender(f"torch, {workers} workers{note}", opener, target)

    def grain(self, target: float | None = None, **parallelism: int) -> Contender:
        return Contender(
            _name("Grain", parallelism), partial(open_grain, *self, **parallelism), target
        )

    def spdl(self, target: float | None = None, note: str = "", **parallelism: int) -> Contender:
        return Contender(
            _name("SPDL", parallelism) + note, partial(open_spdl, *self, **parallelism), target
        )

    def tf_data(self, target: float | None = None, **parallelism: int) -> Contender:
        opener = partial(tf_data.open_python, *self, **parallelism)
        return Contender(_name("tf.data", parallelism), opener, target)

    def _open_feedline(self, setup: Setup) -> OpenLoader:
        pipe = fl.source(self.make_dataset(setup))
        return feedline_loader(pipe.shuffle() if setup.shuffle else pipe, self.batch_size)

    def _open_torch(self, workers: int, kind: Any, setup: Setup) -> OpenLoader:
        options = {"batch_size": self.batch_size, "shuffle": setup.shuffle}
        return torch_loader(self.make_dataset(setup), workers, kind, **options)


def _name(library: str, parallelism: dict[str, int]) -> str:
    return ", ".join([library, *(f"{kind}={count}" for kind, count in parallelism.items())])
