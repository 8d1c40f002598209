"""Columns: one field of many elements, held so that rows are moved without Python objects.

The columns of some elements are a tree of tuples and dicts in the shape of one element, with a
column at each leaf. Every column has a length, `nbytes`, rows by slice or by an array of numbers,
and iterates over its values as a plain loop would see them.

| Kind | Row `i` is |
|---|---|
| An array, or a `Deferred` one | `array[i]`: a NumPy number or an array |
| `Scalars` | A Python number |
| `Ragged` | An array with a length of its own |
| `Objects` | Anything else, such as text |
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.columns.deferred import DeferredRows, deferred, evaluated
from feedline.columns.values import like, safe_copy, weigh
from feedline.errors import ArgumentError
from feedline.protocol import slots

Array = NDArray[Any]
# A slice, or an array of row numbers.
Choice = slice | NDArray[np.int64]

# From this mean length on, copying row by row is quicker than an index for every number.
_LONG_ROW = 128
_TREES = dict, tuple


class Column:
    """The kinds other than arrays. It is no `ABC`, which would make `isinstance` slow."""

    __slots__ = ()

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def __getitem__(self, rows: Choice) -> Self:
        """A slice shares its memory with this column."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        return sum(map(weigh, self._parts()))

    def copy(self) -> Self:
        """One whose values can be changed without any effect on these."""
        return self._of(*map(safe_copy, self._parts()))

    def _parts(self) -> tuple[Any, ...]:
        """Arrays and lists from which `_of` makes it again."""
        raise NotImplementedError

    @classmethod
    def _of(cls, *parts: Any) -> Self:
        return cls(*parts)


class Scalars(Column):
    """Python's ints, floats or bools, in an array of the dtype to which they collate."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Any]:
        numbers: list[Any] = self.array.tolist()
        return iter(numbers)

    def __getitem__(self, rows: Choice) -> "Scalars":
        return Scalars(self.array[rows] if type(rows) is slice else self.array.take(rows))

    def _parts(self) -> tuple[Any, ...]:
        return (self.array,)


class Objects(Column):
    __slots__ = ("items",)

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def __getitem__(self, rows: Choice) -> "Objects":
        items = self.items
        return Objects(items[rows] if type(rows) is slice else [items[n] for n in rows.tolist()])

    def _parts(self) -> tuple[Any, ...]:
        return (self.items,)


class Ragged(Column):
    """Rows of different lengths in one array: row `i` is `values[offsets[i] : offsets[i + 1]]`.

    An integer selects a row. A slice, a mask or an array of row numbers gives another `Ragged`.
    `fl.source(ragged)` gives its rows, and the workers share its memory. `batchify.Jagged()`
    collates into one.

    Args:
        values: The numbers of all rows, end to end along the first axis.
        offsets: Integers that ascend from 0 to `len(values)`, one more than there are rows.

    Examples:
        >>> rows = fl.Ragged([5, 6, 7, 8], [0, 3, 4])
        >>> len(rows), rows.lengths, rows[0]
        (2, array([3, 1]), array([5, 6, 7]))

    Notes:
        `numpy.asarray` stacks the rows if they are equally long. From a loader with
        `output="torch"` or `"jax"`, `values` and `offsets` are that library's arrays, on the
        loader's `device`.
    """

    __slots__ = ("offsets", "values")
    values: Array
    offsets: NDArray[np.int64]

    def __init__(self, values: ArrayLike, offsets: ArrayLike) -> None:
        values, offsets = np.asarray(values), np.asarray(offsets)
        if not values.ndim or values.dtype.kind not in "biufc":
            raise ArgumentError(
                f"Ragged: values must be an array of numbers, not of {values.dtype} in the shape "
                f"{values.shape}."
            )
        are_numbers = offsets.ndim == 1 and len(offsets) and offsets.dtype.kind in "iu"
        ascend = are_numbers and offsets[0] >= 0 and (offsets[1:] >= offsets[:-1]).all()
        if not ascend or offsets[0] or offsets[-1] != len(values):
            raise ArgumentError(
                "Ragged: offsets must be integers that ascend from 0 to the number of values, "
                f"{len(values):,}. There is one more than there are rows: for lengths, pass "
                "numpy.cumsum([0, *lengths])."
            )
        self.values, self.offsets = values, offsets.astype(np.int64, copy=False)

    @classmethod
    def _of(cls, *parts: Any) -> "Ragged":
        """Without the checks."""
        ragged = cls.__new__(cls)
        ragged.values, ragged.offsets = parts
        return ragged

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Equally long rows, stacked."""
        if (array := as_array(self) if len(self) else self.values) is None:
            raise ValueError("This Ragged is no array, since its rows have different lengths.")
        return np.array(array, dtype, copy=copy)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The length of each row."""
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Array]:
        values = self.values
        return iter([values[start:stop] for start, stop in pairwise(self.offsets.tolist())])

    @overload
    def __getitem__(self, rows: int) -> Array: ...

    @overload
    def __getitem__(self, rows: slice | ArrayLike) -> "Ragged": ...

    def __getitem__(self, rows: Any) -> Any:
        if type(rows) is slice:
            span = range(len(self))[rows]
            if span.step == 1:
                bounds = self.offsets[span.start : max(span.stop, span.start) + 1]
                return self._of(self.values[bounds[0] : bounds[-1]], bounds - bounds[0])
        elif not np.ndim(rows):
            row = range(len(self))[operator.index(rows)]
            return self.values[self.offsets[row] : self.offsets[row + 1]]
        starts, stops = self.offsets[:-1][rows], self.offsets[1:][rows]
        offsets = offsets_of(stops - starts)
        if offsets[-1] > _LONG_ROW * len(starts):
            pieces = map(self.values.__getitem__, map(slice, starts.tolist(), stops.tolist()))
            return self._of(np.concatenate(list(pieces)), offsets)
        # The index goes up by one within a row, and jumps between rows. Summing those steps is
        # several times quicker than `repeat`. The jumps around an empty row fall on one place.
        steps = np.ones(offsets[-1] + 1, np.int64)
        steps[0] = starts[:1].sum()
        np.add.at(steps, offsets[1:-1], starts[1:] - stops[:-1])
        return self._of(rows_of(self.values, steps.cumsum(out=steps)[:-1]), offsets)

    def __repr__(self) -> str:
        return f"<Ragged of {len(self):,} rows and {len(self.values):,} {self.values.dtype} values>"

    def _parts(self) -> tuple[Any, ...]:
        return self.values, self.offsets


_KINDS: list[type[Column]] = [Scalars, Objects, Ragged]


class Table(NamedTuple):
    """Consecutive rows that a built-in reader gives at once, in place of each."""

    columns: Any
    length: int

    def select(self, rows: Choice) -> "Table":
        length = len(range(self.length)[rows] if isinstance(rows, slice) else rows)
        return Table(select(self.columns, rows), length)


def offsets_of(lengths: ArrayLike) -> NDArray[np.int64]:
    offsets = np.zeros(np.size(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def rows_of(column: Any, rows: Choice) -> Any:
    # `take` is quicker than indexing, but would first copy all of a strided array.
    if type(column) is np.ndarray and type(rows) is not slice and column.flags.c_contiguous:
        return column.take(rows, 0)
    return column[rows]


def map_columns(function: Callable[[Any], Any], columns: Any) -> Any:
    """Apply `function` to every column in a tree of tuples and dicts."""
    if isinstance(columns, dict):
        return {
            key: map_columns(function, field) if isinstance(field, _TREES) else function(field)
            for key, field in columns.items()
        }
    if isinstance(columns, tuple):
        return like(columns, (map_columns(function, field) for field in columns))
    return function(columns)


def leaves(columns: Any) -> list[Any]:
    found: list[Any] = []
    map_columns(found.append, columns)
    return found


def select(columns: Any, rows: Choice) -> Any:
    pick = operator.itemgetter(rows) if type(rows) is slice else partial(rows_of, rows=rows)
    return map_columns(pick, columns)


def unstack(columns: Any) -> list[Any]:
    """The elements, one by one."""
    if isinstance(columns, dict):
        rows = zip(*map(unstack, columns.values()), strict=True)
        return list(map(dict, map(zip, repeat(columns), rows)))
    if isinstance(columns, tuple):
        rows = zip(*map(unstack, columns), strict=True)
        return list(map(tuple.__new__, repeat(type(columns)), rows))
    return list(columns)


def copied(columns: Any) -> Any:
    """Columns that are safe to change. An array is copied when it is next read."""
    return map_columns(lambda c: c.copy() if isinstance(c, Column) else deferred(c), columns)


def are_arrays(columns: Any) -> bool:
    return not any(isinstance(column, Column) for column in leaves(columns))


def are_stackable(columns: Any) -> bool:
    """Whether `as_array` makes an array of each column. This leaves deferred arrays as they are."""
    return all(as_array(each) is not None for each in leaves(columns) if isinstance(each, Column))


def as_array(column: Any) -> Array | None:
    """The values stacked on a first axis, if they are numbers or arrays of one shape."""
    if not isinstance(column, Column):
        return evaluated(column)  # type: ignore[no-any-return]
    if isinstance(column, Ragged) and len(column) and not np.ptp(column.lengths):
        return column.values.reshape(len(column), column.offsets[1], *column.values.shape[1:])
    return column.array if isinstance(column, Scalars) else None


def joined(parts: Sequence[Any], rows: Choice | None = None) -> Any:
    """The columns of all parts' elements, or of these `rows` among them.

    Where the parts differ in kind, dtype or fields, the values are kept as they are, as objects.
    """
    first, kind = parts[0], type(parts[0])
    column: Any = None
    if operator.countOf(map(type, parts), kind) < len(parts):
        # Deferred arrays are arrays too.
        is_dense = not any(isinstance(part, (Column, *_TREES)) for part in parts)
        column = _concatenated(parts) if is_dense else None
    elif issubclass(kind, dict):
        if len(set(map(tuple, parts))) == 1:
            by_key = zip(first, zip(*map(dict.values, parts), strict=True), strict=True)
            return {key: joined(fields, rows) for key, fields in by_key}
    elif issubclass(kind, tuple):
        if len(set(map(len, parts))) == 1:
            return like(first, (joined(fields, rows) for fields in zip(*parts, strict=True)))
    elif len(parts) == 1:
        column = first
    elif kind is Scalars:
        if (array := _concatenated([part.array for part in parts])) is not None:
            column = Scalars(array)
    elif kind is Ragged:
        if (array := _concatenated([part.values for part in parts])) is not None:
            column = Ragged._of(array, offsets_of(np.concatenate([p.lengths for p in parts])))
    elif kind is DeferredRows:
        column = DeferredRows.joined(parts) or _concatenated(parts)
    elif kind is not Objects:
        column = _concatenated(parts)
    if column is None:
        column = Objects(list(chain.from_iterable(map(unstack, parts))))
    # Column by column, so that the rows are picked while it is still in the processor's cache.
    return column if rows is None else rows_of(column, rows)


def _concatenated(arrays: Sequence[Any]) -> Array | None:
    """In the task's slot, if one is being written to. None if that would change a value."""
    dtype, inner, length = arrays[0].dtype, arrays[0].shape[1:], 0
    for array in arrays:
        if array.dtype != dtype or array.shape[1:] != inner:
            return None
        length += array.shape[0]
    if operator.countOf(map(type, arrays), np.ndarray) < len(arrays):
        with slots.writing_to(None):
            arrays = list(map(evaluated, arrays))
    return np.concatenate(arrays, out=slots.empty((length, *inner), dtype))


def packed(columns: Any) -> Any:
    """Only arrays and containers, which the codec sends without pickling."""

    def plain(column: Any) -> Any:
        if isinstance(column, Column):
            return [_KINDS.index(type(column)), *column._parts()]
        return evaluated(column)

    return map_columns(plain, columns)


def unpacked(columns: Any) -> Any:
    return map_columns(lambda c: _KINDS[c[0]]._of(*c[1:]) if type(c) is list else c, columns)
