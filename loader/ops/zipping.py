"""`zip`: pairing the elements of several pipes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.graph.contexts import EpochContext, TaskContext
from feedline.graph.failure import Failure
from feedline.graph.node import Node
from feedline.graph.origin_codes import BatchOrigin, OriginCode, Origins, as_origins
from feedline.graph.random_keys import Indices, position_keys
from feedline.graph.reader import Item
from feedline.graph.rows import Rows
from feedline.graph.sequence import SequenceState, Stream
from feedline.ops.combining import Combine


class Zip(Combine):
    """`zip`: tuples of one element from each input."""

    name = "zip"

    def __init__(self, *inputs: Node, traced: int | None = None) -> None:
        """Only the first `traced` inputs hold samples, if it is given."""
        super().__init__(*inputs)
        self.endless = all(node.endless for node in inputs)
        self._traced = traced

    def size_given(self, epoch: EpochContext, sizes: list[int]) -> int:
        return min(sizes)

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        parts = [node.read(context, index, pass_key) for node in self.inputs]
        origins = _side_by_side([part.origins for part in parts[: self._traced]])
        zipped = Rows(position_keys(index, pass_key), origins)
        if all(part.columns is not None for part in parts):
            return zipped.with_columns(tuple(part.columns for part in parts))
        values: list[Any] = list(zip(*(part.values for part in parts), strict=True))
        failures: dict[int, Failure] = {}
        for part in reversed(parts):
            failures |= part.failures()
        for row, failure in failures.items():
            values[row] = failure
        return zipped.with_values(values)

    def stream(self, state: SequenceState) -> Stream:
        readers = [state.input(number) for number in range(len(self.inputs))]
        while True:
            members = []
            for reader in readers:
                if (item := (yield reader)) is None:
                    return
                members.append(item)
            yield state.assembled(members)

    def assemble(self, members: Sequence[Item], detail: int) -> tuple[Any, OriginCode]:
        origin = _zipped([member.origin for member in members[: self._traced]])
        return tuple([member.value for member in members]), origin


def _side_by_side(columns: list[Origins]) -> Origins:
    if len(columns) == 1:
        return columns[0]
    forms = {(column.dtype.hasobject, column.ndim) for column in columns}
    if forms == {(False, 1)}:
        return np.array(columns).T  # far quicker than `column_stack`
    if any(has_objects for has_objects, _ in forms):
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return as_origins([_zipped(list(row)) for row in rows])
    return np.column_stack(columns)


def _zipped(origins: list[OriginCode]) -> OriginCode:
    """If the first is a batch, its rows are joined with those of batches that are as long."""
    if not isinstance(first := origins[0], BatchOrigin):
        return origins
    rows = len(first.members)
    columns = [
        origin.members
        if isinstance(origin, BatchOrigin) and len(origin.members) == rows
        else as_origins([origin]).repeat(rows)
        for origin in origins
    ]
    return BatchOrigin(_side_by_side(columns), first.padding)
