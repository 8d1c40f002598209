"""The argument `columns`, which chooses among the fields of a file's samples."""

from collections.abc import Sequence

from feedline.errors import ArgumentError, DataError
from feedline.storage import files


def checked_columns(owner: str, columns: Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    if isinstance(columns, str) or not len(columns):
        raise ArgumentError(
            f"{owner}: columns must be a list of one or more names, not {columns!r}."
        )
    return list(columns)


def chosen(path: str, names: Sequence[str], columns: list[str] | None) -> list[str]:
    """The `columns`, which must be among this file's `names`, or without them all of those."""
    if missing := [name for name in columns or () if name not in names]:
        raise DataError(f"{files.shown(path)} has {list(names)}, not {missing}. Check columns=.")
    return list(columns or names)
