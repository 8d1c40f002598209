"""Taking data frames apart into rows that can be pickled, and building them again.

A record is a row's layout, label and cells. It costs far less to send than a one-row frame.
"""

import collections
import functools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any

from feedline.extras import require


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


def cells(frame: Any) -> Iterable[tuple[Any, ...]]:
    has_columns = len(checked_frame(frame).columns) > 0
    return frame.itertuples(index=False, name=None) if has_columns else [()] * len(frame)


def as_tuples(frame: Any) -> Iterator[Any]:
    return map(row_type(checked_frame(frame).columns)._make, cells(frame))


def per_row(frame: Any) -> Iterator[Any]:
    return (frame.iloc[row : row + 1] for row in range(len(checked_frame(frame))))


class FrameBatch(list[Any]):
    """A list of rows, which also has them as one data frame."""

    frame: Any

    @classmethod
    def of(cls, frame: Any) -> "FrameBatch":
        batch = cls(as_tuples(frame))
        batch.frame = frame
        return batch

    def raw_iterator(self) -> Iterator[Any]:
        return iter([self.frame])


Record = tuple[bytes, Any, tuple[Any, ...]]


def records(frame: Any) -> Iterator[Record]:
    index = checked_frame(frame).index
    label_dtypes = list(index.dtypes) if index.nlevels > 1 else [index.dtype]
    layout = pickle.dumps((frame.columns, list(frame.dtypes), label_dtypes, list(index.names)))
    return zip(repeat(layout), index, cells(frame))


def frame_of(records: Sequence[Record]) -> Any:
    parts = [_part(layout, list(run)) for layout, run in groupby(records, itemgetter(0))]
    return parts[0] if len(parts) == 1 else joined(parts)


def joined(frames: Sequence[Any]) -> Any:
    return pandas().concat(map(checked_frame, frames))


def _part(layout: bytes, records: Sequence[Record]) -> Any:
    pd = pandas()
    columns, dtypes, label_dtypes, label_names = pickle.loads(layout)
    _, labels, rows = zip(*records, strict=True)
    fields = enumerate(zip(zip(*rows, strict=True), dtypes, strict=True))
    series = {number: pd.Series(list(field), dtype=dtype) for number, (field, dtype) in fields}
    frame = pd.DataFrame(series, index=range(len(rows)))
    frame.columns = columns
    if len(label_names) > 1:
        levels = map(pd.Index, map(list, zip(*labels, strict=True)), label_dtypes)
        frame.index = pd.MultiIndex.from_arrays(list(levels), names=label_names)
    else:
        frame.index = pd.Index(
            list(labels), label_dtypes[0], name=label_names[0], tupleize_cols=False
        )
    return frame
