"""Operations on samples as trees of containers."""

import copy
import sys
from collections import UserDict
from collections.abc import Iterable
from typing import Any

import numpy as np

from feedline.columns.tensors import is_tensor

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_NUMPY_SCALARS = np.number, np.bool_
_SMALL_OBJECT_BYTES = 8


def like(container: Any, fields: Iterable[Any]) -> Any:
    """A tuple, named tuple or list of the same type as `container`."""
    return container._make(fields) if hasattr(container, "_make") else type(container)(fields)


def safe_copy(value: Any) -> Any:
    """A copy that can be changed without any effect on `value`."""
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy("K")
    if kind is tuple:
        return tuple(map(safe_copy, value))
    if kind in _IMMUTABLE or isinstance(value, _NUMPY_SCALARS):
        return value
    if kind is dict:
        return {key: safe_copy(field) for key, field in value.items()}
    if kind is list:
        return list(value if _IMMUTABLE.issuperset(map(type, value)) else map(safe_copy, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return like(value, map(safe_copy, value))
    if is_tensor(value):
        return value.clone()  # a deep copy of a slice would copy its whole storage
    try:
        return copy.deepcopy(value)
    except TypeError:  # a handle, such as an open file, is no data to protect
        return value


def weigh(value: Any) -> int:
    """Roughly how many bytes `value` holds. A long list is judged by a few of its items."""
    try:
        return _weigh(value)
    except Exception:  # such as a sparse tensor, or a list that holds itself
        return _SMALL_OBJECT_BYTES


def _weigh(value: Any) -> int:
    kind = type(value)
    if kind is np.ndarray:
        return value.nbytes  # type: ignore[no-any-return]
    if kind is int or kind is float or kind is bool:
        return value.__sizeof__()  # type: ignore[no-any-return]
    if kind is str or kind is bytes:
        return len(value)
    if kind is tuple:
        return sum(map(_weigh, value))
    if kind is dict:
        return sum(map(_weigh, value.values()))
    if isinstance(size := getattr(value, "nbytes", None), int):
        return size
    if isinstance(value, (str, bytes)):  # a union would be built anew for each row of a file
        return len(value)
    if isinstance(value, (dict, UserDict)):
        return sum(map(_weigh, value.values()))
    if isinstance(value, tuple):
        return sum([_weigh(field) for field in value])
    if isinstance(value, list):
        some = value[:: len(value) // 4 + 1]
        return sum([_weigh(item) for item in some]) * len(value) // max(len(some), 1)
    if hasattr(value, "__dataclass_fields__"):
        return sum([_weigh(getattr(value, name)) for name in value.__dataclass_fields__])
    if hasattr(value, "getbands"):  # a Pillow image
        return int(value.width * value.height) * len(value.getbands())
    return max(sys.getsizeof(value), _SMALL_OBJECT_BYTES)
