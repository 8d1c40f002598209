"""What a pipe's operations tell of its samples: class names, views, and how they are normalized."""

import re
from collections.abc import Iterator
from typing import Any

from feedline.graph.graph import Graph
from feedline.ops.maps import Call
from feedline.transforms import Compose, Normalize
from feedline.vision import Views


def _steps(graph: Graph) -> Iterator[tuple[Any, str]]:
    """Each function, also within others, with a pattern for the names of the fields it is for."""
    for node in graph.nodes:
        if isinstance(node, Call):
            columns = getattr(node, "columns", None)
            names = "|".join(re.escape(str(name)) for name in columns._inputs) if columns else ""
            yield from _within(node.function, names and rf"^({names})(?=\.|$)")


def _within(function: Any, fields: str) -> Iterator[tuple[Any, str]]:
    yield function, fields
    if isinstance(function, Compose):
        for step in function.steps:
            yield from _within(step, fields)
    elif isinstance(function, Views):
        for number, steps in enumerate(function._branches):
            for step in steps:
                yield from _within(step, rf"{fields}.*(^|\.){number}$")


def has_views(graph: Graph) -> bool:
    return any(isinstance(step, Views) for step, _ in _steps(graph))


def has_audio(graph: Graph) -> bool:
    return any(type(step).__module__.startswith("feedline.audio") for step, _ in _steps(graph))


def normalize_of_each(names: list[str], graph: Graph) -> list[Normalize | None]:
    """For each of these fields of pictures, its `Normalize`, if it had just one."""
    # By their text, since a `Normalize` is often written once for each view or input.
    named: dict[str, dict[str, Normalize]] = {name: {} for name in names}
    unplaced: dict[str, Normalize] = {}
    for step, fields in _steps(graph):
        if isinstance(step, Normalize):
            # A later map may have renamed its field, or it is for one that isn't drawn.
            for found in [named[name] for name in names if re.search(fields, name)] or [unplaced]:
                found[repr(step)] = step
    choices = (list((named[name] or unplaced).values()) for name in names)
    return [each[0] if len(each) == 1 else None for each in choices]


def class_names(graph: Graph) -> list[Any]:
    holders = (code for node in graph.nodes for code in node.user_code)
    found = [getattr(holder, "classes", None) for holder in holders]
    named = [classes for classes in found if isinstance(classes, list)]
    return named[0] if len(named) == 1 and all(type(name) is str for name in named[0]) else []
