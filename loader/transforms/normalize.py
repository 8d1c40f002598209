"""Shifting and scaling by a known mean and standard deviation."""

import reprlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.columns.deferred import Operation
from feedline.columns.values import is_tensor, loaded_torch, to_array
from feedline.errors import ArgumentError
from feedline.transforms.base import TensorTransform
from feedline.transforms.companions import Path, holds_images, shape_of

Array = NDArray[Any]


class Normalize(TensorTransform):
    """Computes `(data - mean) / stddev` into a new array or tensor of the same shape.

    Each argument is one number, or one for each channel. Channels are the third axis from the
    end, as in CHW, or the last axis of data with fewer than three.

    Examples:
        >>> transforms.Normalize([1, 2], [2, 4])(np.array([3, 10]))
        array([1., 2.], dtype=float32)

    Notes:
        The result is float32, or float64 for float64 data. Integers are not scaled to [0, 1]
        first. It multiplies by `1 / stddev`, which may differ from dividing in the last bit.
    """

    _takes_views = True

    def __init__(self, mean: ArrayLike, stddev: ArrayLike) -> None:
        self.mean = _statistic("mean", mean)
        self.stddev = _statistic("stddev", stddev)
        if (np.abs(self.stddev) < np.finfo(np.float32).tiny).any():
            raise ArgumentError(
                f"Normalize: stddev must not be zero, but is {self.stddev.tolist()}. "
                "Use 1 for a channel that never varies."
            )
        self._channels = max(self.mean.size, self.stddev.size)
        if {self.mean.size, self.stddev.size} - {1, self._channels}:
            raise ArgumentError(
                f"Normalize: mean has {self.mean.size} values but stddev has {self.stddev.size}. "
                "Give each one number, or one for each channel."
            )
        # Prepared once, since converting them costs as much as normalizing a small image.
        self._operands = {
            (dtype, planar): (
                _operand(self.mean, dtype, planar),
                _operand(1 / self.stddev, dtype, planar),
            )
            for dtype in (np.float32, np.float64)
            for planar in (False, True)
        }

    def __call__(self, tensor: Any, /) -> Any:
        if is_tensor(tensor):
            return self._normalize_tensor(tensor)
        result = self._normalize(np.asarray(tensor))
        return result if result.ndim else result[()]  # a scalar, like a row of a stacked column

    def _views(self, example: Any, key: int | str) -> list[Path]:
        # It also takes features and their targets, and only three axes tell an image from those.
        first = example[key]
        while holds_images(first):
            first = first[0]
        views = super()._views(example, key) if len(shape := shape_of(first)) > 2 else []
        if len(views) > 1 and shape[-3] != (self._channels if self._channels > 1 else 3):
            raise self._leaving(example, views[:1], views[1][-1], "which may be a second view")
        return views

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.mean.tolist()}, {self.stddev.tolist()})"

    def _normalize(self, array: Array) -> Array:
        operations = self._operations(array.shape, array.dtype)
        result = np.empty(array.shape, operations[0][1].dtype)
        for ufunc, operand in operations:
            array = ufunc(array, operand, out=result, dtype=result.dtype)
        return result

    def _normalize_tensor(self, tensor: Any) -> Any:
        torch = loaded_torch()
        if tensor.is_cpu and not tensor.requires_grad:
            return torch.from_numpy(self._normalize(to_array(tensor)))
        dtype = np.dtype(np.float64 if tensor.dtype == torch.float64 else np.float32)
        for ufunc, values in self._operations(tuple(tensor.shape), dtype):
            operand = torch.as_tensor(values, device=tensor.device)
            tensor = getattr(torch, ufunc.__name__)(tensor.to(operand.dtype), operand)
        return tensor

    def _operations(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Operation, ...]:
        """The arithmetic for data of this form. Its operands have the result's dtype."""
        if dtype.kind not in "biuf":
            raise ArgumentError(
                f"{self!r} needs real numbers, not data of dtype {dtype}. "
                "Decode or convert the data with a map before it."
            )
        planar = len(shape) >= 3
        if self._channels > 1 and (not shape or shape[-3 if planar else -1] != self._channels):
            raise ArgumentError(
                f"{self!r} has values for {self._channels} channels, but the data has shape "
                f"{shape}. Channels are the third axis from the end, as in (C, H, W), or the last "
                "of fewer axes. Transpose the data, or give one value for each of its channels."
            )
        is_double = dtype.kind == "f" and dtype.itemsize >= 8
        mean, scale = self._operands[np.float64 if is_double else np.float32, planar]
        return (np.subtract, mean), (np.multiply, scale)


def _statistic(name: str, value: ArrayLike) -> Array:
    """One number as an array with no axis, or several as a vector."""
    try:
        array = np.asarray(value).squeeze()
    except (TypeError, ValueError):
        array = np.empty(0)
    is_numbers = array.dtype.kind in "iuf" and array.size > 0 and array.ndim <= 1
    if not is_numbers or not np.isfinite(array).all():
        raise ArgumentError(
            f"Normalize: {name} must be a finite number, or a list with one for each channel, "
            f"not {reprlib.repr(value)}."
        )
    return array.astype(np.float64)


def _operand(statistic: Array, dtype: type[np.floating[Any]], planar: bool) -> Array:
    shaped = statistic.reshape(-1, 1, 1) if planar and statistic.ndim else statistic
    return shaped.astype(dtype)
