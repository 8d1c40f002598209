"""`pack_samples`: lists of whole samples of any kind, filled by best fit."""

from collections import deque
from functools import partial
from typing import Any

from feedline.graph.node import Node
from feedline.graph.reader import Item
from feedline.graph.sequence import SequenceState, Stream
from feedline.ops.batch import Grouping
from feedline.ops.maps import Annotate
from feedline.ops.packing.best_fit import Held, Rounds
from feedline.ops.sizes import size_of


class _Fitting(Annotate):
    """Pairs each sample with the room that it takes, so that one too large is one bad sample."""

    def __init__(self, source: Node, name: str, size: Any, max_size: int) -> None:
        super().__init__(source, name, size, "size_fn")
        self._max_size = max_size

    def annotated(self, value: Any) -> tuple[int, Any]:
        size = size_of(self.function, value)
        if size % 1:
            raise ValueError(
                f"the size {size} is not a whole number. Round it up, in a finer unit if need be."
            )
        if size > self._max_size:
            raise ValueError(
                f"its size, {size}, is over max_size={self._max_size}. Shorten such samples with "
                "map or leave them out with filter, before it, or raise max_size."
            )
        return max(int(size), 1), value


class PackSamples(Grouping):
    """Divides a buffer of samples among lists, as `BestFit` divides documents among rows."""

    name = "pack_samples"

    def __init__(self, source: Node, size: Any, max_size: int, buffer_size: int) -> None:
        super().__init__(_Fitting(source, self.name, size, max_size))
        self._max_size, self._buffer_size = max_size, buffer_size

    def order_arguments(self) -> dict[str, Any]:
        return {"max_size": self._max_size, "buffer_size": self._buffer_size}

    def stream(self, state: SequenceState) -> Stream:
        rounds = Rounds(self._max_size, self._buffer_size)
        return rounds.stream(state, lambda pair: pair[0], partial(self._next_list, state))

    def _next_list(self, state: SequenceState, leaving: deque[Held]) -> Stream:
        members, room = list[Item](), self._max_size
        while leaving and leaving[0][0] <= room:
            size, sample = leaving.popleft()
            members.append(sample)
            room -= size
        yield state.assembled(members)
