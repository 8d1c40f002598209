"""A pipe as a job: it does tasks, in a worker or in the calling process."""

import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import takewhile
from typing import Any

from feedline.columns.values import safe_copy, weigh
from feedline.graph.calls import has_fatal_calls
from feedline.graph.contexts import Runtime, TaskContext
from feedline.graph.failure import Failure
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.graph.origins import OriginCode, unpacked_origins
from feedline.graph.rows import Rows
from feedline.plan import tasks
from feedline.plan.element_stage import ElementTask
from feedline.plan.expansion import OpenGenerator
from feedline.plan.overlapping import fewest_positions
from feedline.plan.plan import Plan
from feedline.plan.step_stage import StepStage, overlaps_steps
from feedline.plan.tasks import Outcome, StackedSteps, StageInputs, Step, StepInput, TaskSpec
from feedline.plan.unused_inputs import UnusedInputs
from feedline.protocol.codec import Codec
from feedline.protocol.messages import KEPT_BYTES, Frame, Task
from feedline.protocol.timing import ENCODING
from feedline.storage.options import DiskOptions, JobEpoch, job_epoch
from feedline.workers.job import Answer, TaskResources

# What a step's own objects take, beside its data.
_STEP_BYTES = 1000

StepInputs = list[StepInput] | None


class KeptSteps:
    """The coordinator sends a step's later requests to the worker that had the first."""

    def __init__(self) -> None:
        self._steps: OrderedDict[Hashable, tuple[Step, int]] = OrderedDict()
        self._bytes = 0

    def leading(self, keys: Iterable[Hashable]) -> list[Step]:
        """The steps with these keys, up to the first that is missing."""
        return [self._steps[key][0] for key in takewhile(self._steps.__contains__, keys)]

    def keep(self, keys: Iterable[Hashable], steps: list[Step]) -> None:
        for key, step in zip(keys, steps, strict=False):
            # Not a failure, since a later try may get past it.
            if key not in self._steps and type(step.value) is not Failure:
                # A copy, since the step itself may lie in a slot that its client writes to.
                value = step.value if step.value is tasks.LEFT_OUT else safe_copy(step.value)
                size = weigh(value) + _STEP_BYTES
                self._steps[key] = step._replace(value=value), size
                self._bytes += size
        while self._bytes > KEPT_BYTES and len(self._steps) > 2:
            self._bytes -= self._steps.popitem(last=False)[1][1]


# Each rank or shard of a shared job has two epochs open.
_MOST_EPOCHS = 256
_spec_from = lru_cache(maxsize=_MOST_EPOCHS)(TaskSpec.from_bytes)


class PipeJob:
    """A pipe as workers run it: it passes each task to the code for the task's stage.

    Only the graph and where to cache files are pickled. The seed, the rank and other settings come
    with each task.
    """

    has_sequencer = False

    def __init__(self, graph: Graph, timeout: float | None, runtime: Runtime) -> None:
        self.timeout = timeout
        self._graph = graph
        self.runtime = runtime
        self.plan_for = cache(lambda settings: Plan.of(graph, tasks.decode_settings(settings)))
        self._shard_plan_of = cache(Plan.for_shard)
        self._last_stage_of = cache(StepStage)
        self._epoch_of = lru_cache(maxsize=_MOST_EPOCHS)(Plan.epoch)
        self._kept = KeptSteps()
        self._chunks: dict[int, tasks.ChunkSize] = {}
        self._generators: dict[int, dict[int, OpenGenerator]] = {}
        self._unused = UnusedInputs()

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_new_runtime, (type(self), self._graph, self.timeout, self.runtime.disk)

    def execute(self, task: Task, inputs: Any, resources: TaskResources) -> Outcome:
        spec = _spec_from(task.spec)
        token = job_epoch.set(JobEpoch(self.runtime.disk, self.runtime.began, spec.epoch))
        try:
            plan = self.plan_for(spec.settings)
            if task.stage != plan.last_stage:
                return self._elements(plan, task, spec, inputs and StageInputs(*inputs), resources)
            make = self._kept_or_new_steps if task.is_wanted_again else self.steps
            return make(plan, task, spec, inputs and list(map(StepInput._make, inputs)), resources)
        finally:
            job_epoch.reset(token)

    def _elements(
        self, plan: Plan, task: Task, spec: TaskSpec, inputs: Any, resources: TaskResources
    ) -> Outcome:
        """A task of a stage before the split."""
        context = TaskContext(self._epoch_of(plan, spec.epoch), self.runtime, resources)
        stage = plan.stages[plan.graph.nodes[task.stage]]
        generators = self._generators.pop(task.lane, {})
        # With more ranks, the split may take the elements' costs.
        is_passed_on = stage.output is plan.stream and plan.world_size == 1
        resources.sends_places = self.has_sequencer or (is_passed_on and not plan.only_collates)
        work = ElementTask(stage, context, task, spec, inputs, self._unused)
        may_stack = stage.output is plan.stream and "stack before sending" in plan.shortcuts.applied
        chunk = self._chunks.setdefault(
            task.stage, tasks.ChunkSize(fewest_positions(stage.concurrent))
        )
        outcome = work.perform(chunk, generators, may_stack)
        if generators:
            self._generators[task.lane] = generators
        return outcome

    def steps(
        self, plan: Plan, task: Task, spec: TaskSpec, inputs: StepInputs, resources: TaskResources
    ) -> Outcome:
        """A task of the last stage."""

        def perform(plan: Plan, task: Task, spec: TaskSpec, inputs: Any) -> Outcome:
            context = TaskContext(self._epoch_of(plan, spec.epoch), self.runtime, resources)
            return self._last_stage_of(plan).perform(context, task, spec, inputs)

        def one_step(*arguments: Any) -> Step:
            return next(tasks.each_step(perform(*arguments).outputs))

        def step_of_shard(given: StepInput) -> Step:
            return one_step(
                plan if given.shard is None else self._shard_plan_of(plan, given.shard),
                task._replace(start=0, stop=1),
                TaskSpec(spec.epoch, given.pass_key, given.first),
                None if given.rows is None else [given],
            )

        nears_end = bool(task.fatal) and has_fatal_calls(task) and plan.settings.on_error == "raise"
        if not (plan.shards and inputs):
            if nears_end:
                # The error mustn't wait for later steps, which may stall as well.
                singles = (task._replace(start=n, stop=n + 1) for n in range(task.start, task.stop))
                makers = (partial(one_step, plan, single, spec, inputs) for single in singles)
                return tasks.until_costly(task, makers)
            return perform(plan, task, spec, inputs)
        wanted = inputs[task.start - spec.base : task.stop - spec.base]
        is_joint = not nears_end and overlaps_steps(plan, self.runtime, task)
        make = tasks.together if is_joint else tasks.until_costly
        return make(task, (partial(step_of_shard, given) for given in wanted))

    def _kept_or_new_steps(
        self, plan: Plan, task: Task, spec: TaskSpec, inputs: StepInputs, resources: TaskResources
    ) -> Outcome:
        def key(number: int) -> tuple[Any, ...]:
            place = inputs[number][:3] if inputs else (spec.pass_key, spec.first + number * stride)
            return spec.settings, spec.epoch, *place

        numbers, stride = range(task.start - spec.base, task.stop - spec.base), plan.stride
        if kept := self._kept.leading(map(key, numbers)):
            return Outcome(kept, task.start + len(kept))
        outcome = self.steps(plan, task, spec, inputs, resources)
        # Stacked steps cost no more to make than to copy.
        if not isinstance(outcome.outputs, StackedSteps):
            self._kept.keep(map(key, numbers), outcome.outputs)
        return outcome

    def perform(self, task: Task, frames: Sequence[Frame], resources: TaskResources) -> Answer:
        codec = resources.codec
        inputs = codec.decode(frames) if frames else None
        outputs, position, skip = self.execute(task, inputs, resources)
        began = time.perf_counter()
        try:
            encoded = codec.encode(outputs, resources.writer, resources.sends_places)
        except Exception:
            encoded = codec.encode(self._sendable(task.stage, outputs, codec), resources.writer)
        resources.charge(ENCODING, began)
        fills = [store.fill for store in self.runtime.stores.values()]
        return Answer(encoded, position, skip, *map(sum, zip(*fills, strict=True)))

    def _sendable(self, stage: int, outputs: Any, codec: Codec) -> Any:
        """The outputs, with a failure for each that can't be encoded."""
        graph = self._graph
        if stage == len(graph.nodes):
            return [
                step._replace(value=_checked(step.value, _origin(step), graph, graph.output, codec))
                for step in outputs
            ]
        rows, node = Rows.unpacked(outputs[0]), graph.nodes[stage]
        values = [
            _checked(value, origin, graph, node, codec)
            for value, origin in zip(rows.values, rows.origins, strict=True)
        ]
        return rows.with_values(values).packed(), outputs[1]

    def forget(self, lane: int) -> None:
        self._generators.pop(lane, None)
        self._unused.forget(lane)


def _with_new_runtime(
    kind: type[PipeJob], graph: Graph, timeout: float | None, disk: DiskOptions
) -> PipeJob:
    runtime = Runtime(graph, disk)
    runtime.open_stores()
    runtime.guards.back_up()
    return kind(graph, timeout, runtime)


def _origin(step: Step) -> OriginCode:
    return list(unpacked_origins(step.indices if step.origins is None else step.origins))


def _checked(value: Any, origin: OriginCode, graph: Graph, node: Node, codec: Codec) -> Any:
    try:
        codec.encode(value)
    except Exception as error:
        message = (
            f"its result can't be sent to another process ({error}). Return plain data, such as "
            "arrays, numbers, strings and containers of them."
        )
        return replace(Failure.at(graph.codes, origin, node.label, message), can_skip=False)
    return value
