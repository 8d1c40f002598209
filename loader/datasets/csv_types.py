"""Telling from its cells whether a CSV column is int, float or str."""

import re
import reprlib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from feedline.batchify.arrays import LARGEST_EXACT_IN_FLOAT64
from feedline.errors import DataError
from feedline.storage import files

# Leading zeros mark a code, and long integers an identifier: both stay text.
_KINDS = re.compile(
    r"(?P<integer>[-+]?(?:0|[1-9][0-9]{0,17}))"
    r"|(?P<code>[0-9]+)"
    r"|(?P<float>(?![-+]?(?:0[0-9]|[0-9]+$))[-+]?"
    r"(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf|infinity))"
    r"|(?P<with_comma>[-+]?[0-9][0-9.\xa0 ]*,[0-9][0-9,.]*)"
    r"|(?P<empty>)",
    re.IGNORECASE | re.ASCII,
)
_INTEGERS = {"integer", "long"}
_NUMBERS = {*_INTEGERS, "float"}
# Each is a kind of its own, so that a message can list those that it met.
_USUAL_MISSING = {"NA", "N/A", "n/a", "na", "#N/A", "<NA>", "NULL", "null", "None", "\\N", "?", "-"}

# For each kind in a file's column: how many cells, and the line and text of the first.
Seen = dict[str, list[Any]]


def _kind(cell: str) -> str:
    if not (match := _KINDS.fullmatch(cell)):
        return cell if cell in _USUAL_MISSING else "text"
    kind = str(match.lastgroup)
    is_long = len(cell) > 15 and kind == "integer" and abs(int(cell)) > LARGEST_EXACT_IN_FLOAT64
    return "long" if is_long else kind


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
        if numbers and _INTEGERS.issuperset(counts):
            return int
        return str if not numbers or ("long" in counts and "float" not in counts) else float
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
