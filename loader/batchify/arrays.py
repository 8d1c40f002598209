"""Turning a field's values into arrays, and choosing a dtype that holds them all.

Subclasses of arrays and tensors that mean more than their numbers are called special.
"""

import contextlib
import reprlib
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from feedline.batchify.base import mismatch
from feedline.batchify.containers import Kind, kind_of
from feedline.columns.values import is_tensor, loaded_torch, to_array
from feedline.errors import BatchError
from feedline.protocol.slots import SMALL_BYTES
from feedline.protocol.tensors import array_of_kind

Array = NDArray[Any]

# Their subclasses, such as memmap, tell only where the numbers came from or how to index them.
_PLAIN_LIBRARIES = "numpy", "imageio"

dtype_of = attrgetter("dtype")
ndim_of = attrgetter("ndim")

NUMBER_KINDS = "biufc"
LARGEST_EXACT_IN_FLOAT64 = 1 << 53


def as_arrays(values: Sequence[Any], field: str) -> Sequence[Array]:
    """Arrays, tensors, numbers or nested lists of numbers, each as a plain NumPy array."""
    if set(map(type, values)) == {np.ndarray}:
        return values
    return [_as_array(value, field, row) for row, value in enumerate(values)]


def detached(array: Array) -> Array:
    """A small one is copied, so that keeping a batch's labels doesn't keep its task's result."""
    return array.copy() if array.nbytes < SMALL_BYTES else array


def common_dtype(arrays: Sequence[Array], field: str) -> np.dtype[Any]:
    """The dtype, in native byte order, that holds every value exactly; at worst, object."""
    dtypes = set(map(dtype_of, arrays))
    if len(dtypes) == 1:
        return np.result_type(*dtypes)
    # NumPy would turn numbers into text to match a string.
    families = ["number" if a.dtype.kind in NUMBER_KINDS else a.dtype.kind for a in arrays]
    if len(set(families) - {"O"}) <= 1:
        try:
            promoted = np.result_type(*dtypes)
        except TypeError:
            families = [str(array.dtype) for array in arrays]
        else:
            return _keeping_integers(promoted, arrays) if promoted.kind in "fc" else promoted
    remedy = "Convert the field with a map, or keep it as a list with batchify.AsList."
    raise mismatch(field, families, [f"has dtype {array.dtype}" for array in arrays], remedy)


def holds(dtype: np.dtype[Any], value: float) -> bool:
    """Whether `value` survives in `dtype`, a float's rounding aside."""
    if dtype.kind not in NUMBER_KINDS:
        return dtype.kind == "O"
    if value == 0:
        return True
    try:
        with np.errstate(over="raise"):
            stored = dtype.type(value)
    except (OverflowError, ValueError, FloatingPointError):
        return False
    return dtype.kind in "fc" or bool(stored.item() == value)


def _as_array(value: Any, field: str, row: int) -> Array:
    if _would_lose(value):
        raise BatchError(
            f"{field} is a {type(value).__name__} in row {row} of the batch, whose mask or "
            "attributes would be lost here. Map it to plain arrays, or keep it with "
            "batchify.Stack or batchify.AsList.",
            row=row,
        )
    # The exceptions are those of ragged lists, and of sparse or quantized tensors.
    with contextlib.suppress(ValueError, TypeError, RuntimeError):
        if is_tensor(value):
            return to_array(value)
        array = np.asarray(value)
        if kind_of(value.__class__) is Kind.NUMERIC or array.dtype.kind in NUMBER_KINDS:
            return array
    raise BatchError(
        f"{field} is {reprlib.repr(value)} in row {row} of the batch, which is not a dense array "
        "of numbers. Give each field of a sample its own function with batchify.Group, "
        "and keep other objects with batchify.AsList.",
        row=row,
    )


def _keeping_integers(promoted: np.dtype[Any], arrays: Sequence[Array]) -> np.dtype[Any]:
    """NumPy promotes int64 with a float, or with uint64, to float64, which rounds large values."""
    integers = [array for array in arrays if array.dtype.kind in "biu" and array.size]
    low = min((int(array.min()) for array in integers), default=0)
    high = max((int(array.max()) for array in integers), default=0)
    if all(array.dtype.kind in "biu" for array in arrays):
        for candidate in (np.int64, np.uint64):
            if np.iinfo(candidate).min <= low and high <= np.iinfo(candidate).max:
                return np.dtype(candidate)
    elif max(-low, high) <= LARGEST_EXACT_IN_FLOAT64:
        return promoted
    return np.dtype(object)


def is_special(value: Any) -> bool:
    """Whether its batch must be of its type. Torch stacks a Parameter or a tv_tensor as plain."""
    kind = type(value)
    if kind is np.ndarray:
        return False
    if isinstance(value, np.ndarray):
        is_foreign = kind.__module__.partition(".")[0] not in _PLAIN_LIBRARIES
        return is_foreign or isinstance(value, np.ma.MaskedArray)
    torch = loaded_torch()
    is_subclass = is_tensor(value) and kind is not torch.Tensor
    return is_subclass and type(torch.stack([value])) is not torch.Tensor


def _would_lose(value: Any) -> bool:
    """Whether a plain array of its numbers would say less."""
    if not getattr(value, "__dict__", None) or not is_special(value):
        return False
    return bool(np.ma.is_masked(value)) or not isinstance(value, np.ma.MaskedArray)


def plain(value: Any) -> Any:
    if not is_special(value):
        return value
    return to_array(value) if is_tensor(value) else np.asarray(value)


def stacked_subclass(values: Sequence[Any], field: str, stack: Callable[[list[Any]], Array]) -> Any:
    """Values of one shape, of which some are special. `stack` is for plain ones."""
    if all(map(is_tensor, values)):
        return loaded_torch().stack([v.detach() if v.requires_grad else v for v in values])
    special = list(filter(is_special, values))
    first, kind = special[0], type(special[0])
    if any(map(is_tensor, special)):  # among arrays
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
