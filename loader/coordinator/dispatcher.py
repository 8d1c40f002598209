"""Handing one job's ranges to its workers, and their results to its clients.

For that it records who is connected, who has room for a task, and who has made which steps.
"""

import bisect
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from feedline.coordinator.client import ClientState, LaneGroup, SlotTable
from feedline.coordinator.lane import Cost, LaneState, WorkRange
from feedline.protocol import messages
from feedline.protocol.messages import KEPT_BYTES, Frame, Request, Sender, WorkerReady

_start = attrgetter("start")
# Allows for the objects of small steps, which a worker counts and a result's size doesn't show.
_LEAST_STEP_BYTES = 1000
# A second task waits in the worker, to save the round trip, unless the first is likely to be long.
_SHORT_TASK_SECONDS = 0.05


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


@dataclass(slots=True)
class Assignment:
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
    """What the coordinator knows of one worker or sequencer."""

    peer: bytes
    ready: WorkerReady
    heard_at: float
    # A worker answers them in this order.
    tasks: deque[Assignment] = field(default_factory=deque)
    has_answered: bool = False
    # A worker that reads ahead gets a second task however long the first is, to begin its reads.
    reads_ahead: bool = False
    is_leaving: bool = False
    # Once it is lost, the slots that it may still write to.
    slots: tuple[tuple[SlotTable, int], ...] = ()


class WorkerTable:
    """A job's workers, filed so that one with room for a task is found in constant time."""

    def __init__(self) -> None:
        self.connected: dict[bytes, WorkerRecord] = {}
        self.largest_size = 1
        self._numbered: dict[int, bytes] = {}
        # The workers with no task, and those with room for a second. In a plain dict, finding the
        # first entry takes as long as there are removed ones.
        self._idle: OrderedDict[bytes, WorkerRecord] = OrderedDict()
        self._nearly_idle: OrderedDict[bytes, WorkerRecord] = OrderedDict()

    @property
    def has_room(self) -> bool:
        return bool(self._idle or self._nearly_idle)

    def add(self, worker: WorkerRecord) -> None:
        self.connected[worker.peer] = worker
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
            if worker.reads_ahead or (seconds is not None and seconds < _SHORT_TASK_SECONDS):
                self._nearly_idle[worker.peer] = worker

    def free_for(self, work: WorkRange, preferred: Iterable[bytes]) -> WorkerRecord | None:
        """A worker that can take this work now, or None if the only one that may is busy.

        Call it only while the table `has_room`.
        """
        number = work.request.worker
        if number >= 0 and number not in self._numbered:
            return None
        if only := work.holder if number < 0 else self._numbered[number]:
            return self._idle.get(only) or self._nearly_idle.get(only)
        free = self._idle or self._nearly_idle
        for peer in preferred:
            if peer in free:
                return free[peer]
        return free[next(iter(free))]


class Dispatcher:
    """The lanes that a job's workers serve, and who does which of their tasks."""

    def __init__(self, send: Sender, task_numbers: Iterator[int]) -> None:
        self.workers = WorkerTable()
        # By the number of each lane, its group.
        self.lanes: dict[int, LaneGroup] = {}
        self.tasks_done = self.bytes_sent = 0
        self._send = send
        self._task_numbers = task_numbers
        self._costs: dict[int, Cost] = {}
        # The groups that may have work to give out, in the order of their turns.
        self._turns: OrderedDict[LaneGroup, None] = OrderedDict()
        # How many groups there are, by whether they are a loader's.
        self._groups = {True: 0, False: 0}
        # For each stream, how many lanes each client has open on it.
        self._readers: dict[int, Counter[ClientState]] = {}
        self._recent = RecentSteps()

    @property
    def has_pending_work(self) -> bool:
        return any(group.lanes[number].pending for number, group in self.lanes.items())

    def request(self, client: ClientState, request: Request, frames: Sequence[Frame]) -> None:
        if (number := client.lane_number(request.lane)) not in self.lanes:
            if request.group not in client.groups:
                client.groups[request.group] = LaneGroup(client)
                self._groups[bool(client.opening)] += 1
            self.lanes[number] = group = client.groups[request.group]
            cost = Cost(request.sources, request.has_elements)
            group.open(number, request, self._costs.setdefault(request.stage, cost))
            if request.stream:
                self._readers.setdefault(request.stream, Counter())[client] += 1
        lane = self.lanes[number].lanes[number]
        lane.add(WorkRange(request.start, request.skip, request.stop, request, frames))
        self._wake(number)

    def waiting(self, number: int) -> None:
        if group := self.lanes.get(number):
            group.budget.awaited_lane = number
            self._wake(number)

    def taken(self, number: int) -> None:
        group = self.lanes[number]
        group.lanes[number].taken(self._workers_for(group))
        self._wake(number)

    def close_lane(self, number: int) -> None:
        group = self.lanes.pop(number)
        lane, client = group.close(number), group.client
        for holder in {work.holder for work in lane.pending if work.holder}:
            self._send(holder, messages.CloseLane(number), ())
        if stream := lane.request.stream:
            self._readers[stream] -= Counter([client])
            if not self._readers[stream]:
                del self._readers[stream]
        self._turns[group] = None
        if not group.lanes:
            del client.groups[lane.request.group], self._turns[group]
            self._groups[bool(client.opening)] -= 1

    def _wake(self, number: int) -> None:
        group = self.lanes[number]
        group.runnable[number] = group.lanes[number]
        self._turns[group] = None

    def _workers_for(self, group: LaneGroup) -> int:
        """The group's part of the workers, by which its credit is measured."""
        groups = self._groups[group.is_loaders] or 1
        return -(-len(self.workers.connected) // groups) or 1

    def _shares_pool(self, group: LaneGroup) -> bool:
        return group.is_loaders and self._groups[True] > 1

    def add_worker(self, worker: WorkerRecord) -> None:
        self.workers.add(worker)
        for number in self.lanes:  # credit grows with the workers
            self._wake(number)

    def remove_worker(self, peer: bytes) -> int:
        """Returns how many tasks go to others. Their slots stay lent until its seat is vacated."""
        worker = self.workers.remove(peer)
        self._recent.forget(peer)
        for task in worker.tasks:
            task.lane.put_back(task.work)
        worker.slots = tuple((task.group.client.slots, task.slot) for task in worker.tasks)
        worker.tasks.clear()
        for number, group in self.lanes.items():
            self._wake(number)
            for work in group.lanes[number].pending:
                if work.holder == peer:
                    work.holder = None
        return len(worker.slots)

    def result(self, peer: bytes, result: messages.Result, frames: Sequence[Frame]) -> bool:
        """Whether it answers the worker's oldest task. Any other is ignored."""
        worker = self.workers.connected[peer]
        worker.reads_ahead = result.reads_ahead
        if not worker.tasks or worker.tasks[0].number != result.task:
            return False
        task = worker.tasks.popleft()
        lane, work, group = task.lane, task.work, task.group
        self.workers.refile(worker)
        size = sum(map(len, frames)) + (0 if result.pieces else result.slot_bytes)
        if task.made:
            self._recent.finish(task.made, result.position - work.start, size)
        is_for_client = bool(result.slot_bytes) and not lane.is_closed
        slot = group.client.slots.settle(task.slot, peer, is_for_client)
        if lane.is_closed:
            if result.skip:
                self._send(peer, messages.CloseLane(lane.number), ())
            return True
        if not task.is_copy:
            lane.cost.record(0 if work.skip else result.position - work.start, result.seconds, size)
        lane.answered(work, result.position, result.skip, size, peer)
        self.tasks_done += 1
        self.bytes_sent += size
        self._wake(lane.number)
        workers = self._workers_for(group)
        part = messages.Part(
            lane=lane.request.lane,
            start=work.start,
            skip=work.skip,
            position=result.position,
            next_skip=result.skip,
            slot=slot,
            slot_bytes=result.slot_bytes,
            task_size=lane.task_size(workers),
            tasks=lane.requests_ahead(workers),
            timing=result.timing,
            request_bytes=min(lane.part_bytes(workers), messages.ELEMENT_PART_BYTES),
            pieces=result.pieces,
        )
        self._send(group.client.peer, part, frames)
        return True

    def dispatch(self) -> None:
        """Give out all the work for which there is credit and a free worker, a group at a time."""
        passed_over = []
        while self._turns and self.workers.has_room:
            group, _ = self._turns.popitem(last=False)
            if self._give_task(group):
                self._turns[group] = None
            elif group.runnable:  # its work waits for a certain worker, or for the budget
                passed_over.append(group)
        for group in passed_over:
            self._turns[group] = None
            self._turns.move_to_end(group, last=False)

    def _give_task(self, group: LaneGroup) -> bool:
        """Copies of other clients' steps cost next to nothing, so they don't use up the turn."""
        while group.stream_lanes and self._give_copy(group):
            pass
        if not self.workers.has_room:
            return bool(group.runnable)
        # A client stays with the workers that have its slots mapped, while they are free.
        preferred = group.client.slots.kept if self._shares_pool(group) else ()
        for lane, index in group.work_with_credit(self._workers_for(group)):
            if worker := self.workers.free_for(lane.pending[index], preferred):
                self._assign(worker, group, lane, index)
                return True
        return False

    def _give_copy(self, group: LaneGroup) -> bool:
        if not any(map(self._is_read_twice, group.stream_lanes.values())):
            return False
        for lane, index in group.work_with_credit(self._workers_for(group)):
            made = self._recent.find(lane.request, lane.pending[index].start)
            if made and not self.workers.connected[made.worker].is_leaving:
                stop = made.stop - lane.request.first_step
                self._assign(self.workers.connected[made.worker], group, lane, index, stop)
                return True
        return False

    def _is_read_twice(self, lane: LaneState) -> bool:
        return len(self._readers.get(lane.request.stream, ())) > 1

    def _assign(
        self,
        worker: WorkerRecord,
        group: LaneGroup,
        lane: LaneState,
        index: int,
        copy_until: int | None = None,
    ) -> None:
        workers, is_wanted_again = self._workers_for(group), self._is_read_twice(lane)
        work, made = lane.cut(index, workers, copy_until), None
        if is_wanted_again and not copy_until:
            made = self._recent.add(lane.request, work.start, work.stop, worker.peer)
        slot = group.client.slots.lend(worker.peer, workers if self._shares_pool(group) else None)
        number = next(self._task_numbers)
        worker.tasks.append(Assignment(lane, work, slot, number, group, made, bool(copy_until)))
        self.workers.refile(worker)
        task = messages.Task(
            lane=lane.number,
            stage=lane.request.stage,
            start=work.start,
            stop=work.stop,
            skip=work.skip,
            spec=work.request.spec,
            arena=group.client.arena,
            slot=slot,
            fatal=tuple(lane.fatal),
            number=number,
            part_bytes=lane.part_bytes(workers),
            is_wanted_again=is_wanted_again,
        )
        self._send(worker.peer, task, work.frames)
