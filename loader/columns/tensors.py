"""Torch tensors, handled without importing torch: a process that holds one already has."""

import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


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
        dtype: np.dtype[Any] = (
            loaded_torch().empty(0, dtype=torch_dtype, device="cpu").numpy().dtype
        )
    except (TypeError, RuntimeError):
        return None
    return dtype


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
