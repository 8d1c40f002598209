"""Copying, weighing and converting samples, which are trees of containers, arrays and tensors.

It never imports torch: a process that holds a tensor already has.
"""

import contextlib
import copy
import functools
import sys
from collections import UserDict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_NUMPY_SCALARS = np.number, np.bool_
_SMALL_OBJECT_BYTES = 8


def loaded_torch() -> Any:
    """The torch module, or None if nobody has imported it."""
    return sys.modules.get("torch")


def is_tensor(value: Any) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(value, torch.Tensor)


@functools.cache
def numpy_dtype(torch_dtype: Any) -> np.dtype[Any] | None:
    """NumPy's equal of a torch dtype, or None where it has none, as for bfloat16."""
    try:
        empty: NDArray[Any] = loaded_torch().empty(0, dtype=torch_dtype, device="cpu").numpy()
    except (TypeError, RuntimeError):
        return None
    return empty.dtype


def slices_copied_alone() -> Any:
    """Within it, `copy.deepcopy` clones a tensor, and not all the storage that it is a slice of."""
    return _cloning_mode()() if hasattr(loaded_torch(), "overrides") else contextlib.nullcontext()


@functools.cache
def _cloning_mode() -> Any:
    torch = loaded_torch()

    def call(mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = function is torch.Tensor.__deepcopy__ and type(args[0]) is torch.Tensor
        if is_copy and not args[0].requires_grad and not vars(args[0]):
            return args[0].clone()
        return function(*args, **kwargs or {})

    return type("Cloning", (torch.overrides.TorchFunctionMode,), {"__torch_function__": call})


def must_stay_tensors(values: Sequence[Any]) -> bool:
    """Whether all are tensors of one dtype, and NumPy lacks it."""
    first = values[0]
    return (
        is_tensor(first)
        and numpy_dtype(first.dtype) is None
        and all(is_tensor(value) and value.dtype == first.dtype for value in values)
    )


def to_array(tensor: Any) -> NDArray[Any]:
    """The tensor's values, in a wider dtype if NumPy lacks its own."""
    if numpy_dtype(tensor.dtype) is None:
        tensor = tensor.cfloat() if tensor.is_complex() else tensor.float()
    array: NDArray[Any] = tensor.numpy(force=True)
    return array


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
        with slices_copied_alone():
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
