"""What the peers have in common."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.workload import Batch


class Epochs:
    """Each iteration takes one epoch's batches from an endless stream, which the first starts."""

    def __init__(self, start: Callable[[], Iterator[Batch]], samples: int, batch_size: int) -> None:
        self._start, self._steps = start, -(-samples // batch_size)
        self.stream: Any = None

    def __iter__(self) -> Iterator[Batch]:
        if self.stream is None:
            self.stream = self._start()
        return islice(self.stream, self._steps)


def read_batch(dataset: Any, indices: np.ndarray) -> Batch:
    """A whole batch in one call, which spares a peer its overhead for each sample."""
    if hasattr(dataset, "read_many"):
        return tuple(dataset.read_many(indices))
    return stacked([dataset[index] for index in indices.tolist()])


def stacked(samples: Sequence[Any]) -> Batch:
    return tuple(np.array(field) for field in zip(*samples, strict=True))


def index_batches(samples: int, batch_size: int, shuffle: bool) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(samples) if shuffle else np.arange(samples)
        yield from np.split(order, range(batch_size, samples, batch_size))
