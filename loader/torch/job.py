"""The work of a torch DataLoader's workers, as a job: batches by index, or those of a replica."""

import contextlib
import copy
import random
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, MapDataPipe, _utils, graph_settings
from torch.utils.data._utils import collate

from feedline.batchify import Stack
from feedline.errors import BatchError
from feedline.graph.global_rngs import GlobalRngs
from feedline.graph.random_keys import derive
from feedline.plan.expansion import PartLimit
from feedline.plan.tasks import TaskSpec
from feedline.protocol import slots, tensors
from feedline.protocol.codec import ListEncoder
from feedline.protocol.messages import NOWHERE, Frame, Task
from feedline.workers.job import KEY, SITE, Answer, TaskResources

MAP_STAGE, ITERABLE_STAGE = 0, 1
# The only place from which this job calls user code, as the call marker names it.
_FETCHING = 1
# A call's marker is its batch's key with the low bits replaced: by 0 for a call on the whole batch,
# or by the sample's row counted from 1. After a crash that tells which sample caused it.
_ROW_BITS = 24
_PART_BYTES = 8 << 20
_MOST_BATCHES_A_PART = 64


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

    def append(self, item: Any) -> None:
        """Add a batch, or in its place the reason why it can't be sent."""
        try:
            super().append(item)
        except Exception:
            super().append(ExceptionWrapper(where="while a DataLoader worker sent its batch"))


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


class Replicas:
    """Reads the replicas that one process is asked for, and keeps each open between its tasks."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        # The `WorkerInfo` of the replica that has this process to itself.
        self._own_info: Any = None
        # For the latest lane, what sets the generators back to the start of its epoch.
        self._rewind: dict[int, Callable[[], None]] = {}
        self._open: dict[int, _Open] = {}

    def forget(self, lane: int) -> None:
        self._open.pop(lane, None)

    def batches(self, replica: Replica, lane: int = -1) -> Generator[Any, None, None]:
        """One epoch of a replica."""
        setup = self._setup
        dataset = setup.dataset if replica.is_alone else copy.deepcopy(setup.dataset)
        if isinstance(dataset, IterDataPipe):
            generator = torch.Generator().manual_seed(replica.shared_seed)
            graph_settings.apply_random_seed(dataset, generator)
        if not replica.replicas:
            if isinstance(dataset, IterDataPipe):
                graph_settings.apply_sharding(dataset, setup.world_size, setup.rank)
        elif replica.is_alone and self._own_info:  # a persistent worker, in a later epoch
            _utils.worker._worker_info = self._own_info
        else:
            info = setup.become(replica.number, replica.replicas, replica.base_seed, dataset)
            self._own_info = info if replica.is_alone else None
        if replica.is_alone and replica.replicas:
            # A client that has connected anew asks for the same epoch again.
            self._rewind = {lane: self._rewind.get(lane) or setup.generators.snapshot()}
            self._rewind[lane]()
        with slots.writing_to(None):
            samples = iter(dataset)
        if setup.batch_size is None:
            while one := _take(samples, 1):
                yield setup.collate_fn(one.pop())
            return
        while batch := _take(samples, setup.batch_size):
            is_short = len(batch) < setup.batch_size
            if not (is_short and setup.drop_last):
                yield setup.collate_fn(batch)
            if is_short:
                return

    def advance(
        self, task: Task, replica: Replica, resources: TaskResources, results: Results
    ) -> int:
        """Add a replica's next batches. Returns how many it has then made, or 0 at its end."""
        fatal = {key: (reason, stack) for _, key, reason, stack in resources.fatal}
        opened = self._open.pop(task.lane, None)
        if opened is None or opened.made != task.skip:
            opened = _Open(self.batches(replica, task.lane), 0, None, lambda: None)
        _utils.worker._worker_info = opened.info
        opened.restore_generators()
        writer, limit = resources.writer, PartLimit(_MOST_BATCHES_A_PART, _PART_BYTES)
        try:
            while not (results and limit.is_reached(len(results), writer.size if writer else 0)):
                resources.call_marker[KEY] = made = opened.made
                if made in fatal:
                    where = f"in batch {made} of worker {replica.number}"
                    results.append(Crash(where, *fatal[made]))
                    return 0
                if made < task.skip:
                    next(opened.batches)
                else:
                    with slots.writing_to(writer):
                        results.append(next(opened.batches))
                    results.detach()
                opened.made += 1
        except StopIteration:
            return 0
        except Exception:
            results.append(ExceptionWrapper(where=f"in DataLoader worker process {replica.number}"))
            return 0
        opened.info = _utils.worker._worker_info
        if not replica.is_alone:
            opened.restore_generators = self._setup.generators.snapshot()
        self._open[task.lane] = opened
        return opened.made


def _take(samples: Iterator[Any], count: int) -> list[Any]:
    # A data set may keep what it makes, so none of that may lie in a slot.
    with slots.writing_to(None):
        return list(islice(samples, count))


def _collate_into_slots() -> None:
    """In a worker, replace the handlers that would make a file in /dev/shm for every tensor."""
    handlers = collate.default_collate_fn_map
    stock = {torch.Tensor: collate.collate_tensor_fn, np.ndarray: collate.collate_numpy_array_fn}
    for kind, original in stock.items():
        if handlers.get(kind) is original:  # and not one that the user registered
            handlers[kind] = partial(_stacked, original)


def _stacked(original: Callable[..., Any], batch: Any, **options: Any) -> Any:
    first = batch[0]
    is_array = type(first) is np.ndarray and first.dtype.kind in "biufc"
    is_tensor = type(first) is torch.Tensor and tensors.is_dense(first) and not first.requires_grad
    if (
        (is_array or is_tensor)
        and len(set(map(type, batch))) == 1
        and first.nbytes  # NumPy's strides for an empty array aren't torch's
        and len(set(map(attrgetter("dtype"), batch))) == 1
    ):
        with contextlib.suppress(BatchError):  # torch's own error is the one that callers expect
            stacked = Stack()(list(batch))
            return tensors.adopted(stacked) if isinstance(stacked, np.ndarray) else stacked
    if isinstance(first, torch.Tensor) and tensors.is_dense(first):
        return torch.stack(batch, out=first.new_empty((len(batch), *first.shape)))
    return original(batch, **options)


class TorchJob:
    """Does a drop-in's tasks in a worker: batches by index, or the next ones of a replica."""

    # torch's `timeout` limits the trainer's wait instead.
    timeout = None

    def __init__(self, setup: WorkerSetup) -> None:
        self.setup = setup
        self.replicas = Replicas(setup)
        self._is_prepared = self._is_started = False

    def perform(self, task: Task, frames: Sequence[Frame], resources: TaskResources) -> Answer:
        if not self._is_prepared:
            self._is_prepared = True
            torch.set_num_threads(1)
            _collate_into_slots()
        inputs, results = resources.codec.decode(frames), Results(resources.codec, resources.writer)
        resources.call_marker[SITE] = _FETCHING
        if task.stage == MAP_STAGE:
            self._fetch_all(task, inputs, resources, results)
            position, skip = task.stop, 0
        else:
            skip = self.replicas.advance(task, Replica(*inputs), resources, results)
            position = task.start if skip else task.stop
        resources.call_marker[SITE] = NOWHERE
        return Answer(results.frames(), position, skip)

    def forget(self, lane: int) -> None:
        self.replicas.forget(lane)

    def fetch(self, index: Any, key: int, resources: TaskResources) -> Any:
        """One batch of a map-style data set, with the global generators seeded by `key`."""
        self.setup.generators.seed(key)
        dataset, call_marker = self.setup.dataset, resources.call_marker
        indices = list(index) if self.setup.is_batched else [index]
        batch_marker = key >> _ROW_BITS << _ROW_BITS
        call_marker[KEY] = batch_marker
        for _, crashed_marker, reason, stack in resources.fatal:
            row = crashed_marker - batch_marker
            if 0 <= row <= len(indices):
                return Crash(indices[row - 1] if row else index, reason, stack)
        if self.setup.is_batched and getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(index)
        else:
            samples = []
            for sample_marker, sample_index in enumerate(indices, batch_marker + 1):
                call_marker[KEY] = sample_marker
                samples.append(dataset[sample_index])
            call_marker[KEY] = batch_marker
        with slots.writing_to(resources.writer):
            return self.setup.collate_fn(samples if self.setup.is_batched else samples[0])

    def _fetch_all(
        self, task: Task, indices: list[Any], resources: TaskResources, results: Results
    ) -> None:
        """Add the task's batches to `results`, with an error in the place of each that fails."""
        setup, spec = self.setup, TaskSpec.from_bytes(task.spec)
        number = resources.worker % max(setup.num_workers, 1)
        for offset in range(task.start - spec.base, task.stop - spec.base):
            try:
                if not self._is_started:
                    setup.become(number, max(setup.num_workers, 1), setup.base_seed, setup.dataset)
                    self._is_started = True
                key = derive(spec.pass_key, spec.first + offset)
                results.append(self.fetch(indices[offset], key, resources))
            except Exception:
                where = f"in DataLoader worker process {number}, on {indices[offset]!r:.200}"
                results.append(ExceptionWrapper(where=where))
            results.detach()
