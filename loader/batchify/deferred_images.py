"""Images whose last transforms are put off until `Stack` has their place in the batch.

Each image then goes through all of them while it is in the processor's cache, and is written to
memory once.
"""

import math
import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from feedline.batchify.arrays import Array
from feedline.columns.deferred import Account, Operation, Unfinished, rebook, running, with_running


class DeferredPixels(Unfinished):
    """The HWC uint8 image that `change(source, out)` returns, in `out` unless that is None."""

    __slots__ = ("_change", "_owner", "_source", "shape")
    dtype = np.dtype(np.uint8)
    ndim = 3

    def __init__(
        self,
        source: "Array | DeferredPixels",
        change: Callable[[Array, Array | None], Array],
        shape: tuple[int, ...],
    ) -> None:
        self.shape = shape
        self._source = source
        self._change = change
        self._owner = running.get()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    def written_to(self, out: Array | None) -> Array:
        source, began = finished(self._source), time.perf_counter()
        result = self._change(source, out)
        rebook(self._owner, time.perf_counter() - began)
        return result


def finished(image: Any) -> Any:
    return image.written_to(None) if type(image) is DeferredPixels else image


class DeferredImage(Unfinished):
    """The planes that `split` makes of `source`, as float32, after each operation in turn.

    A clip has the planes of one frame after another, and the `shape` (T, C, H, W).
    """

    __slots__ = ("_operations", "_owners", "_split", "shape", "source")
    dtype = np.dtype(np.float32)

    def __init__(
        self,
        source: Array | DeferredPixels,
        split: Callable[[Array], Sequence[Array]],
        shape: tuple[int, ...],
        operations: tuple[Operation, ...],
        owners: tuple[Account, ...] = (),
    ) -> None:
        self.source = source
        self.shape = shape
        self._split = split
        self._operations = operations
        self._owners = with_running(owners, operations)

    def then(self, *operations: Operation) -> "DeferredImage":
        """An operand is one number, or one for each channel in the shape (C, 1, 1)."""
        operations = self._operations + operations
        return DeferredImage(self.source, self._split, self.shape, operations, self._owners)

    def book(self, seconds: float) -> None:
        """Share a batch's time equally among the passes. Timing each would slow small images."""
        for owner in self._owners:
            rebook(owner, seconds / len(self._owners))

    def written_to(self, result: Array, pixels: Array) -> Array:
        """`pixels` is `finished(self.source)`, which books its own time."""
        outs = result if result.ndim == 3 else chain.from_iterable(result)
        for number, (plane, out) in enumerate(zip(self._split(pixels), outs, strict=True)):
            channel = number % self.shape[-3]
            out[...] = plane
            for ufunc, operand in self._operations:
                ufunc(out, operand[channel, 0, 0, ...] if operand.ndim else operand, out)
        return result
