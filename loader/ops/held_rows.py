"""Where an operation keeps the elements that it holds back, without taking their columns apart."""

from itertools import pairwise
from typing import Any

import numpy as np

from feedline.columns import kinds
from feedline.columns.deferred import evaluated
from feedline.columns.kinds import Column, Objects, Ragged, Scalars
from feedline.columns.values import like, safe_copy
from feedline.graph.origins import BatchOrigin, as_origins
from feedline.graph.random_keys import Indices
from feedline.graph.reader import Run
from feedline.graph.rows import Rows
from feedline.graph.sequence import SequenceState
from feedline.graph.snapshot import Addresses
from feedline.ops.sizes import small_columns

# A column with larger rows is held as objects, which are freed one by one and copied only once.
_LARGE_ROW_BYTES = 1024


class HeldRows:
    """Copies of elements, by number. An element as it arrives keeps its whole part in memory.

    Arrivals are appended to each column, and `compacted` closes the gaps now and then.
    """

    def __init__(self) -> None:
        self._used = 0
        # Every array has room to spare after its first `_used` rows.
        self._values: Any = None
        self._origins: Any = None
        self._arrays: Any = None

    def add(self, run: Run) -> Indices:
        """Returns the elements' numbers."""
        rows, used = run.rows, self._used
        values = rows.columns
        if values is None and type(self._values) is not Objects:
            # Or one list, as after a resume or a bad sample, would turn all columns into objects.
            values = small_columns(rows)
        values = Objects(rows.values) if values is None else values
        origins, arrays = rows.origins, (rows.keys, *run.addresses.arrays)
        if not used:
            self._values = kinds.map_columns(lambda column: _empty(column, len(run)), values)
            self._origins, self._arrays = origins[:0], kinds.select(arrays, slice(0))
        if _form(origins) != _form(self._origins):
            origins = np.fromiter(origins.tolist(), object, len(origins))
            if _form(origins) != _form(self._origins):
                self._origins = np.fromiter(self._origins[:used].tolist(), object, used)
        self._values = _extended(self._values, used, values)
        self._origins = _appended(self._origins, used, origins)
        pairs = zip(self._arrays, arrays, strict=True)
        self._arrays = tuple([_appended(stored, used, more) for stored, more in pairs])
        self._used += len(run)
        return np.arange(used, self._used)

    def addresses(self, numbers: Indices) -> Addresses:
        """An element's address stays after `take`, until `compacted` is called."""
        if not len(numbers):
            return Addresses.of([])
        return Addresses(*(array[numbers] for array in self._arrays[1:]))

    def take(self, numbers: Indices) -> Run:
        """Give these elements up."""
        rows = Rows(self._arrays[0][numbers], self._origins[numbers])
        rows = rows.with_columns(kinds.select(self._values, numbers))
        for column in kinds.leaves(self._values):
            if type(column) is Objects:
                for number in numbers.tolist():
                    column.items[number] = None
        return Run(rows, self.addresses(numbers))

    def compacted(self, held: Indices) -> Indices:
        """The numbers that the elements which are still held have from now on."""
        if self._used <= 2 * len(held):
            return held
        stored = self._values, self._origins, self._arrays
        self._values, self._origins, self._arrays = kinds.select(stored, held)
        self._used = len(held)
        return np.arange(len(held))


def as_batches(state: SequenceState, members: Run, bounds: Indices) -> Run:
    """The next outputs: lists of the members from each bound to the next, still as columns."""
    batches = [members.rows.cut(start, stop) for start, stop in pairwise(bounds.tolist())]
    origins = as_origins([BatchOrigin(batch.origins) for batch in batches])
    rows = Rows(state.next_keys(len(batches)), origins, batches=batches)
    details = np.zeros(len(batches), np.int64)
    return state.assembled_run(rows, members.addresses, bounds[:-1], bounds[1:], details)


def _empty(column: Any, rows: int) -> Any:
    if type(column) is Objects or column.nbytes > _LARGE_ROW_BYTES * rows:
        return Objects([])
    return evaluated(column[:0])


def _form(column: Any) -> Any:
    """Equal for columns that can be joined without a change to any value."""
    kind = type(column)
    if isinstance(column, dict | tuple):
        return kind, tuple(column) if isinstance(column, dict) else len(column)
    if isinstance(column, Column):
        return kind, kind is Objects or _form(column._parts()[0])
    return column.dtype, column.shape[1:]


def _extended(stored: Any, used: int, more: Any) -> Any:
    """The first `used` rows of `stored`, then copies of `more`. Unlike columns become objects."""
    if type(stored) is not Objects and _form(stored) != _form(more):
        stored = Objects(kinds.unstack(kinds.select(stored, slice(used))))
    if type(stored) is Objects:
        stored.items += map(safe_copy, kinds.unstack(more))
        return stored
    if isinstance(stored, dict):
        return {key: _extended(field, used, more[key]) for key, field in stored.items()}
    if isinstance(stored, tuple):
        return like(stored, (_extended(a, used, b) for a, b in zip(stored, more, strict=True)))
    if type(stored) is Scalars:
        return Scalars(_appended(stored.array, used, more.array))
    if type(stored) is Ragged:
        end = int(stored.offsets[used])
        offsets = _appended(stored.offsets, used + 1, more.offsets[1:] + end)
        return Ragged._of(_appended(stored.values, end, more.values), offsets)
    return _appended(stored, used, evaluated(more))


def _appended(array: Any, used: int, more: Any) -> Any:
    end = used + len(more)
    if end > len(array):
        grown = np.empty((2 * end, *array.shape[1:]), array.dtype)
        grown[:used] = array[:used]
        array = grown
    if len(more):
        array[used:end] = more
    return array
