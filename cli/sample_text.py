"""Samples in words: a picture's caption, or a table where there is nothing to draw."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from feedline.cli.media_fields import Sample, is_named
from feedline.cli.tables import plain
from feedline.protocol.errors import scrubbed


def caption(fields: Sample, name_of: Callable[[Any], str]) -> str:
    """Text speaks for itself. Among several fields, the others go with their names."""
    parts = []
    for name, value in fields.items():
        is_bare = isinstance(value, str) or len(fields) == 1 or not is_named(name, "[a-z]")
        parts.append(name_of(value) if is_bare else f"{name}: {name_of(value)}")
    return ", ".join(parts)


def label(value: Any, classes: list[Any]) -> str:
    if isinstance(value, int | np.integer) and 0 <= value < len(classes):
        return str(classes[value])
    if len(shape := getattr(value, "shape", ())) > 1 and math.prod(shape) > 10:
        return f"{value.dtype}{list(shape)}"
    return scrubbed(value) if isinstance(value, str) else _described(value)


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return scrubbed(np.array2string(value.ravel(), 200, 2, True, threshold=10)) + (
            f" {value.dtype}{list(value.shape)}" if value.size > 10 or value.ndim > 1 else ""
        )
    if isinstance(value, str):
        text = scrubbed(value)
        return repr(text[:80]) + "…" * (len(text) > 80)
    return scrubbed(str(value) if isinstance(value, np.generic) else reprlib.repr(value))


def print_table(samples: list[Sample]) -> None:
    names = list(dict.fromkeys(name for sample in samples for name in sample))
    table = Table(box=None, pad_edge=False)
    for name in names:
        table.add_column(Text(plain(name)), overflow="fold")
    for sample in samples:
        table.add_row(*(Text(_described(sample[name]) if name in sample else "") for name in names))
    Console().print(table)
