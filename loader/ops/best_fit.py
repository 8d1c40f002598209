"""`pack(split=False)`: filling rows with whole documents."""

from collections import deque
from itertools import chain
from typing import Any

from feedline.batchify.arrays import Array
from feedline.graph.node import Node
from feedline.graph.reader import Item, copied
from feedline.graph.sequence import Assembly, SequenceState, Stream
from feedline.ops.bins import fill_rows
from feedline.ops.documents import ByField, length_of
from feedline.ops.packing import Pack

# The documents of rows that are less full get a second try, in up to a quarter of the next buffer.
_FULL_ENOUGH_PERCENT, _KEPT_DIVISOR = 99, 4

# A document, after the size of its last piece: all of it, if it fits a row.
_Held = tuple[int, Item]


class BestFit(Pack):
    """Divides a buffer of documents among rows. Any row may be padded, so none is dropped.

    A buffer that is topped up after each row packs worse: the sizes in demand leave as they come.
    Of a document longer than a row, only the end is packed; full rows of the rest go before it.
    """

    def __init__(
        self, source: Node, length: int, eos: ByField | None, pad: ByField, buffer_size: int
    ) -> None:
        super().__init__(source, length, eos, pad, last="drop")
        self._buffer_size = buffer_size

    def order_arguments(self) -> dict[str, Any]:
        return super().order_arguments() | {"split": False, "buffer_size": self._buffer_size}

    def stream(self, state: SequenceState) -> Stream:
        held = [((length_of(item.value) - 1) % self._length + 1, item) for item in state.restored()]
        count, source = len(held) - state.counters.get("kept", 0), state.input()
        leaving, buffer = deque(held[:count]), held[count:]
        del held
        state.holds(lambda: (document for _, document in chain(leaving, buffer)))
        while True:
            while leaving:
                yield from self._next_rows(state, leaving)
            kept = len(buffer)
            while len(buffer) < self._buffer_size and (item := (yield source)):
                if size := length_of(item.value):
                    buffer.append(((size - 1) % self._length + 1, copied(item)))
            if not buffer:
                return
            leaving, buffer = self._arrange(buffer, kept)
            state.counters["kept"] = len(buffer)

    def _arrange(self, buffer: list[_Held], kept: int) -> tuple[deque[_Held], list[_Held]]:
        """The documents that leave, row after row, and those that stay.

        The first `kept` have stayed once, and leave now.
        """
        sizes = [size for size, _ in buffer]
        rows = fill_rows(sizes, self._length, kept)
        places = len(buffer) // _KEPT_DIVISOR if len(buffer) == self._buffer_size else 0
        leaving, staying = [], list[int]()
        for filled, row in sorted((sum([sizes[n] for n in row]), row) for row in rows):
            is_poor = 100 * filled < _FULL_ENOUGH_PERCENT * self._length
            if is_poor and min(row) >= kept and len(staying) + len(row) <= places:
                staying += row
            else:
                leaving.append(row)
        # By their first documents' arrival, so that a shuffled input doesn't leave sorted by size.
        order = chain.from_iterable(sorted(leaving))
        return deque(buffer[n] for n in order), [buffer[n] for n in sorted(staying)]

    def _next_rows(self, state: SequenceState, leaving: deque[_Held]) -> Stream:
        """The row of as many documents as fit, after the full rows that are cut from them."""
        row, room, full_rows = [], self._length, list[tuple[Item, int]]()
        for size, document in leaving:
            if (room := room - size) < 0:
                break
            row.append(document)
            if end := length_of(document.value) - size:
                full_rows += [(document, start) for start in range(0, end, self._length)]
        for number in range(state.counters.get("cut", 0), len(full_rows)):
            document, start = full_rows[number]
            state.counters["cut"] = number + 1
            yield Assembly([document], start)
        state.counters["cut"] = 0
        start = length_of(row[0].value) - leaving[0][0]
        for _ in row:
            leaving.popleft()
        yield Assembly(row, start)

    def pieces(self, arrays: list[Array], used: int) -> list[Array]:
        length = self._length
        ends = [array[(len(array) - 1) // length * length :] for array in arrays[1:]]
        return [arrays[0][used : used + length], *ends]
