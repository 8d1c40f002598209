"""Showing text from users' code and data, which must not steer the terminal."""

from typing import Any

from rich.table import Table
from rich.text import Text


def plain(text: str) -> str:
    """With escapes for what would move the cursor or break the line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(if_empty: str, headings: tuple[str, ...], rows: list[Any]) -> Table | str:
    filled = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        filled.add_row(*(Text(plain(str(cell))) for cell in row))
    return filled if rows else if_empty
