"""One rank's steps as a sequencer sends them, and the trainer's end of that lane."""

import pickle
import zlib
from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from feedline.graph.failure import Failure
from feedline.graph.node import ENDLESS
from feedline.graph.reader import Pending
from feedline.graph.snapshot import MixPosition, StoredSavePoint
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition, ShardPosition
from feedline.plan.tasks import StackedSteps, Step, StepInput, each_step
from feedline.protocol.messages import SEQUENCER_PARTS
from feedline.protocol.timing import Timing
from feedline.stream.lane import Executor, LaneOptions
from feedline.stream.split import Ending


class Opening(NamedTuple):
    """What comes with a lane's first request."""

    # As a change from the start of the epoch.
    position: Any
    # The most steps in one part, or 0 for no limit.
    most_steps: int
    # Whether the trainer wants the timing of each task, and not only their sum.
    is_traced: bool


class SequencedPart(NamedTuple):
    """Some consecutive steps of one rank."""

    # A `StepInput` for each step as a plain tuple, unless the sequencer finishes the steps.
    inputs: list[tuple[Any, ...]]
    finished: list[list[Step] | StackedSteps]
    # The position after each step, as a change from the position before it.
    positions: list[Any]
    left_out: list[tuple[Failure, ...]]
    ending: Ending | None
    is_nearly_done: bool
    # The `Timing` of the workers' tasks since the sequencer's last part, for a trace.
    timings: Sequence[bytes]


def change(before: EpochPosition, after: EpochPosition) -> tuple[Any, ...]:
    """`after` as plain data. Save points are long and seldom change, so only new ones are in it."""
    is_same = after.save_point is before.save_point or after.save_point == before.save_point
    save_point = is_same or (after.save_point and after.save_point.text)
    if not (after.counters or after.shards or after.mixes):
        return after.samples, save_point, after.mark, None
    shards = [
        None if shard == old else [*shard[:2], _change_in_shard(old, shard)]
        for old, shard in zip(_padded(before.shards, after.shards), after.shards, strict=True)
    ]
    mixes = [[*mix[:2], list(map(list, mix.inputs))] for mix in after.mixes]
    # As bytes, since the codec would make a Python call for each list.
    return after.samples, save_point, after.mark, pickle.dumps((after.counters, shards, mixes))


def changed(before: EpochPosition, data: Sequence[Any]) -> EpochPosition:
    samples, text, mark, rest = data
    save_point = before.save_point if text is True else text and StoredSavePoint(text)
    if rest is None:
        return EpochPosition(samples, (), save_point, mark=mark)
    counters, changes, mixes = pickle.loads(rest)
    pairs = zip(_padded(before.shards, changes), changes, strict=True)
    shards = [_changed_shard(old, each) for old, each in pairs]
    mixes = tuple(map(MixPosition.from_data, mixes))
    return EpochPosition(samples, counters, save_point, tuple(shards), mixes, mark)


def _padded(shards: Sequence[ShardPosition], like: Sequence[Any]) -> Sequence[ShardPosition]:
    return shards or [ShardPosition(-1, 0, None)] * len(like)


def _change_in_shard(old: ShardPosition, new: ShardPosition) -> tuple[Any, ...] | None:
    return None if new.position is None else change(old.position or EpochPosition(), new.position)


def _changed_shard(old: ShardPosition, data: Sequence[Any] | None) -> ShardPosition:
    if data is None:
        return old
    shard, steps, inner = data
    return ShardPosition(shard, steps, inner and changed(old.position or EpochPosition(), inner))


class RankStep(NamedTuple):
    """The position after a step, and the bad samples that were left out on the way to it."""

    position: EpochPosition
    left_out: tuple[Failure, ...]
    # What the last stage makes the step of, unless the sequencer has finished the step.
    input: StepInput | None = None
    finished: Step | None = None


def stream_number(plan: Plan) -> int:
    """A number that is equal for plans that give the same steps. A collision costs only time."""
    return 1 + zlib.crc32(plan.encoded_settings)


class SequencedSteps:
    """Reads a lane of the sequencer. If that is lost, it opens another from its last position."""

    def __init__(self, plan: Plan, executor: Executor, number: int, start: EpochPosition) -> None:
        self.is_nearly_done = False
        self._plan = plan
        self._executor = executor
        self._spec = plan.task_spec(number, 0)
        self._position = start
        self._ready: deque[RankStep] = deque()
        self._ending: Ending | None = None
        self._open_lane()

    def poll(self) -> RankStep | Pending | Ending:
        while not self._ready:
            if self._ending:
                return self._ending
            if self._lane.is_lost:
                self._lane.close()
                self._open_lane()
            if self._lane.asked < ENDLESS:
                self._lane.ask(self._spec, ENDLESS - self._lane.asked)
            if not self._lane.poll():
                return Pending(self._lane.wait)
            self._receive()
        return self._ready.popleft()

    def close(self) -> None:
        self._lane.close()
        self._ready.clear()

    def _open_lane(self) -> None:
        """Ask only for the lane's first position, which gives no step but sets the workers going.

        So an epoch that is merely prefetched doesn't fill a second shuffle buffer.
        """
        plan, prefetch = self._plan, self._plan.settings.prefetch
        options = LaneOptions(
            prefetch=prefetch,
            has_elements=not plan.only_collates,
            to_sequencer=True,
            stream=stream_number(plan.for_all_ranks),
        )
        self._lane = self._executor.open_lane(plan.sequencer_stage, options)
        opening = Opening(
            position=change(EpochPosition(), self._position),
            most_steps=prefetch and max(prefetch // SEQUENCER_PARTS, 1),
            is_traced=self._executor.meter.timeline is not None,
        )
        self._lane.ask(self._spec, 1, tuple(opening))

    def _receive(self) -> None:
        part = SequencedPart._make(self._lane.receive())
        inputs = map(StepInput._make, part.inputs)
        finished = chain.from_iterable(map(each_step, part.finished))
        for data, left_out in zip(part.positions, part.left_out, strict=True):
            self._position = changed(self._position, data)
            step = RankStep(self._position, left_out, next(inputs, None), next(finished, None))
            self._ready.append(step)
        self._ending, self.is_nearly_done = part.ending, part.is_nearly_done
        if (timeline := self._executor.meter.timeline) is not None:
            timeline += map(Timing.from_bytes, part.timings)
