"""A plan as a job: it does tasks, in a worker or in the calling process."""

from collections.abc import Sequence
from functools import lru_cache

from feedline.pipes.failure import Failure
from feedline.plan.order import Order, Outcome, Step
from feedline.plan.plan import Plan
from feedline.plan.step_stage import StepStage
from feedline.protocol.codec import Codec
from feedline.protocol.messages import Frame, Task
from feedline.workers.job import Answer, Surroundings

_order_from = lru_cache(maxsize=16)(Order.from_bytes)


class PipeJob:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._steps = StepStage(plan)

    def execute(self, task: Task, surroundings: Surroundings) -> Outcome:
        order = _order_from(task.order)
        run = self.plan.run(order.epoch)
        run.surroundings = surroundings
        return self._steps.perform(run, order, task.start, task.stop)

    def perform(
        self, task: Task, frames: Sequence[Frame], codec: Codec, surroundings: Surroundings
    ) -> Answer:
        outputs, position, skip = self.execute(task, surroundings)
        try:
            return Answer(codec.encode(outputs, surroundings.writer), position, skip)
        except Exception:
            outputs = [self._sendable(step, codec) for step in outputs]
            return Answer(codec.encode(outputs, surroundings.writer), position, skip)

    def _sendable(self, step: Step, codec: Codec) -> Step:
        try:
            codec.encode(step.value)
        except Exception as error:
            message = (
                f"its result can't be sent to another process ({error}). Return plain data, such "
                "as arrays, numbers, strings and containers of them."
            )
            failure = Failure(int(step.indices[0]), self.plan.graph.output.label, message)
            return step._replace(value=failure)
        return step

    def forget(self, lane: int) -> None:
        pass
