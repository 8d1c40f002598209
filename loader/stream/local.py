"""Doing tasks in the calling process, when their outputs are wanted."""

import time
from collections import deque
from contextlib import nullcontext
from itertools import count
from typing import Any

from feedline.graph.contexts import Runtime
from feedline.plan.job import PipeJob
from feedline.plan.plan import Plan
from feedline.plan.tasks import Outcome
from feedline.protocol.messages import ELEMENT_PART_BYTES, NO_SLOT, Task
from feedline.protocol.timing import Timing
from feedline.stream.lane import Lane, LaneOptions, Meter
from feedline.workers.job import TaskResources

# Single elements are made a few at a time, since a task costs more than most of them do.
_LARGEST_TASK, _LARGEST_LIGHT_TASK = 64, 256


class LocalExecutor:
    """The executor of `workers=0`. It runs the tasks that workers would."""

    has_sequencer = False

    def __init__(self, plan: Plan, runtime: Runtime, meter: Meter) -> None:
        self.meter = meter
        self._plan = plan
        self._runtime = runtime
        self._job = PipeJob(plan.graph, plan.settings.timeout, runtime)
        self._numbers = count()

    def open_lane(self, stage: int, options: LaneOptions) -> Lane:
        plan, has_elements = self._plan, options.has_elements
        largest_task = _LARGEST_TASK if has_elements or not plan.batch else 1
        may_draw = plan.has_user_code and (has_elements or not plan.only_collates)
        guard = self._runtime.rngs.preserved if may_draw else nullcontext
        return _LocalLane(self._job, self.meter, next(self._numbers), stage, largest_task, guard)

    def open_light_lane(self, stage: int) -> Lane:
        """For a stage that `is_light`. A task is done as soon as its outputs are wanted."""
        number = next(self._numbers)
        return _EagerLane(self._job, self.meter, number, stage, _LARGEST_LIGHT_TASK, nullcontext)

    def collect(self) -> None:
        pass

    def close(self) -> None:
        pass


class _LocalLane(Lane):
    """A lane whose tasks are done in this process, at the moment that they are waited for."""

    def __init__(
        self, job: PipeJob, meter: Meter, number: int, stage: int, largest_task: int, guard: Any
    ) -> None:
        super().__init__()
        self._meter = meter
        self._job = job
        self._number = number
        self._stage = stage
        self._largest_task = largest_task
        self._guard = guard
        self._requests: deque[tuple[int, bytes, Any]] = deque()
        self._outcome: Outcome | None = None

    def _request(self, start: int, spec: bytes, inputs: Any) -> None:
        self._requests.append((self.asked, spec, inputs))

    @property
    def has_part(self) -> bool:
        return self._outcome is not None

    def wait(self, deadline: float | None = None) -> None:
        if self._outcome:
            return
        end, spec, inputs = self._requests[0]
        stop = min(self.position + self.task_size, end)
        task = Task(
            self._number,
            self._stage,
            self.position,
            stop,
            self.skip,
            spec,
            "",
            NO_SLOT,
            (),
            part_bytes=ELEMENT_PART_BYTES,
        )
        resources, began = TaskResources(), time.perf_counter()
        with self._guard():
            self._outcome = self._job.execute(task, inputs, resources)
        seconds = time.perf_counter() - began
        self._meter.add_task(Timing("trainer", time.time() - seconds, seconds, resources.seconds))
        self._meter.blocked += seconds

    def receive(self, timeout: float | None = None) -> Any:
        self.wait()
        assert self._outcome
        (outputs, self.position, self.skip), self._outcome = self._outcome, None
        if self.position == self._requests[0][0]:
            self._requests.popleft()
        self.task_size = min(2 * self.task_size, self._largest_task)
        return outputs

    def close(self) -> None:
        self._job.forget(self._number)


class _EagerLane(_LocalLane):
    """A lane that is never waited for."""

    @property
    def has_part(self) -> bool:
        return bool(self.outstanding)
