"""`pack`: joining documents and cutting them into rows of one length."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline.batchify.arrays import Array, dtype_of
from feedline.batchify.packed import fill_positions
from feedline.columns.deferred import DeferredRows
from feedline.errors import FeedlineError
from feedline.graph.node import Node
from feedline.graph.origin_codes import OriginCode, as_origins
from feedline.graph.random_keys import Keys
from feedline.graph.reader import Entry
from feedline.graph.rows import Rows
from feedline.graph.sequence import Assembly, InRuns, SequenceOp, SequenceState, Stream
from feedline.ops.packing.documents import (
    TOKENS,
    ByField,
    Document,
    Documents,
    length_of,
    padding_of,
)

_INT32 = np.dtype(np.int32)


def _segment_ids(rows: list[list[int]]) -> Array:
    """Each row has the sizes of its pieces, and last that of its padding."""
    numbers, sizes = list[int](), list[int]()
    for row in rows:
        numbers += *range(1, len(row)), 0
        sizes += row
    return np.array(numbers, _INT32).repeat(np.array(sizes))


def _fill_segment_ids(out: Array, rows: list[list[int]]) -> None:
    out[:] = _segment_ids(rows)


def _fill_positions(out: Array, rows: list[list[int]]) -> None:
    fill_positions(out, [size for row in rows for size in row if size])
    for number, row in enumerate(rows, 1):
        if row[-1]:
            out[number * sum(row) - row[-1] : number * sum(row)] = 0


class Pack(SequenceOp):
    """Holds documents until they fill a row. The last may go on in the next row."""

    name = "pack"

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
        documents: list[Entry] = yield state.restore()
        arrivals: Iterator[Entry] = iter(())
        source = InRuns(state.input())
        state.holds(lambda: documents)
        # The tokens at the start of the first document that earlier rows took.
        used = state.counters.get("used", 0)
        available = sum(length_of(document[0]) for document in documents) - used
        size = length_of(documents[-1][0]) if documents else 0
        length = self._length
        while True:
            while available < length:
                if document := next(arrivals, None):
                    value = document[0]
                    if size := length_of(value) if type(value) is dict else len(value):
                        documents.append(document)
                        available += size
                elif run := (yield source):
                    arrivals = iter(run)
                elif available and self.pads_last:
                    break
                else:
                    return
            row = Assembly(documents, used)
            available = available - length if available > length else 0
            documents = documents[-1:] if available else []
            state.counters["used"] = used = size - available if available else 0
            yield row

    def pieces(self, arrays: list[Array], used: int) -> list[Array]:
        """The part of each of a row's documents that belongs to it. `arrays` may be changed."""
        arrays[0] = arrays[0][used:]
        arrays[-1] = arrays[-1][: self._length - sum(map(len, arrays[:-1]))]
        return arrays

    def assemble(self, members: Sequence[Entry], used: int) -> tuple[Any, OriginCode]:
        row, sizes = self._end_to_end([(members, used)])
        row["segment_ids"], row["positions"] = _segment_ids(sizes), np.empty(self._length, _INT32)
        _fill_positions(row["positions"], sizes)
        return row, [member[2] for member in members]

    def assemble_rows(self, keys: Keys, assemblies: Sequence[Assembly]) -> Rows:
        if not _are_alike([member[0] for members, _ in assemblies for member in members]):
            return super().assemble_rows(keys, assemblies)
        fields, sizes = self._end_to_end(assemblies)
        columns: dict[str, Any] = {name: a.reshape(-1, self._length) for name, a in fields.items()}
        # Made now, these would triple the memory of a step that waits for other ranks.
        columns["segment_ids"] = DeferredRows(_fill_segment_ids, sizes, self._length, _INT32)
        columns["positions"] = DeferredRows(_fill_positions, sizes, self._length, _INT32)
        origins = as_origins([[member[2] for member in members] for members, _ in assemblies])
        return Rows(keys, origins, columns=columns)

    def _end_to_end(
        self, rows: Sequence[tuple[Sequence[Entry], int]]
    ) -> tuple[dict[str, Array], list[list[int]]]:
        """Each field of these rows as one flat array, and the sizes of each row's pieces."""
        fields: defaultdict[str, list[Array]] = defaultdict(list)
        sizes = []
        for members, used in rows:
            for field, arrays in _by_field([member[0] for member in members]).items():
                fields[field] += (pieces := self.pieces(arrays, used))
                if room := self._length - sum(lengths := list(map(len, pieces))):
                    dtype = np.result_type(*set(map(dtype_of, pieces)))
                    fields[field].append(np.full(room, padding_of(self._pad, field), dtype))
            sizes.append([*lengths, room])
        return {field: np.concatenate(pieces) for field, pieces in fields.items()}, sizes


def _are_alike(documents: list[Any]) -> bool:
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
