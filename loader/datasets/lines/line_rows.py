"""Sources with one sample a line, and `TextLines`."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from feedline import arguments
from feedline.datasets.blocks import BlockRows
from feedline.datasets.file_sources import IndexedFiles
from feedline.datasets.lines import scans, text
from feedline.datasets.lines.scans import Facts, Places
from feedline.datasets.lines.text import Block, Record, Span
from feedline.errors import ArgumentError
from feedline.graph.failure import BadRow
from feedline.graph.user_context import current_epoch
from feedline.ops.sources import Source
from feedline.ops.zipping import code_to_line_up
from feedline.storage import files

SPAN_BYTES = 4 << 20


class LineFormat:
    """One sample a line. `parse` raises ValueError for a bad line; `keeps` says which count."""

    # Whether `note` needs a survey of streamed files too.
    has_types = False
    # Its last file, if the lines that it drops could be samples, which a `zip` would miss.
    drops_lines_until: str | None = None

    def __init__(
        self, name: str, encoding: str, parse: Callable[[str], Any], keeps: Callable[[str], Any]
    ) -> None:
        self.__name__, self.encoding = name, text.codec(name, encoding)
        self._parse, self.keeps = parse, keeps
        self.options: list[Any] = [self.encoding, keeps.__name__]

    def __call__(self, block: Block | Span) -> Iterator[Any]:
        lines = text.lines(block, self.encoding)
        if self.drops_lines_until and self._is_zipped():
            lines = _refusing_blanks(lines, block, self.drops_lines_until)
        for record in lines:
            if self.keeps(record.text):
                try:
                    if record.problem:
                        raise ValueError(record.problem)
                    yield self._parse(record.text.rstrip("\r\n"))
                except ValueError as error:
                    yield BadRow(text.fault(block.path, record, error))

    def sound_samples(self, data: bytes) -> list[Any]:
        """The samples of whole lines. For any fault it raises a ValueError that names no line."""
        lines = text.sound_lines(data)
        # `bool` keeps a blank line for its line end, which these lack.
        return list(map(self._parse, lines if self.keeps is bool else filter(self.keeps, lines)))

    def _is_zipped(self) -> bool:
        """Whether the running task's pipe pairs this reader's rows with others."""
        zipped = epoch.table(code_to_line_up) if (epoch := current_epoch()) else ()
        return any(self is code or self is getattr(code, "read", None) for code in zipped)

    def start_of(self, block: Block | Span) -> tuple[str, int | None]:
        if isinstance(block, Block):
            return block.path, block.row
        return block.path, None if block.start else 0

    def rows_in(self, block: Span) -> int:
        return sum(1 for line in text.lines(block, self.encoding) if self.keeps(line.text))

    def scanned(self, paths: list[str], **kind: bool) -> dict[str, Places]:
        return scans.scanned(self.__name__, paths, self.survey, self.note, self.options, **kind)

    def survey(self, path: str, facts: Facts) -> Iterator[Record]:
        return (line for line in text.lines(Block(path), self.encoding) if self.keeps(line.text))

    def note(self, path: str, facts: Facts) -> None:
        """Take in what `survey` has learned of a file."""

    def settle(self, first: str) -> None:
        """Called when all files, of which this is the first, have been noted."""


def _refusing_blanks(lines: Iterable[Record], block: Block | Span, last: str) -> Iterator[Record]:
    """Streamed files aren't read ahead, so they are checked as their lines go by."""
    blank: Record | Block | None = None
    if isinstance(block, Block) and block.line != block.row + 1:
        blank = block._replace(line=block.line - 1)
    for line in lines:
        if not line.text.strip():
            blank = blank or line
        elif blank:
            raise _refusal(block.path, blank)
        yield line
    goes_on = blank and isinstance(block, Span) and block.stop < files.size_of(block.path)
    if blank and (goes_on or block.path != last):
        raise _refusal(block.path, blank)


def _refusal(path: str, blank: Record | Block) -> ArgumentError:
    return ArgumentError(
        f"zip: TextLines drops a blank line ({text.place(path, blank)}), so later lines would be "
        "paired with the wrong ones. Pass keep_blank=True, and filter after zip if need be."
    )


class _LineIndex(IndexedFiles):
    def __init__(self, paths: list[str], found: dict[str, Places], reader: LineFormat) -> None:
        super().__init__(paths, [len(found[path]) // 3 for path in paths])
        self._reader = reader
        # The offset, size and line number of each row.
        self._lines = np.concatenate([found[path] for path in paths]).reshape(-1, 3)

    def _read(self, indices: list[int]) -> list[Any]:
        """A run of neighbours in a file takes one read."""
        rows = np.asarray(indices)
        numbers = self._firsts.searchsorted(rows, "right") - 1
        is_bound = np.ones(len(rows) + 1, bool)
        is_bound[1:-1] = (rows[1:] != rows[:-1] + 1) | (numbers[1:] != numbers[:-1])
        firsts, lasts = rows[is_bound[:-1]], rows[is_bound[1:]]
        starts, stops = self._lines[firsts, 0], self._lines[lasts, 0] + self._lines[lasts, 1]
        runs = np.array([numbers[is_bound[:-1]], firsts, lasts + 1, starts, stops]).T.tolist()
        found = files.read_ranges([(self._paths[n], start, stop) for n, _, _, start, stop in runs])
        samples: list[Any] = []
        for (number, first, end, start, stop), data in zip(runs, found, strict=True):
            try:
                own = self._reader.sound_samples(data) if len(data) == stop - start else []
            except ValueError:
                own = []
            samples += own if len(own) == end - first else self._line_by_line(number, first, end)
        return samples

    def _line_by_line(self, number: int, start: int, stop: int) -> list[Any]:
        """Reads a run again, to name its bad line if it has one."""
        block = self._block(number, start, stop)
        samples = list(self._reader(block))
        if len(samples) != stop - start:
            raise text.changed(block)
        for sample in samples:
            if type(sample) is BadRow:
                raise sample.error
        return samples

    def _block(self, number: int, start: int, stop: int) -> Block:
        """The rows from the index `start` to `stop`, which lie in the file of this `number`."""
        offset, _, line = self._lines[start].tolist()
        last, size, _ = self._lines[stop - 1].tolist()
        return Block(self._paths[number], offset, last + size - offset, line)

    def _without_blank_lines(self) -> "_LineIndex | None":
        if self._reader.keeps is not bool:  # as TextLines has with `keep_blank`
            return None
        reader = LineFormat("TextLines", self._reader.encoding, str, str.strip)
        return _LineIndex(self._paths, reader.scanned(self._paths, is_indexed=True), reader)

    def _check_for_zip(self) -> None:
        if not self._reader.drops_lines_until:
            return
        for path, (start, stop) in zip(self._paths, pairwise(self._firsts.tolist()), strict=True):
            rows = stop - start
            offset, size, line = self._lines[stop - 1].tolist() if rows else (0, 0, 0)
            if line != rows:
                first = int(np.argmax(self._lines[start:stop, 2] != np.arange(1, rows + 1)))
                raise _refusal(path, Block(path, line=first + 1))
            # Blank lines after the very last row shift nothing.
            if stop < len(self) and offset + size < files.size_of(path):
                raise _refusal(path, Block(path, line=rows + 1))

    def _locate(self, index: int) -> str:
        ((number, _),) = self._places([index])
        return text.place(self._paths[number], self._block(number, index, index + 1))


class LineRows(BlockRows):
    """Random access where all files are plain, local and scanned; blocks otherwise.

    `scan` is None for a source that has no such argument.
    """

    def __init__(self, paths: list[str], reader: LineFormat, scan: bool | None = None) -> None:
        is_scanned = scan is None or scan
        plain = [path for path in paths if not text.is_streamed(path, reader.encoding)]
        surveyed = files.all_pinned(paths if is_scanned and reader.has_types else plain)
        by_name = {path: path for path in surveyed}
        paths = [by_name.get(path, path) for path in paths]
        if not is_scanned:
            sizes = {path: files.size_of(path) for path in surveyed}
            super().__init__([s for path in paths for s in _spans(path, sizes.get(path))], reader)
            return
        is_indexed = len(plain) == len(paths) and not any(map(files.is_url, paths))
        found = reader.scanned(surveyed, is_indexed=is_indexed, is_optional=scan is not None)
        reader.settle(paths[0])
        if is_indexed:
            super().__init__([], reader, Source(_LineIndex(paths, found, reader), reader.__name__))
        else:
            super().__init__(list(scans.blocks_of(paths, found, reader.encoding)), reader)


def _spans(path: str, size: int | None) -> list[Block | Span]:
    if size is None:
        return [Block(path)]
    return [Span(path, at, min(at + SPAN_BYTES, size)) for at in range(0, size, SPAN_BYTES)]


class TextLines(LineRows):
    r"""Each line of text files as a string, without its line end.

    Args:
        keep_blank: Whether blank lines are samples. Pass it when `zip` pairs the lines of files.
        scan: False starts at once, without a length or random access.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("corpus.txt").write_text("one\n\ntwo\n")
        >>> list(datasets.TextLines("corpus.txt"))
        ['one', 'two']
    """

    def __init__(
        self,
        paths: files.Paths,
        *,
        encoding: str = "utf-8",
        keep_blank: bool = False,
        scan: bool = True,
        storage_options: files.StorageOptions = None,
    ) -> None:
        arguments.choice("TextLines: scan", scan, (True, False))
        reader = LineFormat("TextLines", encoding, str, bool if keep_blank else str.strip)
        found = files.expand("TextLines", paths, storage_options)
        reader.drops_lines_until = None if keep_blank else found[-1]
        super().__init__(found, reader, scan)
