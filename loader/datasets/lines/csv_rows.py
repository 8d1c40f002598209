"""Cutting a CSV file into its header and rows of cells."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, islice
from typing import Any

from feedline.datasets.lines import csv_types, text
from feedline.datasets.lines.text import Block, Record
from feedline.errors import DataError
from feedline.storage import compression

# A quotation mark that is never closed would otherwise hold all the rest of a file in memory.
MOST_LINES_IN_ROW = 1_000_000
MOST_CELLS_IN_ROW = 1 << 22
# Stands for '"' wherever that can't be plain text.
AUTO = "auto"

# A file's delimiter and quotation mark.
Marks = tuple[str, str | None]
Lines = Iterator[Record]
Rows = Iterator[tuple[Record, list[str]]]

_DELIMITERS = ";\t|,"
_CONFIRMING_LINES = 100
_EXCEL_LINE = re.compile(r'"?sep=([^"\r\n])"?\1*[\r\n]*', re.IGNORECASE)
_QUOTED_NAMES = re.compile(r'(?:\t?"[^"]*")+\s*')
_AS_TEXT = "If quotation marks are plain text in this file, pass quote=None."


@dataclass(frozen=True)
class Layout:
    delimiter: str | None
    quote: str | None
    encoding: str
    skip_rows: int
    # The columns of files without a header.
    names: list[str]

    def whole_file(self, path: str) -> tuple[Marks, list[str], Rows]:
        """Its marks, its columns' names, of which an empty file has none, and its rows."""
        lines, delimiter = text.lines(Block(path), self.encoding), self.delimiter
        first = list(islice(lines, 1))
        if first and (declared := _EXCEL_LINE.fullmatch(first[0].text)):
            first, delimiter = [], delimiter or declared[1]
        lines = dropwhile(self._is_before_table, chain(first, lines))
        head, lines = _with_head(lines, 1)
        # Names have no quotation marks of their own, so such a header shows that its writer quotes.
        is_quoted = head and not self.names and _QUOTED_NAMES.fullmatch(head[0].text)
        quote = '"' if self.quote == AUTO and is_quoted else self.quote
        if not delimiter:
            delimiter, lines = replace(self, quote=quote)._shown_delimiter(path, lines)
        rows = _rows(path, lines, delimiter, quote)
        names = self.names or _header(path, rows, delimiter)
        return (delimiter, quote), names, _of_width(len(names), rows)

    def part(self, block: Block, marks: Marks, width: int) -> Rows:
        lines = text.lines(block, self.encoding)
        return _of_width(width, _rows(block.path, lines, *marks))

    def _is_before_table(self, line: Record) -> bool:
        return line.line <= self.skip_rows or not line.text.strip()

    def _shown_delimiter(self, path: str, lines: Lines) -> tuple[str, Lines]:
        """The one that the first rows confirm, or else that of the file's name; and the lines."""
        is_tsv = compression.inner_name(path).lower().endswith((".tsv", ".tab"))
        usual = "\t" if is_tsv else ","
        head, lines = _with_head(lines, 1)
        unquoted = text.QUOTED.sub("", head[0].text) if head else ""
        marks = [mark for mark in _DELIMITERS if mark in unquoted]
        if marks in ([], [usual]) or (is_tsv and usual in marks):
            return usual, lines
        head, lines = _with_head(lines, _CONFIRMING_LINES)
        fitting = [mark for mark in marks if self._is_confirmed(path, head, mark)]
        if len(fitting) > 1:
            either = " or ".join(f"delimiter={mark!r}" for mark in fitting)
            raise text.fault(path, head[0], f"the rows can be cut in several ways. Pass {either}.")
        return fitting[0] if fitting else usual, lines

    def _is_confirmed(self, path: str, head: list[Record], delimiter: str) -> bool:
        """Whether it cuts most rows into the columns, of which there are several."""
        quote = self.quote if self.quote != AUTO else None if delimiter == "\t" else '"'
        rows = _rows(path, iter(head), delimiter, quote)
        width = len(self.names or _names(next(rows, (None, []))[1]))
        are_bad = [bool(record.problem) for record, _ in _of_width(width, rows)]
        return width > 1 and 2 * sum(are_bad) < max(len(are_bad), 1)


def _with_head(lines: Lines, count: int) -> tuple[list[Record], Lines]:
    """The first lines, and all. Damage among the first is raised in its place among all."""
    head = list[Record]()

    def up_to(damage: Exception) -> Lines:
        yield from head
        raise damage

    try:
        for line in islice(lines, count):
            head.append(line)
            if line.offset - head[0].offset > text.LONGEST_LINE:
                break
    except compression.DamagedStream as error:
        return head, up_to(error)
    return head, chain(head, lines)


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while len(names) > 1 and not names[-1]:  # spreadsheets save empty columns
        names.pop()
    return names


def _header(path: str, rows: Rows, delimiter: str) -> list[str]:
    if not (row := next(rows, None)):
        return []
    record, names = row[0], _names(row[1])
    others = [m for m in _DELIMITERS if len(names) == 1 and m in names[0] and m != delimiter]
    if record.problem:
        problem = record.problem
    elif others:
        problem = (
            f"the header is one column. Pass delimiter={others[0]!r}, or skip_rows= for a title, "
            "or names= and skip_rows=1 if one column is meant."
        )
    elif len(set(names)) < len(names) or "" in names[1:]:
        problem = "empty or repeated names. Pass skip_rows= for a title, or names= as well."
    elif all(map(csv_types.is_number, names)):
        problem = "the header is all numbers. Pass names=, with skip_rows=1 if it is a header."
    else:
        return names
    raise text.fault(path, record, problem)


def _rows(path: str, lines: Lines, delimiter: str, quote: str | None) -> Rows:
    """All but the empty rows. A row that can't be read has a `problem`."""
    taken, again, last_retried = list[Record](), deque[Record](), 0
    # Only with commas and semicolons do all writers quote. With tabs, half of them don't.
    may_be_text = quote == AUTO and delimiter not in ",;"
    if quote == AUTO and delimiter == "\t":
        lines = _without_quotes(path, lines)
    dialect: dict[str, Any] = {"quotechar": '"' if quote == AUTO else quote, "strict": True}
    dialect |= {"delimiter": delimiter, "quoting": csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE}

    def feed() -> Iterator[str]:
        while record := again.popleft() if again else next(lines, None):
            taken.append(record)
            is_long = record.offset - taken[0].offset > text.LONGEST_LINE
            if is_long or len(taken) > MOST_LINES_IN_ROW:
                raise text.fault(path, taken[0], _never_closed())
            if len(record.text) > MOST_CELLS_IN_ROW and len(taken) == 1:
                _check_cells(record, delimiter, quote)
            yield record.text

    # More than `feed` lets through.
    csv.field_size_limit(max(csv.field_size_limit(), 3 * text.LONGEST_LINE))
    while True:
        try:
            for cells in csv.reader(feed(), **dialect):
                record = taken[0] if len(taken) == 1 else _joined(taken)
                if may_be_text and len(taken) > 1 and _are_rows(taken, delimiter, len(cells)):
                    raise _unsure_of_quotes(path, record)
                if record.text.strip() and (len(cells) == 1 or any(cells)):
                    yield record, cells
                taken.clear()
            return
        except _TooLarge as error:
            yield taken.pop()._replace(text="", problem=str(error)), []
            continue
        except csv.Error as error:
            reason = str(error)
        if "expected after" in reason:
            reason = "text follows a closing quotation mark"
        problem = f"{reason}. Check its quotes, and delimiter=. {_AS_TEXT}"
        if len(taken) > 1 and taken[0].line < last_retried:  # or the time would be quadratic
            problem = f"up to line {taken[-1].line}, {problem}"
            yield _joined(taken)._replace(problem=problem), []
        else:
            # A line that was cut within quotes must not take the following rows with it.
            yield taken[0]._replace(problem=taken[0].problem or problem), []
            again.extendleft(reversed(taken[1:]))
            last_retried = max(last_retried, taken[-1].line)
        taken.clear()


class _TooLarge(Exception):
    """A line isn't cut into cells, since they would take too much memory."""


def _check_cells(line: Record, delimiter: str, quote: str | None) -> None:
    if len(line.text) > text.LONGEST_LINE:
        raise _TooLarge(line.problem)
    if line.text.count(delimiter) >= MOST_CELLS_IN_ROW:
        unquoted = text.QUOTED.sub("", line.text) if quote else line.text
        if unquoted.count(delimiter) >= MOST_CELLS_IN_ROW:
            raise _TooLarge(f"over {MOST_CELLS_IN_ROW:,} cells. Split the row.")


def _never_closed() -> str:
    return (
        f"a quotation mark is not closed within {MOST_LINES_IN_ROW:,} lines or "
        f"{text.LONGEST_LINE:,} bytes. Correct the row. {_AS_TEXT}"
    )


def _without_quotes(path: str, lines: Lines) -> Lines:
    for line in lines:
        if line.text.startswith('"') or '\t"' in line.text:
            raise _unsure_of_quotes(path, line)
        yield line


def _are_rows(lines: list[Record], delimiter: str, width: int) -> bool:
    return width > 1 and all(line.text.count(delimiter) == width - 1 for line in lines)


def _unsure_of_quotes(path: str, record: Record) -> DataError:
    problem = (
        "a cell begins with a quotation mark. Pass quote=None if such marks are plain text in this "
        "file, or quote='\"' if they enclose cells, as pandas and spreadsheets write them."
    )
    return text.fault(path, record, problem)


def _joined(lines: list[Record]) -> Record:
    problem = next((line.problem for line in lines if line.problem), "")
    size = lines[-1].offset + lines[-1].size - lines[0].offset
    return lines[0]._replace(size=size, text="".join(line.text for line in lines), problem=problem)


def _of_width(width: int, rows: Rows) -> Rows:
    for record, cells in rows:
        is_wrong = len(cells) != width and (len(cells) < width or any(cells[width:]))
        if is_wrong and not record.problem:
            problem = f"{len(cells)} cell(s) for {width} column(s). "
            if breaks := record.text.rstrip("\r\n").count("\n"):
                problem += f"Its quotes reach line {record.line + breaks}. {_AS_TEXT}"
            else:
                problem += "Correct the row, check delimiter=, or pass skip_rows= for a title."
            record = record._replace(problem=problem)
        yield record, cells
