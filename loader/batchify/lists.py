"""Batches that stay lists."""

from collections.abc import Sequence
from typing import Any

from feedline import arguments
from feedline.batchify import subclasses
from feedline.batchify.arrays import as_arrays
from feedline.batchify.base import FieldBatchify
from feedline.columns import tensors
from feedline.errors import BatchError
from feedline.protocol import slots


class AsList(FieldBatchify):
    """Keeps the samples as they are, in a list."""

    def combine(self, values: Sequence[Any], field: str) -> list[Any]:
        return list(values)


class Append(FieldBatchify):
    """A list with one array a sample, so that their shapes may differ.

    With `expand` each gets an axis of length 1 at `batch_axis`, which makes it a batch of one.
    """

    def __init__(self, expand: bool = True, batch_axis: int = 0) -> None:
        self.expand = arguments.choice("Append: expand", expand, (True, False))
        self.batch_axis = arguments.integer("Append: batch_axis", batch_axis, minimum=None)

    def combine(self, values: Sequence[Any], field: str) -> list[Any]:
        batch = []
        for row, array in enumerate(as_arrays(list(map(subclasses.plain, values)), field)):
            shape = self._expanded(array.shape, field, row) if self.expand else array.shape
            if subclasses.is_special(values[row]):
                view = values[row].reshape(shape)
                batch.append(view.clone() if tensors.is_tensor(view) else view.copy())
            elif tensors.must_stay_tensors([values[row]]):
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
