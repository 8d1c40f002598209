"""How a benchmark of several ranks is declared, and what it reports."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    """`folder` is for generated data, and `scale` multiplies its amount."""

    folder: Path
    photo_folder: Path
    rounds: int
    scale: float
    show_progress: Callable[[str], None]

    def scaled(self, count: int, least: int = 1) -> int:
        return max(round(count * self.scale), least)

    def in_turns(self, runs: Mapping[str, Callable[[], T]]) -> list[list[T]]:
        """Each run's rounds. They alternate, so that a slow spell of the machine meets them all."""
        results: dict[str, list[T]] = {name: [] for name in runs}
        for number in range(self.rounds):
            for name, run in runs.items():
                self.show_progress(f"{name}, round {number + 1} of {self.rounds}")
                results[name].append(run())
        return list(results.values())


class Figure(NamedTuple):
    """A value for each round, and any target for their median."""

    name: str
    rounds: Sequence[float]
    at_most: float | None = None
    at_least: float | None = None
    # For the table of all workloads: the loader whose speed this is, in so many things a second.
    speed_of: str | None = None
    unit: float = 1


class Benchmark(NamedTuple):
    name: str
    description: str
    measure: Callable[[Setup], list[Figure]]


def ratios(values: Sequence[float], baselines: Sequence[float]) -> list[float]:
    return [value / baseline for value, baseline in zip(values, baselines, strict=True)]


def token_rate(name: str, millions: Sequence[float], speed_of: str | None) -> Figure:
    return Figure(f"{name}, million tokens a second", millions, speed_of=speed_of, unit=1e6)
