"""The rows of data frames, as named tuples that can be pickled."""

import collections
import functools
from collections.abc import Iterable, Iterator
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
