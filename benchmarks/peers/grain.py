"""Grain: no reader threads over data in memory, and processes where the GIL is the limit."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.peers.epochs import Epochs, read_batch, stacked
from benchmarks.workload import WORKERS, Setup

_BATCHES_AHEAD = 4


@contextlib.contextmanager
def open_grain(
    make_dataset: Any, batch_size: int, setup: Setup, threads: int = 0, processes: int = 0
) -> Iterator[Epochs]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    dataset = make_dataset(setup)
    is_vectorized = hasattr(dataset, "read_many")
    source = (
        grain.MapDataset.range(len(dataset)) if is_vectorized else grain.MapDataset.source(dataset)
    )
    source = source.shuffle(seed=0) if setup.shuffle else source
    combine = partial(_read_indices, dataset) if is_vectorized else stacked
    options = grain.ReadOptions(threads, _BATCHES_AHEAD * threads)
    stream = source.batch(batch_size, batch_fn=combine).repeat().to_iter_dataset(options)
    if processes:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(WORKERS, _BATCHES_AHEAD))
    epochs = Epochs(stream.__iter__, len(dataset), batch_size)
    try:
        yield epochs
    finally:
        if epochs.stream is not None:
            epochs.stream.close()


def _read_indices(dataset: Any, indices: list[int]) -> Any:
    return read_batch(dataset, np.array(indices))
