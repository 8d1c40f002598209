"""`CSV`."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from itertools import islice
from typing import Any

from feedline import arguments
from feedline.datasets.blocks import BlockRows
from feedline.datasets.file_sources import checked_columns, chosen, listed
from feedline.datasets.lines import csv_types, scans, text
from feedline.datasets.lines.csv_rows import AUTO, Layout, Marks
from feedline.datasets.lines.scans import Facts
from feedline.datasets.lines.text import Block, Record
from feedline.errors import ArgumentError, DataError
from feedline.graph.failure import BadRow
from feedline.storage import compression, files

FIRST_ROWS = 1000
# Settling a column's type takes tens of microseconds and about a kilobyte.
MOST_COLUMNS = 500_000
_TALLIED_TOGETHER_BYTES = 1 << 18


class CSV(BlockRows):
    """A dict for each row. A column is int, float, bool or str in all files alike.

    Without `delimiter`, each file's name or first lines must show it. `quote=None` reads quotation
    marks as text. Left unsaid they enclose cells, and a file is refused if they may be either.

    `names` are the columns of files without a header. `types` maps names to one of those types.
    `missing` lists words that stand for an empty cell.
    With `scan=False` the other types come from the first rows, and each file is one block.
    """

    def __init__(
        self,
        paths: files.Paths,
        columns: Sequence[str] | None = None,
        *,
        delimiter: str | None = None,
        names: Sequence[str] | None = None,
        types: Mapping[str, type] | None = None,
        skip_rows: int = 0,
        encoding: str = "utf-8",
        quote: str | None = AUTO,
        missing: Sequence[str] = (),
        scan: bool = True,
        storage_options: files.StorageOptions = None,
    ) -> None:
        paths = files.labelled("CSV", paths, storage_options)
        quote_mark = '"' if quote == AUTO else quote
        for name, mark in {"delimiter": delimiter, "quote": quote_mark}.items():
            if mark is not None and (not isinstance(mark, str) or len(mark) != 1 or mark in "\r\n"):
                raise ArgumentError(f"CSV: {name} must be one character, not {mark!r}.")
        if quote_mark == (delimiter or ","):
            raise ArgumentError(f"CSV: quote and delimiter are both {quote_mark!r}. Change one.")
        if any(kind not in (int, float, bool, str) for kind in (types or {}).values()):
            raise ArgumentError("CSV: the values of types must be int, float, bool or str.")
        is_list = isinstance(missing, list | tuple | set | frozenset)
        if not is_list or not all(isinstance(word, str) for word in missing):
            raise ArgumentError(f"CSV: missing must be a list of words, not {missing!r}.")
        arguments.choice("CSV: scan", scan, (True, False))
        skip = arguments.integer("CSV: skip_rows", skip_rows)
        layout = Layout(delimiter, quote, text.codec("CSV", encoding), skip, list(names or ()))
        columns = checked_columns("CSV", columns)
        reader = _Reader(layout, columns, dict(types or {}), sorted(w.strip() for w in missing))
        found = files.expand("CSV", paths)
        blocks = reader.scan(files.all_pinned(found)) if scan else reader.glance(found)
        super().__init__(blocks, reader)


class _Reader:
    def __init__(
        self, layout: Layout, columns: list[str] | None, types: dict[str, type], missing: list[str]
    ) -> None:
        self.__name__ = "CSV"
        self._layout, self._columns, self._missing = layout, columns, missing
        # At first those that were given, and once settled those of the chosen columns.
        self._types = types
        # The first header, and by path those that differ from it.
        self._names: list[str] = []
        self._headers: dict[str, list[str]] = {}
        self._seen: dict[str, csv_types.Seen] = {}
        self._marks: dict[str, Marks] = {}
        self._has_damaged_header = False

    def __call__(self, block: Block) -> Iterator[dict[str, Any] | BadRow]:
        path = block.path
        if block.size is None:
            _, names, rows = self._layout.whole_file(path)
        else:
            names = self._headers.get(path, self._names)
            rows = self._layout.part(block, self._marks[path], len(names))
        if not names:
            return
        self._check_header(path, names, list(self._types))
        places, missing = _places(names), set(self._missing)
        fields = [
            (name, places[name], csv_types.PARSERS.get(kind, kind))
            for name, kind in self._types.items()
        ]
        for record, cells in rows:
            if record.problem:
                yield BadRow(text.fault(path, record, record.problem))
                continue
            row = {}
            try:
                for name, place, parse in fields:
                    cell = "" if missing and cells[place].strip() in missing else cells[place]
                    if parse is not str and "_" in cell:  # Python would read 2024_01 as 202401
                        raise ValueError
                    row[name] = cell if parse is str else parse(cell.strip() or "nan")
            except (ValueError, KeyError, OverflowError):
                kind = self._types[name].__name__
                problem = f"{name!r} is {reprlib.repr(cells[place])}, no {kind}. "
                yield BadRow(text.fault(path, record, problem + "Check types= and missing=."))
            else:
                yield row

    def start_of(self, block: Block) -> tuple[str, int]:
        return block.path, block.row

    def scan(self, paths: list[str]) -> list[Block]:
        """Settle the types by every row, and cut the files into blocks."""
        options = [astuple(self._layout), self._columns, sorted(self._types), self._missing]
        found = scans.scanned("CSV", paths, self._survey, self._note, options)
        self._settle(paths[0])
        return list(scans.blocks_of(paths, found, self._layout.encoding))

    def glance(self, paths: list[str]) -> list[Block]:
        """Settle the types by the first rows, unless all are given."""
        wanted = self._columns or self._layout.names
        if wanted and set(wanted) == set(self._types):
            self._types = {name: self._types[name] for name in wanted}
            return list(map(Block, paths))
        for path in paths:
            facts: Facts = {}
            with suppress(compression.DamagedStream):
                for _ in scans.of_right_kind(path, self._survey(path, facts, FIRST_ROWS)):
                    pass
            self._note(path, facts)
            if facts.get("has_rows"):
                break
        self._settle(paths[0])
        return list(map(Block, paths))

    def _survey(self, path: str, facts: Facts, most: int | None = None) -> Iterator[Record]:
        marks, names, rows = self._layout.whole_file(path)
        if len(self._columns or names) > MOST_COLUMNS:
            raise DataError(
                f"{files.shown(path)} has {len(names):,} columns, and the limit is "
                f"{MOST_COLUMNS:,}. Choose some with columns=."
            )
        places = _places(names)
        untyped = [n for n in self._columns or names if n in places and n not in self._types]
        seen: dict[str, csv_types.Seen] = {name: {} for name in untyped}
        facts.update(marks=marks, names=names, seen=seen)
        lines, table, size, missing = list[int](), list[list[str]](), 0, set(self._missing)

        def tally() -> None:
            for name, kinds in seen.items():
                place = places[name]
                csv_types.tally(kinds, [cells[place] for cells in table], lines, missing)
            facts["has_rows"] = bool(table) or facts.get("has_rows")
            lines.clear()
            table.clear()

        try:
            for record, cells in islice(rows, most):
                if not record.problem:
                    lines.append(record.line)
                    table.append(cells)
                    if (size := size + record.size) > _TALLIED_TOGETHER_BYTES:
                        size = 0
                        tally()
                yield record
        finally:  # the rows before any damage count too
            tally()

    def _note(self, path: str, facts: Facts) -> None:
        # A file that is damaged within its header has no facts, and is one bad sample.
        self._has_damaged_header |= "names" not in facts
        if not (names := facts.get("names")):
            return
        if not self._names:
            self._names = names
            chosen(path, names, list(self._types) or None)
        self._check_header(path, names, self._names)
        if names != self._names:
            self._headers[path] = names
        self._marks[path] = tuple(facts["marks"])
        for name, seen in facts["seen"].items():
            csv_types.merge(self._seen.setdefault(name, {}), seen, path)

    def _settle(self, first: str) -> None:
        if not self._names and not self._has_damaged_header:
            raise DataError(f"{files.shown(first)} has no header. Check the file, and skip_rows=.")
        given, self._types = self._types, {}
        for name in dict.fromkeys(self._columns or self._names):
            self._types[name] = given.get(name) or csv_types.settled(name, self._seen.pop(name, {}))

    def _check_header(self, path: str, names: list[str], wanted: list[str]) -> None:
        if self._columns:
            chosen(path, names, self._columns)
        elif set(names) != set(wanted):
            raise DataError(
                f"{files.shown(path)}: the header is {listed(names)}, not {listed(wanted)}. "
                "Choose with columns=, or read the files apart."
            )


def _places(names: list[str]) -> dict[str, int]:
    """Of a name that `names=` repeats, the first."""
    return {name: place for place, name in reversed(list(enumerate(names)))}
