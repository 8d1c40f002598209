"""Results that their function still holds on to, such as a buffer or a row of its data."""

import copy
import sys
import types
from collections import Counter, UserDict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.columns.values import like
from feedline.workers.contents import as_array
from feedline.workers.own_code import is_own
from feedline.workers.reach import SCALARS, attributes_of, is_array, is_constant, is_table

# Of a longer container in a result, only so many items are looked at.
_MOST_ITEMS = 32
_MOST_PARTS = 512
_FLAT = set, bytearray, deque


def _is_record(kind: type) -> bool:
    """Whether its objects are data, unlike a tokenizer or a data set that a sample refers to."""
    if issubclass(kind, UserDict | types.SimpleNamespace):
        return True
    is_active = any(hasattr(kind, name) for name in ("__getitem__", "__iter__"))
    return not (is_active or is_constant(kind) or issubclass(kind, type)) and is_own(kind)


def _copies_itself(kind: type) -> bool:
    return issubclass(kind, _FLAT) or is_table(kind) or hasattr(kind, "getbands")


def _can_change(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return bool(value.flags.writeable)
    return (
        issubclass(kind, list | dict) or is_array(kind) or _copies_itself(kind) or _is_record(kind)
    )


def _inner(value: Any) -> list[Any]:
    """What it holds, or for a view, what it is a view of."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return [value.base] if value.flags.writeable else []
    if is_array(kind):
        return [value._base]
    if kind is memoryview:
        return [value.obj]
    if issubclass(kind, dict):
        return [item for item, _ in zip(value.values(), range(_MOST_ITEMS), strict=False)]
    if issubclass(kind, list | tuple):
        return list(value[:_MOST_ITEMS])
    return list(attributes_of(value).values()) if _is_record(kind) else []


def parts_within(value: Any, with_bases: bool = True) -> tuple[list[Any], Counter[int]]:
    """The objects that make it up, itself first, and by id how often the others refer to each."""
    parts, references = [value], Counter[int]()
    for part in parts:
        is_open = len(parts) < _MOST_PARTS and (with_bases or not is_array(type(part)))
        for inner in _inner(part) if is_open else ():
            if type(inner) not in SCALARS:
                references[id(inner)] += 1
                if references[id(inner)] == 1 and inner is not value:
                    parts.append(inner)
    return parts, references


def kept_parts(results: list[Any], given: list[Any], is_stored: Callable[[Any], bool]) -> list[Any]:
    """The changeable parts of a result to which something else refers, other than those `given`.

    Only the list `results` may hold the result. `is_stored` is asked of arrays and tensors.
    """
    parts, references = parts_within(results)
    # The count of an object that nothing else holds depends on the version of Python.
    parts.append(object())
    *counts, alone = map(sys.getrefcount, parts)
    theirs, kept = set(map(id, given)), []
    for part, count in list(zip(parts, counts, strict=False))[1:]:
        if id(part) in theirs or not (_can_change(part) or type(part) is tuple):
            continue
        is_held = count - alone > references[id(part)]
        if type(part) is tuple:
            kept += [part] if is_held and any(map(_can_change, parts_within(part)[0])) else []
        elif is_held or (is_array(type(part)) and is_stored(part)):
            kept.append(part)
    return kept


def share_memory(first: Any = None, second: Any = None) -> bool:
    """Whether two results have the same changeable object, or arrays at one address."""
    parts = (parts_within(result, with_bases=False)[0] for result in (first, second))
    for one, other in zip(*parts, strict=False):
        arrays = [as_array(part) for part in (one, other) if is_array(type(part))]
        starts = [
            array.ctypes.data for array in arrays if array is not None and array.flags.writeable
        ]
        if len(starts) == 2 and starts[0] == starts[1]:
            return True
        if one is other and _can_change(one):
            return True
    return False


def own_copy(value: Any, depth: int = 16) -> Any:
    """A copy of its data. Other objects are left alone, since they may be of any size."""
    kind = type(value)
    if kind in SCALARS or not depth:
        return value
    if issubclass(kind, np.ndarray):
        return value.copy("K") if value.flags.writeable else value
    if is_array(kind):
        return value.clone()
    if issubclass(kind, tuple):
        is_plain = kind is tuple or hasattr(kind, "_make")
        return like(value, [own_copy(item, depth - 1) for item in value]) if is_plain else value
    if _copies_itself(kind):
        return value.copy()
    if not (issubclass(kind, list | dict) or _is_record(kind)):
        return value
    other = copy.copy(value)
    if issubclass(kind, dict):
        for key, item in () if SCALARS.issuperset(map(type, value.values())) else value.items():
            other[key] = own_copy(item, depth - 1)
    elif not issubclass(kind, list):
        for name, item in attributes_of(other).items():
            object.__setattr__(other, name, own_copy(item, depth - 1))
    elif not SCALARS.issuperset(map(type, value)):
        other[:] = [own_copy(item, depth - 1) for item in value]
    return other
