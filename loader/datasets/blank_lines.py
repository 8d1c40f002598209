"""Blank lines that `TextLines` drops, which would shift one input of a `zip` against another."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from feedline.datasets import text
from feedline.datasets.text import Block, Record, Span
from feedline.errors import ArgumentError
from feedline.graph.user_context import current_epoch
from feedline.ops.zipping import code_to_line_up
from feedline.storage import files


def check_scanned(paths: list[str], places: NDArray[np.int64], stops: list[int]) -> None:
    """`places` has each row's offset, size and line, and `stops` where each file's rows end."""
    for path, start, stop in zip(paths, [0, *stops], stops, strict=False):
        rows = stop - start
        offset, size, line = places[stop - 1].tolist() if rows else (0, 0, 0)
        if line != rows:
            first = int(np.argmax(places[start:stop, 2] != np.arange(1, rows + 1)))
            raise _refusal(path, Block(path, line=first + 1))
        # Those after the very last row shift nothing.
        if stop < len(places) and offset + size < files.size_of(path):
            raise _refusal(path, Block(path, line=rows + 1))


def is_zipped(reader: object) -> bool:
    """Whether the running task's pipe pairs the rows of this streamed reader with others."""
    zipped = epoch.table(code_to_line_up) if (epoch := current_epoch()) else ()
    return any(reader is code or reader is getattr(code, "read", None) for code in zipped)


def checked(lines: Iterable[Record], block: Block | Span, last_path: str) -> Iterator[Record]:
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
    if blank and (goes_on or block.path != last_path):
        raise _refusal(block.path, blank)


def _refusal(path: str, blank: Record | Block) -> ArgumentError:
    return ArgumentError(
        f"zip: TextLines drops a blank line ({text.place(path, blank)}), so later lines would be "
        "paired with the wrong ones. Pass keep_blank=True, and filter after zip if need be."
    )
