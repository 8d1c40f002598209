"""Torch tensors as arrays and back, with their strides. Whoever holds a tensor has torch."""

import ctypes
import math
import sys
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.protocol.slots import SMALL_BYTES

# The gaps in a slice travel with it, so that it keeps its strides, while they are no larger than
# this or than the slice itself. One column must not bring a whole table along.
_SMALL_GAPS_BYTES = 4 << 10
_IN_NUMPY = frozenset(np.dtype(code).name for code in "?bhilBefdFD")
_form_of = attrgetter("dtype", "layout", "is_cpu", "is_nested", "requires_grad")


def is_dense(tensor: Any) -> bool:
    is_strided = tensor.layout is sys.modules["torch"].strided
    return is_strided and tensor.is_cpu and not (tensor.is_quantized or tensor.is_nested)


def adopted(array: NDArray[Any]) -> Any:
    """A tensor over an array that nothing else refers to."""
    tensor = sys.modules["torch"].from_numpy(array)
    tensor.untyped_storage().owns_array = True
    return tensor


class Memory:
    """Shows a tensor's memory to NumPy. Unlike with `numpy()`, torch can still resize it."""

    def __init__(self, tensor: Any, shape: tuple[int, ...], typestr: str) -> None:
        self.tensor = tensor.detach()
        data = tensor.data_ptr(), False
        self.__array_interface__ = {"data": data, "shape": shape, "typestr": typestr}

    def is_shared(self) -> bool:
        """Whether it can be written through anything else."""
        storage = self.tensor.untyped_storage()
        # Torch can resize only what it allocated itself and never showed to NumPy.
        if not (storage.resizable() or hasattr(storage, "owns_array")):
            return True
        users = sys.modules["torch"]._C._storage_Use_Count(storage._cdata)
        return bool(users > len((self.tensor, storage)))


@lru_cache(maxsize=256)
def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@cache
def _names_of(dtype: Any) -> tuple[str, str]:
    """Its own, and NumPy's. Where NumPy lacks it, integers of its width stand in."""
    name = str(dtype).removeprefix("torch.")
    return name, np.dtype(name if name in _IN_NUMPY else f"i{dtype.itemsize}").str


def as_array(tensor: Any) -> tuple[NDArray[Any], list[Any]]:
    """A plain tensor's memory, and the other arguments of `rebuilt`."""
    (dtype, typestr), shape = _names_of(tensor.dtype), tuple(tensor.shape)
    flags = tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
    # Not `is_contiguous`, which overlooks the strides of axes of length 1.
    if tensor.stride() == _contiguous_strides(shape) and all(shape) and not any(flags):
        if (size := tensor.nbytes) < SMALL_BYTES:  # a copy costs less than a view
            return np.ndarray(shape, typestr, ctypes.string_at(tensor.data_ptr(), size)), [dtype]
        return np.asarray(Memory(tensor, shape, typestr)), [dtype]
    count = tensor.numel()
    span = count and 1 + sum((n - 1) * s for n, s in zip(shape, tensor.stride(), strict=True))
    if span - count > max(count, _SMALL_GAPS_BYTES // tensor.element_size()):
        return as_array(tensor.detach().clone().requires_grad_(tensor.requires_grad))
    return np.asarray(Memory(tensor, (span,), typestr)), [dtype, (shape, tensor.stride(), *flags)]


def rebuilt(array: NDArray[Any], dtype: str, layout: list[Any] | None = None) -> Any:
    import torch

    tensor = torch.from_numpy(array)
    if dtype not in _IN_NUMPY:
        tensor = tensor.view(getattr(torch, dtype))
    if layout is None:
        return tensor
    shape, strides, requires_grad, is_conj, is_neg = layout
    tensor = tensor.as_strided(shape, strides)
    tensor = tensor.conj() if is_conj else tensor
    tensor = tensor._neg_view() if is_neg else tensor
    # Detached, since autograd restricts what may be done to a view.
    return tensor.detach().requires_grad_(requires_grad)


def joined(items: list[Any]) -> tuple[NDArray[Any], list[int]] | None:
    """Small contiguous tensors that differ only in length, as one array; and their lengths."""
    torch, first = sys.modules["torch"], items[0]
    if not is_plain(first) or first.requires_grad or _names_of(first.dtype)[0] not in _IN_NUMPY:
        return None
    if not first.ndim or first.nbytes >= SMALL_BYTES or len(set(map(_form_of, items))) > 1:
        return None
    if any(map(vars, items)) or any(map(any, map(_axis_names, items))):
        return None
    if any(map(torch.Tensor.is_conj, items)) or any(map(torch.Tensor.is_neg, items)):
        return None
    inner, shapes = first.shape[1:], list(map(torch.Tensor.size, items))
    if set(map(torch.Tensor.stride, items)) != {_contiguous_strides(tuple(first.shape))}:
        return None
    if not all(all(shape) and shape[1:] == inner for shape in set(shapes)):
        return None
    return torch.cat(items).numpy(), [shape[0] for shape in shapes]


def is_plain(tensor: Any) -> bool:
    """Whether `as_array` keeps all there is to it."""
    return is_dense(tensor) and not tensor.__dict__ and not any(_axis_names(tensor))


def _axis_names(tensor: Any) -> tuple[str | None, ...]:
    return getattr(tensor, "names", ())  # later releases of torch have none


def _overrides(kind: type, base: type, *methods: str) -> bool:
    return any(getattr(kind, method) is not getattr(base, method) for method in methods)


def reduced(tensor: Any) -> Any:
    """For pickle, in terms of plain tensors. Torch's way copies all the storage behind a slice."""
    torch, kind = sys.modules["torch"], type(tensor)
    if _overrides(kind, torch.Tensor, "__reduce_ex__", "__torch_dispatch__"):
        return NotImplemented
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.is_nested:
            return _nested, (tensor.detach().unbind(), tensor.requires_grad)
        # Torch's way suits the other layouts, but forgets that a sparse one requires grad.
        if not (is_dense(tensor) or tensor.requires_grad):
            return NotImplemented
        plain, names = tensor.detach(), _axis_names(tensor)
        plain = plain.rename(None) if any(names) else plain
        requires_grad = tensor.requires_grad
    state = torch._utils._get_obj_state(tensor)
    return _of_kind, (kind, plain, names, requires_grad, state)


def reduced_array(array: Any) -> Any:
    """For pickle. NumPy's way drops the attributes of a subclass, which only its own can spare."""
    kind = type(array)
    is_numpys = kind.__module__.partition(".")[0] == "numpy"
    if is_numpys or _overrides(kind, np.ndarray, "__reduce__", "__reduce_ex__"):
        return NotImplemented
    return array_of_kind, (np.asarray(array), kind, vars(array))


def array_of_kind(array: NDArray[Any], kind: type, attributes: dict[str, Any]) -> Any:
    view: Any = array.view(kind)
    getattr(view, "__dict__", {}).update(attributes)
    return view


def _of_kind(kind: type, plain: Any, names: Any, requires_grad: bool, state: Any) -> Any:
    torch = sys.modules["torch"]
    named = plain.rename_(*names) if any(names) else plain
    arguments = kind, named, requires_grad
    return torch._tensor._rebuild_from_type_v2(torch.Tensor._make_subclass, kind, arguments, state)


def _nested(tensors: tuple[Any, ...], requires_grad: bool) -> Any:
    return sys.modules["torch"].nested.nested_tensor(list(tensors), requires_grad=requires_grad)
