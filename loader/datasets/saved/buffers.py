"""Reading runs of bytes from the buffers of many saved files at once.

Local files are mapped, and one call copies from any number of them. Remote ones are read by ranges.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from feedline.columns.kinds import Array
from feedline.datasets.saved.layout import (
    ALL_NONE,
    Buffer,
    Form,
    Layout,
    Layouts,
    check_size,
    not_as_saved,
)
from feedline.datasets.saved.manifest import Entry
from feedline.datasets.saved.structure import Structure
from feedline.datasets.tables import addresses
from feedline.datasets.tables.arrow_rows import arrow
from feedline.graph.random_keys import Indices
from feedline.storage import files

# A shuffled read of a large folder touches about a file a row, and a check costs more than a row.
_MOST_CHECKED_A_READ = 64
_MOST_NONES = 1 << 27


class OpenFiles:
    """The files that a process has read from. They hold no descriptor, and are dropped together."""

    def __init__(self, folder: str, entries: Sequence[Entry], structure: Structure) -> None:
        self._folder, self._entries, self._layouts = folder, entries, Layouts(structure)
        self._is_local = not files.is_url(folder)
        # No list is longer, since each item takes a bit or more, unless all are None.
        self.most_items = max([_MOST_NONES, *(8 * entry.bytes for entry in entries)])
        self.paths: dict[int, str] = {}
        self._mappings: dict[int, Any] = {}
        self._is_open = np.zeros(len(entries), bool)
        self._reads, self._checked_at = 0, np.zeros(len(entries), np.int64)
        # For each file, a buffer's address in memory or offset in the remote file, and its size.
        zeros = np.zeros(len(entries), np.int64)
        self._starts = defaultdict[Buffer, Indices](zeros.copy)
        self._sizes = defaultdict[Buffer, Indices](zeros.copy)
        # The buffers whose size isn't 0 in some open file. A field without None has no bitmap.
        self.in_use = set[Buffer]()

    def prepare(self, numbers: Indices) -> None:
        """Opens these files, or checks that they are unchanged. One thread may do so at a time."""
        touched = np.unique(numbers)
        known, new = touched[self._is_open[touched]], touched[~self._is_open[touched]].tolist()
        if self._is_local:
            self._reads += 1
            due = known[self._checked_at[known].argsort()[:_MOST_CHECKED_A_READ]]
            for number in due.tolist():
                files.check_mapped(self.paths[number])
            self._checked_at[due] = self._reads
        if not new:
            return
        paths = {f"{self._folder}/{self._entries[number].name}": number for number in new}
        opened = files.each(lambda path: self._open(paths[path], path), list(paths))
        alike = defaultdict[Form, dict[int, Layout]](dict)
        for number, layout in zip(new, opened, strict=True):
            alike[layout.form][number] = layout
        for form, layouts in alike.items():
            self._note(form, layouts)

    def _note(self, form: Form, layouts: dict[int, Layout]) -> None:
        numbers = np.array(list(layouts))
        _, bodies, offsets, sizes, _ = zip(*layouts.values(), strict=True)
        starts = np.array(offsets).T + bodies
        for name, start, size in zip(form.stored, starts, np.array(sizes).T, strict=True):
            self._starts[name][numbers], self._sizes[name][numbers] = start, size
        self.in_use.update(compress(form.stored, np.any(sizes, axis=0)), form.all_none)
        for name in form.all_none:
            self._sizes[name][numbers] = ALL_NONE
        self._is_open[numbers] = True

    def _open(self, number: int, path: str) -> Layout:
        """In a local file's layout, `body` is an address."""
        entry = self._entries[number]
        if not files.exists(path):
            check_size(path, entry, None)
        path, base = files.pinned(path), 0
        check_size(path, entry, path.stat.size if self._is_local else files.size_of(path))
        if self._is_local:
            with files.retried(path, lambda: arrow().memory_map(str(path))) as file:
                memory = file.read_buffer()
            check_size(path, entry, len(memory))
            self._mappings[number], base = memory, addresses.of_bytes(memory)
        form, body, offsets, sizes, _ = self._layouts.read(path, entry)
        self.paths[number] = path
        return Layout(form, base + body, offsets, sizes, b"")

    def sizes(self, buffer: Buffer, numbers: Indices) -> Indices:
        return self._sizes[buffer].take(numbers)

    def items(
        self, buffers: Sequence[Buffer], dtype: Any, numbers: Indices, rows: Indices
    ) -> Array:
        """A new array with a line for each buffer: its item in each of these rows."""
        size = np.dtype(dtype).itemsize
        if not self._is_local or size > 8:
            return np.array([self.runs(buffer, dtype, numbers, rows, 1) for buffer in buffers])
        sizes = np.array([self._sizes[buffer].take(numbers) for buffer in buffers])
        self._check_within(sizes.min(axis=0) // size, numbers, rows, 1)
        starts = np.array([self._starts[buffer].take(numbers) for buffer in buffers])
        return np.asarray(addresses.integers_at(starts // size + rows, 8 * size).view(dtype))

    def _check_within(
        self, room: Indices, numbers: Indices, starts: Indices, counts: Indices | int
    ) -> None:
        if (is_outside := (starts < 0) | (counts < 0) | (counts > room - starts)).any():
            path = self.paths[int(numbers[is_outside.argmax()])]
            raise not_as_saved(path, "is damaged (a row lies outside its column)")

    def runs(
        self, buffer: Buffer, dtype: Any, numbers: Indices, starts: Indices, counts: Indices | int
    ) -> Array:
        """A new array with so many items from each start, in the file whose number is beside it."""
        size = np.dtype(dtype).itemsize
        self._check_within(self.sizes(buffer, numbers) // size, numbers, starts, counts)
        firsts = self._starts[buffer].take(numbers) + starts * size
        if self._is_local and isinstance(counts, int) and size <= 8:  # far quicker than short runs
            at = (firsts // size)[:, None] + np.arange(counts)
            return np.asarray(addresses.integers_at(at.ravel(), 8 * size).view(dtype))
        lengths = np.broadcast_to(counts, starts.shape) * size
        if self._is_local:
            return np.frombuffer(addresses.copied_runs(firsts, lengths), dtype)
        wanted = zip(numbers.tolist(), firsts.tolist(), lengths.tolist(), strict=True)
        ranges = [(self.paths[n], first, first + length) for n, first, length in wanted if length]
        return np.frombuffer(bytearray().join(files.read_exactly(ranges)), dtype)
