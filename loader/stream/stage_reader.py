"""Reading, in order, the elements that workers make in one stage."""

from abc import abstractmethod
from collections import deque
from dataclasses import replace
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from feedline.columns.values import weigh
from feedline.graph import error_policy
from feedline.graph.contexts import EpochContext
from feedline.graph.failure import Failure, Place
from feedline.graph.node import ENDLESS
from feedline.graph.random_keys import Indices
from feedline.graph.reader import HeldBack, Item, LeftOut, Pending, Reader, Run
from feedline.graph.rows import Rows
from feedline.graph.snapshot import Address, Addresses, Progress, StageAddress, StageSnapshot, named
from feedline.plan.error_count import samples_each
from feedline.plan.stages import Stage
from feedline.plan.tasks import StageInputs, TaskSpec
from feedline.stream.lane import Lane, ReadAhead
from feedline.stream.snapshot_log import SnapshotLog


class StagePass(NamedTuple):
    """What a reader needs for one pass over a stage."""

    stage: Stage
    epoch: EpochContext
    lane: Lane
    spec: TaskSpec
    # How many outputs of the first input to pass over.
    skip: int
    left_out: LeftOut
    # Whether a bad sample keeps its place as an element, for a `zip` to drop with its tuple.
    passes_failures: bool


class _Bad(NamedTuple):
    """A bad sample of the stage. It has a `row` if it keeps its place."""

    failure: Failure
    position: int
    ordinal: int
    key: int
    row: Rows | None


class StageReader(Reader):
    """Hands out the parts of a lane by element or in runs, and knows how far it has got."""

    in_bulk = True

    def __init__(self, stage_pass: StagePass) -> None:
        super().__init__()
        self._pass = stage_pass
        self._lane = stage_pass.lane
        self._lane.skip = stage_pass.skip
        # The stage's input, if it is or follows a named mix whose progress is reported.
        source = stage_pass.stage.input
        self._counted = source if source in stage_pass.epoch.graph.counted else None
        # The bad samples that were met in reading ahead for its inputs, by the lane's positions.
        self._before_inputs = HeldBack(stage_pass.left_out)
        # The lane's next position and ordinal before the run, and those of the run's elements.
        self._before_run = 0, stage_pass.skip
        self._positions: Indices = np.empty((0, 2), np.int64)
        # What follows the run in its part: rows of good elements, and the failures between.
        self._rest: deque[Rows | _Bad | Failure] = deque()
        self._is_closed = self._has_ended = False
        # Whether it has left out bad samples after its last element. A resume mustn't meet them.
        self._ended_in_failures = False

    @abstractmethod
    def _ask(self) -> Pending | None:
        """Keep the lane supplied. Returns what its next request waits for, if it must."""

    @abstractmethod
    def _inputs_at(self, positions: Indices) -> Indices | Addresses:
        """What addresses call the inputs at these lane positions: an index, or another address."""

    def close(self) -> None:
        self._is_closed = True
        self._leave_run()
        self._lane.close()
        self._rest.clear()

    def _next_position(self) -> tuple[int, int]:
        """The lane's position and ordinal that follow the last element taken."""
        if not self._taken:
            return self._before_run
        position, ordinal = self._positions[self._taken - 1].tolist()
        return (position, ordinal + 1) if self._pass.stage.expansion else (position + 1, 0)

    def _inputs_taken(self) -> int:
        """How many of the lane's inputs were needed for the elements taken, and for the end."""
        position, ordinal = (self._lane.asked, 0) if self._has_ended else self._next_position()
        return position + bool(ordinal)

    def _leave_run(self) -> None:
        self._before_run = self._next_position()
        self._positions = np.empty((0, 2), np.int64)
        super()._leave_run()

    def _next(self) -> Run | Pending | None:
        while not self._is_closed:
            if self._rest:
                if run := self._take_up(self._rest.popleft()):
                    return run
                continue
            pending = self._ask()
            if self._lane.has_part:
                self._receive()
            elif self._lane.outstanding:
                return Pending(self._lane.wait)
            elif pending:
                return pending
            else:
                self._ended_in_failures |= self._before_inputs.release()
                self._has_ended = True
                self.close()
        return None

    def _take_up(self, found: Rows | _Bad | Failure) -> Run | None:
        if isinstance(found, _Bad):
            failure = self._admitted(found)
            found = failure if found.row is None else found.row.with_values([failure])
        if isinstance(found, Failure):
            self._ended_in_failures = True
            self._pass.left_out.add(found)
            return None
        if not len(found):
            return None
        assert found.positions is not None
        self._ended_in_failures = False
        self._positions, found.positions = found.positions, None
        return Run(found, self._addresses_at(self._positions))

    def _admitted(self, bad: _Bad) -> Failure:
        """The failure with its place. It raises if that is fatal."""
        epoch, spec, failure = self._pass.epoch, self._pass.spec, bad.failure
        node, source = self._pass.stage.output, self._pass.stage.input
        if not failure.place:
            position, size = spec.first + bad.position, epoch.size(source) if source else None
            inputs = position + 1 if size is None or size == ENDLESS else size
            # Of an expansion's other inputs it is only known that this one has had so many outputs.
            among = inputs * max(bad.ordinal + 1, samples_each(source) if source else 1)
            is_among_all = inputs == size and not bad.ordinal and not node.gives_origins
            reading = epoch.graph.numbers[node], spec.pass_key, epoch.settings.rank
            element = spec.pass_key, position, bad.ordinal, bad.key
            place = Place(element, reading, among, is_among_all, not node.sharded)
            failure = replace(failure, place=place)
        return error_policy.admitted(epoch, node, failure, ())

    def _addresses_at(self, positions: Indices) -> Addresses:
        node = self._pass.epoch.graph.saved_numbers[self._pass.stage.output]
        pass_key = self._pass.spec.pass_key
        # The ordinals are copied, or held addresses would keep the whole part in memory.
        inputs, ordinals = self._inputs_at(positions[:, 0]), positions[:, 1].copy()

        def make(rows: Indices) -> list[Address]:
            own = inputs.select(rows) if isinstance(inputs, Addresses) else inputs[rows].tolist()
            return named(StageAddress, repeat(node), repeat(pass_key), own, ordinals[rows].tolist())

        depths = inputs.depths if isinstance(inputs, Addresses) else inputs
        return Addresses.made_by(make, depths + ordinals)

    def _receive(self) -> None:
        packed, within = self._lane.receive()
        rows = Rows.unpacked(packed)
        earlier = self._before_inputs.take(self._lane.position - (not self._lane.skip))
        if not (failures := rows.failures()) and not within and not earlier:
            self._rest.append(rows)
            return
        assert rows.positions is not None
        # What comes before each position's first output, in the order in which it was met.
        before: list[tuple[int, _Bad | Failure]] = [*earlier]
        for at, some in within:
            before += [(at, _Bad(bad, at, 0, number, None)) for number, bad in enumerate(some)]
        before.sort(key=itemgetter(0))
        firsts = rows.positions[:, 0].searchsorted([at for at, _ in before]).tolist()
        # Each with the row at which the good elements stop, and that at which they go on.
        breaks = [(row, row, bad) for row, (_, bad) in zip(firsts, before, strict=True)]
        for row, failure in failures.items():
            stays = self._pass.passes_failures and failure.is_one_element
            position, ordinal = rows.positions[row].tolist()
            key, own = int(rows.keys[row]), rows.cut(row, row + 1) if stays else None
            breaks.append((row, row + 1, _Bad(failure, position, ordinal, key, own)))
        start = 0
        for stop, following, bad in sorted(breaks, key=itemgetter(0, 1)):
            self._rest += rows.cut(start, stop), bad
            start = following
        self._rest.append(rows.cut(start, len(rows)))


class RangeReader(StageReader):
    """Reads a stage whose input has random access. One request asks for all `count` positions."""

    def __init__(self, stage_pass: StagePass, count: int, asks_at_once: bool) -> None:
        super().__init__(stage_pass)
        self._unasked = max(count, 0)
        if asks_at_once:
            self._ask()

    @property
    def is_nearly_done(self) -> bool:
        return not self._unasked and self._lane.wants_more

    def _ask(self) -> None:
        if self._unasked:
            self._lane.ask(self._pass.spec, self._unasked)
            self._unasked = 0

    def _inputs_at(self, positions: Indices) -> Indices:
        return self._pass.spec.first + positions

    def snapshot(self) -> StageSnapshot:
        position, skip = (self._lane.asked, 0) if self._ended_in_failures else self._next_position()
        return StageSnapshot(self._pass.spec.first + position, skip)

    def mark(self) -> int:
        snapshot = self.snapshot()
        return snapshot.position + snapshot.skip

    def progress(self) -> tuple[Progress, ...]:
        node = self._counted
        return (Progress(node, self._pass.spec.first + self._inputs_taken()),) if node else ()


class ElementReader(StageReader):
    """Reads a stage whose inputs are elements, which it sends to the workers with its requests.

    They come from another reader, or there is just one, as for each open input of `interleave`.
    """

    def __init__(self, stage_pass: StagePass, source: SnapshotLog | Item) -> None:
        super().__init__(stage_pass)
        # The addresses of the inputs whose outputs may still come: from lane position `_oldest` on.
        self._addresses = Addresses.of([])
        self._oldest = 0
        # The source's progress after so many inputs, and as of the last input that was forgotten.
        self._progress: dict[int, tuple[Progress, ...]] = {}
        self._reached: tuple[Progress, ...] = ()
        self._source = source if isinstance(source, SnapshotLog) else None
        self._read_ahead: ReadAhead[Item | Run] | None = None
        if isinstance(source, Item):
            self._send([source], False)
        else:
            self._read_ahead = ReadAhead(self._lane, self._poll, _weigh_one, self._send, _count)

    def _poll(self) -> Item | Run | Pending | None:
        assert self._source and self._read_ahead
        after_each = self._note_progress if self._counted else None
        return self._source.poll(self._read_ahead.room, after_each)

    def _note_progress(self) -> None:
        assert self._source
        self._progress[self._source.count - self._pass.spec.first] = self._source.progress()

    def _send(self, found: list[Any], is_heavy: bool) -> None:
        runs: list[Run] = []
        for kind, group in groupby(found, type):
            alike = list(group)
            runs += [Run.of(alike)] if kind is Item else alike
        run = Run.joined(runs)
        self._addresses = Addresses.joined([self._addresses, run.addresses])
        self._lane.ask(self._pass.spec, len(run), tuple(StageInputs(run.rows.packed())), is_heavy)

    def _ask(self) -> Pending | None:
        if self._counted:
            self._reached = self.progress()
            for inputs in range(self._oldest, self._lane.position):
                self._progress.pop(inputs + 1, None)
        self._addresses = self._addresses.select(slice(self._lane.position - self._oldest, None))
        self._oldest = self._lane.position
        if not self._source or not self._read_ahead:
            return None
        first = self._pass.spec.first
        self._source.forget_between(first + self._before_run[0], first + self._lane.position)
        with self._pass.left_out.diverted(self._hold_back):
            pending = self._read_ahead.top_up()
        if self._read_ahead.error and not self._lane.outstanding:
            self._before_inputs.release()
            raise self._read_ahead.error
        return pending

    def _hold_back(self, failure: Failure) -> None:
        assert self._source
        # A resume within the outputs of an input has listed what came before that input.
        if (position := self._source.count - self._pass.spec.first) or not self._pass.skip:
            self._before_inputs.add(position, failure)

    def _inputs_at(self, positions: Indices) -> Addresses:
        return self._addresses.select(positions - self._oldest)

    def snapshot(self) -> StageSnapshot:
        assert self._source
        position, skip = self._next_position()
        if self._ended_in_failures:  # one further, so that catching up reads to the source's end
            position, skip = self._lane.asked + 1, 0
        position += self._pass.spec.first
        mark = self._source.trail.at(position) if self._source.trail else None
        return StageSnapshot(position, skip, self._source.at(position), mark)

    def mark(self) -> int | None:
        if self._ended_in_failures:  # its snapshot lies past the end, where the trail has no mark
            return None
        position, skip = self._next_position()
        position += self._pass.spec.first
        below = self._source.trail.at(position) if self._source and self._source.trail else 0
        return None if below is None else position + skip + below

    def progress(self) -> tuple[Progress, ...]:
        if self._has_ended and self._source:
            return self._source.progress()
        return self._progress.get(self._inputs_taken(), self._reached)

    def close(self) -> None:
        super().close()
        self._read_ahead = None
        if self._source:
            self._source.close()


def _weigh_one(found: Item | Run) -> int:
    return found.rows.weigh() // len(found) if isinstance(found, Run) else weigh(found.value)


def _count(found: Item | Run) -> int:
    return len(found) if type(found) is Run else 1
