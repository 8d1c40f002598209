"""The inputs that were made for a part of an expansion, which was full before it got to them."""

from collections import OrderedDict
from typing import NamedTuple

from feedline.graph.failure import Failure
from feedline.graph.rows import Rows

_KEPT_BYTES = 32 << 20
# What the objects around one lane's inputs take, so that tiny ones are forgotten too.
_OWN_BYTES = 16 << 10


class MadeInputs(NamedTuple):
    """What the maps and filters before an expansion have made of a lane's positions."""

    positions: range
    rows: Rows
    # By position, the bad samples that were left out of batches.
    within: dict[int, list[Failure]]

    def between(self, start: int, stop: int) -> "MadeInputs":
        assert self.rows.positions is not None
        positions = range(start, min(stop, self.positions.stop))
        first, end = self.rows.positions[:, 0].searchsorted([start, stop]).tolist()
        within = {at: some for at, some in self.within.items() if at in positions}
        return MadeInputs(positions, self.rows.cut(first, end), within)


class UnusedInputs:
    """Those of each lane's latest task, for the task that goes on where that one stopped.

    Another worker may get that task, so the oldest are dropped once they take much memory.
    """

    def __init__(self) -> None:
        self._by_lane: OrderedDict[int, tuple[MadeInputs, int]] = OrderedDict()
        self._bytes = 0

    def take(self, lane: int, position: int) -> MadeInputs | None:
        """The lane's, if they include that position."""
        inputs, _ = self._by_lane.get(lane, (None, 0))
        if not inputs or position not in inputs.positions:
            return None
        self.forget(lane)
        return inputs

    def forget(self, lane: int) -> None:
        self._bytes -= self._by_lane.pop(lane, (None, 0))[1]

    def keep(self, lane: int, inputs: MadeInputs) -> None:
        self.forget(lane)
        size = inputs.rows.weigh() + _OWN_BYTES
        self._by_lane[lane] = inputs, size
        self._bytes += size
        while self._bytes > _KEPT_BYTES and len(self._by_lane) > 1:
            self.forget(next(iter(self._by_lane)))
