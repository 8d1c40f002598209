"""Transforms made from plain functions."""

from collections.abc import Callable
from typing import Any

from feedline import arguments
from feedline.batchify import BatchifyFunction
from feedline.errors import ArgumentError
from feedline.transforms import v2
from feedline.transforms.base import BatchTransform, TensorTransform, Transform


class _FromFunction(BatchTransform):
    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.fn = arguments.function(f"{type(self).__name__}: fn", fn)

    def _call(self, value: Any) -> Any:
        # Only a call outside `map` gets here with such a function, since `map` wraps it.
        if v2.ignores_arrays(self.fn) and v2.has_only_array_images((value,)):
            raise ArgumentError(
                f"torchvision's {type(self.fn).__name__} does nothing to NumPy images. "
                "Wrap it: vision.Torchvision(transform)."
            )
        return self.fn(value)

    @property
    def builtin(self) -> bool:
        return False

    def __repr__(self) -> str:
        # A function's own repr holds its address, which differs from run to run.
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        if isinstance(self.fn, BatchTransform | BatchifyFunction):
            name = repr(self.fn)
        return f"{type(self).__name__}({name})"


class BatchLambda(_FromFunction):
    """Calls `fn` on each batch."""

    def apply_batch(self, batch: Any) -> Any:
        return self._call(batch)


class Lambda(_FromFunction, Transform):
    """Calls `fn` on each example."""

    def apply(self, example: Any) -> Any:
        return self._call(example)


class TensorLambda(_FromFunction, TensorTransform):
    """Calls `fn` on each example's data."""

    def __call__(self, tensor: Any, /) -> Any:
        return self._call(tensor)
