"""Files that are each one sample."""

import os
import re
from collections.abc import Iterator

from feedline.datasets.file_sources import WholeFiles
from feedline.datasets.printing import PrintsFiles
from feedline.errors import ArgumentError
from feedline.ops.sources import CompactList, FileList
from feedline.pipes.dataset import Dataset
from feedline.storage import files, options

_PATTERN_SIGN = re.compile(r"[*?\[{]")


class Files(WholeFiles, PrintsFiles, Dataset):
    """`(path, bytes)` for each file, of any kind, with random access.

    Follow it with `decode()`, or with `map(function, input_col=1)`.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("a.txt").write_text("hello")
        >>> datasets.Files("*.txt")[0]
        ('.../a.txt', b'hello')

    Notes:
        A plain name in a list isn't looked for until it is read, so a missing file is a bad sample.
        The `path` of a URL has no password or signature.
    """

    def __init__(self, paths: files.Paths, *, storage_options: files.StorageOptions = None) -> None:
        if isinstance(paths, list | tuple):
            found = list(_listed(files.as_listed("Files", paths, storage_options)))
        else:
            found = files.expand("Files", paths, storage_options)
        if not found:
            raise ArgumentError("Files needs at least one file.")
        self._paths, self._root = CompactList(found), os.path.dirname(found[0])
        self._file_list = FileList(self._paths, (), options.carriers(found))

    def __getitem__(self, index: int) -> tuple[str, bytes]:
        path = self._paths[index]
        return files.shown(path), self._contents(path)


def _listed(names: list[str]) -> Iterator[str]:
    """A look for each of a million files would take hours on a slow mount."""
    for name in names:
        if _PATTERN_SIGN.search(name):
            yield from files.expand("Files", name)
        else:
            yield files.located("Files", name)
