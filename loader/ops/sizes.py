"""The sizes by which elements are mixed, batched and counted."""

import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from operator import countOf
from typing import Any

import numpy as np

from feedline.batchify.arrays import dtype_of, ndim_of
from feedline.batchify.containers import by_leaf
from feedline.columns.kinds import Ragged, Scalars, offsets_of
from feedline.errors import AmbiguityError
from feedline.graph.contexts import EpochContext
from feedline.graph.random_keys import Indices
from feedline.graph.rows import Rows
from feedline.graph.user_context import current_epoch
from feedline.protocol import slots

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


def lengths_of(columns: Any, epoch: EpochContext) -> Indices | None:
    """What `measured` says of each element with `len`, if the columns alone can tell."""
    if type(columns) is Ragged:
        return columns.lengths
    if not isinstance(columns, dict | tuple) or epoch.settings.as_written:
        return None
    fields = columns.values() if isinstance(columns, dict) else columns
    arrays = [field for field in fields if type(field) is not Scalars]
    if not arrays or any(type(field) is not Ragged for field in arrays):
        return None
    lengths: Indices = arrays[0].lengths
    return lengths if all(np.array_equal(each.lengths, lengths) for each in arrays[1:]) else None


def is_small(rows: Rows) -> bool:
    """Whether the elements are in a list, and too small to be worth moving one by one."""
    return bool(rows.listed) and rows.weigh() < slots.SMALL_BYTES * len(rows)


def small_columns(rows: Rows) -> Any:
    return as_columns(rows.values) if is_small(rows) else None


def as_columns(values: list[Any]) -> Any:
    """Vectors of one dtype as a `Ragged`, and alike tuples or dicts of those and ints as columns.

    None for any other values. The columns give the same values again, with the same types.
    """
    return by_leaf(values, _as_column, depth=3)


def _as_column(values: list[Any]) -> Scalars | Ragged | None:
    first, count = values[0], len(values)
    if type(first) is int:
        return Scalars(array) if (array := np.array(values)).dtype == np.int64 else None
    if type(first) is not np.ndarray or (dtype := first.dtype).kind not in "biuf":
        return None
    if countOf(map(ndim_of, values), 1) < count or countOf(map(dtype_of, values), dtype) < count:
        return None
    offsets = offsets_of(np.fromiter(map(len, values), np.int64, count))
    return Ragged._of(np.concatenate(values, out=slots.empty((int(offsets[-1]),), dtype)), offsets)


def _is_array(field: Any) -> bool:
    return isinstance(field, list) or bool(getattr(field, "ndim", 0))
