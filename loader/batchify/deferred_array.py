"""One sample's array whose computation is put off, usually until its place in the batch is known.

It then goes through all the steps that were put off while it is in the processor's cache, and is
written to memory once. Only the optimizer's rules make such arrays, and users never see one.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline.batchify.arrays import Array
from feedline.columns.deferred import rebook, running


class DeferredArray:
    """What `compute(source, out)` returns. That is in `out`, unless `out` is None.

    The source may be deferred too. `owners` are the numbers of the operations that share the time.
    """

    __slots__ = ("compute", "dtype", "owners", "shape", "source")

    def __init__(
        self,
        source: Any,
        compute: Callable[[Any, Array | None], Array],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        earlier_owners: tuple[int, ...] = (),
    ) -> None:
        self.source = source
        self.compute = compute
        self.shape = shape
        self.dtype = dtype
        account = running.get()
        self.owners = (*earlier_owners, account[1]) if account else earlier_owners

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(finished(self), dtype)


def finished(value: Any) -> Any:
    """The value, computed if it was deferred."""
    if type(value) is not DeferredArray:
        return value
    source, began = finished(value.source), time.perf_counter()
    result = value.compute(source, None)
    _book(value.owners, time.perf_counter() - began)
    return result


def write_rows(values: Sequence[Array | DeferredArray], batch: Array) -> Array:
    # Booked once a batch, since booking each row would slow small images.
    seconds = defaultdict[tuple[int, ...], float](float)
    for value, row in zip(values, batch, strict=True):
        if isinstance(value, DeferredArray):
            source, began = finished(value.source), time.perf_counter()
            value.compute(source, row)
            seconds[value.owners] += time.perf_counter() - began
        else:
            row[...] = value
    for owners, spent in seconds.items():
        _book(owners, spent)
    return batch


def _book(owners: tuple[int, ...], seconds: float) -> None:
    if account := running.get():
        for owner in owners:
            rebook((account[0], owner), seconds / len(owners))
