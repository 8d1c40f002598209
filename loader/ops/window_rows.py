"""Making many windows at once from the rows that they share, and collating them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline.batchify.containers import by_leaf
from feedline.batchify.stack import DEEPEST_FIELD, stacked_if_alike
from feedline.columns import kinds
from feedline.columns.deferred import Deferred, deferred
from feedline.columns.kinds import Column, Objects
from feedline.columns.values import copier_for
from feedline.errors import BatchError
from feedline.graph.node import Node
from feedline.graph.origins import Origins, as_origins
from feedline.graph.random_keys import Indices
from feedline.graph.rows import Rows
from feedline.ops.maps import Collate

_TEXT = frozenset({str, bytes})


def members_of(starts: Indices, stops: Indices, size: int) -> Indices:
    """A row of positions for each window. One that stops early repeats its last."""
    members: Indices = np.add.outer(starts, np.arange(size))
    return members if (stops - starts).min() == size else np.minimum(members, stops[:, None] - 1)


def origins_of(rows: Rows, members: Indices) -> Origins:
    origins = rows.origins[members]
    is_flat = origins.ndim == 2 and not origins.dtype.hasobject
    return origins if is_flat else as_origins(origins.tolist())


def stackable(rows: Rows) -> Any:
    """Columns of deferred arrays and of text. None unless any window of them stacks alike."""
    columns = rows.columns
    if columns is None:
        columns = by_leaf(rows.values, Objects, DEEPEST_FIELD)
    if columns is None:
        return None
    columns = kinds.map_columns(_stackable, columns)
    return None if any(column is None for column in kinds.leaves(columns)) else columns


def _stackable(column: Any) -> Any:
    if type(column) is not Objects:
        dense = kinds.as_array(column) if isinstance(column, Column) else column
    elif _TEXT.issuperset(map(type, column.items)):
        return np.fromiter(column.items, object, len(column))
    else:
        dense = stacked_if_alike(column.items)
    return None if dense is None else kinds.map_columns(deferred, dense)


def stacked(columns: Any, members: Indices) -> Any:
    """As columns, what `Stack` makes of each row of `members` among `stackable` columns."""

    def gathered(column: Any) -> Any:
        return column[members] if type(column) is Deferred else Objects(column[members].tolist())

    return kinds.map_columns(gathered, columns)


def listed(rows: Rows, members: Indices, windows: Rows, must_copy: bool) -> Rows:
    """`windows` with their values: a list of `rows` for each row of `members`, or its failure."""
    size, places = members.shape[1], members.ravel()
    starts = range(0, len(places), size)
    if rows.columns is not None:
        chosen = rows.with_columns(kinds.map_columns(_dense_if_even, rows.columns)).select(places)
        # Selecting a row twice copies its numbers, but not its objects.
        if must_copy and Objects in map(type, kinds.leaves(chosen.columns)):
            chosen = chosen.copied()
        batches = [chosen.cut(start, start + size) for start in starts]
        return Rows(windows.keys, windows.origins, batches=batches)
    values = list(map(rows.values.__getitem__, places.tolist()))
    if must_copy:
        values = list(map(copier_for(rows.values), values))
    lists: list[Any] = [values[start : start + size] for start in starts]
    if failures := rows.failures():
        for number, own in enumerate(members.tolist()):
            lists[number] = next((failures[n] for n in own if n in failures), lists[number])
    return windows.with_values(lists)


def _dense_if_even(column: Any) -> Any:
    """A table's lists, such as a robot's states, are far quicker to cut and stack as one array."""
    dense = kinds.as_array(column) if type(column) is kinds.Ragged else None
    return column if dense is None else dense


class StackWindows(Collate):
    """The default collate of windows, or of batches of them, whose windows it stacks first.

    A window that is no list has come stacked, by the rule "stack whole windows".
    """

    def __init__(self, source: Node, function: Callable[[Sequence[Any]], Any], of_batches: bool):
        super().__init__(source, function)
        self._of_batches = of_batches

    def _collate(self, batch: Any) -> Any:
        if not self._of_batches:
            return self._stacked(batch)
        return self.function(list(map(self._stacked_in_batch, batch, range(len(batch)))))

    def _stacked(self, window: Any) -> Any:
        return self.function(window) if type(window) is list else window

    def _stacked_in_batch(self, window: Any, row: int) -> Any:
        try:
            return self._stacked(window)
        except BatchError as error:
            within = f"Window {row} can't be stacked as a batch of its elements: {error}"
            raise BatchError(within, row=row) from None
