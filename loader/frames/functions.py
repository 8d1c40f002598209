"""The functions that the data-frame operations of `Pipe` apply to elements."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from feedline import arguments
from feedline.errors import ArgumentError
from feedline.frames.rows import (
    FrameBatch,
    Record,
    checked_frame,
    frame_of,
    joined,
    pandas,
    records,
    row_type,
)
from feedline.graph.node import function_name


def frame_builder(columns: Sequence[Any] | None) -> Callable[[list[Any]], Any]:
    """A function that makes one frame of a list of elements, with a row for each."""
    if columns is not None and (isinstance(columns, str) or not isinstance(columns, Iterable)):
        raise ArgumentError(f"to_dataframes_pipe: columns must be a list, not {columns!r}.")
    build = partial(_frame_of_elements, None if columns is None else list(columns))
    build.__name__ = "to_dataframe"  # type: ignore[attr-defined]
    return build


def _frame_of_elements(columns: list[Any] | None, elements: list[Any]) -> Any:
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


def frame_batch(rows: Sequence[Record]) -> FrameBatch:
    return FrameBatch.of(frame_of(rows))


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
