"""The last stage of a plan, which makes one rank's element of each step."""

import time
from functools import partial

import numpy as np

from feedline.pipes.batch import replace_failures
from feedline.pipes.calls import settled
from feedline.pipes.failure import Failure
from feedline.pipes.keys import derive
from feedline.pipes.maps import Collate
from feedline.pipes.node import Kind, Node
from feedline.pipes.rows import BatchOrigin, Rows, source_indices
from feedline.pipes.run import Run
from feedline.plan.order import LEFT_OUT, Order, Outcome, Step
from feedline.plan.plan import Plan

# A task ends early when its steps turn out far more costly than those before them.
LONG_TASK_SECONDS = 0.1
LARGE_TASK_BYTES = 32 << 20


class StepStage:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._outgoing = _outgoing(plan)

    def perform(self, run: Run, order: Order, start: int, stop: int) -> Outcome:
        plan = self._plan
        run.outgoing = self._outgoing
        first = order.first + (start - order.base) * plan.stride
        if plan.batch is None:
            return Outcome(settled(partial(self._deal, run, order.lap, first, stop - start)), stop)
        steps: list[Step] = []
        writer, deadline = run.surroundings.writer, time.perf_counter() + LONG_TASK_SECONDS
        for sample in range(first, first + (stop - start) * plan.stride, plan.stride):
            steps.append(settled(partial(self._batch, run, order.lap, sample)))
            if time.perf_counter() > deadline or (writer and writer.size > LARGE_TASK_BYTES):
                break
        return Outcome(steps, start + len(steps))

    def _batch(self, run: Run, lap: int, first: int) -> Step:
        plan = self._plan
        assert plan.batch
        run.tolerated.clear()
        return self._finish(run, plan.batch.read_step(run, first, lap, plan.rank, plan.world_size))

    def _finish(self, run: Run, batch: Rows) -> Step:
        with run.seeding(derive(0, int(batch.keys[0]))):
            for node in self._plan.step_maps:
                batch = node.apply(run, batch)
        origin = batch.origins[0]
        return Step(batch.values[0], source_indices(origin), origin.padding, (*run.tolerated,))

    def _deal(self, run: Run, lap: int, first: int, count: int) -> list[Step]:
        plan = self._plan
        length = run.length(plan.samples)
        index = first + plan.rank + plan.stride * np.arange(count)
        is_filler = index >= length
        index[is_filler] = 0

        def other(key: int) -> Rows:
            return plan.samples.read(run, np.array([key % length]), lap)

        run.tolerated.clear()
        rows = plan.samples.read(run, index, lap)
        within, failures = (*run.tolerated,), rows.failures() if run.on_error != "raise" else {}
        leaves_out = run.on_error == "skip" and plan.world_size == 1
        if failures and not leaves_out:
            rows = replace_failures(rows, other)
        steps = []
        for row, (value, origin) in enumerate(zip(rows.values, rows.origins, strict=True)):
            tolerated: tuple[Failure, ...] = () if row else within
            if row in failures and not is_filler[row]:
                value = LEFT_OUT if leaves_out else value
                tolerated += (failures[row],)
            indices = source_indices(origin)
            padding = origin.padding if isinstance(origin, BatchOrigin) else 0
            steps.append(
                Step(value, indices, len(indices) if is_filler[row] else padding, tolerated)
            )
        return steps


def _outgoing(plan: Plan) -> tuple[Node, ...]:
    """The operations whose arrays leave the worker unchanged."""
    last = plan.step_maps[-1] if plan.step_maps else plan.graph.output
    if not isinstance(last, Collate):
        return ()
    if not last.only_stacks or plan.step_maps != [last]:
        return (last,)
    node = plan.samples
    while node.kind is Kind.INDEX and len(node.inputs) == 1:
        node = node.input
    return last, node
