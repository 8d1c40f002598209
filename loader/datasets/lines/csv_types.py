"""Telling from its cells whether a CSV column holds numbers, booleans or text."""

import re
import reprlib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from feedline.batchify.arrays import LARGEST_EXACT_IN_FLOAT64
from feedline.errors import DataError
from feedline.storage import files

# Leading zeros mark a code, which stays text.
_KINDS = re.compile(
    r"(?P<integer>\+?[1-9][0-9]*|[-+]?0)"
    r"|(?P<negative>-[1-9][0-9]*)"
    r"|(?P<code>[0-9]+)"
    r"|(?P<float>(?![-+]?0[0-9])[-+]?"
    r"(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf|infinity))"
    r"|(?P<boolean>true|false)"
    r"|(?P<with_comma>[-+]?[0-9][0-9.\xa0 ]*,[0-9][0-9,.]*)"
    r"|(?P<empty>)",
    re.IGNORECASE | re.ASCII,
)
# Integers that a float would round: those of int64, of uint64 alone, and of neither.
_LONG = {"long", "long negative", "unsigned", "huge"}
_INTEGERS = {"integer", "negative", *_LONG}
_NUMBERS = {*_INTEGERS, "float"}
# Each is a kind of its own, so that a message can list those that it met.
_USUAL_MISSING = {"NA", "N/A", "n/a", "na", "#N/A", "<NA>", "NULL", "null", "None", "\\N", "?", "-"}

# For each kind in a file's column: how many cells, and the line and text of the first.
Seen = dict[str, list[Any]]


def _kind(cell: str) -> str:
    if not (match := _KINDS.fullmatch(cell)):
        return cell if cell in _USUAL_MISSING else "text"
    kind = str(match.lastgroup)
    if len(cell) <= 15 or kind not in _INTEGERS:
        return kind
    if len(cell) > 21 or not -(1 << 63) <= (number := int(cell)) < 1 << 64:
        return "huge"
    if abs(number) <= LARGEST_EXACT_IN_FLOAT64:
        return kind
    return "unsigned" if number >= 1 << 63 else "long" if number > 0 else "long negative"


def _boolean(word: str) -> bool | None:
    return {"true": True, "1": True, "false": False, "0": False, "nan": None}[word.lower()]


def _unsigned(word: str) -> np.uint64:
    """Python's integers would collate to int64 in some batches, and to uint64 in others."""
    return np.uint64(int(word))


PARSERS: dict[type, Any] = {bool: _boolean, np.uint64: _unsigned}


def is_number(cell: str) -> bool:
    return _kind(cell) in _NUMBERS


def tally(seen: Seen, cells: Sequence[str], lines: Sequence[int], missing: Collection[str]) -> None:
    for cell, count in Counter(cells).items():
        word = cell.strip()
        if (kind := "empty" if word in missing else _kind(word)) not in seen:
            seen[kind] = [0, lines[cells.index(cell)], reprlib.repr(cell)]
        seen[kind][0] += count


def merge(total: Seen, seen: Seen, path: str) -> None:
    """Add a file's column to that of all files, whose examples have their path too."""
    for kind, (count, *example) in seen.items():
        total.setdefault(kind, [0, *example, path])[0] += count


def settled(name: str, total: Seen) -> type:
    counts = Counter({kind: count for kind, (count, *_) in total.items()})
    if "code" in counts:
        return str
    numbers = sum(counts[kind] for kind in _NUMBERS)
    if not (words := [kind for kind in counts if kind not in _NUMBERS and kind != "empty"]):
        if "float" in counts or ("empty" in counts and _LONG.isdisjoint(counts)):
            return float if numbers else str
        if not numbers or "huge" in counts or "empty" in counts:
            return str
        if "unsigned" in counts:
            return str if "negative" in counts or "long negative" in counts else np.uint64
        return int
    if words == ["boolean"] and not numbers:
        return bool
    _, line, cell, path = total[words[0]]
    found = f"{files.shown(path)}, line {line}: {name!r} has {cell} among numbers"
    as_text = f"types={{{name!r}: str}}"
    if numbers and _USUAL_MISSING.issuperset(words):
        raise DataError(f"{found}. Pass missing={words}, or {as_text}.")
    if 2 * (numbers + counts["with_comma"]) > counts.total() - counts["empty"]:
        remedy = f"Or pass types={{{name!r}: float}}, with such words in missing=."
        if words[0] == "with_comma":
            remedy = "A map can then convert numbers with commas."
        raise DataError(f"{found}. Pass {as_text} to read the column as text. {remedy}")
    return str
