"""An epoch's steps before any rank's share is cut from them. A trainer or a sequencer runs this."""

from functools import partial
from typing import NamedTuple

from feedline.errors import DataError, FeedlineError
from feedline.graph.contexts import EpochContext, Runtime
from feedline.graph.failure import BadSampleError, Failure
from feedline.graph.node import ENDLESS
from feedline.graph.reader import Pending
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import (
    EpochPosition,
    Ranges,
    StepSamples,
    first_pass_key,
    in_step,
    in_turn,
    indexed_filler,
    indexed_ranges,
    require_equal_steps,
    shard_positions,
    step_ranges,
)
from feedline.plan.tasks import StepInput
from feedline.stream.epoch_readers import EpochReaders
from feedline.stream.lane import Executor, LaneOptions
from feedline.stream.split import Split, share_of_step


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
        self._readers_for = partial(EpochReaders, runtime=runtime, executor=executor, lanes=lanes)
        self._splits: list[Split] = []
        # By shard: the readers that are looking for its filler, and what they have found.
        self._searches: dict[int, tuple[EpochReaders, Ranges]] = {}
        self._fillers: dict[int, StepSamples] = {}
        self._ending: Ending | None = None
        self._ranges: Ranges = iter(())
        try:
            require_equal_steps(plan, number)
            self._ranges = self._rank_ranges(position)
        except FeedlineError as error:  # it is for the first step: this may be a mere prefetch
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
        except Exception as error:  # it is for after the steps before it, which may be read ahead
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

    def _rank_ranges(self, position: EpochPosition) -> Ranges:
        plan = self._plan
        if not plan.shards:
            return self._shard_ranges(plan, position)
        ranges = {
            shard: self._shard_ranges(plan.for_shard(shard), start)
            for shard, _, start in shard_positions(plan, position)
            if start is not None
        }
        turns = partial(in_turn, plan, self._number, ranges, self._filler)
        return step_ranges(plan.rank_counting, lambda _, start: turns(start), 0, position)

    def _shard_ranges(self, plan: Plan, start: EpochPosition) -> Ranges:
        if plan.stream is None:
            return indexed_ranges(plan, self._number, start)
        self._splits.append(split := self._split(plan, start))
        one_pass = in_step(plan, self._number, split.one_pass, self._filler)
        return step_ranges(plan.counting, one_pass, 0, start)

    def _split(self, plan: Plan, start: EpochPosition) -> Split:
        return Split(plan, self._readers_for(plan, plan.epoch(self._number)), start)

    def _filler(self, shard: int) -> StepSamples | Pending:
        """A stream's filler is made of the shard's first step, which is read once more."""
        if self._plan.stream is None:
            return indexed_filler(shard)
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
