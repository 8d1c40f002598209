"""One epoch's steps, asked for ahead and handed out in order."""

from abc import ABC, abstractmethod
from collections import deque

import numpy as np

from feedline.columns.values import weigh
from feedline.graph.contexts import Runtime
from feedline.graph.failure import Failure
from feedline.graph.reader import Pending
from feedline.plan.indexed import indexed_ranges
from feedline.plan.plan import Plan
from feedline.plan.shard_steps import require_equal_steps
from feedline.plan.step_ranges import EpochPosition, Ranges, StepRange
from feedline.plan.tasks import LEFT_OUT, StackedSteps, Step, StepInput
from feedline.stream.lane import Executor, Lane, LaneOptions, ReadAhead
from feedline.stream.local import LocalExecutor
from feedline.stream.rank_steps import OwnSteps, RankStep, RankSteps, SequencedSteps, stream_number
from feedline.stream.whole_steps import Ending, WholeSteps

# While the trainer waits for one slow batch, other workers may finish this many rounds of tasks.
_LAST_ROUNDS = 4


class Epoch(ABC):
    """Gives one epoch's steps in order, each with the position that a checkpoint would save."""

    def __init__(self, number: int, position: EpochPosition) -> None:
        self.number = number
        self._position = position
        self._ending = Ending()
        # Its steps before the last stage, while the next of them is also the next to hand out.
        self.unread: RankSteps | None = None
        self._error: Exception | None = None

    @property
    @abstractmethod
    def is_nearly_done(self) -> bool:
        """Whether the workers are about to run out of work."""

    def next(self) -> tuple[Step, EpochPosition] | None:
        """The next step and the position after it."""
        if self._error:
            raise self._error
        return self._next()

    def peek(self) -> Step | None:
        """The next step if it has arrived. It stays the next, and `next` raises any error."""
        try:
            return self._peek()
        except Exception as error:
            self._error, self.unread = error, None
            return None

    @abstractmethod
    def _next(self) -> tuple[Step, EpochPosition] | None: ...

    @abstractmethod
    def _peek(self) -> Step | None: ...

    @abstractmethod
    def close(self) -> None: ...

    def skip_step(self) -> RankStep | Ending:
        """Pass over a step without the last stage. An ending is left for `next` to find too."""
        assert self.unread
        while isinstance(found := self.unread.poll(), Pending):
            found.wait(None)
        return found

    def _handed_out(self, step: Step, known: RankStep) -> tuple[Step, EpochPosition]:
        self._position = known.position
        if known.left_out:
            step = step._replace(tolerated=known.left_out + step.tolerated)
        return step, self._position

    def _after_last_step(self) -> tuple[Step, EpochPosition] | None:
        (left_out, error), no_rows = self._ending, np.empty(0, np.int64)
        self._ending = Ending(error=error)
        if left_out:
            return Step(LEFT_OUT, no_rows, 0, left_out), self._position
        if isinstance(error, Failure):
            return Step(error, no_rows, 0, ()), self._position
        if error:
            raise error
        return None


class _LaneEpoch(Epoch):
    """Keeps the lane of the last stage supplied with requests, and takes the steps from it."""

    def __init__(self, number: int, position: EpochPosition, lane: Lane) -> None:
        super().__init__(number, position)
        self._lane = lane
        self._ready: deque[Step] = deque()

    def _next(self) -> tuple[Step, EpochPosition] | None:
        while not self._ready:
            pending = self._ask()
            if pending and not self._lane.has_part:
                # On any news the lane is topped up again, so that no worker stands idle meanwhile.
                (self._lane.wait if self._lane.outstanding else pending.wait)(None)
            elif self._lane.outstanding:
                self._receive()
            else:
                return self._after_last_step()
        return self._with_position(self._ready.popleft())

    def _peek(self) -> Step | None:
        if not self._ready:
            self._ask()
            if self._lane.poll():
                self._receive()
        return self._ready[0] if self._ready else None

    def _receive(self) -> None:
        steps = self._lane.receive()
        self._ready += steps.unstacked() if isinstance(steps, StackedSteps) else steps

    def close(self) -> None:
        self._lane.close()
        self._ready.clear()

    @abstractmethod
    def _ask(self) -> Pending | None:
        """Keep the lane supplied. Returns what its next request waits for, if it must."""

    @abstractmethod
    def _with_position(self, step: Step) -> tuple[Step, EpochPosition]: ...


class _IndexedEpoch(_LaneEpoch):
    """With random access, a request names a range of steps, and workers read their samples."""

    def __init__(self, plan: Plan, number: int, position: EpochPosition, lane: Lane) -> None:
        super().__init__(number, position, lane)
        self._plan = plan
        require_equal_steps(plan, number)
        self._unasked: Ranges | None = indexed_ranges(plan, number, position)
        self._asked: deque[StepRange] = deque()
        self._done_in_range = 0
        self._ask()

    @property
    def is_nearly_done(self) -> bool:
        return self._unasked is None and self._lane.outstanding <= _LAST_ROUNDS * self._lane.lead

    def _ask(self) -> None:
        # One range more than is wanted, so that the end is known before the workers get there.
        while self._unasked and (self._lane.wants_more or len(self._asked) < 2):
            if isinstance(found := next(self._unasked, None), StepRange):
                self._asked.append(found)
                plan, given = self._plan, found.samples or found
                if found.samples and found.samples.shard is not None:
                    plan = plan.for_shard(found.samples.shard)
                spec = plan.task_spec(self.number, given.pass_key, given.first)
                self._lane.ask(spec, found.steps)
            else:
                self._unasked = None

    def _with_position(self, step: Step) -> tuple[Step, EpochPosition]:
        self._done_in_range += 1
        self._position = self._asked[0].position_after(self._done_in_range)
        if self._done_in_range == self._asked[0].steps:
            self._asked.popleft()
            self._done_in_range = 0
        return step, self._position


class _StreamedEpoch(_LaneEpoch):
    """A request brings what each of its steps is made from, such as this rank's share."""

    def __init__(
        self,
        plan: Plan,
        number: int,
        position: EpochPosition,
        lane: Lane,
        executor: Executor,
        steps: RankSteps,
    ) -> None:
        super().__init__(number, position, lane)
        self._spec = plan.task_spec(number, 0)
        self._executor = executor
        self.unread = self._steps = steps
        self._asked: deque[RankStep] = deque()
        self._read_ahead = ReadAhead(lane, self._next_input, _weigh_input, self._send)

    @property
    def is_nearly_done(self) -> bool:
        return self._steps.is_nearly_done

    def close(self) -> None:
        super().close()
        self._steps.close()
        self._read_ahead.close()
        self._asked.clear()

    def _ask(self) -> Pending | None:
        self.unread = None
        self._executor.collect()
        pending = self._read_ahead.top_up()
        if self._read_ahead.error:
            self._ending = Ending(error=self._read_ahead.error)
        return pending

    def _next_input(self) -> StepInput | Pending | None:
        if isinstance(found := self._steps.poll(), RankStep):
            self._asked.append(found._replace(content=None))
            return StepInput._make(found.content)
        if isinstance(found, Pending):
            return found
        self._ending = found
        return None

    def _send(self, inputs: list[StepInput], is_heavy: bool) -> None:
        self._lane.ask(self._spec, len(inputs), list(map(tuple, inputs)), is_heavy)

    def _with_position(self, step: Step) -> tuple[Step, EpochPosition]:
        return self._handed_out(step, self._asked.popleft())


def _weigh_input(given: StepInput) -> int:
    return weigh(given.rows)


class _SequencedEpoch(Epoch):
    """If only built-in collation follows the split, the sequencer does that too."""

    def __init__(self, number: int, position: EpochPosition, steps: SequencedSteps) -> None:
        super().__init__(number, position)
        self.unread = self._steps = steps
        self._has_ended = False

    @property
    def is_nearly_done(self) -> bool:
        return self._steps.is_nearly_done

    def _peek(self) -> Step | None:
        found = self._steps.peek()
        return found and Step._make(found.content)

    def _next(self) -> tuple[Step, EpochPosition] | None:
        while not self._has_ended:
            if isinstance(found := self._steps.poll(), RankStep):
                return self._handed_out(Step._make(found.content), found)
            if isinstance(found, Pending):
                found.wait(None)
            else:
                self._ending, self._has_ended = found, True
        return self._after_last_step()

    def close(self) -> None:
        self._steps.close()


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
    )
    if plan.stream is None and not plan.shards:
        return _IndexedEpoch(plan, number, position, executor.open_lane(plan.last_stage, options))
    steps: RankSteps
    if executor.has_sequencer:
        steps = SequencedSteps(plan, executor, number, position)
        if plan.only_collates:
            return _SequencedEpoch(number, position, steps)
    else:
        lanes = LaneOptions(options.priority + 1)
        steps = OwnSteps(plan, number, WholeSteps(plan, runtime, executor, number, position, lanes))
    last = LocalExecutor(plan, runtime, executor.meter) if plan.only_collates else executor
    lane = last.open_lane(plan.last_stage, options)
    return _StreamedEpoch(plan, number, position, lane, executor, steps)
