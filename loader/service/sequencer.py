"""The sequencer: a process of the job that follows a streamed pipe, and hands ranks their shares.

To the coordinator it is both a client, whose lanes the workers serve, and the worker of the
loaders' lanes of steps. This file has its socket, clock and slots. `stream/sequencer.py` decides.
"""

import gc
import socket
import time
import traceback
from collections import Counter, deque
from itertools import count
from typing import Any

from feedline.graph.node import ENDLESS
from feedline.plan.job import PipeJob
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition
from feedline.plan.tasks import StepInput, TaskSpec
from feedline.protocol import messages
from feedline.protocol.addresses import Endpoint
from feedline.protocol.codec import Codec
from feedline.protocol.errors import ProtocolError
from feedline.protocol.messages import Frame
from feedline.protocol.slots import ClientArenas
from feedline.protocol.sockets import check_sizes
from feedline.protocol.timing import ENCODING, SEQUENCING, Timing
from feedline.service import Service
from feedline.service.session import Session
from feedline.stream.lane import LaneOptions
from feedline.stream.rank_steps import Opening, SequencedPart
from feedline.stream.sequencer import Reply, Sequencer, ServedLane
from feedline.stream.split import WholeSteps
from feedline.workers.job import TaskResources
from feedline.workers.worker import RelayedWarnings

# The latest steps that a shared job keeps for ranks that are behind.
WINDOW_BYTES = 256 << 20
_IDLE_SECONDS = 0.25
# Buffers hold many small tuples, which the collector would otherwise visit again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_FOR_INBOX = messages.Task, messages.Waiting, messages.CloseLane, messages.ClientLeft


class SequencedPipeJob(PipeJob):
    """A pipe's job that has a sequencer, which serves one loader."""

    has_sequencer, window_bytes = True, 0

    def run_sequencer(self, endpoint: Endpoint, ready: messages.WorkerReady, codec: Codec) -> None:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        process = SequencerProcess(self, endpoint, ready, codec)
        while True:
            process.serve()


class SharedSequencedJob(SequencedPipeJob):
    """One whose sequencer serves any number of loaders."""

    window_bytes = WINDOW_BYTES


class _SequencerSession(Session):
    """The connection to the coordinator, which brings both the workers' parts and tasks."""

    def __init__(self, endpoint: Endpoint, ready: messages.WorkerReady, codec: Codec) -> None:
        self.inbox: deque[tuple[messages.Message, list[Frame]]] = deque()
        # Set by every message, and by a new connection.
        self.has_news = False
        self._ready = ready
        super().__init__(messages.OpenJob(ready.job), codec, Service(endpoint))

    def wait(self, awaited: messages.Request, deadline: float | None = None) -> None:
        """It only tells the coordinator which lane is needed first."""
        assert deadline is not None, "nothing blocks in a sequencer"
        self._announce(awaited)

    def receive_for(self, seconds: float) -> None:
        with self._noting_faults():
            if self._is_torn:
                self._reconnect()
            elif received := self.link.receive(seconds):
                self._take_in(received)
        self.collect(at_once=True)

    def report_failure(self, error: Exception) -> None:
        trace = "".join(traceback.format_exception(error))
        reason = f"The sequencer on {socket.gethostname()} failed:\n{trace}"
        reason = str(error) if isinstance(error, ProtocolError) else reason
        self.send(messages.JobFailed(self._ready.job, reason))

    def _introduce(self) -> None:
        # Whatever an earlier coordinator asked for is void.
        self.inbox, self.has_news = deque([(messages.Leaving(), [])]), True
        self.send(self._ready._replace(at=time.monotonic_ns(), arena=self.slots.locator))

    def _take_in(self, received: tuple[messages.Message, list[Frame]] | None) -> None:
        self.has_news = True
        if received and isinstance(received[0], _FOR_INBOX):
            self.inbox.append(received)
        else:
            super()._take_in(received)


class SequencerProcess:
    """Passes the coordinator's messages and the time to a `Sequencer`, and sends its replies."""

    def __init__(
        self, job: SequencedPipeJob, endpoint: Endpoint, ready: messages.WorkerReady, codec: Codec
    ) -> None:
        self._job = job
        self._label = f"sequencer {ready.pid} on {ready.host}"
        self._core = Sequencer(job.window_bytes, self._open_steps)
        self._arenas = ClientArenas()
        self._groups = count()
        self._relayed, self._warnings = RelayedWarnings(), list[str]()
        self._cpu_reported = time.thread_time()
        self._session = _SequencerSession(endpoint, ready, codec)
        self._session.meter.timeline = []

    def serve(self) -> None:
        """One round. If that could do nothing, wait for a message."""
        session, core = self._session, self._core
        session.has_news = False
        while session.inbox:
            self._obey(*session.inbox.popleft())
        core.begin_round()
        while core.turns:
            try:
                if reply := core.advance(time.monotonic()):
                    self._send(reply)
            except Exception as error:
                session.report_failure(error)
        for pending in core.end_round():
            pending.wait(0)
        if session.has_news or not core.is_stalled:
            session.collect(at_once=True)
        else:
            session.receive_for(max(min(core.due_at - time.monotonic(), _IDLE_SECONDS), 0.001))

    def _obey(self, message: messages.Message, frames: list[Frame]) -> None:
        core = self._core
        match message:
            case messages.Task():
                if not message.start:
                    spec = TaskSpec.from_bytes(message.spec)
                    opening = Opening(*self._session.codec.decode(frames))
                    core.open_lane(message.lane, self._job.plan_for(spec.settings), spec, opening)
                core.add_task(message, time.monotonic())
            case messages.Waiting(number):
                core.hurry(number, time.monotonic())
            case messages.CloseLane(number):
                if task := core.close_lane(number):  # an empty result frees its slot
                    self._session.send(messages.Result(task.number, task.start, 0, 0, 0.0))
            case messages.ClientLeft(arena):
                self._arenas.forget(arena)
            case messages.Leaving():  # the coordinator is another, which knows none of the lanes
                core.lanes.clear()
                self._arenas = ClientArenas()

    def _open_steps(self, plan: Plan, epoch: int, position: EpochPosition) -> WholeSteps:
        lanes = LaneOptions(group=next(self._groups))
        return WholeSteps(plan, self._job.runtime, self._session, epoch, position, lanes)

    def _send(self, reply: Reply) -> None:
        lane, task, meter, began = reply.lane, reply.task, self._session.meter, time.perf_counter()
        resources = TaskResources(writer=self._arenas.writer(task.arena, task.slot))
        tasks = [entry for entry in meter.timeline or () if isinstance(entry, Timing)]
        meter.timeline = []
        plan, epoch = lane.plan, lane.plan.epoch(lane.spec.epoch)
        inputs = [step.input_for(plan, epoch) for step in reply.steps]
        part = SequencedPart(
            inputs=[] if plan.only_collates else list(map(tuple, inputs)),
            finished=self._finished(reply, inputs, resources) if plan.only_collates else [],
            positions=reply.positions,
            left_out=[step.left_out for step in reply.steps],
            ending=reply.ending,
            is_nearly_done=reply.is_nearly_done,
            timings=[each.to_bytes() for each in tasks] if lane.opening.is_traced else [],
        )
        encoding_began = time.perf_counter()
        frames = self._session.codec.encode(tuple(part), resources.writer, not plan.only_collates)
        check_sizes(frames)
        resources.charge(ENCODING, encoding_began)
        timing = self._timing(lane, resources, tasks, time.perf_counter() - began)
        position = ENDLESS if reply.ending else task.stop
        slot_bytes = resources.writer.size if resources.writer else 0
        result = messages.Result(task.number, position, 0, slot_bytes, 0.0, timing.to_bytes())
        pieces = resources.writer.pieces() if resources.writer else []
        self._session.send(result._replace(pieces=len(pieces)), frames + pieces)

    def _finished(
        self, reply: Reply, inputs: list[StepInput], resources: TaskResources
    ) -> list[Any]:
        plan, spec = reply.lane.plan, reply.lane.spec._replace(base=0)
        outputs, done = [], 0
        while done < len(inputs):
            rest = reply.task._replace(start=done, stop=len(inputs))
            steps, done, _ = self._job.steps(plan, rest, spec, inputs, resources)
            outputs.append(steps)
        return outputs

    def _timing(
        self, lane: ServedLane, resources: TaskResources, tasks: list[Timing], seconds: float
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
