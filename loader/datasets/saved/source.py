"""A saved folder as a source with random access. Opening it reads only the manifest."""

import json
import os
import threading
from typing import Any

import numpy as np

from feedline.columns.kinds import offsets_of
from feedline.datasets.file_sources import Recent, chosen
from feedline.datasets.saved.buffers import OpenFiles
from feedline.datasets.saved.decoding import Selection
from feedline.datasets.saved.layout import ORIGIN_STRUCTURE, ORIGINS, VALUE, Layouts, check_size
from feedline.datasets.saved.manifest import Manifest
from feedline.datasets.saved.structure import Structure
from feedline.datasets.tables.arrow_rows import naming_damage
from feedline.errors import ArgumentError
from feedline.graph.origins import Place, Resolved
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
        self.wanted = _narrowed(folder, manifest.structure, columns)
        self._firsts = offsets_of(np.array([entry.rows for entry in self._entries], np.int64))
        shown = files.shown(folder)
        self._file_list = FileList(
            [f"{shown}/{entry.name}" for entry in self._entries],
            [entry.bytes for entry in self._entries],
            options.carriers([folder]),
            [entry.checksum for entry in self._entries],
        )
        self._process = Recent(_Process, 1)
        self._places = Recent(SavedRows._read_places, _PLACE_LISTS_KEPT)
        for entry in () if files.is_url(folder) else self._entries:
            path = f"{folder}/{entry.name}"
            check_size(path, entry, _local_size(path))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _read_stacked(self, index: Indices) -> Any:
        # An error is shown only when its row is read alone.
        with naming_damage(self._locate(int(index[0])) if len(index) == 1 else "", "saved data"):
            return self._selection(VALUE, index).columns(self.wanted)

    def _selection(self, column: str, index: Indices) -> Selection:
        numbers = self._firsts.searchsorted(index, "right") - 1
        process = self._process.get()
        with process.lock:
            if process.files is None or len(process.files.paths) > _FILES_KEPT:
                process.files = OpenFiles(self._folder, self._entries, self._structure)
            (opened := process.files).prepare(numbers)
        return Selection(opened, (column,), numbers, index - self._firsts[numbers])

    def _file_and_row(self, index: int) -> tuple[str, int]:
        number = int(self._firsts.searchsorted(index, "right")) - 1
        path = f"{self._folder}/{self._entries[number].name}"
        return files.shown(path), index - int(self._firsts[number])

    def origins(self, index: Indices) -> Resolved:
        """Those that these elements had when they were saved."""
        with naming_damage(f"An origin in {files.shown(self._folder)}", "saved data"):
            pairs, counts = self._selection(ORIGINS, index).items()
            owners = np.arange(len(index)).repeat(counts)
            if not len(owners):
                return Resolved([], owners, owners, owners)
            fields = pairs.columns(ORIGIN_STRUCTURE["item"])
            used, numbers = np.unique(pairs.numbers << 32 | fields["place"], return_inverse=True)
            places = [self._places.get(self, key >> 32)[key % 2**32] for key in used.tolist()]
        return Resolved(places, owners, numbers, fields["row"].array)

    def _read_places(self, number: int) -> list[Place]:
        entry = self._entries[number]
        layout = Layouts(self._structure).read(f"{self._folder}/{entry.name}", entry)
        return list(map(tuple, json.loads(layout.places)))


class _Process:
    """What one process has opened. A fork may find the lock taken, so each makes its own."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}
        self.files: OpenFiles | None = None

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

    @property
    def column_names(self) -> list[str]:
        """The keys, if the elements are dicts."""
        structure = self._data.wanted
        return list(structure["fields"]) if structure["type"] == "dict" else []

    def origins_at(self, index: list[int], details: list[int]) -> Resolved:
        origins: Resolved = self._data.origins(np.array(index))
        return origins
