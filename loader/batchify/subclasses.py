"""Subclasses of arrays and tensors that mean more than their numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from feedline.batchify.base import mismatch
from feedline.columns import tensors
from feedline.protocol.tensors import array_of_kind

# Their subclasses, such as memmap, tell only where the numbers came from or how to index them.
_PLAIN_LIBRARIES = "numpy", "imageio"


def is_special(value: Any) -> bool:
    """Whether its batch must be of its type. Torch stacks a Parameter or a tv_tensor as plain."""
    kind = type(value)
    if isinstance(value, np.ndarray):
        is_foreign = kind.__module__.partition(".")[0] not in _PLAIN_LIBRARIES
        return kind is not np.ndarray and (is_foreign or isinstance(value, np.ma.MaskedArray))
    torch = tensors.loaded_torch()
    is_subclass = tensors.is_tensor(value) and kind is not torch.Tensor
    return is_subclass and type(torch.stack([value])) is not torch.Tensor


def would_lose(value: Any) -> bool:
    """Whether a plain array of its numbers would say less."""
    if not getattr(value, "__dict__", None) or not is_special(value):
        return False
    return bool(np.ma.is_masked(value)) or not isinstance(value, np.ma.MaskedArray)


def plain(value: Any) -> Any:
    if not is_special(value):
        return value
    return tensors.to_array(value) if tensors.is_tensor(value) else np.asarray(value)


def stacked(values: Sequence[Any], field: str, stack: Callable[[list[Any]], NDArray[Any]]) -> Any:
    """Values of one shape, of which some are special. `stack` is for plain ones."""
    if all(map(tensors.is_tensor, values)):
        return tensors.loaded_torch().stack([v.detach() if v.requires_grad else v for v in values])
    special = list(filter(is_special, values))
    first, kind = special[0], type(special[0])
    if any(map(tensors.is_tensor, special)):  # among arrays
        return stack(list(values))
    if all(isinstance(value, np.ma.MaskedArray) for value in special):
        # `np.ma.masked` is a float, which must not decide the dtype.
        like = next((value for value in values if value is not np.ma.masked), first)
        data = stack([plain(like if value is np.ma.masked else value) for value in values])
        mask = np.stack(list(map(np.ma.getmaskarray, values)))
        is_alike = like is first is not np.ma.masked and first.dtype == data.dtype
        return np.ma.MaskedArray(data, mask, fill_value=first.fill_value if is_alike else None)
    if kind.__array_function__ is not np.ndarray.__array_function__:
        return np.stack(values)  # it has its own rules, as for converting units
    attributes = [getattr(value, "__dict__", {}) for value in values]
    if len(set(pickles := list(map(cloudpickle.dumps, attributes)))) > 1:
        raise mismatch(
            field,
            pickles,
            [f"has the attributes {each!r:.200}" for each in attributes],
            f"Map each {kind.__name__} to a plain array, with its attributes as other fields, or "
            "keep the field as a list with batchify.AsList.",
        )
    return array_of_kind(stack(list(map(plain, values))), kind, attributes[0])
