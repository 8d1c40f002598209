"""The work of a torch DataLoader's workers, as a job."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._utils import ExceptionWrapper

from feedline.protocol.messages import NOWHERE, Frame, Task
from feedline.torch.collation import collate_into_slots
from feedline.torch.map_style import MapStyle
from feedline.torch.replicas import Replica, Replicas
from feedline.torch.worker_setup import WorkerSetup
from feedline.workers.job import SITE, Answer, Surroundings

MAP_STAGE, ITERABLE_STAGE = 0, 1
_FETCHING = 1


class TorchJob:
    # torch's `timeout` limits the trainer's wait instead.
    timeout = None

    def __init__(self, setup: WorkerSetup) -> None:
        self.setup = setup
        self.map_style, self.replicas = MapStyle(setup), Replicas(setup)
        self._is_prepared = False

    def perform(self, task: Task, frames: Sequence[Frame], surroundings: Surroundings) -> Answer:
        if not self._is_prepared:
            self._is_prepared = True
            torch.set_num_threads(1)
            collate_into_slots()
        codec, given = surroundings.codec, surroundings.codec.decode(frames)
        surroundings.trail[SITE] = _FETCHING
        if task.stage == MAP_STAGE:
            batches = self.map_style.fetch_all(task, given, surroundings)
            position, skip = task.start + len(batches), 0
        else:
            batches, skip = self.replicas.advance(task, Replica(*given), surroundings)
            position = task.start if skip else task.stop
        surroundings.trail[SITE] = NOWHERE
        try:
            return Answer(codec.encode(batches, surroundings.writer), position, skip)
        except Exception:
            batches = [_sendable(batch, surroundings) for batch in batches]
            return Answer(codec.encode(batches, surroundings.writer), position, skip)

    def forget(self, lane: int) -> None:
        self.replicas.forget(lane)


def _sendable(batch: Any, surroundings: Surroundings) -> Any:
    try:
        surroundings.codec.encode(batch)
    except Exception:
        return ExceptionWrapper(where="while a DataLoader worker sent its batch")
    return batch
