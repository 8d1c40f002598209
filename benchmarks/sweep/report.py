"""The sweep's figures, with the worst first."""

from collections.abc import Sequence
from typing import NamedTuple

from rich import box
from rich.table import Table

WORST_RATIO, WORST_GROWTH = 3, 2
# Keys, origins and a state cost something even where the plain code does next to nothing.
_ALLOWANCE = 1e-6

LEGEND = f"""\
Times are CPU µs an element, of all processes, at ten times the usual size. Ratio: the slowest way
over the plain code plus 1 µs. Growth: the most that an element costs at ten times the usual size,
over what it costs at the usual one. Each is marked above {WORST_RATIO} and {WORST_GROWTH}.
first-pass makes the source and the pipe, and has no workers. The others are later epochs."""


class Costs(NamedTuple):
    """CPU seconds an element."""

    plain: float
    by_way: dict[str, float]


class Result(NamedTuple):
    label: str
    usual: Costs
    tenfold: Costs

    @property
    def ratio(self) -> float:
        return max(self.tenfold.by_way.values()) / (self.tenfold.plain + _ALLOWANCE)

    @property
    def growth(self) -> float:
        return max(self.tenfold.by_way[way] / cost for way, cost in self.usual.by_way.items())


def results_table(results: Sequence[Result], ways: Sequence[str]) -> Table:
    table = Table("Case", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("Ratio", "Growth", "plain", *ways):
        table.add_column(heading, justify="right")
    for result in sorted(results, key=lambda result: -result.ratio):
        costs = result.tenfold.plain, *map(result.tenfold.by_way.get, ways)
        table.add_row(
            result.label,
            _marked(result.ratio, WORST_RATIO),
            _marked(result.growth, WORST_GROWTH),
            *("" if cost is None else f"{cost * 1e6:,.1f}" for cost in costs),
        )
    return table


def summary(results: Sequence[Result]) -> str:
    slow = sum(result.ratio > WORST_RATIO for result in results)
    growing = sum(result.growth > WORST_GROWTH for result in results)
    return f"Of {len(results)} cases, {slow} have a marked ratio and {growing} a marked growth."


def _marked(figure: float, worst: float) -> str:
    return f"{figure:,.2f}{'!' if figure > worst else ' '}"
