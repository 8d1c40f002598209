"""A service's report: asking for it, and the parts that `status` and `top` both show."""

import contextlib
from typing import Any

from rich import filesize
from rich.table import Table

from feedline.cli.tables import table
from feedline.protocol import addresses, messages, sockets
from feedline.protocol.addresses import Endpoint
from feedline.protocol.errors import ServiceError

_CLIENT_HEADINGS = "Client of", "Rank", "Host", "PID", "Epoch", "Step", "Waited"


def fetch_report(endpoint: Endpoint) -> dict[str, Any]:
    answer = sockets.ask(endpoint, messages.AskStatus())
    assert isinstance(answer, messages.Status)
    return answer.report


def fetch_all(endpoint: Endpoint) -> dict[str, Any]:
    """The service's report. The local one also has this user's shared jobs on this host."""
    reports = []
    for shared in (
        addresses.shared_endpoints() if endpoint == addresses.resolve(addresses.LOCAL) else ()
    ):
        with contextlib.suppress(ServiceError):  # it has just ended
            reports.append(fetch_report(shared))
    if not reports or addresses.is_listening(endpoint):
        reports.insert(0, fetch_report(endpoint))
    return {kind: [each for report in reports for each in report[kind]] for kind in reports[0]}


def cache_fill(job: dict[str, Any]) -> str:
    sizes = filesize.decimal(job["cached"]), filesize.decimal(job["cache_room"])
    return " of ".join(sizes) if job["cache_room"] else ""


def clients_table(report: dict[str, Any]) -> Table | str:
    rows = [
        (
            job["name"],
            f"{client['rank']} of {client['world_size']}" if client["world_size"] else "",
            client["host"],
            client["pid"],
            client["epoch"],
            f"{client['step']:,}",
            f"{client['waited']:,.1f} s",
        )
        for job in report["jobs"]
        for client in sorted(job["clients"], key=lambda client: (client["rank"], client["pid"]))
    ]
    return table("No clients.", _CLIENT_HEADINGS, rows)
