"""The fields that aren't drawn, as short text."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.preview.media_fields import Sample, is_named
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
    return scrubbed(value) if isinstance(value, str) else described(value)


def described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        text = scrubbed(np.array2string(value.ravel(), 200, 2, True, threshold=10))
        shows_all = value.size <= 10 and value.ndim <= 1
        return text if shows_all else f"{text} {value.dtype}{list(value.shape)}"
    if isinstance(value, str):
        text = scrubbed(value)
        return repr(text[:80]) + "…" * (len(text) > 80)
    return scrubbed(str(value) if isinstance(value, np.generic) else reprlib.repr(value))
