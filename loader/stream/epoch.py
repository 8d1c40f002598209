"""The driver: one epoch's steps, asked for ahead and handed out in order.

A step source says what each step is made of, and knows the position after it. The finisher is a
lane of the last stage, which makes the steps. The plan says where each of them runs:

| Pipe | Step source | Finisher |
|---|---|---|
| With random access | Arithmetic, in the trainer | Workers |
| Streamed, or with fixed shards | Streamed, in the trainer or the sequencer | Workers |
| Streamed, if it `only_collates` | The same | The process that follows the stream |

A pipe that is read without a loader gives epoch 0 under seed 0, on one rank.
"""

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.columns.values import weigh
from feedline.graph.calls import redo_as_needed
from feedline.graph.contexts import EpochContext, Runtime, Settings, TaskContext, plain_epoch
from feedline.graph.failure import Failure
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.graph.reader import Pending
from feedline.plan import step_ranges
from feedline.plan.overlapping import fewest_positions
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition, Ranges, StepRange
from feedline.plan.tasks import LEFT_OUT, Step, StepInput, each_step
from feedline.stream.lane import Executor, Lane, LaneOptions, Meter, ReadAhead, opened
from feedline.stream.local import LocalExecutor
from feedline.stream.rank_steps import RankStep, SequencedSteps, stream_number
from feedline.stream.split import Ending, WholeStep, WholeSteps
from feedline.workers.job import TaskResources

# While the trainer waits for one slow batch, other workers may finish this many rounds of tasks.
_LAST_ROUNDS = 4


class Epoch(ABC):
    """Gives one epoch's steps in order, each with the position that a checkpoint would save."""

    def __init__(self, number: int, position: EpochPosition, finisher: Lane) -> None:
        self.number = number
        self.has_failed = False
        self._may_skip = False
        self._position = position
        self._finisher = finisher
        self._ready: deque[Step] = deque()
        # What follows the last step. It is known once nothing is left to ask for.
        self._ending = Ending()
        # What `peek` met, for `next` to raise.
        self._error: Exception | None = None
        self._has_listed_last_failures = False

    @property
    @abstractmethod
    def is_nearly_done(self) -> bool:
        """Whether the workers are about to run out of work."""

    @property
    def can_skip(self) -> bool:
        """Whether `skip_step` would pass over the step that `next` would give."""
        return self._may_skip and not self.has_failed

    @abstractmethod
    def _ask(self) -> Pending | None:
        """Keep the finisher supplied, or add a step that is finished already to those ready.

        Returns what the next step waits for, if it must wait.
        """

    @abstractmethod
    def _hand_out(self, step: Step) -> tuple[Step, EpochPosition]:
        """The earliest step that was asked for, and the position after it."""

    def next(self) -> tuple[Step, EpochPosition] | None:
        if self._error:
            raise self._error
        ready, lane = self._ready, self._finisher
        while not ready:
            pending = self._ask()
            if pending and not lane.has_part:
                # On any news the lane is topped up again, so that no worker stands idle meanwhile.
                (lane.wait if lane.outstanding else pending.wait)(None)
            elif lane.outstanding:
                self._receive()
            elif not ready:
                return self._after_last_step()
        step, self._position = self._hand_out(ready.popleft())
        return step, self._position

    def peek(self) -> Step | None:
        """The next step if it has arrived. It stays the next, and `next` raises any error."""
        try:
            if not self._ready:
                self._ask()
                if self._finisher.poll():
                    self._receive()
        except Exception as error:
            self._error, self.has_failed = error, True
        return self._ready[0] if self._ready else None

    def skip_step(self) -> RankStep | Ending:
        """Pass over a step without the last stage. An ending is left for `next` to find too."""
        raise NotImplementedError("with random access, steps are skipped by arithmetic")

    def close(self) -> None:
        self._finisher.close()
        self._ready.clear()

    def _receive(self) -> None:
        self._ready += each_step(self._finisher.receive())

    def _after_last_step(self) -> tuple[Step, EpochPosition] | None:
        (left_out, error), no_rows = self._ending, np.empty(0, np.int64)
        if left_out and not self._has_listed_last_failures:
            self._has_listed_last_failures = True
            return Step(LEFT_OUT, no_rows, 0, left_out), self._position
        if isinstance(error, Failure):
            return Step(error, no_rows, 0, ()), self._position
        if error:
            raise error
        return None


class _IndexedEpoch(Epoch):
    """With random access, a request names a range of steps, and workers read their samples."""

    def __init__(self, plan: Plan, number: int, position: EpochPosition, finisher: Lane) -> None:
        super().__init__(number, position, finisher)
        step_ranges.require_equal_steps(plan, number)
        self._plan = plan
        self._unasked: Ranges | None = step_ranges.indexed_ranges(plan, number, position)
        self._asked: deque[StepRange] = deque()
        self._done_in_range = 0
        self._ask()

    @property
    def is_nearly_done(self) -> bool:
        lane = self._finisher
        return self._unasked is None and lane.outstanding <= _LAST_ROUNDS * lane.lead

    def _ask(self) -> None:
        # One range more than is wanted, so that the end is known before the workers get there.
        while self._unasked and (self._finisher.wants_more or len(self._asked) < 2):
            if isinstance(found := next(self._unasked, None), StepRange):
                self._asked.append(found)
                plan, start = self._plan, found.samples or found
                if found.samples and found.samples.shard is not None:
                    plan = plan.for_shard(found.samples.shard)
                spec = plan.task_spec(self.number, start.pass_key, start.first)
                self._finisher.ask(spec, found.steps)
            else:
                self._unasked = None

    def _hand_out(self, step: Step) -> tuple[Step, EpochPosition]:
        self._done_in_range += 1
        position = self._asked[0].position_after(self._done_in_range)
        if self._done_in_range == self._asked[0].steps:
            self._asked.popleft()
            self._done_in_range = 0
        return step, position


class _StreamedEpoch(Epoch):
    """A request brings what each of its steps is made of, such as this rank's share."""

    def __init__(
        self,
        plan: Plan,
        number: int,
        position: EpochPosition,
        finisher: Lane,
        steps: WholeSteps | SequencedSteps,
        executor: Executor,
    ) -> None:
        super().__init__(number, position, finisher)
        self._plan, self._context = plan, plan.epoch(number)
        self._spec = plan.task_spec(number, 0)
        self._steps = steps
        self._executor = executor
        self._come_finished = executor.has_sequencer and plan.only_collates
        self._asked: deque[RankStep] = deque()
        self._read_ahead = ReadAhead(
            finisher, self._next_input, lambda given: weigh(given.rows), self._send
        )
        # Until the finisher is first supplied, which takes steps from the stream ahead.
        self._may_skip = True

    @property
    def is_nearly_done(self) -> bool:
        return self._steps.is_nearly_done

    def skip_step(self) -> RankStep | Ending:
        self._ready.clear()
        if self._asked:  # it has been peeked at
            return self._asked.popleft()
        while isinstance(found := self._poll_stream(), Pending):
            found.wait(None)
        return found

    def close(self) -> None:
        super().close()
        self._steps.close()
        self._read_ahead.close()
        self._asked.clear()

    def _ask(self) -> Pending | None:
        if not self._come_finished:
            self._may_skip = False
            self._executor.collect()
            pending = self._read_ahead.top_up()
            if self._read_ahead.error:
                self._ending = Ending(error=self._read_ahead.error)
            return pending
        if not isinstance(found := self._poll(), RankStep):
            return found
        assert found.finished
        self._ready.append(found.finished)
        return None

    def _hand_out(self, step: Step) -> tuple[Step, EpochPosition]:
        position, left_out, _, _ = self._asked.popleft()
        return step._replace(tolerated=left_out + step.tolerated) if left_out else step, position

    def _poll_stream(self) -> RankStep | Pending | Ending:
        """Without a sequencer, this rank's share is still to be cut from the step."""
        if isinstance(step := self._steps.poll(), WholeStep):
            return RankStep(step.position, step.left_out, step.input_for(self._plan, self._context))
        return step

    def _poll(self) -> RankStep | Pending | None:
        if isinstance(found := self._poll_stream(), Ending):
            self._ending = found
            return None
        if isinstance(found, RankStep):
            # Without its input, which may be large.
            self._asked.append(RankStep(found.position, found.left_out) if found.input else found)
        return found

    def _next_input(self) -> StepInput | Pending | None:
        return found.input if isinstance(found := self._poll(), RankStep) else found

    def _send(self, inputs: list[StepInput], is_heavy: bool) -> None:
        self._finisher.ask(self._spec, len(inputs), list(map(tuple, inputs)), is_heavy)


def open_epoch(
    plan: Plan,
    runtime: Runtime,
    executor: Executor,
    number: int,
    position: EpochPosition,
    urgency: int = 0,
    steps_done: int = 0,
) -> Epoch:
    """Go on from `position` in epoch `number`. Epochs with a lower `urgency` are served first."""
    options = LaneOptions(
        priority=urgency * (len(plan.stages) + 1),
        prefetch=plan.settings.prefetch,
        sources=1 if plan.stream else sum(not node.inputs for node in plan.graph.nodes),
        stream=stream_number(plan),
        epoch=number,
        first_step=steps_done,
        fewest=fewest_positions(plan.concurrent),
    )
    last_stage = LocalExecutor(plan, runtime, executor.meter) if plan.only_collates else executor
    finisher = opened(last_stage, plan.last_stage, options)
    if plan.stream is None and not plan.shards:
        return _IndexedEpoch(plan, number, position, finisher)
    steps: WholeSteps | SequencedSteps
    if executor.has_sequencer:
        steps = SequencedSteps(plan, executor, number, position)
    else:
        lanes = LaneOptions(options.priority + 1)
        steps = WholeSteps(plan, runtime, executor, number, position, lanes)
    return _StreamedEpoch(plan, number, position, finisher, steps, executor)


def elements(node: Node) -> Iterator[Any]:
    plan = Plan.of(Graph(node), Settings())
    runtime = Runtime(plan.graph)
    runtime.open_stores()
    runtime.guards.back_up()
    executor = LocalExecutor(plan, runtime, Meter())
    with contextlib.closing(open_epoch(plan, runtime, executor, 0, EpochPosition())) as epoch:
        while step_and_position := epoch.next():
            yield _checked(step_and_position[0].value, plan.graph)


def element(node: Node, index: int, epoch: EpochContext | None = None) -> Any:
    """`epoch` is the node's `plain_epoch`, if the caller has one."""
    epoch = epoch or plain_epoch(node)
    context = TaskContext(epoch, Runtime(epoch.graph), TaskResources())
    may_draw = any(each.user_code for each in epoch.graph.nodes)
    with context.runtime.rngs.preserved() if may_draw else contextlib.nullcontext():
        rows = redo_as_needed(lambda: node.read(context, np.array([index]), 0))
    return _checked(rows.values[0], epoch.graph)


def _checked(value: Any, graph: Graph) -> Any:
    if isinstance(value, Failure):
        raise value.error(graph.codes)
    return value
