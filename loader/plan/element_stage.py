"""Doing a task of a stage before the split, whose elements the client orders, groups or batches."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from feedline.batchify.stack import stacked_if_alike
from feedline.graph import calls, strands
from feedline.graph.contexts import TaskContext
from feedline.graph.failure import Failure
from feedline.graph.node import Node
from feedline.graph.random_keys import position_keys
from feedline.graph.rows import Rows, join
from feedline.ops.packing.documents import Documents
from feedline.ops.sizes import as_columns, is_small
from feedline.ops.sources import Source
from feedline.plan import lending
from feedline.plan.batch_retry import BatchRetry, may_lose_rows, mended_read
from feedline.plan.expansion import BatchFailed, Inputs, Mending, OpenGenerator, PartBuilder
from feedline.plan.stages import Stage, applied, chain_to
from feedline.plan.tasks import ChunkSize, Outcome, StageInputs, TaskSpec
from feedline.plan.unused_inputs import MadeInputs, UnusedInputs
from feedline.protocol import slots
from feedline.protocol.messages import Task


class _Part(NamedTuple):
    """Outputs of an expansion, and the position and ordinal at which they end."""

    rows: Rows
    position: int
    skip: int
    fullness: float


@dataclass(eq=False)
class ElementTask:
    """One task of a stage before the split: it reads a range of inputs and runs the operations.

    Its outputs are packed rows, and by position the bad samples that were left out of batches.
    """

    stage: Stage
    context: TaskContext
    task: Task
    spec: TaskSpec
    inputs: StageInputs | None
    unused: UnusedInputs

    def __post_init__(self) -> None:
        context, inputs = self.context, self.inputs
        if context.on_error != "raise":
            context.on_error = "skip"
        context.mend = mended_read
        # Its one copy can go straight to the slot, where no user's code may get to keep it.
        context.outgoing = self.stage.output if type(self.stage.output) is Documents else None
        # A call that stalls or kills will end the stream. That mustn't wait for later positions,
        # which may do the same, so they are read one at a time.
        self._nears_end = calls.has_fatal_calls(self.task) and context.on_error == "raise"
        self._within: dict[int, list[Failure]] = {}
        # By position, the ordinals of the outputs that are wanted. None for all.
        self._wanted = dict(enumerate(inputs.ordinals or (), self.spec.base)) if inputs else None

    def perform(
        self, chunk: ChunkSize, generators: dict[int, OpenGenerator], may_stack: bool
    ) -> Outcome:
        """`generators` has the lane's unfinished expansions by position, from task to task."""
        context = self.context
        rows, position, skip = self._run(chunk, generators)
        if context.on_error == "skip" and context.epoch.is_read_by_all_ranks(self.stage.output):
            rows = self._confirm_failures(rows, chunk)
        with slots.writing_to(context.resources.writer):
            if context.resources.writer and is_small(rows):
                rows = _in_columns(rows, may_stack)
            # Whoever cuts and joins columns needs their arrays.
            context.resources.sends_places &= rows.columns is None and rows.batches is None
            return Outcome((rows.packed(), tuple(self._within.items())), position, skip)

    def _run(self, chunk: ChunkSize, generators: dict[int, OpenGenerator]) -> tuple[Rows, int, int]:
        """The outputs, and the position and ordinal at which they end."""
        context, task = self.context, self.task
        if self.stage.expansion:
            self._foresee()
            count = 1 if task.skip else task.stop - task.start
            work = partial(self._expand_and_mend, generators)
            (rows, position, skip, fullness), _ = chunk.fit(context, count, task.part_bytes, work)
            if not task.skip:
                chunk.note_part(position + bool(skip) - task.start, fullness)
        else:
            (rows, position), skip = self._map_and_filter(chunk), 0
        # An input may be read for several parts. Its bad samples go with the one that begins it.
        begun = range(task.start + bool(task.skip), position + bool(skip))
        self._within = {at: some for at, some in self._within.items() if some and at in begun}
        return rows, position, skip

    def _foresee(self) -> None:
        node, source, spec = self.stage.expansion, self.stage.input, self.spec
        if node and node.inputs_ahead and source and not self.task.skip and not self.inputs:
            start = self.task.start - spec.base
            end = self.context.epoch.length(source) - spec.first
            value, *later = self._read(start, min(start + 1 + node.inputs_ahead, end)).values
            node.foresee(value, later)

    def _confirm_failures(self, rows: Rows, chunk: ChunkSize) -> Rows:
        """Try what failed once more. Other ranks may not have met a failure that doesn't recur."""
        failures = rows.failures()
        doubtful = {row: bad for row, bad in failures.items() if bad.is_in_data and bad.can_skip}
        if not doubtful and not self._within:
            return rows
        assert rows.positions is not None
        ordinals = {position: [0] for position in self._within}
        for position, ordinal in rows.positions[list(doubtful)].tolist():
            ordinals.setdefault(position, []).append(ordinal)
        again = [bad for pair in ordinals.items() for bad in self._failures_at(*pair, chunk)]
        recurring = {bad.identity for bad in again if bad.is_in_data}

        def confirmed(bad: Failure) -> Failure:
            return bad if bad.identity in recurring else replace(bad, is_in_data=False)

        self._within = {at: list(map(confirmed, some)) for at, some in self._within.items()}
        if doubtful:
            values = enumerate(rows.values)
            rows = rows.with_values([confirmed(v) if row in doubtful else v for row, v in values])
        return rows

    def _failures_at(self, position: int, ordinals: list[int], chunk: ChunkSize) -> list[Failure]:
        context, failures = self.context, list[Failure]()
        task = self.task._replace(start=position, stop=position + 1, skip=0)
        generators: dict[int, OpenGenerator] = {}
        while task.start == position:
            fresh = TaskContext(context.epoch, context.runtime, context.resources)
            other = ElementTask(self.stage, fresh, task, self.spec, self.inputs, UnusedInputs())
            other._wanted = {position: ordinals}
            rows, start, skip = other._run(chunk, generators)
            failures += [*rows.failures().values(), *other._within.get(position, ())]
            task = task._replace(start=start, skip=skip)
        return failures

    def _map_and_filter(self, chunk: ChunkSize) -> tuple[Rows, int]:
        context, task = self.context, self.task
        parts, position, size = list[Rows](), task.start, 0
        while position < task.stop and size < task.part_bytes and not context.last_failure:
            work = partial(self._before_expansion, position)
            most = 1 if self._nears_end else task.stop - position
            rows, count = chunk.fit(context, most, task.part_bytes, work)
            parts.append(rows)
            position += count
            size += lending.bytes_held(rows) if context.lender else rows.weigh()
        return join(parts), position

    def _expand_and_mend(self, generators: dict[int, OpenGenerator], count: int) -> _Part:
        mendings: dict[int, Mending] = {}
        while True:
            try:
                return self._expand(generators, count, mendings)
            except BatchFailed as failed:
                position, count = failed.position, failed.position + 1 - self.task.start
                sifted = self._retry.sifted(position, self.stage.expansion)
                mendings[position] = failed.mending(sifted, self._within.get(position, []))

    def _expand(
        self, generators: dict[int, OpenGenerator], count: int, mendings: dict[int, Mending]
    ) -> _Part:
        """What it takes from earlier tasks is gone if it raises, so another try starts afresh."""
        stage, context, task = self.stage, self.context, self.task
        assert stage.expansion
        first = generators.pop(task.start, None)
        first = first if first and first.made == task.skip else OpenGenerator()
        made, stop = None, task.start + count
        if (inputs := first.input) is None:
            made = self._made_inputs(count)
            positions, rows, self._within = made.between(task.start, stop)
            stop = positions.stop
            inputs = Inputs(rows, stage.expansion.traced(context.epoch.graph.codes, rows))
        context.byte_limit = math.inf  # from here on, the part limits itself
        part = PartBuilder(
            context, stage.expansion, inputs, self._wanted, task.part_bytes, mendings
        )
        fill = partial(part.fill, stop, task.skip, first)
        position, left = calls.seeded(context, stage.expansion, inputs.rows.keys, fill)
        fullness = 1 if left or position < stop else part.fullness
        with slots.writing_to(None if stage.after else context.resources.writer):
            rows = part.rows()
        rows = applied(context, stage.after, rows)
        if left:
            generators[position] = left
        if made and not task.fatal and (used := position + bool(left)) < made.positions.stop:
            self.unused.keep(task.lane, made.between(used, made.positions.stop))
        return _Part(rows, position, left.made if left else 0, fullness)

    def _made_inputs(self, count: int) -> MadeInputs:
        """Those that an earlier task has left, however many they are, or else so many new ones."""
        context, start = self.context, self.task.start
        if made := self.unused.take(self.task.lane, start):
            return made
        rows = self._before_expansion(start, count)
        if context.last_failure:  # the last input has it, and those before are still to be done
            assert rows.positions is not None
            count, context.last_failure = int(rows.positions[-1, 0]) + 1 - start, None
        return MadeInputs(range(start, start + count), rows, self._within)

    def _before_expansion(self, start: int, count: int) -> Rows:
        context = self.context
        context.last_failure, node = None, self.stage.expansion or self.stage.output
        source = context.epoch.shortcuts.lenders.get(node)
        lends = isinstance(source, Source) and lending.lends(context, source)
        context.lender = source if lends and not self.task.fatal else None
        is_by_position = self._nears_end or may_lose_rows(context, node)
        if (concurrent := self.stage.concurrent) and count > 1 and not self._nears_end:
            has_lists = max(concurrent.values()) > 1
            if is_by_position or has_lists:
                return self._together(range(start, start + count))
        if not is_by_position:
            return self._through_chain(start, count)
        parts = []
        for position in range(start, start + count):
            context.tolerated = []
            parts.append(self._through_chain(position, 1))
            self._within[position], context.tolerated = context.tolerated, []
            if context.last_failure:
                break
        return join(parts)

    def _together(self, positions: range) -> Rows:
        """Positions that are made one by one, with their concurrent calls in flight at once."""
        each = [replace(self, context=self.context.for_strand()) for _ in positions]
        pairs = list(zip(each, positions, strict=True))
        if self.stage.is_given_elements:
            for one in each:
                one._given = self._given
        parts = strands.in_turns(partial(one._through_chain, at, 1) for one, at in pairs)
        self._within |= {at: one.context.tolerated for one, at in pairs}
        return join(parts)

    def _through_chain(self, start: int, count: int) -> Rows:
        offset = start - self.spec.base
        rows = self._read(offset, offset + count)
        rows.positions = np.zeros((count, 2), np.int64)
        rows.positions[:, 0] = np.arange(start, start + count)
        if isinstance(source := self.context.lender, Source):
            return lending.filtered(self.context, source, self.stage.before, rows)
        rows = applied(self.context, self.stage.before, rows)
        assert rows.positions is not None
        return self._retry.mended(rows, rows.positions[:, 0]) if self.stage.before else rows

    @property
    def _retry(self) -> BatchRetry:
        stage, base = self.stage, self.spec.base
        maps, source = (), stage.input
        if source and not stage.is_given_elements:
            maps, source = chain_to(source, lambda each: each.random_access)

        def read(position: int) -> Rows:
            return self._read(position - base, position - base + 1, source)

        return BatchRetry(self.context, [*maps, *stage.before], read)

    @cached_property
    def _given(self) -> Rows:
        assert self.inputs
        return Rows.unpacked(self.inputs.source)

    def _read(self, start: int, stop: int, source: Node | None = None) -> Rows:
        """From the stage's input, or from a `source` that has only maps between it and that."""
        stage, spec, inputs = self.stage, self.spec, self.inputs
        if stage.is_given_elements:
            rows = self._given.cut(start, stop)
            return rows if stage.is_light else rows.copied()
        index = inputs.source[start:stop] if inputs else spec.first + np.arange(start, stop)
        if stage.input is None:
            return Rows(position_keys(index, spec.pass_key), index, [spec.pass_key] * len(index))
        return (source or stage.input).read(self.context, index, spec.pass_key)


def _in_columns(rows: Rows, may_stack: bool) -> Rows:
    """Alike samples as columns, from which batches are cut with no work for each sample."""
    columns = stacked_if_alike(rows.values) if may_stack else None
    if columns is None:
        columns = as_columns(rows.values)
    return rows if columns is None else rows.with_columns(columns)
