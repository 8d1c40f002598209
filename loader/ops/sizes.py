"""The sizes by which elements are mixed, batched and counted."""

import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.errors import AmbiguityError
from feedline.graph.user_context import current_epoch

_SEQUENCES = frozenset({np.ndarray, list, str})
_RECORDS = tuple, Mapping


def is_size(value: Any) -> bool:
    is_number = isinstance(value, int | float | numbers.Real) and not isinstance(value, bool)
    return is_number and 0 <= float(value) < math.inf


def size_of(function: Callable[[Any], Any], element: Any) -> float:
    """What the user's function says of the element, checked."""
    size = measured(function, element)
    if type(size) is int and size >= 0:
        return size
    size = size.item() if getattr(size, "ndim", None) == 0 else size
    if not is_size(size):
        raise ValueError(
            f"{reprlib.repr(size)} can't be a size. Return a finite number of at least 0."
        )
    return size if type(size) is int else float(size)


def measured(function: Callable[[Any], Any], element: Any) -> Any:
    """`function(element)`, except that `len` of a record is the length of its arrays."""
    if function is not len or type(element) in _SEQUENCES or not isinstance(element, _RECORDS):
        return function(element)
    is_mapping = isinstance(element, Mapping)
    fields = element.items() if isinstance(element, Mapping) else enumerate(element)
    lengths = {name: len(field) for name, field in fields if _is_array(field)}
    epoch = current_epoch()
    if not (lengths or is_mapping) or (epoch and epoch.settings.as_written):
        return len(element)
    if len(distinct := set(lengths.values())) == 1:
        return distinct.pop()
    found = f"arrays of the lengths {lengths}" if lengths else "no array or list"
    raise AmbiguityError(
        f"len would count the fields of this {type(element).__name__}, which has {found}. Pass a "
        "function that measures one field, such as lambda sample: len(sample['text'])."
    )


def _is_array(field: Any) -> bool:
    return isinstance(field, list) or bool(getattr(field, "ndim", 0))
