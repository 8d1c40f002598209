"""`CSV`."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from itertools import islice
from typing import Any

from feedline import arguments
from feedline.columns.kinds import Table
from feedline.datasets.blocks import BlockRows
from feedline.datasets.file_sources import checked_columns, chosen, listed
from feedline.datasets.lines import csv_rows, csv_types, scans, text
from feedline.datasets.lines.csv_rows import AUTO, Layout, Marks
from feedline.datasets.lines.scans import Facts
from feedline.datasets.lines.text import Block, Record
from feedline.errors import ArgumentError, DataError
from feedline.graph.failure import BadRow
from feedline.storage import compression, files

FIRST_ROWS = 1000
# Settling a column's type takes tens of microseconds and about a kilobyte.
MOST_COLUMNS = 500_000
# Rows that were cut one by one are tallied, or made a table, when they have so many bytes.
_HELD_BYTES = 1 << 18
# Fewer rows are quicker to pass on singly than in columns.
_LEAST_TABLE_ROWS = 16


class CSV(BlockRows):
    r"""A dict for each row of CSV or TSV files. It is streamed.

    A column is int, float, bool or str in all files alike. Files may have their columns in any
    order. With the `tables` extra, pyarrow parses large files ten times as fast, to equal values.

    Args:
        columns: The columns to keep, by default all.
        delimiter: By default it is found for each file. It may be given by Excel's `sep=` line or
            a `.tsv` or `.tab` name. Otherwise it is the one of comma, tab, `;` and `|` that cuts
            most of the first 100 lines into the columns. If several do, the file is refused.
        names: The columns of files without a header. To replace a header, add `skip_rows=1`.
        types: Decides the types of columns, as in `{"zip": str}`.
        skip_rows: The lines to pass over, such as a title above the header.
        quote: The mark that encloses cells, or `None` if quotation marks are plain text.
        missing: Words for an empty cell, such as `["NA"]`. In a column of text they become `""`.
        scan: False starts at once, with each file as one block. Types then come from `types`, or
            else from the first file's first 1,000 rows. A later cell that doesn't fit, such as an
            empty one among integers, is a bad sample.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("reviews.csv").write_text("stars,text\n5,great\nNA,fine\n")
        >>> list(datasets.CSV("reviews.csv", missing=["NA"]))
        [{'stars': 5.0, 'text': 'great'}, {'stars': nan, 'text': 'fine'}]

    Notes:
        | A column has | Its type |
        |---|---|
        | Integers | int, or `np.uint64` if one needs that. str if neither type holds them all. |
        | `true` and `false`, in any letter case | bool, with `None` for an empty cell |
        | Numbers and empty cells | float, with NaN. str if that would round an integer. |
        | Digits with leading zeros, dates, amounts such as `$5` | str |
        | Text that here and there looks like a number | str |
        | Numbers, and words such as `NA` or `null` | Refused, until `missing` lists the words |
        | Mostly numbers with other text, or numbers with commas | Refused, until `types` has it |

        Text comes as written, with any spaces around it. Empty files and rows of empty cells give
        no sample, and empty columns at the end are left out. A row with too few or too many cells
        is a bad sample. So is one with text after a closing quotation mark, or whose mark isn't
        closed; the lines after it are still read.

        A file of tabs in which a cell begins with a quotation mark is ambiguous, unless its header
        is all quoted. So is a file of `|` whose quoted cell spans lines that could each be a row.
        Such a file is refused until you pass `quote=None`, or `quote='"'` for what pandas writes.

        A row may have 4,194,304 cells, and a source 500,000 columns. A quotation mark that is still
        open after 1,000,000 lines or 64 MiB refuses the file. Of a compressed file, the scan reads
        1,000 rows if `types` has every chosen column, and otherwise all.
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
        found = files.expand("CSV", paths, storage_options)
        blocks = reader.scan(files.all_pinned(found)) if scan else reader.glance(found)
        super().__init__(blocks, reader)
        self._column_names = reader.column_names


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

    def __call__(self, block: Block) -> Iterator[Table | dict[str, Any] | BadRow]:
        path, data = block.path, None
        if block.size is None:
            marks, names, lines = self._layout.whole_file(path)
        else:
            marks, names = self._marks[path], self._headers.get(path, self._names)
            lines = text.decoded(block, self._layout.encoding, data := text.read(block))
        if not names:
            return
        self._check_header(path, names, list(self._types))
        place_of, width = _places(names), len(names)
        places = [place_of[name] for name in self._types]

        def take_run(run: list[Record]) -> Table | None:
            return self._table(csv_rows.columns_of_run(run, marks, width, places))

        # Most blocks need no cutting into lines. Quotes that may be text are judged line by line.
        if data and not (csv_rows.may_be_text(marks) and b'"' in data):
            is_tall = len(data) >= 2 * width * csv_rows.LEAST_RUN_LINES
            if is_tall and (table := self._table(csv_rows.columns(data, marks, width, places))):
                yield table
                return
        yield from self._parsed(path, csv_rows.rows(path, lines, marks, width, take_run), places)

    def _table(self, columns: list[Any]) -> Table | None:
        """None if these columns of Arrow's strings must be read row by row."""
        if not columns:
            return None
        with suppress(ValueError):
            pairs = zip(self._types.items(), columns, strict=True)
            values = {n: csv_types.parsed(cells, kind, self._missing) for (n, kind), cells in pairs}
            return Table(values, len(columns[0]))
        return None

    def _parsed(
        self, path: str, rows: Iterable[Any], places: list[int]
    ) -> Iterator[Table | dict[str, Any] | BadRow]:
        missing, held, size = set(self._missing), list[dict[str, Any]](), 0
        fields = [
            (name, place, csv_types.PARSERS.get(kind, kind))
            for (name, kind), place in zip(self._types.items(), places, strict=True)
        ]

        def parsed(record: Record, cells: list[str]) -> dict[str, Any] | BadRow:
            if record.problem:
                return BadRow(text.fault(path, record, record.problem))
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
                return BadRow(text.fault(path, record, problem + "Check types= and missing=."))
            return row

        try:
            for row in rows:
                output = row if type(row) is Table else parsed(*row)
                if isinstance(output, dict):
                    held.append(output)
                    if (size := size + row[0].size) < _HELD_BYTES:
                        continue
                yield from self._together(held)
                held, size = [], 0
                if not isinstance(output, dict):
                    yield output
        except Exception:  # the rows before any damage are good
            yield from self._together(held)
            raise
        yield from self._together(held)

    def _together(self, rows: list[dict[str, Any]]) -> Sequence[Table | dict[str, Any]]:
        if len(rows) < _LEAST_TABLE_ROWS:
            return rows
        kinds = self._types.items()
        columns = {name: csv_types.column_of([r[name] for r in rows], kind) for name, kind in kinds}
        return [Table(columns, len(rows))]

    @property
    def column_names(self) -> list[str]:
        return list(self._types)

    @property
    def has_only_numbers(self) -> bool:
        return str not in self._types.values()

    def start_of(self, block: Block) -> tuple[str, int]:
        return block.path, block.row

    def scan(self, paths: list[str]) -> list[Block]:
        """Settle the types that aren't given by every row, and cut the files into blocks."""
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
        marks, names, lines = self._layout.whole_file(path)
        if len(self._columns or names) > MOST_COLUMNS:
            raise DataError(
                f"{files.shown(path)} has {len(names):,} columns, and the limit is "
                f"{MOST_COLUMNS:,}. Choose some with columns=."
            )
        places = _places(names)
        untyped = [n for n in self._columns or names if n in places and n not in self._types]
        seen: dict[str, csv_types.Seen] = {name: {} for name in untyped}
        facts.update(marks=marks, names=names, seen=seen)
        # The rows that were cut one by one and aren't tallied yet, and their line numbers.
        held, numbers, size, missing = list[list[str]](), list[int](), 0, set(self._missing)

        def tally() -> None:
            for name, kinds in seen.items() if held else ():
                place = places[name]
                csv_types.tally(kinds, [cells[place] for cells in held], numbers, missing)
            facts["has_rows"] = bool(held) or facts.get("has_rows")
            numbers.clear()
            held.clear()

        def take_run(run: list[Record]) -> list[Record] | None:
            wanted = [places[name] for name in seen] or [0]
            if not (columns := csv_rows.columns_of_run(run, marks, len(names), wanted)):
                return None
            tally()  # a message cites a column's first word
            run_numbers = range(run[0].line, run[-1].line + 1)
            for kinds, strings in zip(seen.values(), columns, strict=False):
                csv_types.tally_strings(kinds, strings, run_numbers, self._missing)
            return run

        # A streamed file is one block whatever it holds, so its scan is only for the types.
        if not untyped and text.is_streamed(path, self._layout.encoding):
            most = FIRST_ROWS
        rows = csv_rows.rows(path, lines, marks, len(names), None if most else take_run)
        try:
            for row in islice(rows, most):
                if isinstance(row, list):
                    yield from row
                    continue
                record, cells = row
                if not record.problem:
                    numbers.append(record.line)
                    held.append(cells)
                    if (size := size + record.size) > _HELD_BYTES:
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
