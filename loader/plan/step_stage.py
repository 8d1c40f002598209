"""The last stage of a plan, which makes one rank's element of each step."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any

import numpy as np

from feedline.columns.deferred import evaluated
from feedline.columns.kinds import are_arrays, map_columns
from feedline.columns.values import weigh
from feedline.graph.calls import redo_as_needed, timed
from feedline.graph.contexts import TaskContext
from feedline.graph.failure import Failure
from feedline.graph.node import Node, OneToOne
from feedline.graph.origin_codes import BatchOrigin, OriginCode, packed_origins, row_origins
from feedline.graph.random_keys import derive
from feedline.graph.rows import Rows, as_batch, join
from feedline.ops.batch import apply_error_policy, as_filler, replace_failures
from feedline.ops.maps import Collate
from feedline.plan.batch_retry import BatchRetry, may_lose_rows, mended_read
from feedline.plan.chunks import ChunkSize
from feedline.plan.plan import Plan
from feedline.plan.tasks import LEFT_OUT, Outcome, StackedSteps, Step, StepInput, TaskSpec
from feedline.protocol import slots
from feedline.protocol.messages import Task

# A task ends early when its steps turn out far more costly than those before them.
LONG_TASK_SECONDS = 0.1


class StepStage:
    """Does the tasks of the last stage: batches, collates and maps this rank's samples.

    A task's outputs are a list of `Step`, or `StackedSteps`.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        last = plan.step_maps[-1] if plan.step_maps else plan.graph.output
        self._outgoing = last if isinstance(last, Collate) else None
        self._may_stack = plan.stacks_steps
        self._chunk = ChunkSize()

    def perform(
        self, context: TaskContext, task: Task, spec: TaskSpec, shares: Sequence[StepInput] | None
    ) -> Outcome:
        """Without `shares`, it reads each step's samples by index."""
        plan, offset, count = self._plan, task.start - spec.base, task.stop - task.start
        first = spec.first + offset * plan.stride
        context.outgoing, context.mend = self._outgoing, mended_read
        fit = partial(self._chunk.fit, context, count, task.part_bytes)
        firsts = range(first, first + count * plan.stride, plan.stride)
        # One by one, so that each step comes with its own bad samples.
        has_lists = plan.deals_lists or (not plan.batch and may_lose_rows(context, plan.samples))
        if has_lists and shares is None:
            return until_costly(
                task, (partial(self._list, context, spec.pass_key, n) for n in firsts)
            )
        if has_lists and shares is not None:
            lists = (partial(self._list_given, context, s) for s in shares[offset:][:count])
            return until_costly(task, lists)
        if plan.batch is None:
            if shares is None:
                steps, count = fit(partial(self._deal, context, spec.pass_key, first))
            else:
                steps, count = fit(lambda n: self._deal_given(context, shares[offset : offset + n]))
            return Outcome(steps, task.start + count)
        if shares is not None and plan.only_collates and not plan.share_maps:
            return Outcome(self._collated(context, shares[offset:][:count]), task.stop)
        if shares is not None:
            batches = (partial(self._batch_given, context, s) for s in shares[offset:][:count])
            return until_costly(task, batches)
        if self._may_stack:
            stacked, _ = fit(partial(self._stacked, context, spec.pass_key, first))
            if stacked:
                return Outcome(stacked, task.start + len(stacked.indices))
        return until_costly(task, (partial(self._batch, context, spec.pass_key, n) for n in firsts))

    def _own_share(self, context: TaskContext, given: Rows) -> Rows:
        rows = given if self._plan.only_collates else given.copied()
        for node in self._plan.share_maps:
            rows = node.apply(context, rows)
        retry = BatchRetry(context, self._plan.share_maps, lambda row: given.cut(row, row + 1))
        return retry.mended(rows, range(len(rows)))

    def _batch_given(self, context: TaskContext, share: StepInput) -> Step:
        given, padding = Rows.unpacked(share.rows), share.padding

        own = given.cut(0, len(given) - 1) if self._plan.needs_spare else given

        def made(row: int) -> Rows:
            return self._own_share(context, given.select([row]))

        spare = cache(lambda: members.select([0]) if own is given else made(len(own)))

        def other(key: int) -> Rows:
            return made(key % len(own)) if len(members.failures()) < len(members) else spare()

        context.tolerated.clear()
        with context.seeding(derive(0, int(given.keys[0]))):
            members = self._own_share(context, own)
            batch = apply_error_policy(context, members, padding, other)
        return self._finish(context, batch)

    def _collated(self, context: TaskContext, shares: Sequence[StepInput]) -> list[Step]:
        """With nothing to seed and no sample that can fail, one call serves many steps."""
        batches = [as_batch(Rows.unpacked(share.rows), share.padding) for share in shares]
        rows = self._after_split(context, join(batches))
        return list(map(self._step, rows.values, rows.origins, repeat(())))

    def _deal_given(self, context: TaskContext, shares: Sequence[StepInput]) -> list[Step]:
        rows = self._own_share(context, join([Rows.unpacked(share.rows) for share in shares]))
        rows = self._after_split(context, rows)
        return self._dealt(context, rows, [bool(s.padding) for s in shares], None)

    def _list(self, context: TaskContext, pass_key: int, first: int) -> Step:
        context.tolerated.clear()
        return self._deal(context, pass_key, first, 1)[0]

    def _list_given(self, context: TaskContext, share: StepInput) -> Step:
        plan, given = self._plan, Rows.unpacked(share.rows)

        def made(row: int) -> Rows:
            rows = given.cut(row, row + 1)
            rows = self._own_share(context, as_filler(rows) if row else rows)
            return self._after_split(context, rows)

        @cache
        def spare() -> Rows:
            good = (rows for rows in map(made, range(1, len(given) - 1)) if not rows.failures())
            return next(good, None) or made(len(given) - 1)

        context.tolerated.clear()
        other = (lambda _: spare()) if plan.needs_spare else None
        (step,) = self._dealt(context, made(0), [bool(share.padding)], other)
        if other and type(step.value) is Failure and len(given) in (1, plan.world_size):
            # Every rank has tried all of this step's lists. If the data is at fault, and so fails
            # again, they all leave the step out.
            again = [made(row).values[0] for row in range(len(given))]
            if all(type(v) is Failure and v.is_in_data for v in again):
                return step._replace(value=LEFT_OUT)
        return step

    def _stacked(
        self, context: TaskContext, pass_key: int, first: int, most: int
    ) -> StackedSteps | None:
        """Many steps from one read, which spreads the interpreter's overhead over them."""
        plan = self._plan
        assert plan.batch
        if tail := plan.tail(context.epoch, first):
            most = min(most, (tail.start - first) // plan.stride)
        index = plan.batch.full_steps(context.epoch, first, most, plan.rank, plan.world_size)
        if not index.size:
            return None
        context.only_stacks = True
        try:
            rows = plan.samples.read(context, index.ravel(), pass_key)
        finally:
            context.only_stacks = False
        if rows.columns is None or not are_arrays(rows.columns):
            self._may_stack = False
            return None

        def by_step(column: Any) -> Any:
            return evaluated(column).reshape(*index.shape, *column.shape[1:])

        with timed(context, plan.step_maps[-1]), slots.writing_to(context.resources.writer):
            columns = map_columns(by_step, rows.columns)
        indices, origins = plan.graph.codes.indices(rows.origins), None
        if indices is not rows.origins:
            origins = rows.origins.reshape(index.shape + rows.origins.shape[1:])
        return StackedSteps(columns, indices.reshape(index.shape), origins)

    def _batch(self, context: TaskContext, pass_key: int, first: int) -> Step:
        plan = self._plan
        assert plan.batch
        context.tolerated.clear()
        tail = plan.tail(context.epoch, first)
        most, ranks = tail.size_at(first) if tail else plan.stride, (plan.rank, plan.world_size)
        return self._finish(context, plan.batch.read_step(context, first, most, pass_key, ranks))

    def _after_split(self, context: TaskContext, rows: Rows) -> Rows:
        for node in self._plan.step_maps:
            rows = node.apply(context, rows)
        return rows

    def _finish(self, context: TaskContext, batch: Rows) -> Step:
        if context.tolerated and self._is_left_out(batch):
            return self._step(LEFT_OUT, batch.origins[0], (*context.tolerated,))
        with context.seeding(derive(0, int(batch.keys[0]))):
            batch = self._after_split(context, batch)
        return self._step(batch.values[0], batch.origins[0], (*context.tolerated,))

    def _is_left_out(self, batch: Rows) -> bool:
        """Whether it has no real row left, and no other rank that it must keep in step with."""
        settings, origin = self._plan.settings, batch.origins[0]
        has_real_rows = origin.padding < len(origin.members)
        is_needed = settings.world_size > 1 or (settings.keeps_steps and not self._plan.stream)
        if has_real_rows or settings.on_error != "skip" or is_needed:
            return False
        # With random access a failure stays only if no good sample is found in the whole epoch.
        return self._plan.stream is not None or not batch.failures()

    def _step(
        self,
        value: Any,
        origin: OriginCode,
        tolerated: tuple[Failure, ...],
        is_filler: bool = False,
    ) -> Step:
        origins = row_origins(origin)
        indices = self._plan.graph.codes.indices(origins)
        padding = origin.padding if isinstance(origin, BatchOrigin) else 0
        packed = None if indices is origins else packed_origins(origins)
        return Step(value, indices, len(indices) if is_filler else padding, tolerated, packed)

    def _deal(self, context: TaskContext, pass_key: int, first: int, count: int) -> list[Step]:
        plan = self._plan
        length = context.epoch.length(plan.samples)
        index = first + plan.rank + plan.stride * np.arange(count)
        is_filler = index >= length

        def other(key: int) -> Rows:
            rows = _read_filler(context, plan.samples, key % length, pass_key)
            return self._after_split(context, rows)

        own = index[~is_filler]
        parts = [plan.samples.read(context, own, pass_key)] if len(own) else []
        parts += [_read_filler(context, plan.samples, 0, pass_key) for _ in index[is_filler]]
        rows = self._after_split(context, join(parts))
        return self._dealt(context, rows, is_filler.tolist(), other)

    def _dealt(
        self,
        context: TaskContext,
        rows: Rows,
        is_filler: list[bool],
        other: Callable[[int], Rows] | None,
    ) -> list[Step]:
        """One step for each element. Without `other` there is nothing to replace a bad one with."""
        within, failures = (
            (*context.tolerated,),
            rows.failures() if context.on_error != "raise" else {},
        )
        failures = {row: failure for row, failure in failures.items() if failure.can_skip}
        leaves_out = self._plan.settings.world_size == 1 and (
            context.on_error == "skip" or not other
        )
        if failures and other and not leaves_out:
            rows = replace_failures(rows, other)
        steps = []
        for row, (value, origin) in enumerate(zip(rows.values, rows.origins.tolist(), strict=True)):
            tolerated: tuple[Failure, ...] = () if row or is_filler[row] else within
            if row in failures and not is_filler[row]:
                value = LEFT_OUT if leaves_out else value
                tolerated += (failures[row],)
            is_replaced = row in failures and not self._plan.settings.as_written
            steps.append(self._step(value, origin, tolerated, is_filler[row] or is_replaced))
        return steps


def _read_filler(context: TaskContext, node: Node, place: int, pass_key: int) -> Rows:
    """One element by index. If it is made of a list, the maps on that list see it as filler."""
    if isinstance(node, OneToOne) and node.can_move and _follows_lists(node):
        return node.apply(context, _read_filler(context, node.input, place, pass_key))
    return as_filler(node.read(context, np.array([place]), pass_key))


def _follows_lists(node: Node) -> bool:
    return isinstance(node, OneToOne) and (node.input.batched or _follows_lists(node.input))


def until_costly(task: Task, makers: Iterable[Callable[[], Step]]) -> Outcome:
    steps, size, deadline = [], 0, time.perf_counter() + LONG_TASK_SECONDS
    for make_step in makers:
        steps.append(redo_as_needed(make_step))
        size += weigh(steps[-1].value)
        is_last = type(steps[-1].value) is Failure  # it ends the stream
        if is_last or time.perf_counter() > deadline or size > task.part_bytes:
            break
    return Outcome(steps, task.start + len(steps))
