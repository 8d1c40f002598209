"""A job's workers: who is connected, and who has room for a task."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline.coordinator.client import LaneGroup
from feedline.coordinator.lane import LaneState, WorkRange
from feedline.coordinator.recent_steps import MadeSteps
from feedline.coordinator.slot_table import SlotTable
from feedline.protocol.messages import WorkerReady

# A second task waits in the worker, to save the round trip, unless the first is likely to be long.
_SHORT_TASK_SECONDS = 0.05


class Assignment(NamedTuple):
    """A task that a worker has been sent and hasn't answered, with the slot for its result."""

    lane: LaneState
    work: WorkRange
    slot: int
    number: int
    group: LaneGroup
    # If other clients read the same stream: the record of the steps that it is to make, or
    # whether it only copies those that it has made.
    made: MadeSteps | None
    is_copy: bool


@dataclass
class WorkerRecord:
    """What the coordinator knows of one worker process."""

    peer: bytes
    ready: WorkerReady
    heard_at: float
    # It answers them in this order.
    tasks: deque[Assignment] = field(default_factory=deque)
    has_answered: bool = False
    is_leaving: bool = False
    # Once it is lost, the slots that it may still write to.
    slots: tuple[tuple[SlotTable, int], ...] = ()


class WorkerTable:
    """A job's workers, filed so that one with room for a task is found in constant time."""

    def __init__(self) -> None:
        self.connected: dict[bytes, WorkerRecord] = {}
        # The latest worker of each pool and number, connected or not.
        self.seats: dict[tuple[int, int], WorkerRecord] = {}
        self.largest_size = 1
        self._numbered: dict[int, bytes] = {}
        # Those with no task, and with room for a second. In a plain dict, finding the first entry
        # takes as long as there are removed ones.
        self._idle: OrderedDict[bytes, WorkerRecord] = OrderedDict()
        self._nearly_idle: OrderedDict[bytes, WorkerRecord] = OrderedDict()

    @property
    def has_room(self) -> bool:
        return bool(self._idle or self._nearly_idle)

    def add(self, worker: WorkerRecord) -> None:
        self.connected[worker.peer] = self.seats[worker.ready.pool, worker.ready.number] = worker
        self._numbered[worker.ready.number] = worker.peer
        self.largest_size = max(self.largest_size, len(self.connected))
        self.refile(worker)

    def remove(self, peer: bytes) -> WorkerRecord:
        self._idle.pop(peer, None)
        self._nearly_idle.pop(peer, None)
        return self.connected.pop(peer)

    def refile(self, worker: WorkerRecord) -> None:
        """List the worker as idle, nearly idle or neither. Call it after each change to it."""
        self._idle.pop(worker.peer, None)
        self._nearly_idle.pop(worker.peer, None)
        if worker.is_leaving:
            return
        if not worker.tasks:
            self._idle[worker.peer] = worker
        elif len(worker.tasks) == 1:
            seconds = worker.tasks[0].lane.cost.seconds_each
            if seconds is not None and seconds < _SHORT_TASK_SECONDS:
                self._nearly_idle[worker.peer] = worker

    def free_for(self, work: WorkRange, preferred: Iterable[bytes]) -> WorkerRecord | None:
        """A worker that can take this work now, or None if the only one that may is busy.

        Call it only while the table `has_room`.
        """
        number = work.request.worker
        if holder := work.holder if number < 0 else self._numbered.get(number, b"?"):
            return self._idle.get(holder) or self._nearly_idle.get(holder)
        free = self._idle or self._nearly_idle
        return free[next(filter(free.__contains__, preferred), None) or next(iter(free))]
