"""Stacked arrays whose arithmetic is put off until it can write to their final place."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import slots

# A task's seconds by operation, and one operation's number. Outside any operation it is None.
Account = tuple[dict[int, float], int] | None

# That of the operation being timed. Deferred work notes it when it is put off.
running: ContextVar[Account] = ContextVar("running", default=None)


def rebook(owner: Account, seconds: float) -> None:
    """Move time that has just been spent from the running operation to `owner`."""
    if owner:
        for account, change in ((owner, seconds), (running.get(), -seconds)):
            if account:
                totals, number = account
                totals[number] = totals.get(number, 0) + change


# All operations are done on this much before going on, so that it stays in the processor's cache.
_BLOCK_BYTES = 256 << 10

Operation = tuple[np.ufunc, Any]


class Unfinished:
    """An array that one built-in operation has left for the next to compute. Users never see it."""

    __slots__ = ("dtype", "shape")
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __iter__(self) -> Iterator[Any]:
        return iter(self._written_to(np.empty(self.shape, self.dtype)))

    def evaluate(self) -> NDArray[Any]:
        return self._written_to(slots.empty(self.shape, self.dtype))

    def _written_to(self, result: NDArray[Any]) -> NDArray[Any]:
        raise NotImplementedError


class Deferred(Unfinished):
    """`source[index]` as `dtype`, after each `ufunc(array, operand)` in turn.

    With an index of two axes, each row is a window of the source's rows.
    """

    __slots__ = ("_index", "_operations", "_owners", "_source")

    def __init__(
        self,
        source: NDArray[Any],
        index: NDArray[np.int64],
        dtype: np.dtype[Any],
        operations: tuple[Operation, ...] = (),
        owners: tuple[Account, ...] = (),
    ) -> None:
        self.shape, self.dtype = index.shape + source.shape[1:], dtype
        self._source, self._index, self._operations = source, index, operations
        # Who asked for the copy, and for each operation. The new ones are the running operation's.
        self._owners = owners + (running.get(),) * (1 + len(operations) - len(owners))

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Deferred":
        return Deferred(self._source, self._index[rows], self.dtype, self._operations, self._owners)

    def then(self, dtype: np.dtype[Any], *operations: Operation) -> "Deferred":
        """This converted to `dtype`, and then put through more operations."""
        if dtype != self.dtype and (self._operations or self.dtype != self._source.dtype):
            done = self._written_to(np.empty(self.shape, self.dtype))
            return deferred(done).then(dtype, *operations)
        operations = self._operations + operations
        return Deferred(self._source, self._index, dtype, operations, self._owners)

    def _written_to(self, result: NDArray[Any]) -> NDArray[Any]:
        source, rows = self._source, _BLOCK_BYTES * len(result) // max(result.nbytes, 1) + 1
        times = [time.perf_counter()]
        for start in range(0, len(result), rows):
            block, index = result[start : start + rows], self._index[start : start + rows]
            if not source.flags.c_contiguous:  # `take` would copy all of it first
                block[...] = source[index]
            elif source.dtype == self.dtype:
                source.take(index, 0, block, "clip")  # "raise" would buffer
            else:
                block[...] = source.take(index, 0)
            times.append(time.perf_counter())
            for ufunc, operand in self._operations:
                ufunc(block, operand, block)
                times.append(time.perf_counter())
        spent = [ended - began for began, ended in pairwise(times)]
        for number, owner in enumerate(self._owners):
            rebook(owner, sum(spent[number :: len(self._owners)]))
        return result


class DeferredRows(Unfinished):
    """Rows of one length, which `fill(out, rows)` writes end to end from a description of each."""

    __slots__ = ("_fill", "_rows")

    def __init__(
        self,
        fill: Callable[[NDArray[Any], list[Any]], None],
        rows: list[Any],
        length: int,
        dtype: np.dtype[Any],
    ) -> None:
        self.shape, self.dtype = (len(rows), length), dtype
        self._fill, self._rows = fill, rows

    @property
    def descriptions(self) -> list[Any]:
        return self._rows

    @classmethod
    def joined(cls, parts: Sequence["DeferredRows"]) -> "DeferredRows | None":
        """None unless all are filled alike."""
        if len(forms := {(part._fill, part.shape[1], part.dtype) for part in parts}) > 1:
            return None
        fill, length, dtype = forms.pop()
        return cls(fill, [row for part in parts for row in part._rows], length, dtype)

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "DeferredRows":
        chosen = self._rows[rows] if isinstance(rows, slice) else [self._rows[n] for n in rows]
        return DeferredRows(self._fill, chosen, self.shape[1], self.dtype)

    def _written_to(self, result: NDArray[Any]) -> NDArray[Any]:
        if self._rows:
            self._fill(result.ravel(), self._rows)
        return result


def deferred(column: Deferred | DeferredRows | NDArray[Any]) -> Deferred:
    if isinstance(column, Deferred):
        return column
    return Deferred(evaluated(column), np.arange(column.shape[0]), column.dtype)


def evaluated(column: Any) -> Any:
    return column.evaluate() if isinstance(column, Unfinished) else column
