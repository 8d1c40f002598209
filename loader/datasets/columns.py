"""The argument `columns`, which chooses among the fields of a file's samples."""

from collections.abc import Sequence

from feedline.errors import ArgumentError, DataError
from feedline.storage import files

_LISTED = 200


def checked_columns(owner: str, columns: Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    if isinstance(columns, str) or not len(columns):
        raise ArgumentError(
            f"{owner}: columns must be a list of one or more names, not {columns!r}."
        )
    return list(columns)


def listed(names: Sequence[str]) -> str:
    others = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return f"{list(names[:_LISTED])}{others}"


def chosen(path: str, names: Sequence[str], columns: list[str] | None) -> list[str]:
    """The `columns`, which must be among this file's `names`, or without them all of those."""
    known = set(names)
    if missing := [name for name in columns or () if name not in known]:
        raise DataError(f"{files.shown(path)} has {listed(names)}, not {missing}. Check columns=.")
    return list(columns or names)
