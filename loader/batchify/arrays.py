"""Turning a field's values into arrays, and choosing a dtype that holds them all."""

import contextlib
import reprlib
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batchify import subclasses
from feedline.batchify.base import mismatch
from feedline.batchify.containers import Kind, kind_of
from feedline.columns import tensors
from feedline.errors import BatchError
from feedline.protocol.slots import SMALL_BYTES

Array = NDArray[Any]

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
    """A small one is copied, so that keeping a batch's labels doesn't keep a task's whole result."""
    return array.copy() if array.nbytes < SMALL_BYTES else array


def common_dtype(arrays: Sequence[Array], field: str) -> np.dtype[Any]:
    """The dtype, in native byte order, that holds every value exactly; at worst, object."""
    dtypes = set(map(dtype_of, arrays))
    if len(dtypes) == 1:
        return np.result_type(*dtypes)
    # NumPy would turn numbers into text to match a string.
    families = [_family(array.dtype) for array in arrays]
    if len(set(families) - {"O"}) <= 1:
        try:
            promoted = np.result_type(*dtypes)
        except TypeError:
            families = [str(array.dtype) for array in arrays]
        else:
            return _keeping_integers(promoted, arrays) if promoted.kind in "fc" else promoted
    raise mismatch(
        field,
        families,
        [f"has dtype {array.dtype}" for array in arrays],
        "Convert the field with a map, or keep it as a list with batchify.AsList.",
    )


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
    if subclasses.would_lose(value):
        raise BatchError(
            f"{field} is a {type(value).__name__} in row {row} of the batch, whose mask or "
            "attributes would be lost here. Map it to plain arrays, or keep it with "
            "batchify.Stack or batchify.AsList.",
            row=row,
        )
    # The exceptions are those of ragged lists, and of sparse or quantized tensors.
    with contextlib.suppress(ValueError, TypeError, RuntimeError):
        if tensors.is_tensor(value):
            return tensors.to_array(value)
        array = np.asarray(value)
        if kind_of(value.__class__) is Kind.NUMERIC or array.dtype.kind in NUMBER_KINDS:
            return array
    raise BatchError(
        f"{field} is {reprlib.repr(value)} in row {row} of the batch, which is not a dense array "
        "of numbers. Give each field of a sample its own function with batchify.Group, "
        "and keep other objects with batchify.AsList.",
        row=row,
    )


def _family(dtype: np.dtype[Any]) -> str:
    return "number" if dtype.kind in NUMBER_KINDS else dtype.kind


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
