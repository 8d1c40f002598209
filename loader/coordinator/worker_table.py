"""A job's workers: who is connected, who has room for a task, and who has made which steps."""

import bisect
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from feedline.coordinator.client import LaneGroup, SlotTable
from feedline.coordinator.lane import LaneState, WorkRange
from feedline.protocol.messages import KEPT_BYTES, Request, WorkerReady

_start = attrgetter("start")
# Allows for the objects of small steps, which a worker counts and a result's size doesn't show.
_LEAST_STEP_BYTES = 1000


@dataclass(eq=False)
class MadeSteps:
    """The steps from `start` to `stop` of one stream and epoch, which `worker` was given."""

    series: tuple[int, int]
    start: int
    stop: int
    worker: bytes
    size: int = 0


class RecentSteps:
    """Only a hint: a worker that no longer has a step makes it again."""

    def __init__(self) -> None:
        self._by_series: dict[tuple[int, int], list[MadeSteps]] = {}
        self._by_worker: defaultdict[bytes, deque[MadeSteps]] = defaultdict(deque)
        self._bytes: Counter[bytes] = Counter()

    def find(self, request: Request, position: int) -> MadeSteps | None:
        ranges = self._by_series.get((request.stream, request.epoch), [])
        index = bisect.bisect(ranges, step := request.first_step + position, key=_start)
        return ranges[index - 1] if index and step < ranges[index - 1].stop else None

    def add(self, request: Request, start: int, stop: int, worker: bytes) -> MadeSteps:
        first = request.first_step
        made = MadeSteps((request.stream, request.epoch), first + start, first + stop, worker)
        bisect.insort(self._by_series.setdefault(made.series, []), made, key=_start)
        self._by_worker[worker].append(made)
        return made

    def finish(self, made: MadeSteps, steps: int, size: int) -> None:
        """The worker has made so many of them. It drops its oldest steps to make room."""
        made.stop, made.size = made.start + steps, size + steps * _LEAST_STEP_BYTES
        self._bytes[made.worker] += made.size
        kept = self._by_worker[made.worker]
        while self._bytes[made.worker] > KEPT_BYTES and kept[0] is not made:
            self._remove(kept.popleft())

    def forget(self, worker: bytes) -> None:
        for made in self._by_worker.pop(worker, ()):
            self._remove(made)
        del self._bytes[worker]

    def _remove(self, made: MadeSteps) -> None:
        self._bytes[made.worker] -= made.size
        self._by_series[made.series].remove(made)
        if not self._by_series[made.series]:
            del self._by_series[made.series]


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
