"""Cutting a CSV file into its header and cells.

Python's `csv` defines how a row is cut. If pyarrow is installed, it cuts those runs of lines that
it is sure to read in the same way.
"""

import codecs
import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, islice
from typing import Any

import numpy as np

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
# Makes something of a run of lines at once, or gives None to have them cut row by row.
TakeRun = Callable[[list[Record]], Any]

_DELIMITERS = ";\t|,"
_CONFIRMING_LINES = 100
_RUN_LINES, _RUN_BYTES = 8192, 1 << 20
# With fewer rows or bytes, pyarrow takes longer to set up its columns or to load than it saves.
LEAST_RUN_LINES, LEAST_RUN_BYTES = 32, 1 << 15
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

    def whole_file(self, path: str) -> tuple[Marks, list[str], Lines]:
        """Its marks, its columns' names (an empty file has none) and the lines after them."""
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
        names = self.names or _header(path, lines, (delimiter, quote))
        return (delimiter, quote), names, lines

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
        usual_quote = None if delimiter == "\t" else '"'
        quote = usual_quote if self.quote == AUTO else self.quote
        found = rows(path, iter(head), (delimiter, quote))
        width = len(self.names or _names(next(found, (None, []))[1]))
        are_bad = [bool(_of_width(width, *row).problem) for row in found]
        return width > 1 and 2 * sum(are_bad) < max(len(are_bad), 1)


def _with_head(lines: Lines, count: int) -> tuple[list[Record], Lines]:
    """The first lines, and all. Damage among the first is raised in its place among all."""
    head, rest = _ahead(lines, count, text.LONGEST_LINE, compression.DamagedStream)
    return head, chain(head, rest)


def _ahead(
    lines: Lines, count: int, size: int, put_off: type[Exception]
) -> tuple[list[Record], Lines]:
    """The first lines, up to `count` or `size` bytes, and the rest, which raises their error."""
    head = list[Record]()

    def raising(error: Exception) -> Lines:
        yield from ()
        raise error

    try:
        for line in islice(lines, count):
            head.append(line)
            if line.offset - head[0].offset > size:
                break
    except put_off as error:
        return head, raising(error)
    return head, lines


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while len(names) > 1 and not names[-1]:  # spreadsheets save empty columns
        names.pop()
    return names


def _header(path: str, lines: Lines, marks: Marks) -> list[str]:
    if not (row := next(rows(path, lines, marks), None)):
        return []
    record, names, delimiter = row[0], _names(row[1]), marks[0]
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


def rows(
    path: str, lines: Lines, marks: Marks, width: int = 0, take_run: TakeRun | None = None
) -> Iterator[tuple[Record, list[str]] | Any]:
    """The record and cells of each row that isn't empty. One that can't be read has a `problem`.

    What `take_run` makes of a run of lines comes in the place of their rows.
    """
    delimiter, quote = marks
    # The lines of the row that is being cut, and those that have been read beyond it.
    taken, waiting, last_retried = list[Record](), deque[Record](), 0
    if quote == AUTO and delimiter == "\t":
        lines = _without_quotes(path, lines)
    dialect: dict[str, Any] = {"quotechar": '"' if quote == AUTO else quote, "strict": True}
    dialect |= {"delimiter": delimiter, "quoting": csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE}

    def feed() -> Iterator[str]:
        while record := waiting.popleft() if waiting else next(lines, None):
            taken.append(record)
            is_long = record.offset - taken[0].offset > text.LONGEST_LINE
            if is_long or len(taken) > MOST_LINES_IN_ROW:
                problem = (
                    f"a quotation mark is not closed within {MOST_LINES_IN_ROW:,} lines or "
                    f"{text.LONGEST_LINE:,} bytes. Correct the row. {_AS_TEXT}"
                )
                raise text.fault(path, taken[0], problem)
            if len(record.text) > MOST_CELLS_IN_ROW and len(taken) == 1:
                _check_cells(record, delimiter, quote)
            yield record.text

    # More than `feed` lets through.
    csv.field_size_limit(max(csv.field_size_limit(), 3 * text.LONGEST_LINE))
    while True:
        if take_run and not waiting:
            run, lines = _ahead(lines, _RUN_LINES, _RUN_BYTES, Exception)
            if len(run) >= LEAST_RUN_LINES and (made := take_run(run)):
                yield made
                continue
            waiting.extend(run)
        try:
            for cells in csv.reader(feed(), **dialect):
                record = taken[0] if len(taken) == 1 else _joined(taken)
                if len(taken) > 1 and may_be_text(marks) and _are_rows(taken, delimiter, cells):
                    raise _unsure_of_quotes(path, record)
                if record.text.strip() and (len(cells) == 1 or any(cells)):
                    yield record if len(cells) == width else _of_width(width, record, cells), cells
                taken.clear()
                if take_run and not waiting:
                    break
            else:
                return
            continue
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
            waiting.extendleft(reversed(taken[1:]))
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


def may_be_text(marks: Marks) -> bool:
    """Only with commas and semicolons do all writers quote. With tabs, half of them don't."""
    return marks[1] == AUTO and marks[0] not in ",;"


def _without_quotes(path: str, lines: Lines) -> Lines:
    for line in lines:
        if line.text.startswith('"') or '\t"' in line.text:
            raise _unsure_of_quotes(path, line)
        yield line


def _are_rows(lines: list[Record], delimiter: str, cells: list[str]) -> bool:
    return len(cells) > 1 and all(line.text.count(delimiter) == len(cells) - 1 for line in lines)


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


def _of_width(width: int, record: Record, cells: list[str]) -> Record:
    """The record, with a problem if it has too few or too many cells. A width of 0 allows any."""
    if record.problem or not width or (len(cells) >= width and not any(cells[width:])):
        return record
    problem = f"{len(cells)} cell(s) for {width} column(s). "
    if breaks := record.text.rstrip("\r\n").count("\n"):
        problem += f"Its quotes reach line {record.line + breaks}. {_AS_TEXT}"
    else:
        problem += "Correct the row, check delimiter=, or pass skip_rows= for a title."
    return record._replace(problem=problem)


def columns_of_run(run: list[Record], marks: Marks, width: int, places: list[int]) -> list[Any]:
    """Like `columns`, provided that each line is one row."""
    if any(line.problem for line in run):
        return []
    if marks == ("\t", AUTO):  # `rows` has seen that no cell begins with a quotation mark
        marks = "\t", None
    found = columns("".join([line.text for line in run]).encode(), marks, width, places)
    return found if found and len(found[0]) == len(run) else []


def columns(data: bytes, marks: Marks, width: int, places: list[int]) -> list[Any]:
    """The cells at these places as Arrow's strings. Empty if `rows` might give anything else."""
    delimiter, quote = marks[0], '"' if marks[1] == AUTO else marks[1]
    if (
        not LEAST_RUN_BYTES <= len(data) <= min(MOST_CELLS_IN_ROW, text.LONGEST_LINE)
        or not (delimiter + (quote or "")).isascii()
        or delimiter == quote
        or data.startswith(codecs.BOM_UTF8)
        or b"\0" in data
        or (quote and quote.encode() in data and not _only_encloses(data, delimiter, quote))
    ):
        return []
    try:
        import pyarrow as pa
        import pyarrow.compute as pc
        import pyarrow.csv
    except ImportError:
        return []
    try:
        data.decode()  # a row is bad even if only a cell that isn't chosen is not text
        names, chosen = list(map(str, range(width))), list(map(str, places))
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pa.csv.ParseOptions(
                delimiter=delimiter, quote_char=quote or False, newlines_in_values=True
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(chosen, pa.string()),
                include_columns=chosen,
                check_utf8=False,
            ),
        )
    except (ValueError, pa.ArrowCancelled):  # a signal cancels it, even one that is handled
        return []
    if not len(table):
        return []
    found = [column.chunk(0) for column in table.combine_chunks().columns]
    # pyarrow keeps the rows without any content, which `rows` leaves out.
    may_be_empty = np.ones(len(table), bool)
    for cells in found:
        may_be_empty &= np.diff(csv_types.spelling(pc.utf8_trim_whitespace(cells))[1]) == 0
        if not may_be_empty.any():
            return found
    return []


def _only_encloses(data: bytes, delimiter: str, quote: str) -> bool:
    """Whether each quotation mark opens a cell, closes it or is doubled. pyarrow doesn't check."""
    codes = np.frombuffer(b"\n" + data + b"\n", np.uint8)
    marks = np.flatnonzero(codes == ord(quote))
    outside = np.concatenate([codes[marks[::2] - 1], codes[marks[1::2] + 1]]).tobytes()
    return not len(marks) % 2 and not outside.translate(None, f"{delimiter}{quote}\r\n".encode())
