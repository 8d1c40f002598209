"""How one piece of work is declared for the sweep."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import feedline as fl


class Input(NamedTuple):
    """What a case makes its data from. Files go into `folder`, which is empty."""

    shape: str
    count: int
    folder: Path


@dataclass(frozen=True)
class Work:
    """The same epoch of batches, from Feedline and from the few lines that would do without it."""

    # A function, since making the source and the pipe is timed too.
    pipe: Callable[[], fl.Pipe]
    plain: Callable[[], Iterable[Any]]
    # The arguments of torch's DataLoader, where it can do this work.
    drop_in: Callable[[], dict[str, Any]] | None = None
    # False if order or draws differ, so that only the amount of data can agree.
    same_values: bool = True
    # The mean difference that two libraries' rounding may make.
    tolerance: float = 1e-4


class Case(NamedTuple):
    name: str
    shape: str
    # The usual number of elements, which take Feedline about 5 ms.
    count: int
    make: Callable[[Input], Work]

    @property
    def label(self) -> str:
        return f"{self.name}, {self.shape}"


Make = Callable[[Input], Work]
CASES: list[Case] = []


def case(name: str, **counts: int) -> Callable[[Make], Make]:
    """Adds a case for each shape of sample that `counts` names."""

    def add(make: Make) -> Make:
        CASES.extend(Case(name, shape, count, make) for shape, count in counts.items())
        return make

    return add
