"""Showing users' text in a terminal as text: never as markup or control codes."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import OverflowMethod
    from rich.table import Table

# A table's cells by their headings.
Row = dict[str, Any]


def plain(text: str) -> str:
    """With escapes for control characters: users' code and data must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(
    rows: list[Row], if_empty: str = "", overflow: "OverflowMethod" = "ellipsis"
) -> "Table | str":
    # Not at the top: workers import this module, and their start would wait for rich.
    from rich.table import Column, Table
    from rich.text import Text

    if not rows:
        return if_empty
    columns = (Column(Text(plain(heading)), overflow=overflow) for heading in rows[0])
    filled = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        filled.add_row(*(Text(plain(str(cell))) for cell in row.values()))
    return filled
