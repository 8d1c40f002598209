"""Telling from its cells whether a CSV column holds numbers, booleans or text, and reading them.

`strings` are the cells of one column in an Arrow array. Arrays pass to and from Arrow as buffers,
since `to_numpy` and `pyarrow.array` would import pandas into every worker.
"""

import re
import reprlib
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.batchify.arrays import LARGEST_EXACT_IN_FLOAT64
from feedline.columns.kinds import Array, Objects, Scalars, offsets_of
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
    if number < 0:
        return "long negative"
    return "unsigned" if number >= 1 << 63 else "long"


def _boolean(word: str) -> bool | None:
    return {"true": True, "1": True, "false": False, "0": False, "nan": None}[word.lower()]


def _unsigned(word: str) -> np.uint64:
    """Python's integers would collate to int64 in some batches, and to uint64 in others."""
    return np.uint64(int(word))


PARSERS: dict[type, Any] = {bool: _boolean, np.uint64: _unsigned}
_DTYPES: dict[type, str] = {int: "int64", float: "float64", bool: "bool", np.uint64: "uint64"}


def column_of(values: list[Any], kind: type) -> Any:
    if kind is not str and not (kind is bool and None in values):
        with suppress(OverflowError):  # `types=` allows integers of any length
            return _numbers(np.array(values, _DTYPES[kind]), kind)
    return Objects(values)


def _numbers(array: Array, kind: type) -> Any:
    return array if kind is np.uint64 else Scalars(array)


def parsed(strings: Any, kind: type, missing: Collection[str]) -> Any:
    """A column of the values. Raises ValueError unless pyarrow reads each cell as Python does."""
    if kind is str:
        cells = _listed(strings)
        return Objects(["" if c.strip() in missing else c for c in cells] if missing else cells)
    words, is_there = _words(strings, missing)
    values = _cast(words, _DTYPES[kind])
    if is_there is None:
        return _numbers(values, kind)
    if kind not in (float, bool):
        raise ValueError
    filled = np.full(len(strings), np.nan if kind is float else None)
    filled[is_there] = values
    return Scalars(filled) if kind is float else Objects(filled.tolist())


def _cast(array: Any, dtype: str) -> Array:
    array = array.cast(dtype).cast("uint8") if dtype == "bool" else array.cast(dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array))


def _listed(strings: Any) -> list[str]:
    data, offsets = spelling(strings)
    return [data[start:stop].decode() for start, stop in pairwise(offsets.tolist())]


def spelling(strings: Any) -> tuple[bytes, Array]:
    """All cells' bytes, and the offsets at which the cells begin and the last one ends."""
    _, offsets, data = strings.buffers()
    offsets = np.frombuffer(offsets, np.int32, len(strings) + 1)
    return data[: offsets[-1]].to_pybytes(), offsets


def _words(strings: Any, missing: Collection[str]) -> tuple[Any, Array | None]:
    """The cells that aren't empty or missing, without spaces, and a mask if those aren't all."""
    import pyarrow as pa
    import pyarrow.compute as pc

    data, offsets = spelling(strings)
    if b" " in data:
        data, offsets = spelling(strings := pc.ascii_trim_whitespace(strings))
    is_there = None
    if missing or (offsets[1:] == offsets[:-1]).any():
        gaps = [b"", *map(str.encode, missing)]
        buffers = offsets_of(list(map(len, gaps))).astype(np.int32), b"".join(gaps)
        gap_array = pa.StringArray.from_buffers(len(gaps), *map(pa.py_buffer, buffers))
        mask = pc.invert(pc.is_in(strings, gap_array))
        if mask.false_count:
            strings, is_there = strings.filter(mask), _cast(mask, "bool")
            data, _ = spelling(strings)
    if b"x" in data or b"X" in data or b"(" in data:  # pyarrow takes 0x1F and nan(1) for numbers
        raise ValueError
    return strings, is_there


def is_number(cell: str) -> bool:
    return _kind(cell) in _NUMBERS


def tally(seen: Seen, cells: Sequence[str], lines: Sequence[int], missing: Collection[str]) -> None:
    for cell, count in Counter(cells).items():
        word = cell.strip()
        if (kind := "empty" if word in missing else _kind(word)) not in seen:
            seen[kind] = [0, lines[cells.index(cell)], reprlib.repr(cell)]
        seen[kind][0] += count


def tally_strings(seen: Seen, strings: Any, lines: Sequence[int], missing: Collection[str]) -> None:
    """Like `tally`, with the same verdict. Python sees no cell if all are numbers."""
    if "code" in seen:  # the column is text, whatever follows
        return
    try:
        words, _ = _words(strings, missing)
        kinds = _kinds_of_numbers(words) if len(words) else []
    except ValueError:
        tally(seen, _listed(strings), lines, missing)
        return
    # No message cites a number or an empty cell, so these need no example.
    for kind, count in [*kinds, ("empty", len(strings) - len(words))]:
        if count:
            seen.setdefault(kind, [0, 0, ""])[0] += count


def _kinds_of_numbers(words: Any) -> list[tuple[str, int]]:
    """Counts all under the kinds that decide the type. Raises ValueError if any is no number."""
    data, offsets = spelling(words)
    codes, starts = np.frombuffer(data + b"  ", np.uint8), offsets[:-1]
    if b"-" in data or b"+" in data:
        starts = starts + (codes.take(starts) < ord("."))
    second = codes.take(starts + 1)
    is_digit = (second >= ord("0")) & (second <= ord("9")) & (starts + 1 < offsets[1:])
    if (is_digit & (codes.take(starts) == ord("0"))).any():  # a leading zero
        raise ValueError
    if any(letter in data for letter in b".eEnN"):
        return [("float", len(words.cast("float64")))]
    integers = _cast(words, "int64" if b"-" in data else "uint64")
    return [(_kind(str(integers.min())), 1), (_kind(str(integers.max())), len(words) - 1)]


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
