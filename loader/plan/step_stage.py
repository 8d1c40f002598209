"""The last stage of a plan, which makes one rank's element of each step.

Its samples are read by index, or given with the request. Either way there are two makers. One makes
a single step, with its own seed and its own bad samples. The other makes many steps at once, which
spreads the interpreter's overhead over them. Without a `batch`, a step's element is one sample.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from feedline.batchify.stack import stacked_if_alike
from feedline.columns.kinds import Objects, Ragged, are_stackable, as_array, leaves, map_columns
from feedline.graph import error_policy
from feedline.graph.calls import timed
from feedline.graph.concurrent_calls import overlaps
from feedline.graph.contexts import Runtime, TaskContext
from feedline.graph.error_policy import Substitute
from feedline.graph.failure import Failure
from feedline.graph.node import Node, OneToOne
from feedline.graph.origins import BatchOrigin, OriginCode, packed_origins, row_origins
from feedline.graph.random_keys import derive
from feedline.graph.rows import Rows, as_batch, join
from feedline.ops.batch import Ahead, as_filler
from feedline.ops.maps import Collate
from feedline.ops.sources import Source
from feedline.plan import lending, tasks
from feedline.plan.batch_retry import BatchRetry, may_lose_rows, mended_read
from feedline.plan.next_batch import NextBatch
from feedline.plan.overlapping import fewest_positions
from feedline.plan.plan import Plan
from feedline.plan.stages import applied
from feedline.plan.tasks import ChunkSize, Outcome, StackedSteps, Step, StepInput, TaskSpec
from feedline.protocol import slots
from feedline.protocol.messages import Task


class _Fetched(NamedTuple):
    """This rank's samples of consecutive steps: one part for all of the steps, or one for each."""

    parts: list[Rows]
    # For each step, how many of its samples are filler.
    paddings: list[int]
    # Without a `batch`: what makes a finished element to put in the place of a bad one.
    substitute: Substitute | None = None


class _ByIndex:
    """Reads the samples of a task's steps. Step 0 begins at the position `first`."""

    def __init__(
        self,
        plan: Plan,
        context: TaskContext,
        pass_key: int,
        first: int,
        ahead_of: Callable[[int], Ahead | None] = lambda step: None,
    ) -> None:
        self._plan = plan
        self._context = context
        self._pass_key = pass_key
        self._first = first
        self._ahead_of = ahead_of

    def batch(self, step: int) -> Rows:
        """The step's batch after `on_error`."""
        assert self._plan.batch
        return self._plan.batch.read_step(*self._arguments(step), self._ahead_of(step))

    def announce(self, step: int) -> None:
        assert self._plan.batch
        self._plan.batch.announce_step(*self._arguments(step))

    def _arguments(self, step: int) -> tuple[TaskContext, int, int, int, tuple[int, int]]:
        plan, first = self._plan, self._first + step * self._plan.stride
        tail = plan.tail(self._context.epoch, first)
        most = tail.size_at(first) if tail else plan.stride
        return self._context, first, most, self._pass_key, (plan.rank, plan.world_size)

    def fetch(self, step: int, count: int) -> _Fetched:
        """Of batches it reads only the full ones, so it may give fewer steps, or none."""
        plan, context, first = self._plan, self._context, self._first + step * self._plan.stride
        read = partial(plan.samples.read, context, pass_key=self._pass_key)
        if plan.batch:
            if tail := plan.tail(context.epoch, first):
                count = min(count, (tail.start - first) // plan.stride)
            index = plan.batch.full_steps(context.epoch, first, count, plan.rank, plan.world_size)
            return _Fetched([read(index.ravel())] if index.size else [], [0] * len(index))
        length = context.epoch.length(plan.samples)
        index = first + plan.rank + plan.stride * np.arange(count)
        is_filler = index >= length
        own = index[~is_filler]
        parts = [read(own)] if len(own) else []
        parts += [self._filler(plan.samples, 0) for _ in index[is_filler]]

        def substitute(key: int) -> Rows:
            return applied(context, plan.step_maps, self._filler(plan.samples, key % length))

        return _Fetched([join(parts)], is_filler.tolist(), substitute)

    def fails_on_all_ranks(self, step: int) -> bool:
        return False

    def _filler(self, node: Node, position: int) -> Rows:
        """One element. If it is made of a list, the maps on that list see it as filler."""
        if isinstance(node, OneToOne) and node.can_move and _follows_lists(node):
            return node.apply(self._context, self._filler(node.input, position))
        return as_filler(node.read(self._context, np.array([position]), self._pass_key))


class _Given:
    """Takes each step's share from the request, and runs `share_maps` on it.

    If the plan `needs_spare`, a share ends with samples of other ranks, in case all its own fail.
    """

    def __init__(self, plan: Plan, context: TaskContext, shares: Sequence[StepInput]) -> None:
        self._plan = plan
        self._context = context
        self._shares = shares

    def batch(self, step: int) -> Rows:
        """The step's batch after `on_error`."""
        share = self._shares[step]
        given = self._rows_of(share)
        own = given.cut(0, len(given) - 1) if self._plan.needs_spare else given

        @cache
        def spare() -> Rows:
            return members.select([0]) if own is given else self._mapped(given.select([len(own)]))

        def substitute(key: int) -> Rows:
            has_good = len(members.failures()) < len(members)
            return self._mapped(given.select([key % len(own)])) if has_good else spare()

        with self._context.seeding(derive(0, int(given.keys[0]))):
            members = self._mapped(own)
            return error_policy.batch_of(self._context, members, share.padding, substitute)

    def fetch(self, step: int, count: int) -> _Fetched:
        """Batches are fetched only if there are no `share_maps`, and lists only one at a time."""
        shares = self._shares[step : step + count]
        parts = list(map(self._rows_of, shares))
        paddings = [share.padding for share in shares]
        if self._plan.batch:
            return _Fetched(parts, paddings)
        if not self._plan.needs_spare:
            return _Fetched([self._mapped(join(parts))], paddings)
        (given,) = parts

        @cache
        def spare() -> Rows:
            last = len(given) - 1
            others = (self._finished(given, row) for row in range(1, last))
            good = next((rows for rows in others if not rows.failures()), None)
            return good or self._finished(given, last)

        return _Fetched([self._mapped(given.cut(0, 1))], paddings, lambda key: spare())

    def fails_on_all_ranks(self, step: int) -> bool:
        """Whether every rank has tried all of the step's lists, and the data is at fault."""
        given = Rows.unpacked(self._shares[step].rows)
        if not self._plan.needs_spare or len(given) not in (1, self._plan.world_size):
            return False
        again = [self._finished(given, row).values[0] for row in range(len(given))]
        return all(type(value) is Failure and value.is_in_data for value in again)

    def _rows_of(self, share: StepInput) -> Rows:
        plan, rows = self._plan, Rows.unpacked(share.rows)
        for source in plan.shortcuts.lenders.values():
            assert isinstance(source, Source)
            # Unless the plan only collates, `_mapped` copies them.
            copies = plan.only_collates and plan.shortcuts.uncopied.isdisjoint(plan.step_maps)
            rows = lending.with_samples(source, rows, copies)
        return rows

    def _mapped(self, given: Rows) -> Rows:
        plan, context = self._plan, self._context
        rows = applied(context, plan.share_maps, given if plan.only_collates else given.copied())
        retry = BatchRetry(context, plan.share_maps, lambda row: given.cut(row, row + 1))
        return retry.mended(rows, range(len(rows)))

    def _finished(self, given: Rows, row: int) -> Rows:
        """One list of a share after all maps. Only the first is this rank's own."""
        rows = given.cut(row, row + 1)
        rows = self._mapped(as_filler(rows) if row else rows)
        return applied(self._context, self._plan.step_maps, rows)


class StepStage:
    """Does the tasks of the last stage: batches, collates and maps this rank's samples.

    A task's outputs are a list of `Step`, or `StackedSteps`.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._chunk = ChunkSize(fewest_positions(plan.concurrent))
        self._next_batch = NextBatch()
        last = plan.step_maps[-1] if plan.step_maps else plan.graph.output
        self._collate = last if isinstance(last, Collate) else None
        is_only_collated = plan.only_collates and not plan.share_maps
        reads_many = "read many batches at once" in plan.shortcuts.applied
        self._joins_batches = is_only_collated if plan.stream else reads_many

    def perform(
        self, context: TaskContext, task: Task, spec: TaskSpec, shares: Sequence[StepInput] | None
    ) -> Outcome:
        """Without `shares`, it reads each step's samples by index."""
        plan, start, count = self._plan, task.start - spec.base, task.stop - task.start
        context.outgoing, context.mend = self._collate, mended_read

        def samples_in(context: TaskContext) -> _ByIndex | _Given:
            if shares is None:
                return _ByIndex(plan, context, spec.pass_key, spec.first)
            return _Given(plan, context, shares)

        samples = samples_in(context)
        if self._makes_many(context):
            many = partial(self._many_steps, context, samples, start)
            if plan.batch and shares is not None:  # whoever sent them has bounded their size
                steps = many(count)
            else:
                steps, _ = self._chunk.fit(context, count, task.part_bytes, many)
            if made := len(steps.indices if isinstance(steps, StackedSteps) else steps):
                return Outcome(steps, task.start + made)
        if overlaps_steps(plan, context.runtime, task):
            own = enumerate((context.for_strand() for _ in range(count)), start)
            return tasks.together(
                task, (partial(self._one_step, c, samples_in(c), n) for n, c in own)
            )
        if shares is None and not (task.fatal or plan.shards):
            samples = self._reading_ahead(context, task, spec)
        makers = (partial(self._one_step, context, samples, n) for n in range(start, start + count))
        return tasks.until_costly(task, makers)

    def _reading_ahead(self, context: TaskContext, task: Task, spec: TaskSpec) -> _ByIndex:
        """Samples whose batches each begin the slow reads of the one that is made next."""

        def announce(later: TaskSpec, step: int) -> None:
            then = context if later.epoch == spec.epoch else context.at_epoch(later.epoch)
            _ByIndex(self._plan, then, later.pass_key, later.first).announce(step)

        def ahead_of(step: int) -> Ahead:
            next_batch, position = self._next_batch, spec.base + step
            begin = partial(next_batch.begin, task, position, context.resources, announce)
            return Ahead(next_batch.handed_over(task, position), begin)

        return _ByIndex(self._plan, context, spec.pass_key, spec.first, ahead_of)

    def _makes_many(self, context: TaskContext) -> bool:
        """Not if a step may have bad samples within it, since each step must list its own."""
        plan = self._plan
        if plan.batch:
            return self._joins_batches
        if max(plan.concurrent.values(), default=1) > 1:  # one read would make its lists in turn
            return False
        return not (plan.deals_lists or may_lose_rows(context, plan.samples))

    def _one_step(self, context: TaskContext, samples: _ByIndex | _Given, number: int) -> Step:
        plan = self._plan
        context.tolerated.clear()
        if not plan.batch:
            (step,) = self._dealt(context, samples.fetch(number, 1))
            is_left_out = type(step.value) is Failure and samples.fails_on_all_ranks(number)
            return step._replace(value=tasks.LEFT_OUT) if is_left_out else step
        batch = samples.batch(number)
        if context.tolerated and error_policy.leaves_out_step(context, batch, bool(plan.stream)):
            return self._step(tasks.LEFT_OUT, batch.origins[0], context.tolerated)
        with context.seeding(derive(0, int(batch.keys[0]))):
            batch = applied(context, plan.step_maps, batch)
        return self._step(batch.values[0], batch.origins[0], context.tolerated)

    def _many_steps(
        self, context: TaskContext, samples: _ByIndex | _Given, first: int, count: int
    ) -> list[Step] | StackedSteps:
        """Up to `count` steps. With none, the steps must be made one at a time."""
        plan, size = self._plan, self._plan.batch_size
        parts, paddings, _ = fetched = samples.fetch(first, count)
        if not plan.batch:
            return self._dealt(context, fetched)
        if not parts:
            return []
        stack = self._collate if self._collate and self._collate.only_stacks else None
        if not plan.stream:
            (rows,) = parts
            if rows.columns is None:
                # Other lists hold copies or results, which are best collated while they are fresh.
                if self._collate not in plan.shortcuts.uncopied or rows.failures():
                    self._joins_batches = False
                    return []
                if stack and len(rows) > size:
                    with timed(context, stack), slots.writing_to(context.resources.writer):
                        columns = stacked_if_alike(rows.values)
                    rows = rows if columns is None else rows.with_columns(columns)
            if stack and rows.columns is not None and are_stackable(rows.columns):
                return self._stacked(context, stack, rows)
            parts = [rows.cut(start, start + size) for start in range(0, len(rows), size)]
        elif stack and len(parts) > 1 and not any(paddings) and _are_full_and_dense(parts, size):
            # Joining is the one copy, which also parts the batches from the stream's own memory.
            with timed(context, stack), slots.writing_to(context.resources.writer):
                rows = join(parts)
            if rows.columns is not None and are_stackable(rows.columns):
                return self._stacked(context, stack, rows)
        batches = applied(context, plan.step_maps, join(list(map(as_batch, parts, paddings))))
        return list(map(self._step, batches.values, batches.origins, repeat(())))

    def _stacked(self, context: TaskContext, collate: Collate, rows: Rows) -> StackedSteps:
        """The default collate of all the batches in these rows, which only reshapes each column."""
        shape = len(rows) // self._plan.batch_size, self._plan.batch_size

        def by_step(column: Any) -> Any:
            array: Any = as_array(column)
            return array.reshape(shape + array.shape[1:])

        with timed(context, collate), slots.writing_to(context.resources.writer):
            columns = map_columns(by_step, rows.columns)
        indices = self._plan.graph.codes.indices(rows.origins)
        origins = None if indices is rows.origins else packed_origins(rows.origins)
        return StackedSteps(columns, indices.reshape(shape), origins)

    def _dealt(self, context: TaskContext, fetched: _Fetched) -> list[Step]:
        """One step for each element."""
        (rows,), paddings, substitute = fetched
        rows = applied(context, self._plan.step_maps, rows)
        # Bad samples within an element are met only when steps are made one at a time.
        within = (*context.tolerated,)
        rows, failures, are_left_out = error_policy.dealt(context, rows, substitute)
        are_samples = rows.origins.ndim == 1 and not rows.origins.dtype.hasobject
        if are_samples and not (within or failures or any(paddings)):
            indices = self._plan.graph.codes.indices(rows.origins)
            origins = repeat(None) if indices is rows.origins else rows.origins[:, None]
            return list(map(Step, rows.values, indices[:, None], repeat(0), repeat(()), origins))
        steps = []
        for row, (value, origin) in enumerate(zip(rows.values, rows.origins.tolist(), strict=True)):
            is_filler = bool(paddings[row])
            tolerated: tuple[Failure, ...] = () if row or is_filler else within
            if row in failures and not is_filler:
                value = tasks.LEFT_OUT if are_left_out else value
                tolerated += (failures[row],)
                is_filler = not self._plan.settings.as_written
            steps.append(self._step(value, origin, tolerated, is_filler))
        return steps

    def _step(
        self, value: Any, origin: OriginCode, tolerated: Sequence[Failure], is_filler: bool = False
    ) -> Step:
        origins = row_origins(origin)
        indices = self._plan.graph.codes.indices(origins)
        padding = origin.padding if isinstance(origin, BatchOrigin) else 0
        packed = None if indices is origins else packed_origins(origins)
        return Step(value, indices, len(indices) if is_filler else padding, (*tolerated,), packed)


def overlaps_steps(plan: Plan, runtime: Runtime, task: Task) -> bool:
    """Whether the task's steps are to be made `together`."""
    if not plan.concurrent or task.stop - task.start == 1:
        return False
    return any(overlaps(runtime, node) for node in plan.concurrent)


def _are_full_and_dense(shares: list[Rows], size: int) -> bool:
    """Whether they are worth joining. Only that shows if their fields and shapes agree."""
    if any(share.columns is None or len(share) != size for share in shares):
        return False
    return not any(isinstance(each, Ragged | Objects) for each in leaves(shares[0].columns))


def _follows_lists(node: Node) -> bool:
    return isinstance(node, OneToOne) and (node.input.batched or _follows_lists(node.input))
