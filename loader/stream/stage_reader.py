"""Reading, in order, the elements that workers make in one stage."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from itertools import repeat
from operator import itemgetter, length_hint
from typing import Any, NamedTuple

from feedline.columns.values import weigh
from feedline.graph.failure import Failure
from feedline.graph.node import Node
from feedline.graph.progress import Progress
from feedline.graph.random_keys import Indices
from feedline.graph.reader import Entry, HeldBack, Item, LeftOut, Pending, Reader, Run, as_rows
from feedline.graph.rows import Rows
from feedline.graph.snapshot import Address, Snapshot, StageAddress, StageSnapshot
from feedline.plan.tasks import StageInputs, TaskSpec
from feedline.stream.lane import Lane, ReadAhead
from feedline.stream.snapshot_log import SnapshotLog

_NO_ROWS = as_rows([])


class StagePass(NamedTuple):
    """What a reader needs for one pass over a stage."""

    lane: Lane
    spec: TaskSpec
    # How many outputs of the first input to pass over.
    skip: int
    # The stage's number in addresses.
    node: int
    expands: bool
    # The stage's input, if it is or follows a named mix whose progress is reported.
    counted: Node | None
    left_out: LeftOut
    # It is given each bad sample with its position, ordinal and key, and raises if that is fatal.
    admitted: Callable[[Failure, int, int, int], Failure]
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

    def __init__(self, stage_pass: StagePass) -> None:
        self._pass = stage_pass
        self._lane = stage_pass.lane
        self._lane.skip = stage_pass.skip
        # The bad samples that were met in reading ahead for its inputs, by the lane's positions.
        self._before_inputs = HeldBack(stage_pass.left_out)
        # The lane's next position and ordinal, as of the last element taken before `_rows`.
        self._next = 0, stage_pass.skip
        self._rows = _NO_ROWS
        # The run of `_rows`, and an iterator within it that shows how many are left.
        self._run: Iterator[Entry] | None = None
        self._countdown: Iterator[int] = iter(())
        # What follows `_rows` in their part: rows of good elements, and the failures between.
        self._rest: deque[Rows | _Bad | Failure] = deque()
        self._is_closed = self._has_ended = False
        # Whether it has left out bad samples after its last element. A resume mustn't meet them.
        self._ended_in_failures = False

    @abstractmethod
    def _ask(self) -> Pending | None:
        """Keep the lane supplied. Returns what its next request waits for, if it must."""

    @abstractmethod
    def _inputs_at(self, positions: Indices) -> list[Any]:
        """What addresses call the inputs at these lane positions: an index, or another address."""

    @property
    def _left(self) -> int:
        return length_hint(self._countdown)

    def poll(self) -> Item | Pending | None:
        if self._run is None or not length_hint(self._countdown):
            found = self.poll_run()
            if self._run is None:
                return found  # type: ignore[return-value]
        value, key, origin, address = next(self._run)
        if not length_hint(self._countdown):
            self._drop_rows()
        return tuple.__new__(Item, (value, key, origin, tuple.__new__(StageAddress, address)))

    def poll_run(self) -> Run | Pending | None:
        if not self._left and ((pending := self._load()) or not self._left):
            return pending
        self._run = self._run or self._entries()
        return self._run

    def poll_rows(self, most: int) -> Rows | Pending | None:
        if not self._left and ((pending := self._load()) or not self._left):
            return pending
        start = len(self._rows) - self._left
        rows = self._rows.cut(start, start + most)
        self._run, self._countdown = None, iter(range(self._left - len(rows)))
        if not self._left:
            self._drop_rows()
        return rows

    def close(self) -> None:
        self._is_closed = True
        self._drop_rows()
        self._lane.close()
        self._rest.clear()

    def _next_position(self) -> tuple[int, int]:
        """The lane's position and ordinal that follow the last element taken."""
        if not (taken := len(self._rows) - self._left):
            return self._next
        assert self._rows.positions is not None
        position, ordinal = self._rows.positions[taken - 1].tolist()
        return (position, ordinal + 1) if self._pass.expands else (position + 1, 0)

    def _inputs_taken(self) -> int:
        """How many of the lane's inputs were needed for the elements taken, and for the end."""
        position, ordinal = (self._lane.asked, 0) if self._has_ended else self._next_position()
        return position + bool(ordinal)

    def _drop_rows(self) -> None:
        self._next = self._next_position()
        self._rows, self._run, self._countdown = _NO_ROWS, None, iter(())

    def _entries(self) -> Iterator[Entry]:
        """Made one at a time: thousands at once would set off the trainer's garbage collector."""
        rows = self._rows.cut(len(self._rows) - self._left, len(self._rows))
        assert rows.positions is not None
        inputs = self._inputs_at(rows.positions[:, 0])
        ordinals = self._countdown = iter(rows.positions[:, 1].tolist())
        addresses = zip(repeat(self._pass.node), repeat(self._pass.spec.pass_key), inputs, ordinals)
        return zip(rows.values, rows.keys.tolist(), rows.origins.tolist(), addresses, strict=True)

    def _load(self) -> Pending | None:
        """Move on to the next good elements, if there are any."""
        self._drop_rows()
        while not self._left and not self._is_closed:
            if self._rest:
                self._take_up(self._rest.popleft())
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

    def _take_up(self, found: Rows | _Bad | Failure) -> None:
        if isinstance(found, _Bad):
            failure, position, ordinal, key, row = found
            failure = self._pass.admitted(failure, self._pass.spec.first + position, ordinal, key)
            found = failure if row is None else row.with_values([failure])
        if isinstance(found, Failure):
            self._ended_in_failures = True
            self._pass.left_out.add(found)
        elif len(found):
            self._rows, self._countdown = found, iter(range(len(found)))
            self._ended_in_failures = False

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

    def _inputs_at(self, positions: Indices) -> list[Any]:
        return (self._pass.spec.first + positions).tolist()  # type: ignore[no-any-return]

    def snapshot(self) -> StageSnapshot:
        position, skip = (self._lane.asked, 0) if self._ended_in_failures else self._next_position()
        return StageSnapshot(self._pass.spec.first + position, skip)

    def mark(self) -> int:
        snapshot = self.snapshot()
        return snapshot.position + snapshot.skip

    def progress(self) -> tuple[Progress, ...]:
        node = self._pass.counted
        return (Progress(node, self._pass.spec.first + self._inputs_taken()),) if node else ()


class ElementReader(StageReader):
    """Reads a stage whose inputs are elements, which it sends to the workers with its requests.

    They come from another reader, or there is just one, as for each open input of `interleave`.
    """

    def __init__(self, stage_pass: StagePass, source: SnapshotLog | Item) -> None:
        super().__init__(stage_pass)
        # Those of the inputs from the lane's position `_oldest` on, whose outputs may still come.
        self._addresses: list[Address] = []
        self._oldest = 0
        # The source's progress after so many inputs, and as of the last input that was forgotten.
        self._progress: dict[int, tuple[Progress, ...]] = {}
        self._reached: tuple[Progress, ...] = ()
        self._source = source if isinstance(source, SnapshotLog) else None
        self._read_ahead: ReadAhead[Item] | None = None
        if isinstance(source, Item):
            self._send([source], False)
        else:
            poll = self._poll_with_progress if stage_pass.counted else source.poll
            self._read_ahead = ReadAhead(self._lane, poll, _weigh_item, self._send)

    def _poll_with_progress(self) -> Item | Pending | None:
        assert self._source
        if type(found := self._source.poll()) is Item:
            self._progress[self._source.count - self._pass.spec.first] = self._source.progress()
        return found

    def _send(self, items: list[Item], is_heavy: bool) -> None:
        self._addresses += [item.address for item in items]
        inputs = tuple(StageInputs(as_rows(items).packed()))
        self._lane.ask(self._pass.spec, len(items), inputs, is_heavy)

    def _ask(self) -> Pending | None:
        if self._pass.counted:
            self._reached = self.progress()
            for inputs in range(self._oldest, self._lane.position):
                self._progress.pop(inputs + 1, None)
        del self._addresses[: self._lane.position - self._oldest]
        self._oldest = self._lane.position
        if not self._source or not self._read_ahead:
            return None
        first = self._pass.spec.first
        self._source.forget_between(first + self._next[0], first + self._lane.position)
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

    def _inputs_at(self, positions: Indices) -> list[Any]:
        return list(map(self._addresses.__getitem__, (positions - self._oldest).tolist()))

    def snapshot(self) -> Snapshot:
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


def _weigh_item(item: Item) -> int:
    return weigh(item.value)
