"""The files of a source, as states know them."""

import os
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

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
