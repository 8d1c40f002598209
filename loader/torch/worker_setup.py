"""What a torch DataLoader gives its workers, how one of them begins, and what it sends back."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, MapDataPipe, _utils, graph_settings

from feedline.graph.global_rngs import GlobalRngs
from feedline.protocol.codec import ListEncoder
from feedline.workers.job import TaskResources


class Crash(NamedTuple):
    """Stands for a batch that can't be made without ending its process."""

    index: Any
    reason: str
    stack: str


@dataclass
class WorkerSetup:
    """The arguments of a DataLoader that its workers need."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    # How an iterable data set is batched. A map-style one is given its indices.
    batch_size: int | None
    drop_last: bool
    is_batched: bool
    worker_init_fn: Callable[[int], None] | None
    num_workers: int
    base_seed: int
    rank: int
    world_size: int

    @cached_property
    def generators(self) -> GlobalRngs:
        return GlobalRngs([self.dataset, self.collate_fn])

    def become(self, number: int, count: int, base_seed: int, dataset: Any) -> Any:
        """Do what torch does when a worker starts, and return its `WorkerInfo`."""
        random.seed(base_seed + number)
        torch.manual_seed(base_seed + number)
        np.random.seed(_utils.worker._generate_state(base_seed, number))
        _utils.worker._worker_info = info = _utils.worker.WorkerInfo(
            id=number, num_workers=count, seed=base_seed + number, dataset=dataset
        )
        if isinstance(dataset, IterDataPipe | MapDataPipe):
            shards, shard = count * self.world_size, number * self.world_size + self.rank
            graph_settings.apply_sharding(dataset, shards, shard)
        if self.worker_init_fn:
            self.worker_init_fn(number)
        return info


class Results(ListEncoder):
    """Encodes each batch as it is added, since the data set may use its buffers again."""

    def __init__(self, resources: TaskResources) -> None:
        super().__init__(resources.codec, resources.writer)

    def append(self, item: Any) -> None:
        """Add a batch, or in its place the reason why it can't be sent."""
        try:
            super().append(item)
        except Exception:
            super().append(ExceptionWrapper(where="while a DataLoader worker sent its batch"))
