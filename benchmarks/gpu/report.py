"""Tables that are printed a row at a time, and failures that don't end the run."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from statistics import median
from typing import TypeVar

import click

_NAME_WIDTH, _LEAST_WIDTH = 16, 7
Figures = TypeVar("Figures", bound=tuple[float, ...])


class Table:
    def __init__(self, title: str, *headings: str) -> None:
        self._widths = [max(len(heading), _LEAST_WIDTH) + 2 for heading in headings[1:]]
        click.echo(f"\n{title}")
        self.print_row(*headings)

    def print_row(self, name: object, *cells: str) -> None:
        padded = (cell.rjust(width) for cell, width in zip(cells, self._widths, strict=True))
        click.echo(f"{name!s:{_NAME_WIDTH}}{''.join(padded)}".rstrip())


def medians(rounds: Sequence[Figures]) -> Figures:
    return type(rounds[0])(*map(median, zip(*rounds, strict=True)))


def spread(speeds: Sequence[float]) -> str:
    return f"{(max(speeds) - min(speeds)) / median(speeds):.1%}" if len(speeds) > 1 else ""


@contextlib.contextmanager
def noting_failure(name: str, failures: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception:
        click.echo(f"{name} failed:\n{traceback.format_exc()}", err=True)
        failures.append(name)
