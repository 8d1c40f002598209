"""A saved folder as a source with random access. Opening it reads only the manifest."""

import json
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.columns.kinds import offsets_of, unstack
from feedline.datasets.file_sources import Recent, chosen
from feedline.datasets.saved.buffers import OpenFiles
from feedline.datasets.saved.decoding import Selection
from feedline.datasets.saved.layout import ORIGIN_STRUCTURE, ORIGINS, VALUE, check_size, read_layout
from feedline.datasets.saved.manifest import Manifest
from feedline.datasets.saved.structure import Structure
from feedline.datasets.tables.arrow_rows import naming_damage
from feedline.errors import ArgumentError
from feedline.graph.origins import Origin
from feedline.graph.random_keys import Indices
from feedline.ops.sources import FileList, FromFiles, Source, Stacked
from feedline.storage import files, options

# Each takes one of a process's 65,530 mappings.
_FILES_KEPT = 16_384
_PLACE_LISTS_KEPT = 256


class SavedRows(Stacked, FromFiles):
    def __init__(self, folder: str, manifest: Manifest, columns: list[str] | None) -> None:
        self._folder, self._entries = folder, list(manifest.files)
        self._structure = manifest.structure
        self._wanted = _narrowed(folder, manifest.structure, columns)
        self._firsts = offsets_of(np.array([entry.rows for entry in self._entries], np.int64))
        shown = files.shown(folder)
        self._file_list = FileList(
            [f"{shown}/{entry.name}" for entry in self._entries],
            [entry.bytes for entry in self._entries],
            options.carriers([folder]),
            [entry.checksum for entry in self._entries],
        )
        self._process = Recent(_Process, 1)
        for entry in () if files.is_url(folder) else self._entries:
            path = f"{folder}/{entry.name}"
            check_size(path, entry, _local_size(path))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _read_stacked(self, index: Indices) -> Any:
        return self._read(VALUE, self._wanted, index)

    def _read(self, column: str, structure: Structure, index: Indices) -> Any:
        numbers = self._firsts.searchsorted(index, "right") - 1
        process = self._process.get()
        with process.lock:
            if process.files is None or len(process.files.paths) > _FILES_KEPT:
                process.files = OpenFiles(self._folder, self._entries, self._structure)
            (opened := process.files).prepare(numbers)
        selection = Selection(opened, (column,), numbers, index - self._firsts[numbers])
        # An error is shown only when its row is read alone.
        with naming_damage(self._locate(int(index[0])) if len(index) == 1 else "", "saved data"):
            return selection.columns(structure)

    def _file_and_row(self, index: int) -> tuple[str, int]:
        number = int(self._firsts.searchsorted(index, "right")) - 1
        path = f"{self._folder}/{self._entries[number].name}"
        return files.shown(path), index - int(self._firsts[number])

    def origins(self, index: int) -> list[Origin]:
        """Those that the element had when it was saved."""
        (pairs,) = unstack(self._read(ORIGINS, ORIGIN_STRUCTURE, np.array([index])))
        number = int(self._firsts.searchsorted(index, "right")) - 1
        known = self._process.get().places
        if (places := known.get(number)) is None:
            if len(known) >= _PLACE_LISTS_KEPT:
                known.clear()
            entry = self._entries[number]
            layout = read_layout(f"{self._folder}/{entry.name}", entry, self._structure)
            places = known[number] = json.loads(layout.places)
        return [Origin._make([*places[pair["place"]], pair["row"]]) for pair in pairs]


class _Process:
    """What one process has opened. A fork may find the lock taken, so each makes its own."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}
        self.files: OpenFiles | None = None
        self.places: dict[int, list[Any]] = {}

    @property
    def lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())


def _local_size(path: str) -> int | None:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return None


def _narrowed(folder: str, structure: Structure, columns: list[str] | None) -> Structure:
    if columns is None or structure["type"] == "none":
        return structure
    if structure["type"] != "dict":
        raise ArgumentError(
            f"Arrow: the elements saved in {files.shown(folder)} are no dicts. Leave columns= out."
        )
    names = chosen(folder, list(structure["fields"]), columns)
    return structure | {"fields": {name: structure["fields"][name] for name in names}}


class SavedSource(Source):
    """`Pipe(SavedSource(folder, manifest))` is what `datasets.Arrow(folder)` gives."""

    def __init__(self, folder: str, manifest: Manifest, columns: list[str] | None = None) -> None:
        super().__init__(SavedRows(folder, manifest, columns), "Arrow")

    def origins_at(self, index: int, detail: int) -> Sequence[Origin]:
        origins: list[Origin] = self._data.origins(index)
        return origins
