"""The table of results."""

from statistics import median

from rich import box
from rich.table import Table
from rich.text import Text

from benchmarks.workload import Contender, Workload

# Samples a second in each round.
Speeds = dict[Contender, list[float]]

LEGEND = (
    "Samples/s: the median of the rounds. Spread: fastest less slowest round, over the median.\n"
    "Ratio: Feedline's median over that peer's."
)


def results_table(workload: Workload, speeds: Speeds) -> Table:
    table = Table(
        title=Text.assemble((workload.name, "bold"), f": {workload.description}"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    table.add_column("Loader", min_width=30)
    for heading in ("Samples/s", "Spread", "Ratio", "Target"):
        table.add_column(heading, justify="right", min_width=len(heading))
    table.add_column("Result")

    ours = speeds[workload.feedline]
    table.add_row(workload.feedline.name, *_speed_cells(ours))
    for peer in workload.peers:
        ratio = median(ours) / median(speeds[peer])
        target = "" if peer.target is None else f"{peer.target:.2f}"
        cells = (*_speed_cells(speeds[peer]), f"{ratio:.2f}", target, _verdict(ratio, peer.target))
        table.add_row(peer.name, *cells)
    return table


def _speed_cells(rounds: list[float]) -> tuple[str, str]:
    middle = median(rounds)
    spread = f"{(max(rounds) - min(rounds)) / middle:.0%}" if len(rounds) > 1 else ""
    return f"{middle:,.0f}", spread


def _verdict(ratio: float, target: float | None) -> Text:
    if ratio < 1:
        return Text("SLOWER", "bold red")
    if target is None:
        return Text("faster", "green")
    return Text("met", "green") if ratio >= target else Text("MISSED", "bold red")
