"""What file sources share: the list of their files, `columns=`, and their latest reads."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, Generic, TypeVar

from feedline.errors import ArgumentError, DataError
from feedline.ops.sources import FileList
from feedline.storage import files, options, versions


def file_list(paths: Iterable[str]) -> FileList:
    """It asks no server, so a remote file has a size only if making the source has learnt it."""
    listed = list(paths)
    return FileList(
        list(map(files.shown, listed)), list(map(_size, listed)), options.carriers(listed)
    )


def files_of_blocks(blocks: Sequence[Any], read: Any) -> FileList | None:
    if not getattr(read, "lists_files", True):
        return None
    start_of = getattr(read, "start_of", None)
    paths = [start_of(block)[0] for block in blocks] if start_of else blocks
    are_paths = all(isinstance(path, str) for path in paths)
    return file_list(path for path, _ in groupby(paths)) if are_paths else None


def _size(path: str) -> int | None:
    if files.is_url(path):
        return versions.known_size(path)
    try:
        return os.path.getsize(path)
    except OSError:  # reading it will say so
        return None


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


T = TypeVar("T")


class Recent(Generic[T]):
    """`get` is `function` with its `most` latest results kept. Pickling leaves those behind."""

    def __init__(self, function: Callable[..., T], most: int) -> None:
        self._arguments = function, most
        self.get: Callable[..., T] = lru_cache(most)(function)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, self._arguments
