"""Best fit, and `pack(split=False)`, which fills rows with whole documents by it."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from feedline.batchify.arrays import Array
from feedline.columns.kinds import offsets_of
from feedline.graph.node import Node
from feedline.graph.reader import Item, copied
from feedline.graph.sequence import Planned, SequenceState, Stream
from feedline.graph.snapshot import Addresses
from feedline.ops.packing.documents import ByField, Document, length_of
from feedline.ops.packing.pack import Pack, are_alike

# Trying more costs time, and uses up the small sizes that later rows need.
_PAIRS_TRIED = 32
_ROWS_AT_ONCE = 32


class _Unplaced:
    """The indices that are in no row yet, by size."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._by_size: dict[int, deque[int]] = {}
        for index, size in enumerate(sizes):
            self._by_size.setdefault(size, deque()).append(index)
        self._sizes = sorted(self._by_size)

    def __contains__(self, entry: tuple[int, int]) -> bool:
        """Whether this index, of this size, is still here. Those of one size leave in order."""
        index, size = entry
        return size in self._by_size and self._by_size[size][0] <= index

    def take(self, size: int) -> int:
        indices = self._by_size[size]
        if len(indices) == 1:
            del self._by_size[size], self._sizes[bisect_right(self._sizes, size) - 1]
        return indices.popleft()

    def best(self, room: int, tries_pairs: bool) -> int:
        """The largest size that fits, or 0. If that leaves a gap, the larger of an exact pair."""
        if not (count := bisect_right(self._sizes, room)):
            return 0
        if (largest := self._sizes[count - 1]) < room <= 2 * largest and tries_pairs:
            for size in reversed(self._sizes[max(count - _PAIRS_TRIED, 0) : count]):
                if (rest := room - size) > size:
                    break
                if rest in self._by_size and (rest < size or len(self._by_size[size]) > 1):
                    return size
        return largest


def fill_rows(sizes: Sequence[int], length: int, urgent: int) -> list[list[int]]:
    """Each row's indices into `sizes`, which are from 1 to `length`.

    The first `urgent` are spread over the first rows, which have the most to choose from.
    """
    unplaced, waiting = _Unplaced(sizes), deque(enumerate(sizes[:urgent]))
    urgent_a_row = -(-urgent // max(sum(sizes) // length, 1))
    rows, placed = [], 0
    while placed < len(sizes):
        row, room = list[int](), length
        while waiting and len(row) < urgent_a_row and waiting[0][1] <= room:
            if (entry := waiting.popleft()) in unplaced:
                row.append(unplaced.take(entry[1]))
                room -= entry[1]
        # A size over half a row has few possible partners, so it gets one and spares the other.
        while size := unplaced.best(room, bool(row) and 2 * sizes[row[0]] <= length):
            row.append(unplaced.take(size))
            room -= size
        rows.append(row)
        placed += len(row)
    return rows


# The documents of rows that are less full get a second try, in up to a quarter of the next buffer.
_FULL_ENOUGH_PERCENT, _KEPT_DIVISOR = 99, 4

# A document, after the size of its last piece: all of it, if it fits a row.
Held = tuple[int, Item]


class Rounds(NamedTuple):
    """Fills a buffer and divides it among rows of `length`, again and again.

    A buffer that is topped up after each row packs worse: the sizes in demand leave as they come.
    """

    length: int
    buffer_size: int

    def stream(
        self,
        state: SequenceState,
        size_of: Callable[[Any], int],
        put_out: Callable[[deque[Held]], Stream],
    ) -> Stream:
        """`put_out` takes rows off the front of those that leave. A size of 0 is passed over."""
        held = yield state.restore()
        held = [(size_of(item.value), item) for item in held]
        count, source = len(held) - state.counters.get("kept", 0), state.input()
        leaving, buffer = deque(held[:count]), held[count:]
        del held
        state.holds(lambda: (document for _, document in chain(leaving, buffer)))
        while True:
            while leaving:
                yield from put_out(leaving)
            kept = len(buffer)
            while len(buffer) < self.buffer_size and (item := (yield source)):
                if size := size_of(item.value):
                    buffer.append((size, copied(item)))
            if not buffer:
                return
            leaving, buffer = self._arrange(buffer, kept)
            state.counters["kept"] = len(buffer)

    def _arrange(self, buffer: list[Held], kept: int) -> tuple[deque[Held], list[Held]]:
        """The documents that leave, row after row, and those that stay.

        The first `kept` have stayed once, and leave now.
        """
        sizes = [size for size, _ in buffer]
        rows = fill_rows(sizes, self.length, kept)
        places = len(buffer) // _KEPT_DIVISOR if len(buffer) == self.buffer_size else 0
        leaving, staying = [], list[int]()
        for filled, row in sorted((sum([sizes[n] for n in row]), row) for row in rows):
            is_poor = 100 * filled < _FULL_ENOUGH_PERCENT * self.length
            if is_poor and min(row) >= kept and len(staying) + len(row) <= places:
                staying += row
            else:
                leaving.append(row)
        # By their first documents' arrival, so that a shuffled input doesn't leave sorted by size.
        order = chain.from_iterable(sorted(leaving))
        return deque(buffer[n] for n in order), [buffer[n] for n in sorted(staying)]


class _Row(NamedTuple):
    members: list[Item]
    # The offset into the first member.
    start: int
    # For a full row that is cut from a long document, its number since the last other row. Else 0.
    cut: int


class BestFit(Pack):
    """Divides a buffer of documents among rows. Any row may be padded, so none is dropped.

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
        rounds = Rounds(self._length, self._buffer_size)
        return rounds.stream(state, self._size_of_end, partial(self._next_rows, state))

    def _size_of_end(self, document: Document) -> int:
        size = length_of(document)
        return size and (size - 1) % self._length + 1

    def _next_rows(self, state: SequenceState, leaving: deque[Held]) -> Stream:
        """Put out some of the rows of the documents that leave."""
        done = state.counters.get("cut", 0)
        rows = list(islice(self._rows_of(leaving), done, done + max(done, _ROWS_AT_ONCE)))

        def settle(before: int, after: int) -> None:
            for row in rows[before:after]:
                state.counters["cut"] = row.cut
                for _ in () if row.cut else row.members:
                    leaving.popleft()

        members = [member for row in rows for member in row.members]
        if not are_alike([member.value for member in members]):
            for number, row in enumerate(rows):
                settle(number, number + 1)
                yield state.assembled(row.members, row.start)
            return
        fields, sizes = self._end_to_end([(row.members, row.start) for row in rows])
        origins: list[Any] = [[member.origin for member in row.members] for row in rows]
        made = self._as_rows(state, fields, sizes, origins)
        addresses = Addresses.of([member.address for member in members])
        bounds, starts = offsets_of(list(map(len, origins))), np.array([row.start for row in rows])
        yield Planned(state.assembled_run(made, addresses, bounds[:-1], bounds[1:], starts), settle)

    def _rows_of(self, leaving: deque[Held]) -> Iterator[_Row]:
        """Each row of as many documents as fit, after the full rows that are cut from them."""
        row, room, cut, start = list[Item](), self._length, 0, 0
        for size, document in leaving:
            if size > room:
                yield _Row(row, start, 0)
                row, room, cut = [], self._length, 0
            end = length_of(document.value) - size
            for offset in range(0, end, self._length):
                yield _Row([document], offset, cut := cut + 1)
            start = start if row else end
            row.append(document)
            room -= size
        yield _Row(row, start, 0)

    def pieces(self, arrays: list[Array], used: int) -> list[Array]:
        length = self._length
        ends = [array[(len(array) - 1) // length * length :] for array in arrays[1:]]
        return [arrays[0][used : used + length], *ends]
