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
from feedline.protocol.task_sizes import overlapping_size
from feedline.protocol.timing import Timing
from feedline.stream.lane import Lane, LaneOptions, Meter
from feedline.workers.job import TaskResources

# Single elements are made several at a time, since a task costs more than most of them do. Tasks
# grow to the usual size whatever they cost, and beyond it only while they stay this short.
_USUAL_TASK, _LARGEST_TASK, _TASK_SECONDS = 64, 4096, 0.02
# Such a task is also a small part of those before it, since a reader may stop at any time.
_PARTS_OF_WORK = 16
_LIGHT_TASK = 256


class LocalExecutor:
    """The executor of `workers=0`. It runs the tasks that workers would."""

    has_sequencer = False

    def __init__(self, plan: Plan, runtime: Runtime, meter: Meter) -> None:
        self.meter = meter
        self.plan = plan
        self.job = PipeJob(plan.graph, plan.settings.timeout, runtime)
        self.lane_numbers = count()

    def open_lane(self, stage: int, options: LaneOptions) -> Lane:
        return _LocalLane(self, stage, options)

    def collect(self) -> None:
        pass

    def close(self) -> None:
        pass


class _LocalLane(Lane):
    """A lane whose tasks are done in this process, at the moment that they are waited for."""

    def __init__(self, executor: LocalExecutor, stage: int, options: LaneOptions) -> None:
        super().__init__()
        self._fewest, has_elements = options.fewest, options.has_elements
        plan, self._job, self._meter = executor.plan, executor.job, executor.meter
        self._number = next(executor.lane_numbers)
        self._stage = stage
        # A light stage is never waited for: a task is done as soon as its outputs are wanted.
        before_split = plan.stages.get(plan.graph.nodes[stage]) if has_elements else None
        self._is_light = bool(before_split and before_split.is_light)
        self._makes_elements = has_elements or not plan.batch
        may_draw = plan.has_user_code and (has_elements or not plan.only_collates)
        may_draw = may_draw and not self._is_light
        self._guard = self._job.runtime.rngs.preserved if may_draw else nullcontext
        self._requests: deque[tuple[int, bytes, Any]] = deque()
        self._outcome: Outcome | None = None

    def _request(self, start: int, spec: bytes, inputs: Any) -> None:
        self._requests.append((self.asked, spec, inputs))

    @property
    def has_part(self) -> bool:
        return bool(self.outstanding) if self._is_light else self._outcome is not None

    def wait(self, deadline: float | None = None) -> None:
        if self._outcome:
            return
        end, spec, inputs = self._requests[0]
        stop = min(self.position + self.task_size, end)
        place = self._number, self._stage, self.position, stop, self.skip
        task = Task(*place, spec, arena="", slot=NO_SLOT, fatal=(), part_bytes=ELEMENT_PART_BYTES)
        resources, began = TaskResources(), time.perf_counter()
        with self._guard():
            self._outcome = self._job.execute(task, inputs, resources)
        seconds = time.perf_counter() - began
        self._meter.add_task(Timing("trainer", time.time() - seconds, seconds, resources.seconds))
        self._meter.blocked += seconds
        done = self._outcome.position - self.position
        if self._fewest > 1:
            self.task_size = overlapping_size(
                self._fewest, 2 * max(done, 1), seconds / max(done, 1)
            )
        elif self._makes_elements:
            self._resize(done, seconds)

    def _resize(self, done: int, seconds: float) -> None:
        """Size the next task by the positions `done`, since a large result ends a task early."""
        fitting = min(int(done * _TASK_SECONDS / max(seconds, 1e-9)), 2 * done, _LARGEST_TASK)
        fitting = min(fitting, self.position // _PARTS_OF_WORK)
        most = _LIGHT_TASK if self._is_light else max(fitting, _USUAL_TASK)
        self.task_size = min(2 * self.task_size, most)

    def receive(self, timeout: float | None = None) -> Any:
        self.wait()
        assert self._outcome
        (outputs, self.position, self.skip), self._outcome = self._outcome, None
        if self.position == self._requests[0][0]:
            self._requests.popleft()
        return outputs

    def close(self) -> None:
        self._job.forget(self._number)
