"""The split of a streamed pipe: cutting its samples into steps, and a rank's share from each.

A trainer or a sequencer runs it. `WholeSteps` gives the steps before any share is cut from them.
"""

import contextlib
from collections.abc import Generator
from functools import partial
from typing import NamedTuple

import numpy as np

from feedline.errors import DataError, FeedlineError
from feedline.graph.calls import redo_as_needed
from feedline.graph.contexts import EpochContext, Runtime, TaskContext
from feedline.graph.failure import BadSampleError, Failure
from feedline.graph.node import ENDLESS
from feedline.graph.random_keys import derive
from feedline.graph.reader import Pending
from feedline.graph.rows import Rows, join
from feedline.graph.snapshot import StoredSavePoint, mix_positions
from feedline.ops.batch import as_filler
from feedline.plan import last_steps, step_ranges
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition, Ranges, StepRange, StepSamples, first_pass_key
from feedline.plan.tasks import StepInput
from feedline.stream.epoch_readers import EpochReaders
from feedline.stream.lane import Executor, LaneOptions
from feedline.stream.snapshot_log import SnapshotLog, require_mark
from feedline.workers.job import TaskResources


class Split:
    """Reads `plan.stream` for one epoch, a step of all ranks at a time."""

    def __init__(self, plan: Plan, readers: EpochReaders, start: EpochPosition) -> None:
        self.readers = readers
        self._plan = plan
        # Whether the reader is past the step that is given, and that step's own bad samples.
        self._is_ahead = False
        self._left_out: tuple[Failure, ...] = ()
        # Opened now, so that workers begin on an epoch that is only being prefetched.
        self._first_pass: SnapshotLog | None = None
        if start == EpochPosition():
            self._first_pass = self._open(first_pass_key(plan.counting), start)

    def take_left_out(self) -> tuple[Failure, ...]:
        """The bad samples that were left out since the last call, up to the latest step."""
        left_out, self._left_out = self._left_out, ()
        return left_out if self._is_ahead else left_out + self.readers.take_tolerated()

    def one_pass(self, pass_key: int, position: EpochPosition) -> Ranges:
        source, self._first_pass = self._first_pass or self._open(pass_key, position), None
        with contextlib.closing(source):
            if position.samples:
                yield from iter(source.catch_up, None)
                require_mark(position.mark, source.mark())
            yield from self._steps(source, pass_key, position)

    def _open(self, pass_key: int, position: EpochPosition) -> SnapshotLog:
        assert self._plan.stream
        start = position.save_point.parsed if position.save_point else None
        return SnapshotLog(self.readers, self._plan.stream, pass_key, start, position.samples)

    def _steps(self, source: SnapshotLog, pass_key: int, position: EpochPosition) -> Ranges:
        plan, (first, counters, stored, _, mixes, _) = self._plan, position
        tail = plan.tail(self.readers.epoch, first)
        members_done = counters[0] if counters and not plan.batch else 0
        following: Rows | Exception | None = None
        while True:
            if isinstance(following, Exception):
                raise following
            rows: Rows | Pending | None = following
            while not isinstance(rows, Rows):
                rows = source.take(tail.size_at(first) if tail else plan.stride)
                if isinstance(rows, Pending):
                    yield rows
            if not plan.steps_for(len(rows)):
                return
            key, end = pass_key, first + len(rows)
            mark = source.mark() if len(rows) == plan.stride else None
            if members_done:
                # With a key of its own, since the step before may have begun with the same list.
                key = derive(pass_key, members_done)
                rows, members_done = last_steps.without_members(rows, members_done), 0
            if plan.stream in plan.graph.counted:
                mixes = mix_positions(self.readers.epoch, source.progress(), mixes)
            if plan.evens_last_steps:
                following = yield from self._look_ahead(source, rows)
                if isinstance(following, Rows) and self._ends_unevenly(rows, following):
                    # The save point stays, as it must lie before the first of these steps' ends.
                    start = EpochPosition(first, (), stored, (), mixes)
                    source.close()
                    yield from self._last_steps(pass_key, key, start, rows, following)
                    return
            if (save_point := source.at(end)) is not (stored and stored.parsed):
                stored = StoredSavePoint(save_point)
            mark = mark if save_point.elements < end else None
            after = EpochPosition(end, (), stored, (), mixes, mark)
            samples = StepSamples(key, first, rows)
            yield StepRange(pass_key, first, end, plan.stride, 1, (), samples, after)
            first, self._is_ahead = end, False

    def _look_ahead(
        self, source: SnapshotLog, rows: Rows
    ) -> Generator[Pending, None, Rows | Exception | None]:
        """The next step's samples, or the error in their place. None once they suffice for all."""
        plan = self._plan
        if len(rows) < plan.stride:
            return rows.cut(0, 0)
        self._left_out, self._is_ahead = self.take_left_out(), True
        try:
            while isinstance(following := source.take(plan.stride), Pending):
                if source.gathered >= plan.world_size:
                    return None
                yield following
        except Exception as error:
            return error
        return following

    def _ends_unevenly(self, rows: Rows, following: Rows) -> bool:
        """Whether `rows` is the last step that can be evened, or the one to even the last with."""
        plan = self._plan
        if plan.batch:
            return 0 < len(following) < plan.world_size
        if not len(following):
            return True
        left = last_steps.members_in(following)
        return left < plan.world_size and last_steps.members_in(rows) + left >= 2 * plan.stride

    def _last_steps(
        self, pass_key: int, key: int, start: EpochPosition, rows: Rows, following: Rows
    ) -> Ranges:
        plan, first = self._plan, start.samples
        rows = join([rows, following]) if len(following) else rows
        end, members_done = first + len(rows), 0

        def step(samples: Rows, stop: int, counters: tuple[tuple[int, int], ...] = ()) -> StepRange:
            given = StepSamples(key, first, samples, None, not plan.batch)
            after = start._replace(samples=stop)
            return StepRange(key, first, stop, plan.stride, 1, counters, given, after)

        if len(following):
            if plan.batch:
                tail = last_steps.tail_of_two(first, end, plan.stride, plan.world_size)
                assert tail
                samples = rows.cut(0, done := tail.size_at(first))
            else:
                samples, done, members_done = last_steps.first_of_two_rounds(rows, plan.stride)
            met, later = self._left_out + self.readers.take_tolerated(), 0
            if met:
                between = start._replace(samples=first + done)
                later = yield from self._left_out_after(pass_key, between)
            self._left_out = met[: (earlier := max(len(met) - later, 0))]
            yield step(samples, first + done, ((members_done, 0),) if members_done else ())
            self._left_out += met[earlier:]
            rows = last_steps.without_members(rows.cut(done, len(rows)), members_done)
            first, key = first + done, derive(key, members_done) if members_done else key
        self._is_ahead = False
        yield step(rows if plan.batch else last_steps.divided(rows, plan.stride), end)

    def _left_out_after(
        self, pass_key: int, position: EpochPosition
    ) -> Generator[Pending, None, int]:
        """How many bad samples a resume between the last two steps meets, and so lists itself."""
        met: list[Failure] = []
        with contextlib.closing(self._open(pass_key, position)) as source:
            while True:
                with self.readers.left_out.diverted(met.append):
                    found = source.take(2 * self._plan.stride)
                if not isinstance(found, Pending):
                    return len(met)
                yield found


def share_of_step(plan: Plan, epoch: EpochContext, step: StepSamples) -> tuple[Rows, int]:
    """This rank's samples of a step, and how many of the last are filler. Spares follow them."""
    rows = step.rows
    assert rows is not None
    start, count, padding = plan.share(epoch, 0 if step.first == ENDLESS else len(rows))
    if not padding and not plan.needs_spare:
        return rows if count == len(rows) else rows.cut(start, start + count), 0
    chosen = [*range(start, start + count), *np.arange(padding) % len(rows)]
    if plan.needs_spare and (plan.batch or len(rows) > 1):
        # Pieces of one list fail together, so any of the others may be needed.
        spares = plan.world_size - 1 if step.is_divided else 1
        chosen += [(chosen[-1] + 1 + number) % len(rows) for number in range(spares)]
    share = rows.select(chosen)
    if not padding:
        return share, 0
    return (share if plan.batch else as_filler(share)).copied(), padding


class WholeStep(NamedTuple):
    """A step, the position after it, and the bad samples that were left out on the way to it."""

    samples: StepSamples
    position: EpochPosition
    left_out: tuple[Failure, ...]

    def weigh(self) -> int:
        return 0 if self.samples.rows is None else self.samples.rows.weigh()

    def input_for(self, plan: Plan, epoch: EpochContext) -> StepInput:
        """What the last stage needs to make this rank's batch."""
        pass_key, first, rows, shard, _ = self.samples
        if rows is None:
            return StepInput(pass_key, first, shard, None, 0)
        share, padding = share_of_step(plan, epoch, self.samples)
        return StepInput(pass_key, first, shard, share.packed(not plan.only_collates), padding)


class Ending(NamedTuple):
    """What follows the last step: more bad samples, and what cut the epoch short."""

    left_out: tuple[Failure, ...] = ()
    error: Failure | Exception | None = None


class WholeSteps:
    """Follows the stream from a position. Like a reader, it never waits."""

    def __init__(
        self,
        plan: Plan,
        runtime: Runtime,
        executor: Executor,
        number: int,
        position: EpochPosition,
        lanes: LaneOptions,
    ) -> None:
        self._plan = plan
        self._number = number
        self._runtime = runtime
        self._balance = plan.batch.balance if plan.batch and plan.world_size > 1 else None
        self._readers_for = partial(EpochReaders, runtime=runtime, executor=executor, lanes=lanes)
        self._splits: list[Split] = []
        # By shard: the readers that are looking for its filler, and what they have found.
        self._searches: dict[int, tuple[EpochReaders, Ranges]] = {}
        self._fillers: dict[int, StepSamples] = {}
        self._ending: Ending | None = None
        self._ranges: Ranges = iter(())
        try:
            step_ranges.require_equal_steps(plan, number)
            self._ranges = self._rank_ranges(position)
        except FeedlineError as error:  # raised at the first step, since this may be a prefetch
            self._end(error)

    @property
    def is_nearly_done(self) -> bool:
        """Whether the workers are about to run out of work for it."""
        splits = self._splits
        return bool(self._ending or (splits and all(s.readers.is_nearly_done for s in splits)))

    def poll(self) -> WholeStep | Pending | Ending:
        if self._ending:
            return self._ending
        try:
            found = next(self._ranges, None)
            if self._balance and isinstance(found, StepRange):
                found = self._balanced(found)
        except Exception as error:  # raised only after the earlier steps have been delivered
            return self._end(error.failure if isinstance(error, BadSampleError) else error)
        if found is None:
            return self._end(None)
        if isinstance(found, Pending):
            return found
        assert found.samples
        return WholeStep(found.samples, found.position_after(1), self._left_out())

    def close(self) -> None:
        for split in self._splits:
            split.readers.close()
        for readers, _ in self._searches.values():
            readers.close()
        self._ranges, self._splits, self._searches, self._fillers = iter(()), [], {}, {}

    def _balanced(self, step: StepRange) -> StepRange:
        """Done here once, for all the ranks that will cut their shares from this step."""
        plan, balance, samples = self._plan, self._balance, step.samples
        assert plan.batch and balance and samples and samples.rows
        context = TaskContext(self._splits[0].readers.epoch, self._runtime, TaskResources())
        with self._runtime.rngs.preserved():
            costs = redo_as_needed(partial(balance.costs, context, samples.rows))
        order = plan.batch.balanced(context.epoch, costs, plan.world_size)
        return step._replace(samples=samples._replace(rows=samples.rows.select(order)))

    def _rank_ranges(self, position: EpochPosition) -> Ranges:
        plan = self._plan
        if not plan.shards:
            return self._shard_ranges(plan, position)
        ranges = {
            shard: self._shard_ranges(plan.for_shard(shard), start)
            for shard, _, start in step_ranges.shard_positions(plan, position)
            if start is not None
        }
        turns = partial(step_ranges.in_turn, plan, self._number, ranges, self._filler)
        return step_ranges.step_ranges(plan.rank_counting, lambda _, at: turns(at), 0, position)

    def _shard_ranges(self, plan: Plan, start: EpochPosition) -> Ranges:
        if plan.stream is None:
            return step_ranges.indexed_ranges(plan, self._number, start)
        self._splits.append(split := self._split(plan, start))
        one_pass = step_ranges.in_step(plan, self._number, split.one_pass, self._filler)
        return step_ranges.step_ranges(plan.counting, one_pass, 0, start)

    def _split(self, plan: Plan, start: EpochPosition) -> Split:
        return Split(plan, self._readers_for(plan, plan.epoch(self._number)), start)

    def _filler(self, shard: int) -> StepSamples | Pending:
        """A stream's filler is made of the shard's first step, which is read once more."""
        if self._plan.stream is None:
            return step_ranges.indexed_filler(shard)
        if shard in self._fillers:
            return self._fillers[shard]
        if shard not in self._searches:
            split = self._split(self._plan.for_shard(shard), EpochPosition())
            ranges = split.one_pass(first_pass_key(self._plan.counting), EpochPosition())
            self._searches[shard] = split.readers, ranges
        if isinstance(found := next(self._searches[shard][1], None), Pending):
            return found
        self._searches.pop(shard)[0].close()
        if not found or not found.samples:
            raise DataError(
                f"sharding_filter: shard {shard} has no good sample, so its rank can't keep in "
                "step with the others. See loader.errors, and mend the data."
            )
        own = shard if self._plan.shards else None
        self._fillers[shard] = found.samples._replace(first=ENDLESS, shard=own)
        return self._fillers[shard]

    def _left_out(self) -> tuple[Failure, ...]:
        return tuple([bad for split in self._splits for bad in split.take_left_out()])

    def _end(self, error: Failure | Exception | None) -> Ending:
        self._ending = Ending(self._left_out(), error)
        return self._ending
