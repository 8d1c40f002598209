"""The work of a torch DataLoader's workers, as a job."""

from collections.abc import Sequence

import torch

from feedline.protocol.messages import NOWHERE, Frame, Task
from feedline.torch.map_style import MapStyle, collate_into_slots
from feedline.torch.replicas import Replica, Replicas
from feedline.torch.worker_setup import Results, WorkerSetup
from feedline.workers.job import SITE, Answer, TaskResources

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
