"""Reading the iterables that `interleave` opens.

A long iterable needs a lane of its own, since a lane's outputs come in order. For a short one, a
lane and a task cost far more than its outputs. So once several in a row were short, the next inputs
go ahead in one shared lane, many to a task. One that is long after all begins again in its own,
so only inputs that can be read twice are shared.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise, repeat, takewhile
from typing import Any

import numpy as np

from feedline.graph.reader import Item, Outputs, Pending, Reader, Run
from feedline.graph.rows import Rows, join
from feedline.graph.snapshot import StageAddress, named
from feedline.plan.tasks import StageInputs
from feedline.stream.lane import Lane
from feedline.stream.stage_reader import ElementReader, StagePass
from feedline.workers.reach import is_array, is_constant

# So many iterables in a row must have been short before the next ones share a lane.
_SHORT_IN_A_ROW = 4

# All outputs of one input: their values, keys and origins, or `Rows` if a bad sample is among them.
Whole = tuple[list[Any], list[int], list[Any]] | Rows


class LaneOpenings:
    """Opens an iterable for each element that is taken from `source`."""

    def __init__(self, new_pass: Callable[[int], StagePass], source: Reader) -> None:
        """`new_pass(skip)` opens a lane to the stage."""
        self._new_pass, self._source = new_pass, source
        self._shared: _SharedLane | None = None
        self._short_in_a_row = 0

    def reopen(self, item: Item, skip: int = 0) -> Outputs:
        return _OwnLaneReader(self._new_pass(skip), item, self._note)

    def open(self, item: Item) -> Outputs:
        shared, shares = self._shared, self._short_in_a_row >= _SHORT_IN_A_ROW
        if not shared or not shared.ahead:
            if not (shares and _can_be_read_twice(item.value)):
                return self.reopen(item)
            shared = self._shared = shared or _SharedLane(self._new_pass(0))
            shared.ask(Run.of([item]).rows)
        position = shared.opened
        shared.opened += 1
        if shares:
            self._ask_ahead(shared)
        return _SharedReader(partial(self._outputs, shared, position, item))

    def close(self) -> None:
        if self._shared:
            self._shared.lane.close()
        self._shared = None

    def _note(self, is_short: bool) -> None:
        self._short_in_a_row = self._short_in_a_row + 1 if is_short else 0

    def _ask_ahead(self, shared: "_SharedLane") -> None:
        """Only for what the source has ready, since reading on would change its snapshot.

        A long iterable wastes the work on those after it, so that is kept in proportion to the
        short ones before it.
        """
        lane, source, most = shared.lane, self._source, self._short_in_a_row
        while (ahead := shared.ahead) < min(source.ready, most) and (lane.wants_more or not ahead):
            run = source.peek()
            assert isinstance(run, Run)
            rows = run.rows.cut(ahead, ahead + min(lane.task_size, most))
            fitting = lane.request_bytes * len(rows) // max(rows.weigh(), 1) + 1
            count = len([*takewhile(_can_be_read_twice, rows.cut(0, fitting).values)])
            if not count:
                return
            shared.ask(rows.cut(0, count), is_heavy=count == fitting)

    def _outputs(
        self, shared: "_SharedLane", position: int, item: Item
    ) -> list[Item] | Outputs | Pending:
        while position not in shared.whole:
            if shared is not self._shared:
                return self.reopen(item)
            if not shared.lane.has_part:
                return Pending(shared.lane.wait)
            if not shared.receive():
                self._note(False)
                self.close()
        self._note(True)
        return shared.take(position, item)


def _can_be_read_twice(value: Any) -> bool:
    """Only plain data surely can. An open file or a generator reaches the function uncopied."""
    if isinstance(value, (tuple, list, dict)):
        return all(map(_can_be_read_twice, value.values() if isinstance(value, dict) else value))
    return is_constant(type(value)) or (is_array(type(value)) and value.dtype != object)


class _SharedLane:
    """A lane with many inputs, whose outputs are sorted by input as they arrive."""

    def __init__(self, stage_pass: StagePass) -> None:
        self.lane, self._pass = stage_pass.lane, stage_pass
        self._node = stage_pass.epoch.graph.saved_numbers[stage_pass.stage.output]
        # How many of its inputs the cycle has opened.
        self.opened = 0
        self.whole: dict[int, Whole] = {}
        # The first outputs of the input within which the last part ended.
        self._begun: Rows | None = None

    @property
    def ahead(self) -> int:
        return self.lane.asked - self.opened

    def ask(self, rows: Rows, is_heavy: bool = False) -> None:
        self.lane.ask(self._pass.spec, len(rows), tuple(StageInputs(rows.packed())), is_heavy)

    def take(self, position: int, item: Item) -> list[Item] | Outputs:
        """The outputs of `item`, which is the input at that position."""
        if isinstance(whole := self.whole.pop(position), Rows):
            return ElementReader(self._pass._replace(lane=_ReceivedLane(whole)), item)
        place = repeat(self._node), repeat(self._pass.spec.pass_key), repeat(item.address)
        return named(Item, *whole, named(StageAddress, *place, range(len(whole[0]))))

    def receive(self) -> bool:
        """Take in a part. False if an input's outputs go on beyond a second part."""
        lane, first = self.lane, self.lane.position
        rows = Rows.unpacked(lane.receive()[0])
        if self._begun is not None:
            if lane.position == first:
                return False
            rows = join([self._begun, rows])
        assert rows.positions is not None
        bounds = rows.positions[:, 0].searchsorted(np.arange(first, lane.position + 1)).tolist()
        values, keys, origins = rows.values, rows.keys.tolist(), rows.origins.tolist()
        self._begun = rows.cut(bounds[-1], len(rows)) if lane.skip else None
        failing = set(rows.positions[list(rows.failures()), 0].tolist())
        for position, (start, stop) in enumerate(pairwise(bounds), first):
            own = slice(start, stop)
            whole = values[own], keys[own], origins[own]
            self.whole[position] = rows.cut(start, stop) if position in failing else whole
        return True


class _SharedReader:
    """The outputs of an input that was sent to the shared lane."""

    # They are too few to be taken in bulk.
    ready = 0

    def __init__(self, find: Callable[[], list[Item] | Outputs | Pending]) -> None:
        self._find = find
        self._reader: Outputs | None = None

    def poll(self) -> Item | Pending | None:
        if isinstance(found := self._find(), Pending):
            return found
        if isinstance(found, list):
            self.poll = partial(next, iter(found), None)  # type: ignore[method-assign]
        else:
            self._reader, self.poll = found, found.poll  # type: ignore[method-assign]
        return self.poll()

    def close(self) -> None:
        if self._reader:
            self._reader.close()


class _OwnLaneReader(ElementReader):
    """It tells `note` whether its iterable was short: whether that came whole in one part."""

    def __init__(self, stage_pass: StagePass, item: Item, note: Callable[[bool], None]) -> None:
        super().__init__(stage_pass, item)
        self._note = note

    def _receive(self) -> None:
        is_first = not self._lane.skip
        super()._receive()
        if is_first:
            self._note(not self._lane.outstanding)


class _ReceivedLane(Lane):
    """Gives one input's outputs as a lane of its own would, so that bad samples get one place."""

    def __init__(self, rows: Rows) -> None:
        super().__init__()
        assert rows.positions is not None
        rows.positions = rows.positions * np.array([0, 1], np.int64)
        self._rows = rows

    def _request(self, start: int, spec: bytes, inputs: Any) -> None:
        pass

    @property
    def has_part(self) -> bool:
        return bool(self.outstanding)

    def wait(self, deadline: float | None = None) -> None:
        pass

    def receive(self, timeout: float | None = None) -> Any:
        self.position = self.asked
        return self._rows.packed(is_sent=False), ()

    def close(self) -> None:
        pass
