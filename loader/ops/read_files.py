"""`read_files`: the bytes of the file that each element names."""

import contextlib
import os
from functools import partial
from typing import Any

from feedline.errors import ArgumentError, OutageError
from feedline.graph.calls import call_each, call_whole
from feedline.graph.contexts import TaskContext, count_read
from feedline.graph.failure import Failure
from feedline.graph.graph import Graph
from feedline.graph.node import Node, OneToOne
from feedline.graph.random_keys import Indices
from feedline.graph.rows import Rows
from feedline.ops.batch import samples_at_once
from feedline.ops.maps import Columns
from feedline.ops.sources import FileList
from feedline.storage import files, options, overlap

# By path: the file's bytes, or why they can't be had.
_Contents = dict[str, bytes | Exception]


def _distinct(paths: list[str | None]) -> list[str]:
    return [path for path in dict.fromkeys(paths) if path is not None]


class ReadFiles(OneToOne):
    """Reads the files of all its elements together, and then deals with each element in turn."""

    name = "read_files"

    def __init__(
        self, source: Node, columns: Columns | None, storage_options: files.StorageOptions
    ) -> None:
        super().__init__(source)
        if columns and columns.are_several:
            raise ArgumentError("read_files takes one input_col. Call it once for each field.")
        self._columns = columns
        self._label = options.labelled(self.name, ["://"], storage_options)[0].removesuffix("://")
        # In this form the options reach the workers, and their secrets stay out of the fingerprint.
        self._stores = FileList((), (), options.carriers([self._label]))
        self._follows_decoder = bool(samples_at_once(source))
        # The user's calls, and the bad samples within lists, count for the batch under way.
        self._needs_turn = any(node.user_code or node.batched for node in Graph(source).nodes)

    def read_ahead(self, context: TaskContext, index: Indices, pass_key: int) -> None:
        """The paths are made now, and kept so that the user's functions are called only once."""
        # After a decoder, all of the batch's decoded images would be held.
        if self._follows_decoder or (context.is_early and self._needs_turn):
            self.input.read_ahead(context, index, pass_key)
            return
        key = self, context.epoch.number, pass_key, index.tobytes()
        (rows,) = overlap.keep(key, lambda: [self.input.read(context, index, pass_key)])
        paths = _distinct(self._paths_by_row(rows))
        overlap.begin((self, *paths), partial(self._fetch, paths), self._place(paths))

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        key = self, context.epoch.number, pass_key, index.tobytes()
        (rows,) = overlap.taken(key, lambda: [self.input.read(context, index, pass_key)])
        rows = self.apply(context, rows)
        return context.mend(context, self, rows, index, pass_key) if context.mend else rows

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        by_row = self._paths_by_row(rows)
        context.files_read.append((rows.origins, [path and files.shown(path) for path in by_row]))
        paths, contents = _distinct(by_row), _Contents()

        def fetch() -> None:
            found = overlap.taken((self, *paths), partial(self._fetch, paths))
            contents.update((p, c) for p, c in zip(paths, found, strict=True) if c is not None)

        if paths:
            call_whole(context, self, partial(context.weighing_reads, self, fetch), rows.keys)
        return rows.with_values(call_each(context, self, partial(self._filled, contents), rows))

    def _filled(self, contents: _Contents, element: Any) -> Any:
        path = self._path(element)
        content = contents[path] if path in contents else files.read(path)
        if isinstance(content, Exception):
            raise content
        if self._columns:
            return self._columns.put(element, content)
        return files.shown(path), content

    def _path(self, element: Any) -> str:
        named = self._columns.pick(element)[0] if self._columns else element
        if not isinstance(named, str | os.PathLike):
            raise TypeError(
                f"it needs a path or URL, not a {type(named).__name__}. Put it before batch, and "
                "name the field that holds the path with input_col."
            )
        path = os.fsdecode(named).removeprefix("file://")
        return self._label + path if files.is_url(path) else os.path.expanduser(path)

    def _paths_by_row(self, rows: Rows) -> list[str | None]:
        """None for an element without a path, which fails when its turn comes."""
        paths: list[str | None] = [None] * len(rows)
        for row, element in enumerate(rows.values):
            if type(element) is not Failure:
                with contextlib.suppress(Exception):
                    paths[row] = self._path(element)
        return paths

    def _place(self, paths: list[str]) -> str:
        """Local paths may lie in any number of folders, so they are timed together."""
        return next(filter(files.is_url, paths), self.name)

    def _fetch(self, paths: list[str]) -> list[bytes | Exception | None]:
        """No read begins after an outage, since each would wait out its own retries."""
        is_down = False

        def attempt(path: str) -> bytes | Exception | None:
            nonlocal is_down
            if is_down:
                return None
            try:
                data = files.read(path)
            except Exception as error:
                is_down |= isinstance(error, OutageError)
                return error
            count_read(len(data))
            return data

        return overlap.gathered(attempt, paths, self._place(paths))
