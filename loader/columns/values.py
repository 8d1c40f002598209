"""Copying, weighing and converting samples, which are trees of containers, arrays and tensors.

It never imports torch: a process that holds a tensor already has.
"""

import contextlib
import copy
import copyreg
import functools
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NUMPY_SCALARS = {np.dtype(code).type for code in "?bhilqBHILQefdgFDGmM"}
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range, *_NUMPY_SCALARS})
_COPY_PROTOCOL = (
    *("__deepcopy__", "__new__", "__getattr__", "__reduce__", "__reduce_ex__"),
    *("__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__"),
)
_SMALL_OBJECT_BYTES = 8
_EMPTY_FRAME_BYTES = 256
_NUMBER_BYTES: dict[type, int] = {type(number): number.__sizeof__() for number in (1, 1.0, True)}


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
        if function is torch.Tensor.__deepcopy__ and _is_bare_tensor(args[0]):
            return args[0].clone()
        return function(*args, **kwargs or {})

    return type("Cloning", (torch.overrides.TorchFunctionMode,), {"__torch_function__": call})


def _is_bare_tensor(value: Any) -> bool:
    """Whether it is a tensor whose clone has all that its deep copy would."""
    is_plain = is_tensor(value) and type(value) is loaded_torch().Tensor
    return is_plain and not value.requires_grad and not vars(value)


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
    kind: type = type(value)
    if (kind is np.ndarray or kind is np.memmap) and not value.dtype.hasobject:
        # Not a copy-on-write mapping, which would change or vanish when its file is written.
        return value.copy("K")
    if kind is dict:
        other = value.copy()
        for key, field in value.items():
            if type(field) not in _IMMUTABLE:
                other[key] = safe_copy(field)
        return other
    if kind in _IMMUTABLE:
        return value
    if kind is tuple:
        return tuple([field if type(field) in _IMMUTABLE else safe_copy(field) for field in value])
    if kind is list:
        return list(value if _IMMUTABLE.issuperset(map(type, value)) else map(safe_copy, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return like(value, map(safe_copy, value))
    if is_tensor(value):
        return value.clone()  # a deep copy of a slice would copy its whole storage
    if _is_only_attributes(kind) and (other := _flat_copy(value)) is not None:
        return other
    try:
        with slices_copied_alone():
            return copy.deepcopy(value)
    except TypeError:  # a handle, such as an open file, is no data to protect
        return value


class _Ordinary:
    pass


@functools.lru_cache(maxsize=256)
def _is_only_attributes(kind: type) -> bool:
    """Whether `copy.deepcopy` would do no more than copy an object's `__dict__` into a new one."""
    has_own_way = kind in copyreg.dispatch_table or any(
        getattr(kind, name, None) is not getattr(object, name, None) for name in _COPY_PROTOCOL
    )
    # Any more memory is that of slots, or of a base that is written in C.
    layout = attrgetter("__basicsize__", "__itemsize__", "__dictoffset__")
    return not has_own_way and layout(kind) == layout(_Ordinary)


def _flat_copy(value: Any) -> Any:
    """`copy.deepcopy` in far less time, if all attributes are arrays or can't change."""
    other = object.__new__(type(value))
    attributes, copies = vars(other), dict[int, Any]()
    for name, field in vars(value).items():
        kind = type(field)
        if kind in _IMMUTABLE:
            attributes[name] = field
        elif (kind is np.ndarray or kind is np.memmap) and not field.dtype.hasobject:
            attributes[name] = copies.setdefault(id(field), safe_copy(field))
        elif kind is list and _IMMUTABLE.issuperset(map(type, field)):
            attributes[name] = copies.setdefault(id(field), field.copy())
        elif _is_bare_tensor(field):
            attributes[name] = copies.setdefault(id(field), field.clone())
        else:
            return None
    return other


def copier_for(values: list[Any]) -> Callable[[Any], Any]:
    """`safe_copy`, or what does the same to each of these values in less time."""
    kinds = set(map(type, values))
    if kinds == {dict}:
        fields = chain.from_iterable(map(dict.values, values))
        return dict.copy if _IMMUTABLE.issuperset(map(type, fields)) else safe_copy
    if kinds == {tuple} and _IMMUTABLE.issuperset(map(type, chain.from_iterable(values))):
        return tuple
    return safe_copy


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
    if kind is dict or kind is tuple:
        total = 0
        for field in value.values() if kind is dict else value:
            total += _NUMBER_BYTES.get(type(field)) or _weigh(field)
        return total
    if kind in _NUMBER_BYTES:
        return _NUMBER_BYTES[kind]
    if kind is str or kind is bytes:
        return len(value)
    if isinstance(size := getattr(value, "nbytes", None), int):
        return size
    if isinstance(value, (str, bytes)):  # a union would be built anew for each row of a file
        return len(value)
    if isinstance(value, (dict, UserDict)):
        return sum(map(_weigh, value.values()))
    if isinstance(value, tuple):
        return sum(map(_weigh, value))
    if isinstance(value, list):
        some = value[:: len(value) // 4 + 1]
        return sum(map(_weigh, some)) * len(value) // max(len(some), 1)
    if hasattr(value, "__dataclass_fields__"):
        return sum([_weigh(getattr(value, name)) for name in value.__dataclass_fields__])
    if hasattr(value, "getbands"):  # a Pillow image
        return int(value.width * value.height) * len(value.getbands())
    if hasattr(kind, "itertuples"):  # a pandas frame, whose `getsizeof` takes a millisecond
        few = value.iloc[:: len(value) // 4 + 1] if len(value) > 4 else value
        cells = few.to_numpy(object).ravel().tolist()
        # In a frame a number takes 8 bytes, and not those of a Python object.
        sizes = (8 if type(cell) in _NUMBER_BYTES else _weigh(cell) for cell in cells)
        return _EMPTY_FRAME_BYTES + sum(sizes) * len(value) // max(len(few), 1)
    return max(sys.getsizeof(value), _SMALL_OBJECT_BYTES)
