"""`MNISTIter`."""

import os
from typing import Any

import numpy as np

from feedline import arguments
from feedline.datasets.any_data import source
from feedline.datasets.idx_format import read_idx
from feedline.errors import DataError
from feedline.iterators.base import DataIter, part_of


class MNISTIter(DataIter):
    """Batches of float32 pixels divided by 256, and float32 labels, from two IDX files.

    It takes part `part_index` of `num_parts`, shuffles it once for all epochs, and drops a short
    last batch. `silent` has no effect, since it prints nothing.
    """

    def __init__(
        self,
        image: str | os.PathLike[str] = "train-images-idx3-ubyte",
        label: str | os.PathLike[str] = "train-labels-idx1-ubyte",
        batch_size: int = 128,
        *,
        shuffle: bool = True,
        flat: bool = False,
        seed: int = 0,
        silent: bool = False,
        num_parts: int = 1,
        part_index: int = 0,
        **options: Any,
    ) -> None:
        arguments.choice("MNISTIter: shuffle", shuffle, (True, False))
        arguments.choice("MNISTIter: flat", flat, (True, False))
        images, labels = read_idx(image), read_idx(label)
        if images.ndim != 3 or labels.shape != images.shape[:1]:
            raise DataError(
                f"{image} has the shape {images.shape} and {label} has {labels.shape}, not "
                "(N, H, W) and (N,). Check that they are from one data set and aren't swapped."
            )
        count, height, width = images.shape
        shape = (height * width,) if flat else (1, height, width)
        rows = source((images.reshape(count, *shape), labels))
        rows = part_of("MNISTIter", rows, num_parts, part_index)
        rows = rows.shuffle(seed=seed, reshuffle=False) if shuffle else rows
        batches = rows.batch(batch_size, drop_last=True).collate().map(_as_floats)
        super().__init__(batches, ["data", "softmax_label"], **options)


def _as_floats(batch: tuple[Any, Any]) -> tuple[Any, Any]:
    images, labels = batch
    return np.divide(images, 256, dtype=np.float32), labels.astype(np.float32)
