"""The sequencer: a process of the job that follows a streamed pipe, and hands ranks their shares.

To the coordinator it is both a client, whose lanes the workers serve, and the worker of the
loaders' lanes of steps. It keeps nothing that matters: each step goes out with its position.
"""

import gc
import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count
from typing import NoReturn

from feedline.graph.node import ENDLESS
from feedline.graph.reader import Pending
from feedline.plan.job import PipeJob
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition
from feedline.plan.tasks import TaskSpec
from feedline.protocol import messages
from feedline.protocol.addresses import Endpoint
from feedline.protocol.codec import Codec
from feedline.protocol.messages import Frame
from feedline.protocol.slots import ClientArenas
from feedline.protocol.sockets import check_sizes
from feedline.protocol.timing import ENCODING, SEQUENCING, Timing
from feedline.service.sequencer_session import SequencerSession
from feedline.stream.lane import LaneOptions
from feedline.stream.rank_steps import Opening, SequencedPart, change, changed
from feedline.stream.step_window import StepWindow, WindowReader
from feedline.stream.whole_steps import Ending, WholeStep, WholeSteps
from feedline.workers.job import TaskResources
from feedline.workers.worker import RelayedWarnings

# The latest steps that a shared job keeps for ranks that are behind.
WINDOW_BYTES = 256 << 20
# A part is full at this size, or once all ranks' samples of its steps have the second. The window
# grows to hold twice the parts that a rank may be ahead.
_PART_BYTES, _WHOLE_PART_BYTES = 1 << 20, 64 << 20
# Messages cost the trainer more than steps do, so even an urgent part waits this long for more.
_PART_SECONDS = 0.02
_IDLE_SECONDS = 0.25
_MOST_NESTED_WAITS = 8
# A lane has had its turn, and goes on after the others.
_NEXT_TURN = Pending(lambda deadline: None)
# Buffers hold many small tuples, which the collector would otherwise visit again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def _whole_part_bytes(plan: Plan) -> int:
    # A lone rank gets larger parts, which halves the messages and takes little memory.
    return min(_PART_BYTES * max(plan.world_size, 2), _WHOLE_PART_BYTES)


class SequencedPipeJob(PipeJob):
    """A pipe's job that has a sequencer, which serves one loader."""

    window_bytes = 0

    def run_sequencer(self, endpoint: Endpoint, ready: messages.WorkerReady, codec: Codec) -> None:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        Sequencer(self, endpoint, ready, codec).run()


class SharedSequencedJob(SequencedPipeJob):
    """One whose sequencer serves any number of loaders."""

    window_bytes = WINDOW_BYTES


@dataclass(eq=False)
class _ServedLane:
    """A loader's lane, and the steps that have been gathered for its next part."""

    plan: Plan
    spec: TaskSpec
    opening: Opening
    reader: WindowReader
    # The position after the last step that was sent.
    sent: EpochPosition
    task: messages.Task | None = None
    steps: list[WholeStep] = field(default_factory=list)
    size: int = 0
    due_at: float = 0.0
    warned: int = 0
    is_busy: bool = False


class Sequencer:
    """Has one task open for each lane, and answers each as soon as its steps are there."""

    def __init__(
        self, job: SequencedPipeJob, endpoint: Endpoint, ready: messages.WorkerReady, codec: Codec
    ) -> None:
        self._job = job
        self._label = f"sequencer {ready.pid} on {ready.host}"
        self._window = StepWindow(job.window_bytes, self._open_steps)
        self._lanes: dict[int, _ServedLane] = {}
        self._arenas = ClientArenas()
        self._groups = count()
        self._inbox: deque[tuple[messages.Message, list[Frame]]] = deque()
        self._relayed, self._warnings = RelayedWarnings(), list[str]()
        self._depth = 0
        self._cpu_reported = time.thread_time()
        self._session = SequencerSession(endpoint, ready, codec, self._inbox, self.serve)
        self._session.meter.timeline = []

    def run(self) -> NoReturn:
        while True:
            self.serve()

    def serve(self) -> None:
        """Do what can be done now, or else wait for a message."""
        session, news = self._session, self._session.news
        self._depth += 1
        try:
            # Past the limit, only the innermost resume goes on.
            has_answered = self._depth <= _MOST_NESTED_WAITS and self._answer_tasks()
        finally:
            self._depth -= 1
        if has_answered or news != session.news:
            return session.collect(at_once=True)
        due = [lane.due_at for lane in self._lanes.values() if lane.steps and not lane.is_busy]
        seconds = min(min(due, default=math.inf) - time.monotonic(), _IDLE_SECONDS)
        return session.receive_for(max(seconds, 0.001))

    def _answer_tasks(self) -> bool:
        while self._inbox:
            self._obey(*self._inbox.popleft())
        self._window.note_news()
        # The furthest behind first, so that ranks which train together stay together.
        waiting = [lane for lane in self._lanes.values() if lane.task and not lane.is_busy]
        waiting.sort(key=lambda lane: (lane.spec.epoch, lane.sent.samples))
        answered = [self._fill(lane) for lane in waiting]
        self._window.keep_only(lane.reader for lane in self._lanes.values())
        for pending in self._window.pending():
            pending.wait(0)  # which only tells the coordinator what is needed first
        return any(answered)

    def _obey(self, message: messages.Message, frames: list[Frame]) -> None:
        match message:
            case messages.Task() as task:
                if not task.start:
                    self._lanes[task.lane] = self._opened(task, frames)
                lane = self._lanes[task.lane]
                # The first step goes out alone, so that training starts at once.
                soon = time.monotonic() + _PART_SECONDS * (task.start > 1)
                lane.task, lane.due_at = task, soon if task.is_urgent else math.inf
            case messages.Waiting(number) if number in self._lanes:
                self._lanes[number].due_at = min(self._lanes[number].due_at, time.monotonic())
            case messages.CloseLane(number) if number in self._lanes:
                self._drop(self._lanes.pop(number), frees_slot=True)
            case messages.ClientLeft(arena):
                self._arenas.forget(arena)
            case messages.Leaving():  # the coordinator is another, which knows none of the lanes
                while self._lanes:
                    self._drop(self._lanes.popitem()[1], frees_slot=False)
                self._arenas = ClientArenas()

    def _drop(self, lane: _ServedLane, frees_slot: bool) -> None:
        if lane.task and frees_slot:
            self._session.send(messages.Result(lane.task.number, lane.task.start, 0, 0, 0.0))
        lane.task = None

    def _opened(self, task: messages.Task, frames: list[Frame]) -> _ServedLane:
        spec, opening = TaskSpec.from_bytes(task.spec), Opening(*self._session.codec.decode(frames))
        plan, start = self._job.plan_for(spec.settings), changed(EpochPosition(), opening.position)
        if self._window.most_bytes:
            wanted = 2 * messages.SEQUENCER_PARTS * _whole_part_bytes(plan)
            self._window.most_bytes = max(self._window.most_bytes, wanted)
        return _ServedLane(plan, spec, opening, WindowReader.at(plan, spec.epoch, start), start)

    def _open_steps(self, plan: Plan, epoch: int, position: EpochPosition) -> WholeSteps:
        lanes = LaneOptions(group=next(self._groups))
        return WholeSteps(plan, self._job.runtime, self._session, epoch, position, lanes)

    def _fill(self, lane: _ServedLane) -> bool:
        """Gather the lane's steps. Returns False if nothing more can be done for it now."""
        if not (task := lane.task):
            return False
        lane.is_busy = True
        try:
            if not task.start:
                self._window.prepare(lane.reader)
            ending = self._gather(lane) if task.start else None
            if isinstance(ending, Pending) and not (lane.steps and time.monotonic() >= lane.due_at):
                return ending is _NEXT_TURN
            if lane.task and not self._session.has_reconnected:
                self._answer(lane, task, ending if isinstance(ending, Ending) else None)
        except Exception as error:
            self._session.report_failure(error)
        finally:
            lane.is_busy = False
        lane.task, lane.steps, lane.size = None, [], 0
        return True

    def _gather(self, lane: _ServedLane) -> Ending | Pending | None:
        """Returns None once the part is full."""
        most_bytes = _whole_part_bytes(lane.plan)
        most_steps, turn_ends = lane.opening.most_steps or ENDLESS, time.monotonic() + _PART_SECONDS
        while lane.size < most_bytes and len(lane.steps) < most_steps:
            if isinstance(found := self._window.next(lane.reader), Pending):
                return found
            step, size = found
            if isinstance(step, Ending):
                return step
            lane.steps.append(step)
            lane.size += size
            is_late = time.monotonic() >= min(lane.due_at, turn_ends)
            if is_late and not self._window.has_step(lane.reader):
                return _NEXT_TURN
        return None

    def _answer(self, lane: _ServedLane, task: messages.Task, ending: Ending | None) -> None:
        resources = TaskResources(writer=self._arenas.writer(task.arena, task.slot))
        began, positions = time.perf_counter(), []
        for step in lane.steps:
            positions.append(change(lane.sent, step.position))
            lane.sent = step.position
        meter, producer = self._session.meter, lane.reader.producer
        tasks = [entry for entry in meter.timeline or () if isinstance(entry, Timing)]
        meter.timeline = []
        part = SequencedPart(
            steps=self._contents(lane, task, resources),
            positions=positions,
            left_out=[step.left_out for step in lane.steps],
            ending=ending,
            is_nearly_done=bool(ending or (lane.steps and producer and producer.is_nearly_done)),
            timings=[each.to_bytes() for each in tasks] if lane.opening.is_traced else [],
        )
        encoding_began = time.perf_counter()
        frames = self._session.codec.encode(tuple(part), resources.writer)
        check_sizes(frames)
        resources.charge(ENCODING, encoding_began)
        timing = self._timing(lane, resources, tasks, time.perf_counter() - began)
        position = ENDLESS if ending else task.stop
        slot_bytes = resources.writer.size if resources.writer else 0
        result = messages.Result(task.number, position, 0, slot_bytes, 0.0, timing.to_bytes())
        self._session.send(result, frames)

    def _contents(
        self, lane: _ServedLane, task: messages.Task, resources: TaskResources
    ) -> list[tuple[object, ...]]:
        plan, epoch = lane.plan, lane.plan.epoch(lane.spec.epoch)
        inputs = [step.input_for(plan, epoch) for step in lane.steps]
        if not plan.only_collates:
            return list(map(tuple, inputs))
        steps: list[tuple[object, ...]] = []
        while len(steps) < len(inputs):
            rest = task._replace(start=len(steps), stop=len(inputs))
            made = self._job.steps(plan, rest, lane.spec._replace(base=0), inputs, resources)
            steps += map(tuple, made.outputs)
        return steps

    def _timing(
        self, lane: _ServedLane, resources: TaskResources, tasks: list[Timing], seconds: float
    ) -> Timing:
        """All the work since the last part, whichever lane that was for."""
        before, self._cpu_reported = self._cpu_reported, time.thread_time()
        own = max(self._cpu_reported - before, seconds)
        operations = Counter[int]()
        for each in [resources.seconds, *(task.operations for task in tasks)]:
            operations.update(each)
        of_workers = sum(task.seconds for task in tasks)
        totals = {**operations, SEQUENCING: own - sum(resources.seconds.values())}
        self._warnings += self._relayed.collect()
        warnings, lane.warned = self._warnings[lane.warned :], len(self._warnings)
        return Timing(self._label, time.time() - own, own, totals, warnings, of_workers)
