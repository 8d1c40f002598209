"""The sequencer's core: it makes each whole step once, and gathers each loader's steps in parts.

It has no socket and no clock. The coordinator's messages and the time go in, and replies come out.
It keeps nothing that matters, since each step goes out with its position. The process around it is
in `service/sequencer.py`.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.graph.node import ENDLESS
from feedline.graph.reader import Pending
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition
from feedline.plan.tasks import TaskSpec
from feedline.protocol.messages import SEQUENCER_PARTS, Task
from feedline.stream.rank_steps import Opening, change, changed
from feedline.stream.split import Ending, WholeStep, WholeSteps

# What a step's own objects take, beside its data.
_STEP_BYTES = 2000
# However large the steps are, ranks that train together can be this far apart.
_FEWEST_STEPS = 8
# A part is full at this size, or once all ranks' samples of its steps have the second. The window
# grows to hold twice the parts that a rank may be ahead.
_PART_BYTES, _WHOLE_PART_BYTES = 1 << 20, 64 << 20
# Each part wakes three processes. So few ranks get parts so many times as large, as far as all
# ranks' samples stay within the second size, which the window holds without growing.
_LARGER_PARTS, _WHOLE_LARGER_BYTES = 4, 32 << 20
# Messages cost the trainer more than steps do, so even an urgent part waits this long for more. It
# is also the longest turn of one lane.
_PART_SECONDS = 0.02
# Ranks that share a stream each get their own messages, so theirs wait up to so many times as long.
_MOST_PATIENCE = 5

# Opens an epoch's steps, given its number and the position to go on from.
OpenSteps = Callable[[Plan, int, EpochPosition], WholeSteps]


class _Point(NamedTuple):
    """A point in an epoch. The position has its save point, so equal points save equal states."""

    settings: bytes
    epoch: int
    position: EpochPosition

    def after(self, step: WholeStep) -> "_Point":
        return tuple.__new__(_Point, (self.settings, self.epoch, step.position))


@dataclass(eq=False)
class _Producer:
    """Makes the steps that follow `start`, and has come to `point`."""

    steps: WholeSteps
    start: _Point
    point: _Point
    # What it waited for when last asked. It isn't asked again until there is news.
    pending: Pending | None = None
    failure: Ending | None = None


@dataclass
class _WindowReader:
    """One lane's point in the window, and the producer on which its next steps depend."""

    plan: Plan
    start: _Point
    point: _Point
    producer: _Producer | None = None


class _Entry(NamedTuple):
    step: WholeStep | Ending
    size: int
    producer: _Producer


class _StepWindow:
    """The latest steps of every stream, by the point before each.

    It is only a cache. A reader that is outside it gets a producer of its own, which resumes from
    that reader's position. So no rank waits for another, and none can get other steps.
    """

    def __init__(self, most_bytes: int, open_steps: OpenSteps) -> None:
        self.most_bytes = most_bytes
        self._open_steps = open_steps
        self._entries: OrderedDict[_Point, _Entry] = OrderedDict()
        self._bytes = 0
        self._producers: dict[_Producer, None] = {}  # ordered, so that a simulation repeats
        self._by_point: dict[_Point, _Producer] = {}

    def prepare(self, reader: _WindowReader) -> None:
        """Have workers begin on what the reader will need."""
        if reader.point not in self._entries:
            self._producer_for(reader)

    def next(self, reader: _WindowReader) -> tuple[WholeStep | Ending, int] | Pending:
        """The reader's next step and its size in bytes, or the ending."""
        if not (entry := self._entries.get(reader.point)):
            producer = self._producer_for(reader)
            if isinstance(found := producer.pending or self._produce(producer), Pending):
                return found
            entry = found
        reader.producer = entry.producer
        if isinstance(entry.step, WholeStep):
            reader.point = reader.point.after(entry.step)
        return entry.step, entry.size

    def has_step(self, reader: _WindowReader) -> bool:
        return reader.point in self._entries

    def note_news(self) -> None:
        for producer in self._producers:
            producer.pending = None

    def keep_only(self, readers: Iterable[_WindowReader]) -> list[Pending]:
        """Close the producers that none of these readers follows. Returns what the rest await."""
        followed = {reader.producer for reader in readers}
        for producer in list(self._producers):
            if producer not in followed:
                self._close(producer)
        return [producer.pending for producer in self._producers if producer.pending]

    def _producer_for(self, reader: _WindowReader) -> _Producer:
        point, own = reader.point, reader.producer
        # An error may not recur, so a reader that began elsewhere gets a try of its own.
        if own and own.failure and own.point == point and own.start in (reader.start, point):
            return own
        if not (producer := self._by_point.get(point)):
            steps = self._open_steps(reader.plan, point.epoch, point.position)
            producer = self._by_point[point] = _Producer(steps, point, point)
            self._producers[producer] = None
            reader.start = point
        reader.producer = producer
        return producer

    def _produce(self, producer: _Producer) -> _Entry | Pending:
        if producer.failure:
            return _Entry(producer.failure, 0, producer)
        if isinstance(step := producer.steps.poll(), Pending):
            producer.pending = step
            return step
        point = producer.point
        if isinstance(step, Ending):
            self._close(producer)
            if step.error is not None:  # it isn't kept, since a later try may get past it
                producer.failure = step
                return _Entry(step, 0, producer)
            return self._keep(point, _Entry(step, _STEP_BYTES, producer))
        del self._by_point[point]
        producer.point = point.after(step)
        if self._by_point.setdefault(producer.point, producer) is not producer:
            self._close(producer)  # it has caught up with another
        return self._keep(point, _Entry(step, step.weigh() + _STEP_BYTES, producer))

    def _keep(self, point: _Point, entry: _Entry) -> _Entry:
        if self.most_bytes and self._entries.setdefault(point, entry) is entry:
            self._bytes += entry.size
            while self._bytes > self.most_bytes and len(self._entries) > _FEWEST_STEPS:
                self._bytes -= self._entries.popitem(last=False)[1].size
        return entry

    def _close(self, producer: _Producer) -> None:
        producer.steps.close()
        producer.pending = None
        self._producers.pop(producer, None)
        if self._by_point.get(producer.point) is producer:
            del self._by_point[producer.point]


@dataclass(eq=False)
class ServedLane:
    """A loader's lane, and the steps that have been gathered for its next part."""

    plan: Plan
    spec: TaskSpec
    opening: Opening
    reader: _WindowReader
    # The position after the last step that was sent.
    sent: EpochPosition
    # The size of all ranks' samples at which its part is full.
    most_bytes: int
    task: Task | None = None
    steps: list[WholeStep] = field(default_factory=list)
    size: int = 0
    # The time at which its part goes out even if it isn't full.
    due_at: float = 0.0
    # How many of the process's warnings its loader has been sent.
    warned: int = 0


class Reply(NamedTuple):
    """The answer to a lane's task, before the rank's shares are cut from its steps."""

    lane: ServedLane
    task: Task
    steps: list[WholeStep]
    # The position after each step, as a change from the position before it.
    positions: list[tuple[Any, ...]]
    ending: Ending | None
    is_nearly_done: bool


class Sequencer:
    """Has one task open for each lane, and answers each as soon as its steps are there.

    It works in rounds, in which each lane with a task has one turn. Events come between rounds.
    """

    def __init__(self, window_bytes: int, open_steps: OpenSteps) -> None:
        self.lanes: dict[int, ServedLane] = {}
        # The lanes that are still to have their turn in this round. The first is having it.
        self.turns: deque[ServedLane] = deque()
        # Whether every turn of this round has ended with a wait for workers.
        self.is_stalled = True
        self._window = _StepWindow(window_bytes, open_steps)
        self._turn_ends: float | None = None

    @property
    def due_at(self) -> float:
        """The time by which another round must begin, even if there is no news."""
        return min((lane.due_at for lane in self.lanes.values() if lane.steps), default=math.inf)

    def open_lane(self, number: int, plan: Plan, spec: TaskSpec, opening: Opening) -> None:
        # A lone rank gets larger parts, which halves the messages and takes little memory.
        part_bytes = min(_PART_BYTES * max(plan.world_size, 2), _WHOLE_PART_BYTES)
        part_bytes = max(part_bytes, min(_LARGER_PARTS * part_bytes, _WHOLE_LARGER_BYTES))
        if window_bytes := self._window.most_bytes:
            self._window.most_bytes = max(window_bytes, 2 * SEQUENCER_PARTS * part_bytes)
        start = changed(EpochPosition(), opening.position)
        point = _Point(plan.for_all_ranks.encoded_settings, spec.epoch, start)
        reader = _WindowReader(plan.for_all_ranks, point, point)
        self.lanes[number] = ServedLane(plan, spec, opening, reader, start, part_bytes)

    def add_task(self, task: Task, now: float) -> None:
        lane = self.lanes[task.lane]
        # The first step goes out alone, so that training starts at once.
        patience = min(lane.plan.world_size, _MOST_PATIENCE) if self._window.most_bytes else 1
        soon = now + _PART_SECONDS * patience * (task.start > 1)
        lane.task, lane.due_at = task, soon if task.is_urgent else math.inf

    def hurry(self, number: int, now: float) -> None:
        """The lane's loader is about to run out of steps."""
        if lane := self.lanes.get(number):
            lane.due_at = min(lane.due_at, now)

    def close_lane(self, number: int) -> Task | None:
        """Returns the lane's open task, if it has one."""
        return lane.task if (lane := self.lanes.pop(number, None)) else None

    def begin_round(self) -> None:
        self._window.note_news()
        # The furthest behind first, so that ranks which train together stay together.
        waiting = (lane for lane in self.lanes.values() if lane.task)
        self.turns = deque(sorted(waiting, key=lambda lane: (lane.spec.epoch, lane.sent.samples)))
        self.is_stalled = True

    def advance(self, now: float) -> Reply | None:
        """Gather one more step for the lane whose turn it is, or end its turn."""
        lane, turn_ends, self._turn_ends = self.turns.popleft(), self._turn_ends, None
        assert lane.task
        if not lane.task.start:
            self._window.prepare(lane.reader)
            return self._reply(lane, None)
        is_late = turn_ends is not None and now >= min(lane.due_at, turn_ends)
        if is_late and not self._window.has_step(lane.reader):
            self.is_stalled = False
        elif not isinstance(found := self._window.next(lane.reader), Pending):
            step, size = found
            if isinstance(step, Ending):
                return self._reply(lane, step)
            lane.steps.append(step)
            lane.size += size
            most_steps = lane.opening.most_steps or ENDLESS
            if lane.size >= lane.most_bytes or len(lane.steps) >= most_steps:
                return self._reply(lane, None)
            self.turns.appendleft(lane)
            self._turn_ends = now + _PART_SECONDS if turn_ends is None else turn_ends
            return None
        return self._reply(lane, None) if lane.steps and now >= lane.due_at else None

    def end_round(self) -> list[Pending]:
        """Returns what the lanes' next steps wait for."""
        return self._window.keep_only(lane.reader for lane in self.lanes.values())

    def _reply(self, lane: ServedLane, ending: Ending | None) -> Reply:
        task, steps, producer, positions = lane.task, lane.steps, lane.reader.producer, []
        assert task
        for step in steps:
            positions.append(change(lane.sent, step.position))
            lane.sent = step.position
        lane.task, lane.steps, lane.size, self.is_stalled = None, [], 0, False
        is_nearly_done = bool(ending or (steps and producer and producer.steps.is_nearly_done))
        return Reply(lane, task, steps, positions, ending, is_nearly_done)
