"""Batches whose rows keep their own lengths."""

from collections.abc import Sequence
from operator import countOf
from typing import Any

import numpy as np

from feedline import arguments
from feedline.batchify import arrays
from feedline.batchify.arrays import NUMBER_KINDS, as_arrays, common_dtype, detached
from feedline.batchify.base import FieldBatchify, mismatch
from feedline.columns.kinds import Ragged, offsets_of
from feedline.columns.values import is_tensor, must_stay_tensors
from feedline.errors import BatchError
from feedline.protocol import slots

_NO_IDS = np.empty(0, np.int64)


class AsList(FieldBatchify):
    """Keeps the samples as they are, in a list.

    Within `Group`, use it for a field that can't be stacked, such as each image's boxes.

    Examples:
        >>> batchify.Group(batchify.Stack(), batchify.AsList())([(0, [1, 2]), (1, [3])])
        (array([0, 1]), [[1, 2], [3]])
    """

    def combine(self, values: Sequence[Any], field: str) -> list[Any]:
        return list(values)


class Jagged(FieldBatchify):
    """Joins lists or arrays into one `feedline.Ragged`, without padding.

    Only their first axis may differ.

    Examples:
        >>> batch = batchify.Jagged()([[5, 6, 7], [8]])
        >>> batch.values, batch.offsets
        (array([5, 6, 7, 8]), array([0, 3, 4]))
    """

    def combine(self, values: Sequence[Any], field: str) -> Ragged:
        rows = list(as_arrays(values, field))
        for number, row in enumerate(rows):
            if not row.ndim or row.dtype.kind not in NUMBER_KINDS:
                raise BatchError(
                    f"{field} has shape {row.shape} and dtype {row.dtype} in row {number} of the "
                    "batch, but batchify.Jagged joins lists of numbers. Give other fields their "
                    "own functions with batchify.Group.",
                    row=number,
                )
        # An empty list has no dtype or inner shape of its own.
        is_typed = [len(value) > 0 or hasattr(value, "dtype") for value in values]
        empty = rows[is_typed.index(True)][:0] if any(is_typed) else _NO_IDS
        rows = [row if typed else empty for row, typed in zip(rows, is_typed, strict=True)]
        if len(set(inner := [row.shape[1:] for row in rows])) > 1:
            remedy = "With batchify.Jagged only the first axis may differ. Use batchify.Pad."
            raise mismatch(field, inner, [f"has shape {row.shape}" for row in rows], remedy)
        offsets = offsets_of(list(map(len, rows)))
        joined = slots.empty((int(offsets[-1]), *inner[0]), common_dtype(rows, field))
        return Ragged(np.concatenate(rows, out=joined, casting="unsafe"), offsets)

    def combine_column(self, column: Any, field: str) -> Any:
        if type(column) is not Ragged or not column.values.dtype.isnative:
            return super().combine_column(column, field)
        return Ragged._of(detached(column.values), detached(column.offsets))


class Append(FieldBatchify):
    """Makes a list with one array for each sample, so that their shapes may differ.

    Args:
        expand: Whether each array gets an axis of length 1, which makes it a batch of one.
        batch_axis: Where that axis goes.

    Examples:
        >>> batchify.Append()([[5, 6, 7], [8]])
        [array([[5, 6, 7]]), array([[8]])]
    """

    def __init__(self, expand: bool = True, batch_axis: int = 0) -> None:
        self.expand = arguments.choice("Append: expand", expand, (True, False))
        self.batch_axis = arguments.integer("Append: batch_axis", batch_axis, minimum=None)

    def combine(self, values: Sequence[Any], field: str) -> list[Any]:
        batch = []
        are_plain = countOf(map(type, values), np.ndarray) == len(values)
        given = values if are_plain else as_arrays(list(map(arrays.plain, values)), field)
        for row, array in enumerate(given):
            shape = self._expanded(array.shape, field, row) if self.expand else array.shape
            if array is values[row] and array.nbytes < slots.SMALL_BYTES:
                batch.append(array.reshape(shape).copy())
            elif arrays.is_special(values[row]):
                view = values[row].reshape(shape)
                batch.append(view.clone() if is_tensor(view) else view.copy())
            elif must_stay_tensors([values[row]]):
                batch.append(values[row].detach().reshape(shape).clone())
            else:
                copy = slots.empty(shape, array.dtype)
                copy[...] = array.reshape(shape)
                batch.append(copy)
        return batch

    def __repr__(self) -> str:
        return f"{type(self).__name__}(expand={self.expand}, batch_axis={self.batch_axis})"

    def _expanded(self, shape: tuple[int, ...], field: str, row: int) -> tuple[int, ...]:
        rank = len(shape) + 1
        if not -rank <= self.batch_axis < rank:
            raise BatchError(
                f"{field} has shape {shape} in row {row} of the batch, so batchify.Append needs "
                f"a batch_axis from {-rank} to {rank - 1}, not {self.batch_axis}.",
                row=row,
            )
        axis = self.batch_axis % rank
        return (*shape[:axis], 1, *shape[axis:])
