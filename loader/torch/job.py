"""The work of a torch DataLoader's workers, as a job."""

import copy
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, MapDataPipe, _utils, graph_settings

from feedline.pipes.generators import Generators
from feedline.pipes.keys import derive
from feedline.plan.order import Order
from feedline.protocol import slots
from feedline.protocol.messages import NOWHERE, Frame, Task
from feedline.torch.collation import collate_into_slots
from feedline.workers.job import KEY, SITE, Answer, Surroundings

MAP_STAGE, ITERABLE_STAGE = 0, 1
_FETCHING = 1
_ROW_BITS = 24
_PART_SECONDS = 0.02
_PART_BYTES = 8 << 20
_MOST_BATCHES_A_PART = 64


class Crash(NamedTuple):
    """Stands for a batch that can't be made without ending its process."""

    index: Any
    reason: str
    stack: str


class Replica(NamedTuple):
    """One of the copies of an iterable data set, which torch calls a worker."""

    number: int
    # 0 for the only copy, read as if there were no workers.
    replicas: int
    base_seed: int
    shared_seed: int
    # Whether it has a process to itself, and so needn't copy the data set.
    is_alone: bool


@dataclass
class _Open:
    """A replica's batches, with its share of the process's global state."""

    batches: Iterator[Any]
    made: int
    info: Any
    restore_generators: Callable[[], None]


@dataclass
class TorchJob:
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
    # torch's `timeout` limits the trainer's wait instead.
    timeout: None = None

    def __post_init__(self) -> None:
        self._is_prepared = self._is_started = False
        self._own_info: Any = None
        self._rewind: dict[int, Callable[[], None]] = {}
        self._open: dict[int, _Open] = {}

    @cached_property
    def generators(self) -> Generators:
        return Generators([self.dataset, self.collate_fn])

    def perform(self, task: Task, frames: Sequence[Frame], surroundings: Surroundings) -> Answer:
        if not self._is_prepared:
            self._is_prepared = True
            torch.set_num_threads(1)
            collate_into_slots()
        codec, given = surroundings.codec, surroundings.codec.decode(frames)
        surroundings.trail[SITE] = _FETCHING
        if task.stage == MAP_STAGE:
            batches = self._fetch_all(task, given, surroundings)
            position, skip = task.start + len(batches), 0
        else:
            batches, skip = self._advance(task, Replica(*given), surroundings)
            position = task.start if skip else task.stop
        surroundings.trail[SITE] = NOWHERE
        try:
            return Answer(codec.encode(batches, surroundings.writer), position, skip)
        except Exception:
            batches = [_sendable(batch, surroundings) for batch in batches]
            return Answer(codec.encode(batches, surroundings.writer), position, skip)

    def forget(self, lane: int) -> None:
        self._open.pop(lane, None)

    def fetch(self, index: Any, key: int, surroundings: Surroundings) -> Any:
        """One batch of a map-style data set, with the global generators seeded by `key`."""
        self.generators.seed(key)
        dataset, trail = self.dataset, surroundings.trail
        indices = list(index) if self.is_batched else [index]
        # The trail's low bits are 0 for the batch as a whole, or one more than a sample's row.
        trail[KEY] = whole = key >> _ROW_BITS << _ROW_BITS
        for _, fatal, reason, stack in surroundings.fatal:
            if 0 <= (row := fatal - whole) <= len(indices):
                return Crash(indices[row - 1] if row else index, reason, stack)
        if self.is_batched and getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(index)
        else:
            samples = []
            for trail[KEY], one in enumerate(indices, whole + 1):
                samples.append(dataset[one])
            trail[KEY] = whole
        with slots.writing_to(surroundings.writer):
            return self.collate_fn(samples if self.is_batched else samples[0])

    def _fetch_all(self, task: Task, indices: list[Any], surroundings: Surroundings) -> list[Any]:
        order, batches = Order.from_bytes(task.order), []
        number = surroundings.worker % max(self.num_workers, 1)
        for offset in range(task.start - order.base, task.stop - order.base):
            try:
                if not self._is_started:
                    self._become(number, max(self.num_workers, 1), self.base_seed, self.dataset)
                    self._is_started = True
                key = derive(order.lap, order.first + offset)
                batches.append(self.fetch(indices[offset], key, surroundings))
            except Exception:
                where = f"in DataLoader worker process {number}, on {indices[offset]!r:.200}"
                batches.append(ExceptionWrapper(where=where))
        return batches

    def _become(self, number: int, count: int, base_seed: int, dataset: Any) -> Any:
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

    def batches(self, replica: Replica, lane: int = -1) -> Iterator[Any]:
        """One epoch of a replica."""
        dataset = self.dataset if replica.is_alone else copy.deepcopy(self.dataset)
        if isinstance(dataset, IterDataPipe):
            graph_settings.apply_random_seed(
                dataset, torch.Generator().manual_seed(replica.shared_seed)
            )
        if not replica.replicas:
            if isinstance(dataset, IterDataPipe):
                graph_settings.apply_sharding(dataset, self.world_size, self.rank)
        elif replica.is_alone and self._own_info:  # a persistent worker, in a later epoch
            _utils.worker._worker_info = self._own_info
        else:
            info = self._become(replica.number, replica.replicas, replica.base_seed, dataset)
            self._own_info = info if replica.is_alone else None
        if replica.is_alone and replica.replicas:
            # A client that has connected anew asks for the same epoch again.
            self._rewind = {lane: self._rewind.get(lane) or self.generators.snapshot()}
            self._rewind[lane]()
        with slots.writing_to(None):
            samples = iter(dataset)
        if self.batch_size is None:
            while one := _take(samples, 1):
                yield self.collate_fn(one[0])
            return
        size = self.batch_size
        while size == self.batch_size and (size := len(batch := _take(samples, self.batch_size))):
            if size == self.batch_size or not self.drop_last:
                yield self.collate_fn(batch)

    def _advance(
        self, task: Task, replica: Replica, surroundings: Surroundings
    ) -> tuple[list[Any], int]:
        """A replica's next batches, and how many it has then made, or 0 at its end."""
        fatal = {key: (reason, stack) for _, key, reason, stack in surroundings.fatal}
        opened = self._open.pop(task.lane, None)
        if opened is None or opened.made != task.skip:
            opened = _Open(self.batches(replica, task.lane), 0, None, lambda: None)
        _utils.worker._worker_info = opened.info
        opened.restore_generators()
        batches: list[Any] = []
        writer, deadline = surroundings.writer, time.perf_counter() + _PART_SECONDS
        try:
            while not batches or not (
                time.perf_counter() > deadline
                or (writer and writer.size > _PART_BYTES)
                or len(batches) >= _MOST_BATCHES_A_PART
            ):
                surroundings.trail[KEY] = made = opened.made
                if made in fatal:
                    where = f"in batch {made} of worker {replica.number}"
                    return [*batches, Crash(where, *fatal[made])], 0
                with slots.writing_to(writer if made >= task.skip else None):
                    batch = next(opened.batches)
                batches += [batch] * (made >= task.skip)
                opened.made += 1
        except StopIteration:
            return batches, 0
        except Exception:
            where = f"in DataLoader worker process {replica.number}"
            return [*batches, ExceptionWrapper(where=where)], 0
        opened.info = _utils.worker._worker_info
        if not replica.is_alone:
            opened.restore_generators = self.generators.snapshot()
        self._open[task.lane] = opened
        return batches, opened.made


def _take(samples: Iterator[Any], count: int) -> list[Any]:
    # A data set may keep what it makes, so none of that may lie in a slot.
    with slots.writing_to(None):
        return list(islice(samples, count))


def _sendable(batch: Any, surroundings: Surroundings) -> Any:
    try:
        surroundings.codec.encode(batch)
    except Exception:
        return ExceptionWrapper(where="while a DataLoader worker sent its batch")
    return batch
