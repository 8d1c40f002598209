"""The split of a streamed pipe: cutting its samples into steps, and a rank's share from each."""

import contextlib

import numpy as np

from feedline.graph.contexts import EpochContext
from feedline.graph.node import ENDLESS
from feedline.graph.progress import mix_positions
from feedline.graph.reader import Pending
from feedline.graph.rows import Rows
from feedline.graph.save_point_format import StoredSavePoint
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition, Ranges, StepRange, StepSamples, first_pass_key
from feedline.stream.epoch_readers import EpochReaders
from feedline.stream.marks import require_mark
from feedline.stream.snapshot_log import SnapshotLog


class Split:
    """Reads `plan.stream` for one epoch, a step of all ranks at a time."""

    def __init__(self, plan: Plan, readers: EpochReaders, start: EpochPosition) -> None:
        self.readers = readers
        # Whether a pass gave fewer steps than its length promised.
        self.fell_short = False
        self._plan = plan
        # Opened now, so that workers begin on an epoch that is only being prefetched.
        self._first_pass: SnapshotLog | None = None
        if start == EpochPosition():
            self._first_pass = self._open(first_pass_key(plan.counting), start)

    def one_pass(self, pass_key: int, position: EpochPosition) -> Ranges:
        plan, stored, mixes = self._plan, position.save_point, position.mixes
        source, self._first_pass = self._first_pass or self._open(pass_key, position), None
        with contextlib.closing(source):
            if position.samples:
                yield from iter(source.catch_up, None)
                require_mark(position.mark, source.mark())
                self.readers.forget_replayed()
            while True:
                if isinstance(rows := source.take(plan.stride), Pending):
                    yield rows
                elif plan.steps_for(len(rows)):
                    first, end = source.count - len(rows), source.count
                    if (save_point := source.at(end)) is not (stored and stored.parsed):
                        stored = StoredSavePoint(save_point)
                    if plan.stream in plan.graph.counted:
                        mixes = mix_positions(self.readers.epoch, source.progress(), mixes)
                    samples = StepSamples(pass_key, first, rows)
                    is_behind = save_point.elements < end and len(rows) == plan.stride
                    mark = source.mark() if is_behind else None
                    after = EpochPosition(end, (), stored, (), mixes, mark)
                    yield StepRange(pass_key, first, end, plan.stride, 1, (), samples, after)
                else:
                    return self._note_if_short(source.count)

    def _open(self, pass_key: int, position: EpochPosition) -> SnapshotLog:
        assert self._plan.stream
        start = position.save_point.parsed if position.save_point else None
        return SnapshotLog(self.readers, self._plan.stream, pass_key, start, position.samples)

    def _note_if_short(self, samples: int) -> None:
        """A length is known only by assuming that what repeats without end is never empty."""
        plan, epoch = self._plan, self.readers.epoch
        expected = plan.steps_for(plan.samples_in_pass(epoch))
        if (plan.steps_for(samples) or 0) < (1 if expected is None else expected):
            self.fell_short |= plan.steps(epoch.number) not in (None, ENDLESS)


def share_of_step(plan: Plan, epoch: EpochContext, rows: Rows) -> tuple[Rows, int]:
    """This rank's samples of a step, and how many of the last are filler. A spare follows them."""
    start, count, padding = plan.share(epoch, len(rows))
    if plan.needs_spare and len(rows) > 1:
        own = 0 if padding else start
        return rows.select([own, (own + 1) % len(rows)]), padding
    if not padding:
        return rows if count == len(rows) else rows.cut(start, start + count), 0
    chosen = [*range(start, start + count), *np.arange(padding) % len(rows)]
    return rows.select(chosen).copied(), padding
