"""What a trainer and a sequencer send each other."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from feedline.graph.failure import Failure
from feedline.graph.progress import MixPosition
from feedline.graph.save_point_format import StoredSavePoint
from feedline.plan.step_ranges import EpochPosition, ShardPosition
from feedline.stream.whole_steps import Ending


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

    # For each a `Step`, or if the last stage is the workers', a `StepInput`; both as plain tuples.
    steps: list[Any]
    # The position after each, as a change from that before it.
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
    shards = [
        _changed_shard(old, each)
        for old, each in zip(_padded(before.shards, changes), changes, strict=True)
    ]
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
