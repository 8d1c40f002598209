"""Doing a task of a stage before the split, whose elements the client orders, groups or batches."""

import contextlib
import math
from dataclasses import replace
from functools import partial

import numpy as np

from feedline.batchify.stack import Stack, alike_fields
from feedline.graph import calls
from feedline.graph.contexts import TaskContext
from feedline.graph.failure import Failure
from feedline.graph.random_keys import position_keys
from feedline.graph.rows import Rows, join
from feedline.graph.values import map_columns
from feedline.plan.chunks import ChunkSize
from feedline.plan.expansion import OpenGenerator, PartBuilder
from feedline.plan.stages import Stage
from feedline.plan.tasks import Outcome, StageInputs, TaskSpec
from feedline.protocol import slots
from feedline.protocol.messages import Task


class ElementTask:
    """One task of a stage before the split: it reads a range of inputs and runs the operations.

    Its outputs are packed rows, and the bad samples that were left out of batches in them.
    """

    def __init__(
        self,
        stage: Stage,
        context: TaskContext,
        task: Task,
        spec: TaskSpec,
        inputs: StageInputs | None,
    ) -> None:
        self._stage = stage
        self._context = context
        self._task = task
        self._spec = spec
        self._inputs = inputs
        if context.on_error != "raise":
            context.on_error = "skip"
        # By position, the ordinals of the outputs that are wanted. None for all.
        self._wanted = dict(enumerate(inputs.ordinals or (), spec.base)) if inputs else None

    def perform(
        self, chunk: ChunkSize, generators: dict[int, OpenGenerator], may_stack: bool
    ) -> Outcome:
        """`generators` has the lane's unfinished expansions by position, from task to task."""
        context = self._context
        rows, position, skip = self._run(chunk, generators)
        if context.on_error == "skip" and context.epoch.is_read_by_all_ranks(self._stage.output):
            rows = self._confirm_failures(rows, chunk, position + bool(skip))
        with slots.writing_to(context.resources.writer):
            if may_stack and context.resources.writer:
                rows = _stacked(rows)
            return Outcome((rows.packed(), tuple(context.tolerated)), position, skip)

    def _run(self, chunk: ChunkSize, generators: dict[int, OpenGenerator]) -> tuple[Rows, int, int]:
        """The outputs, and the position and ordinal at which they end."""
        context, task = self._context, self._task
        if self._stage.expansion:
            self._foresee()
            count, work = (
                1 if task.skip else task.stop - task.start,
                partial(self._expand, generators),
            )
            return chunk.fit(context, count, task.part_bytes, work)[0]
        return *self._map_and_filter(chunk), 0

    def _foresee(self) -> None:
        node, source, spec = self._stage.expansion, self._stage.input, self._spec
        if node and node.inputs_ahead and source and not self._task.skip and not self._inputs:
            start = self._task.start - spec.base
            end = self._context.epoch.length(source) - spec.first
            value, *later = self._read(start, min(start + 1 + node.inputs_ahead, end)).values
            node.foresee(value, later)

    def _confirm_failures(self, rows: Rows, chunk: ChunkSize, stop: int) -> Rows:
        """Try what failed once more. Other ranks may not have met a failure that doesn't recur."""
        context, failures = self._context, rows.failures()
        doubtful = {row: bad for row, bad in failures.items() if bad.is_in_data and bad.can_skip}
        if not doubtful and not context.tolerated:
            return rows
        assert rows.positions is not None
        # Nothing says which position a batch's bad sample came from, so then all are read again.
        ordinals = {at: [0] for at in range(self._task.start, stop) if context.tolerated}
        for position, ordinal in rows.positions[list(doubtful)].tolist():
            ordinals.setdefault(position, []).append(ordinal)
        again = [bad for pair in ordinals.items() for bad in self._failures_at(*pair, chunk)]
        recurring = {bad.identity for bad in again if bad.is_in_data}

        def confirmed(bad: Failure) -> Failure:
            return bad if bad.identity in recurring else replace(bad, is_in_data=False)

        context.tolerated = list(map(confirmed, context.tolerated))
        if doubtful:
            values = enumerate(rows.values)
            rows = rows.with_values([confirmed(v) if row in doubtful else v for row, v in values])
        return rows

    def _failures_at(self, position: int, ordinals: list[int], chunk: ChunkSize) -> list[Failure]:
        context, failures = self._context, list[Failure]()
        task = self._task._replace(start=position, stop=position + 1, skip=0)
        generators: dict[int, OpenGenerator] = {}
        while task.start == position:
            fresh = TaskContext(context.epoch, context.runtime, context.resources)
            other = ElementTask(self._stage, fresh, task, self._spec, self._inputs)
            other._wanted = {position: ordinals}
            rows, start, skip = other._run(chunk, generators)
            failures += [*rows.failures().values(), *fresh.tolerated]
            task = task._replace(start=start, skip=skip)
        return failures

    def _map_and_filter(self, chunk: ChunkSize) -> tuple[Rows, int]:
        context, task = self._context, self._task
        parts, tolerated, position, size = list[Rows](), list[Failure](), task.start, 0
        while position < task.stop and size < task.part_bytes:
            work = partial(self._before_expansion, position)
            rows, count = chunk.fit(context, task.stop - position, task.part_bytes, work)
            parts.append(rows)
            tolerated += context.tolerated
            position, size = position + count, size + rows.weigh()
        context.tolerated = tolerated
        return join(parts), position

    def _expand(self, generators: dict[int, OpenGenerator], count: int) -> tuple[Rows, int, int]:
        stage, context, task = self._stage, self._context, self._task
        assert stage.expansion
        rows = self._before_expansion(task.start, count)
        context.byte_limit = math.inf  # from here on, the part limits itself
        part = PartBuilder(context, stage.expansion, rows, self._wanted or None, task.part_bytes)
        kept = generators.pop(task.start, None)
        kept = kept if kept and kept.made == task.skip else OpenGenerator()
        fill = partial(part.fill, task.start + count, task.skip, kept)
        position, left = calls.seeded(context, stage.expansion, rows.keys, fill)
        rows = part.rows()
        for node in stage.after:
            rows = node.apply(context, rows)
        if left:
            generators[position] = left
        return rows, position, left.made if left else 0

    def _before_expansion(self, start: int, count: int) -> Rows:
        offset = start - self._spec.base
        rows = self._read(offset, offset + count)
        rows.positions = np.zeros((count, 2), np.int64)
        rows.positions[:, 0] = np.arange(start, start + count)
        for node in self._stage.before:
            rows = node.apply(self._context, rows)
        return rows

    def _read(self, start: int, stop: int) -> Rows:
        stage, spec, inputs = self._stage, self._spec, self._inputs
        if stage.is_given_elements:
            assert inputs
            rows = Rows.unpacked(inputs.source).cut(start, stop)
            return rows if stage.is_light else rows.copied()
        index = inputs.source[start:stop] if inputs else spec.first + np.arange(start, stop)
        if stage.input is None:
            return Rows(position_keys(index, spec.pass_key), index, [spec.pass_key] * len(index))
        return stage.input.read(self._context, index, spec.pass_key)


def _stacked(rows: Rows) -> Rows:
    """Small samples as columns, from which batches are cut with no work for each sample."""
    fields = None
    if rows.listed and rows.weigh() < slots.SMALL_BYTES * len(rows):
        with contextlib.suppress(RecursionError):  # the codec names a sample that holds itself
            fields = alike_fields(rows.listed)
    return rows if fields is None else rows.with_columns(map_columns(Stack(), fields))
