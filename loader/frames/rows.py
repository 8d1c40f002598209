"""The functions that the data-frame operations of `Pipe` apply to frames and their rows.

Rows travel as records: a row's layout, label and cells. A record costs far less to send than a
one-row frame.
"""

import collections
import functools
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from feedline import arguments
from feedline.errors import ArgumentError
from feedline.graph.node import function_name
from feedline.lazy import require

Record = tuple[bytes, Any, tuple[Any, ...]]


def pandas() -> Any:
    return require("pandas", "tables")


def checked_frame(value: Any) -> Any:
    if not isinstance(value, pandas().DataFrame):
        raise TypeError(
            f"it needs pandas data frames, and met a {type(value).__name__}. To make frames of "
            "rows, use to_dataframes_pipe()."
        )
    return value


def row_type(columns: Iterable[Any]) -> Any:
    """The named tuple for these columns. One whose name can't be a field's is `_<position>`."""
    return _row_type(tuple(map(str, columns)))


@functools.cache
def _row_type(names: tuple[str, ...]) -> Any:
    kind: Any = collections.namedtuple("Row", names, rename=True, module=__name__)  # type: ignore[misc]
    if kind._fields != names:
        return _row_type(kind._fields)
    kind.__qualname__ = " ".join(["Row", *names])
    return kind


def __getattr__(qualified_name: str) -> Any:
    """Pickle looks a class up by its name, from which any process can make it here."""
    first, *names = qualified_name.split(" ")
    if first != "Row":
        raise AttributeError(f"module {__name__!r} has no attribute {qualified_name!r}")
    return _row_type(tuple(names))


def _row_cells(frame: Any) -> Iterable[tuple[Any, ...]]:
    """What `itertuples` gives, which takes several times as long to find each column."""
    columns = [column for _, column in checked_frame(frame).items()]
    return zip(*columns, strict=True) if columns else [()] * len(frame)


def as_tuples(frame: Any) -> Iterator[Any]:
    return map(row_type(checked_frame(frame).columns)._make, _row_cells(frame))


def per_row(frame: Any) -> Iterator[Any]:
    return (frame.iloc[row : row + 1] for row in range(len(checked_frame(frame))))


class FrameBatch(list[Any]):
    """A list of rows, which also has them as one data frame."""

    frame: Any

    def raw_iterator(self) -> Iterator[Any]:
        return iter([self.frame])


def frame_batch(rows: Sequence[Record]) -> FrameBatch:
    frame = frame_of(rows)
    # Joining frames of different layouts may have converted the cells.
    has_one_layout = len(set(map(itemgetter(0), rows))) == 1
    cells = map(itemgetter(2), rows) if has_one_layout else _row_cells(frame)
    batch = FrameBatch(map(row_type(frame.columns)._make, cells))
    batch.frame = frame
    return batch


def records(frame: Any) -> Iterator[Record]:
    index = checked_frame(frame).index
    label_dtypes = list(index.dtypes) if index.nlevels > 1 else [index.dtype]
    layout = pickle.dumps((frame.columns, list(frame.dtypes), label_dtypes, list(index.names)))
    return zip(repeat(layout), index, _row_cells(frame))


def frame_of(records: Sequence[Record]) -> Any:
    parts = [_part(layout, list(run)) for layout, run in groupby(records, itemgetter(0))]
    return parts[0] if len(parts) == 1 else joined(parts)


def joined(frames: Sequence[Any]) -> Any:
    return pandas().concat(map(checked_frame, frames))


def _part(layout: bytes, records: Sequence[Record]) -> Any:
    pd = pandas()
    columns, dtypes, label_dtypes, names = pickle.loads(layout)
    _, labels, rows = zip(*records, strict=True)
    cells = map(_column_of, zip(*rows, strict=True), dtypes)
    frame = pd.DataFrame(dict(enumerate(cells)), index=range(len(rows)))
    frame.columns = columns
    if len(names) > 1:
        levels = map(pd.Index, map(list, zip(*labels, strict=True)), label_dtypes)
        frame.index = pd.MultiIndex.from_arrays(list(levels), names=names)
    else:
        frame.index = pd.Index(list(labels), label_dtypes[0], name=names[0], tupleize_cols=False)
    return frame


def _column_of(cells: tuple[Any, ...], dtype: Any) -> Any:
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":  # a tenth of the time of a Series
        return np.array(cells, dtype)
    return pandas().Series(list(cells), dtype=dtype)


class FrameBuilder:
    """Makes one frame of a list of elements, with a row for each."""

    __name__ = "to_dataframe"

    def __init__(self, columns: Sequence[Any] | None) -> None:
        if isinstance(columns, str) or not isinstance(columns, Iterable | None):
            raise ArgumentError(f"to_dataframes_pipe: columns must be a list, not {columns!r}.")
        self._columns = None if columns is None else list(columns)

    def __call__(self, elements: list[Any]) -> Any:
        columns = self._columns
        if all(isinstance(element, Mapping) for element in elements):
            return pandas().DataFrame(list(map(dict, elements)), columns=columns)
        if columns is None:
            columns = getattr(elements[0], "_fields", None)
        return pandas().DataFrame(list(map(_cells_of, elements)), columns=columns)


def _cells_of(element: Any) -> list[Any]:
    if isinstance(element, Mapping):
        raise TypeError("some rows are dicts and some are not. Make them alike with a map.")
    if getattr(element, "ndim", None) == 0:
        return [element if isinstance(element, np.generic) else element.item()]
    is_one_cell = isinstance(element, str | bytes) or not isinstance(element, Iterable)
    return [element] if is_one_cell else list(element)


class RowFilter:
    """Gives the rows of a frame for which a function is true."""

    def __init__(self, function: Any) -> None:
        self.__name__ = function_name(function)
        self._function = arguments.function("dataframes_filter: filter_fn", function)

    def __call__(self, frame: Any) -> Iterator[Record]:
        rows = range(len(checked_frame(frame)))
        return records(frame.iloc[[row for row in rows if self._function(frame.iloc[row])]])


def one_frame(size: int, pairs: list[tuple[Record, int]]) -> list[Any]:
    return [frame_of([record for record, _ in pairs])]


class ByColumn:
    """Collates rows of data frames into a named tuple, with a function for each column."""

    def __init__(self, conversion: Mapping[Any, Any]) -> None:
        self._functions = {
            column: arguments.function(f"collate: the conversion of column {column!r}", function)
            for column, function in conversion.items()
        }

    def __call__(self, batch: Any) -> Any:
        if isinstance(batch, FrameBatch):
            frame = batch.frame
        else:
            frame = joined(batch) if isinstance(batch, list) else checked_frame(batch)
        if unknown := [column for column in self._functions if column not in frame.columns]:
            raise ValueError(
                f"there is no column {unknown[0]!r}. The columns are {list(frame.columns)}."
            )
        fields = (self._functions.get(name, _as_array)(column) for name, column in frame.items())
        return row_type(frame.columns)._make(fields)


def _as_array(column: Any) -> Any:
    array = column.to_numpy(copy=True)
    return array.tolist() if array.dtype.hasobject else array
