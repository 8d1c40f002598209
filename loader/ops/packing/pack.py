"""`pack`: joining documents and cutting them into rows of one length."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.batchify.arrays import Array, dtype_of
from feedline.batchify.packed import fill_positions
from feedline.columns.deferred import DeferredRows
from feedline.columns.kinds import Ragged, offsets_of
from feedline.errors import FeedlineError
from feedline.graph.node import Node
from feedline.graph.origins import OriginCode, as_origins
from feedline.graph.random_keys import Indices
from feedline.graph.reader import Item, Run
from feedline.graph.rows import Rows
from feedline.graph.sequence import Asking, Planned, SequenceOp, SequenceState, Stream
from feedline.ops.packing.documents import (
    TOKENS,
    ByField,
    Document,
    Documents,
    length_of,
    padding_of,
)
from feedline.ops.sizes import as_columns

_INT32 = np.dtype(np.int32)
# So many segment ids are made in the processor's cache and then copied, which is twice as quick
# as filling shared memory piece by piece.
_BLOCK_TOKENS = 1 << 15


def _fill_segment_ids(out: Array, rows: list[list[int]]) -> None:
    """Each row has the sizes of its pieces, and last that of its padding."""
    length = len(out) // len(rows)
    count = _BLOCK_TOKENS // length + 1
    for first in range(0, len(rows), count):
        numbers, sizes = list[int](), list[int]()
        for row in rows[first : first + count]:
            numbers += *range(1, len(row)), 0
            sizes += row
        out[first * length : (first + count) * length] = np.array(numbers, _INT32).repeat(sizes)


def _fill_positions(out: Array, rows: list[list[int]]) -> None:
    fill_positions(out, [size for row in rows for size in row if size])
    for number, row in enumerate(rows, 1):
        if row[-1]:
            out[number * sum(row) - row[-1] : number * sum(row)] = 0


_ADDED_FIELDS = {"segment_ids": _fill_segment_ids, "positions": _fill_positions}


class Pack(SequenceOp):
    """Holds documents until they fill a row. The last may go on in the next row."""

    name = "pack"
    in_bulk = True

    def __init__(
        self, source: Node, length: int, eos: ByField | None, pad: ByField, last: str | None
    ) -> None:
        super().__init__(Documents(source, eos, pad))
        self._length = length
        self._eos = eos
        self._pad = pad
        self.pads_last = last != "drop"
        # A state of format 1 or 2 was saved when the default dropped that row.
        self.last_is_default = last is None
        self.batched = False

    def order_arguments(self) -> dict[str, Any]:
        last = {"last": "pad"} if self.pads_last else {}
        return {"length": self._length, "eos": self._eos is not None, **last}

    def stream(self, state: SequenceState) -> Stream:
        source, length = state.input(), self._length
        restored = yield state.restore()
        # The documents that aren't used up, none of them empty, and their lengths.
        parts = [Run.of(restored)] if restored else []
        lengths = [_lengths(part.rows) for part in parts]
        del restored
        # The tokens at the start of the first document that earlier rows took.
        used = state.counters.get("used", 0)
        available = sum(int(each.sum()) for each in lengths) - used

        def settle(before: int, after: int) -> None:
            state.counters["used"] = offset = int(offsets[after])
            held = slice(firsts[after], firsts[after] + bool(offset))
            state.holds(partial(documents.addresses.select, held))
            source.advance(int(reach[after] - reach[before]))

        while True:
            # Where each document of the last part lies among those that the source shows.
            places, shown = np.empty(0, np.int64), 0
            while available < length:
                source.advance(shown)
                if not (run := (yield Asking(source.peek))):
                    if available and self.pads_last:
                        state.counters["used"] = 0
                        state.holds(tuple)
                        yield state.assembled(Run.joined(parts).items(), used)
                    return
                shown, places = len(run), (found := _lengths(run.rows)).nonzero()[0]
                if len(places):
                    parts.append(run if len(places) == shown else run.select(places))
                    lengths.append(found[places])
                    available += int(found.sum())
            documents, starts = Run.joined(parts), offsets_of(np.concatenate(lengths))
            # Row `n` begins `offsets[n]` tokens into document `firsts[n]`, and ends in the document
            # before `stops[n]`. It needs `reach[n + 1]` of the documents that the source shows.
            cuts = used + length * np.arange(available // length + 1)
            firsts, stops = starts.searchsorted(cuts, "right") - 1, starts.searchsorted(cuts[1:])
            offsets = cuts - starts[firsts]
            earlier = np.zeros(len(documents) + 1 - len(places), np.int64)
            reach = np.concatenate([earlier, places + 1])[np.concatenate([[0], stops])]

            if rows := self._cut_rows(state, documents.rows, starts, cuts, firsts[:-1], stops):
                run = state.assembled_run(rows, documents.addresses, firsts, stops, offsets)
                yield Planned(run, settle)
            else:
                items = documents.items()
                for row, (first, stop) in enumerate(zip(firsts, stops, strict=False)):
                    settle(row, row + 1)
                    yield state.assembled(items[first:stop], int(offsets[row]))
            source.advance(shown - int(reach[-1]))
            first, used, available = int(firsts[-1]), int(offsets[-1]), available % length
            parts = [documents.cut(first, len(documents))] if available else []
            lengths = [np.diff(starts[first:])]

    def _cut_rows(
        self,
        state: SequenceState,
        documents: Rows,
        starts: Indices,
        cuts: Indices,
        firsts: Indices,
        stops: Indices,
    ) -> Rows | None:
        """The rows between `cuts`, unless the documents differ in their fields or dtypes."""
        columns = as_columns(documents.values) if documents.columns is None else documents.columns
        fields = columns if type(columns) is dict else {TOKENS: columns}
        if any(type(field) is not Ragged for field in fields.values()):
            return None
        first, last = int(cuts[0]), int(cuts[-1])
        tokens = {name: field.values[first:last] for name, field in fields.items()}
        bounds = np.sort(np.concatenate([cuts, starts[firsts[0] + 1 : stops[-1]]]))
        bounds = bounds[np.diff(bounds, prepend=-1) > 0]
        pieces, origins = np.diff(bounds).tolist(), documents.origins.tolist()
        sizes = [[*pieces[a:b], 0] for a, b in pairwise(bounds.searchsorted(cuts).tolist())]
        spans = zip(firsts.tolist(), stops.tolist(), strict=True)
        return self._as_rows(state, tokens, sizes, [origins[a:b] for a, b in spans])

    def _as_rows(
        self,
        state: SequenceState,
        fields: dict[str, Array],
        sizes: list[list[int]],
        origins: list[OriginCode],
    ) -> Rows:
        """The next outputs, from what `_end_to_end` gives."""
        columns: dict[str, Any] = {name: a.reshape(-1, self._length) for name, a in fields.items()}
        # Made now, these would triple the memory of a step that waits for other ranks.
        for name, fill in _ADDED_FIELDS.items():
            columns[name] = DeferredRows(fill, sizes, self._length, _INT32)
        return Rows(state.next_keys(len(sizes)), as_origins(origins), columns=columns)

    def pieces(self, arrays: list[Array], used: int) -> list[Array]:
        """The part of each of a row's documents that belongs to it. `arrays` may be changed."""
        arrays[0] = arrays[0][used:]
        arrays[-1] = arrays[-1][: self._length - sum(map(len, arrays[:-1]))]
        return arrays

    def assemble(self, members: Sequence[Item], used: int) -> tuple[Any, OriginCode]:
        row, sizes = self._end_to_end([(members, used)])
        for name, fill in _ADDED_FIELDS.items():
            row[name] = np.empty(self._length, _INT32)
            fill(row[name], sizes)
        return row, [member.origin for member in members]

    def _end_to_end(
        self, rows: Sequence[tuple[Sequence[Item], int]]
    ) -> tuple[dict[str, Array], list[list[int]]]:
        """Each field of these rows as one flat array, and the sizes of each row's pieces."""
        fields: defaultdict[str, list[Array]] = defaultdict(list)
        sizes = []
        for members, used in rows:
            for field, arrays in _by_field([member.value for member in members]).items():
                fields[field] += (pieces := self.pieces(arrays, used))
                if room := self._length - sum(lengths := list(map(len, pieces))):
                    dtype = np.result_type(*set(map(dtype_of, pieces)))
                    fields[field].append(np.full(room, padding_of(self._pad, field), dtype))
            sizes.append([*lengths, room])
        return {field: np.concatenate(pieces) for field, pieces in fields.items()}, sizes


def _lengths(documents: Rows) -> Indices:
    columns = documents.columns
    first = next(iter(columns.values())) if type(columns) is dict else columns
    if type(first) is Ragged:
        return first.lengths
    return np.fromiter(map(length_of, documents.values), np.int64, len(documents))


def are_alike(documents: list[Any]) -> bool:
    """Whether they have the same fields and dtypes, so that joining them changes none."""
    if dict not in (kinds := set(map(type, documents))):
        return len(set(map(dtype_of, documents))) == 1
    forms = ((*each, *map(dtype_of, each.values())) for each in documents)
    return len(kinds) == 1 and len(set(forms)) == 1


def _by_field(documents: list[Any]) -> dict[str, list[Array]]:
    if dict not in map(type, documents):
        return {TOKENS: documents}
    first = next(document for document in documents if type(document) is dict)
    for other in documents:
        if type(other) is not dict or other.keys() != first.keys():
            raise FeedlineError(
                f"pack met {_described(first)} and {_described(other)} in one row. Give all "
                "documents the same fields, with map before it."
            )
    return {field: [document[field] for document in documents] for field in first}


def _described(document: Document) -> str:
    return f"a dict of {list(document)}" if isinstance(document, dict) else "a bare array"
