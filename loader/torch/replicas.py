"""Making the batches of an iterable data set, which each of torch's workers has a copy of."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, _utils, graph_settings

from feedline.plan.expansion import PartLimit
from feedline.protocol import slots
from feedline.protocol.messages import Task
from feedline.torch.worker_setup import Crash, Results, WorkerSetup
from feedline.workers.job import KEY, TaskResources

_PART_BYTES = 8 << 20
_MOST_BATCHES_A_PART = 64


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

    def batches(self, replica: Replica, lane: int = -1) -> Iterator[Any]:
        """One epoch of a replica."""
        setup = self._setup
        dataset = setup.dataset if replica.is_alone else copy.deepcopy(setup.dataset)
        if isinstance(dataset, IterDataPipe):
            graph_settings.apply_random_seed(
                dataset, torch.Generator().manual_seed(replica.shared_seed)
            )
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
            where = f"in DataLoader worker process {replica.number}"
            results.append(ExceptionWrapper(where=where))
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
