"""`NDArrayIter`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline import arguments
from feedline.datasets.any_data import source
from feedline.errors import ArgumentError
from feedline.iterators.base import DataIter
from feedline.ops.batch import Last

_LAST: dict[str, Last] = {"pad": "pad", "discard": "drop", "roll_over": "rollover"}


class NDArrayIter(DataIter):
    """Batches of the rows of arrays in memory.

    `data` and `label` are each an array, or a list or dict of arrays. A batch's `data` holds them
    all, with the labels last. `last_batch_handle` is "pad", "discard" or "roll_over".
    """

    def __init__(
        self,
        data: Any,
        label: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        last_batch_handle: str = "pad",
        data_name: str = "data",
        label_name: str = "softmax_label",
        **options: Any,
    ) -> None:
        arguments.choice("NDArrayIter: shuffle", shuffle, (True, False))
        arguments.choice("NDArrayIter: last_batch_handle", last_batch_handle, list(_LAST))
        fields = _named_arrays(data, data_name)
        if not fields:
            raise ArgumentError("NDArrayIter: data must hold at least one array.")
        fields += _named_arrays(label, label_name)
        if len({len(array) for _, array in fields}) > 1:
            lengths = ", ".join(f"{name} has {len(array):,}" for name, array in fields)
            raise ArgumentError(f"NDArrayIter: the arrays need equally many rows, but {lengths}.")
        rows = source(tuple(array for _, array in fields))
        rows = rows.shuffle() if shuffle else rows
        batches = rows.batch(batch_size, last=_LAST[last_batch_handle])
        super().__init__(batches, [name for name, _ in fields], **options)


def _named_arrays(given: Any, name: str) -> list[tuple[str, Any]]:
    if given is None:
        return []
    if not isinstance(given, Mapping):
        arrays = given if isinstance(given, list | tuple) else [given]
        given = {f"_{i}_{name}" if len(arrays) > 1 else name: a for i, a in enumerate(arrays)}
    return [(key, _dense(key, array)) for key, array in given.items()]


def _dense(name: str, given: Any) -> Any:
    if hasattr(given, "toarray"):
        raise ArgumentError(
            f"NDArrayIter: {name} is sparse, which isn't supported. Use .toarray()."
        )
    array = np.asanyarray(given)
    if not array.ndim:
        raise ArgumentError(
            f"NDArrayIter: {name} must be an array with a row for each sample, not one "
            f"{type(given).__name__}. A list means several arrays; use numpy.array(...) for one."
        )
    return array
