"""Paths that a pipe names in other ways than as whole Python strings."""

import glob
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.fingerprint import kinds

LONGEST = 1024
# This class is pickled as bytes, which hide its arrays. Its layer can't be imported from here.
_TABLE_SOURCE = "feedline.datasets.tables.arrow_index.TableRows"
_CHUNK = 4096
# A field of `str.format` or of `%`, or wildcards.
_BLANK = re.compile(r"(?:\{[^{}]*\}|%(?:\(\w+\))?[\d.]*[dis]|\[[^][]+\]|[*?])+")


def completions(text: str) -> list[str]:
    """What exists of a pattern, a template, or the beginning of a path, as an f-string has it."""
    pieces = _BLANK.split(text)
    folder = os.path.dirname(pieces[0])
    # Without a folder of its own, any word or regular expression would match something.
    if not folder.strip("./") or not os.path.isdir(folder):
        return []
    if "**" in text:
        return [folder]
    return sorted(glob.glob("*".join(map(glob.escape, pieces)).rstrip("*") + "*"))


def strings_in(value: Any) -> Iterator[list[str]]:
    """Those of an array or a table in memory, a chunk at a time. Other values have none."""
    arrow = sys.modules.get("pyarrow")
    if type(value) is np.ndarray and value.dtype.kind in "US":
        for start in range(0, value.size, _CHUNK):
            yield list(map(os.fsdecode, value.flat[start : start + _CHUNK].tolist()))
    elif arrow and issubclass(type(value), arrow.Array):
        yield from _arrow_strings(arrow, value)
    elif arrow and kinds.full_name(type(value)) == _TABLE_SOURCE:
        for column in value._table.columns:
            for chunk in column.chunks:
                yield from _arrow_strings(arrow, chunk)


def _arrow_strings(arrow: Any, array: Any) -> Iterator[list[str]]:
    if array.type in (arrow.string(), arrow.large_string(), arrow.string_view()):
        for start in range(0, len(array), _CHUNK):
            yield list(filter(None, array[start : start + _CHUNK].to_pylist()))
    elif isinstance(array, arrow.StructArray):
        for field in array.flatten():
            yield from _arrow_strings(arrow, field)
    elif isinstance(array, arrow.DictionaryArray):
        yield from _arrow_strings(arrow, array.dictionary)
    elif hasattr(array, "values"):  # a list of any kind
        yield from _arrow_strings(arrow, array.values)
