"""What several commands share: asking a service for its report, and tables."""

from typing import Any

from rich.table import Table
from rich.text import Text

from feedline.protocol import messages, sockets
from feedline.protocol.addresses import Endpoint


def fetch_report(endpoint: Endpoint) -> dict[str, Any]:
    answer = sockets.ask(endpoint, messages.AskStatus())
    assert isinstance(answer, messages.Status)
    return answer.report


def table(if_empty: str, headings: tuple[str, ...], rows: list[Any]) -> Table | str:
    filled = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        # Names come from users' code, and must not steer the terminal.
        filled.add_row(*(Text(repr(str(cell))[1:-1]) for cell in row))
    return filled if rows else if_empty
