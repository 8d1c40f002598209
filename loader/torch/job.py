"""The work of a torch DataLoader's workers, as a job.

MERGED: Making the batches of a map-style data set, from their indices.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils.collate import (
    collate_numpy_array_fn,
    collate_tensor_fn,
    default_collate_fn_map,
)

from feedline.batchify import Stack
from feedline.errors import BatchError
from feedline.graph.random_keys import derive
from feedline.plan.tasks import TaskSpec
from feedline.protocol import slots, tensors
from feedline.protocol.messages import NOWHERE, Frame, Task
from feedline.torch.replicas import Replica, Replicas
from feedline.torch.worker_setup import Crash, Results, WorkerSetup
from feedline.workers.job import KEY, SITE, Answer, TaskResources

# A call's marker is its batch's key with the low bits replaced: by 0 for a call on the whole batch,
# or by the sample's row counted from 1. After a crash that tells which sample caused it.
_ROW_BITS = 24


class MapStyle:
    """Reads and collates the samples of a map-style data set, as one of torch's workers does."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._is_started = False

    def fetch(self, index: Any, key: int, resources: TaskResources) -> Any:
        """One batch of a map-style data set, with the global generators seeded by `key`."""
        self._setup.generators.seed(key)
        dataset, call_marker = self._setup.dataset, resources.call_marker
        indices = list(index) if self._setup.is_batched else [index]
        batch_marker = key >> _ROW_BITS << _ROW_BITS
        call_marker[KEY] = batch_marker
        for _, crashed_marker, reason, stack in resources.fatal:
            row = crashed_marker - batch_marker
            if 0 <= row <= len(indices):
                return Crash(indices[row - 1] if row else index, reason, stack)
        if self._setup.is_batched and getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(index)
        else:
            samples = []
            for sample_marker, sample_index in enumerate(indices, batch_marker + 1):
                call_marker[KEY] = sample_marker
                samples.append(dataset[sample_index])
            call_marker[KEY] = batch_marker
        with slots.writing_to(resources.writer):
            return self._setup.collate_fn(samples if self._setup.is_batched else samples[0])

    def fetch_all(
        self, task: Task, indices: list[Any], resources: TaskResources, results: Results
    ) -> None:
        """Add the task's batches to `results`, with an error in the place of each that fails."""
        setup, spec = self._setup, TaskSpec.from_bytes(task.spec)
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


def collate_into_slots() -> None:
    """In a worker, replace the handlers that would make a file in /dev/shm for every tensor."""
    for kind, original in (torch.Tensor, collate_tensor_fn), (np.ndarray, collate_numpy_array_fn):
        if default_collate_fn_map.get(kind) is original:  # and not one that the user registered
            default_collate_fn_map[kind] = partial(_stacked, original)


def _stacked(original: Callable[..., Any], batch: Any, **options: Any) -> Any:
    first = batch[0]
    is_plain = (type(first) is np.ndarray and first.dtype.kind in "biufc") or _is_plain_tensor(
        first
    )
    if (
        is_plain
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


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and tensors.is_dense(value) and not value.requires_grad


MAP_STAGE, ITERABLE_STAGE = 0, 1
# The only place from which this job calls user code, as the call marker names it.
_FETCHING = 1


class TorchJob:
    """Does a drop-in's tasks in a worker: batches by index, or the next ones of a replica."""

    # torch's `timeout` limits the trainer's wait instead.
    timeout = None

    def __init__(self, setup: WorkerSetup) -> None:
        self.setup = setup
        self.map_style, self.replicas = MapStyle(setup), Replicas(setup)
        self._is_prepared = False

    def perform(self, task: Task, frames: Sequence[Frame], resources: TaskResources) -> Answer:
        if not self._is_prepared:
            self._is_prepared = True
            torch.set_num_threads(1)
            collate_into_slots()
        inputs, results = resources.codec.decode(frames), Results(resources)
        resources.call_marker[SITE] = _FETCHING
        if task.stage == MAP_STAGE:
            self.map_style.fetch_all(task, inputs, resources, results)
            position, skip = task.stop, 0
        else:
            skip = self.replicas.advance(task, Replica(*inputs), resources, results)
            position = task.start if skip else task.stop
        resources.call_marker[SITE] = NOWHERE
        return Answer(results.frames(), position, skip)

    def forget(self, lane: int) -> None:
        self.replicas.forget(lane)
