"""Samples of the sweep's shapes, and the plain code that batches them."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.sweep.case import Input

BATCH_SIZE = 64
WIDE_FIELDS = 100


def samples(given: Input) -> list[dict[str, Any]]:
    """Dicts with an `id` and an array `x`, which is `small` or `large`. `wide` adds 100 numbers."""
    shape = (3, 128, 128) if given.shape == "large" else (16,)
    arrays = np.random.default_rng(0).random((given.count, *shape), dtype=np.float32)
    names = [f"field{n}" for n in range(WIDE_FIELDS if given.shape == "wide" else 0)]
    return [{"id": n, "x": x, **dict.fromkeys(names, n / 2)} for n, x in enumerate(arrays)]


def lists_of(elements: Iterable[Any], size: int = BATCH_SIZE) -> Iterator[list[Any]]:
    remaining = iter(elements)
    while taken := list(islice(remaining, size)):
        yield taken


def stacked(batch: list[Any]) -> Any:
    first = batch[0]
    if isinstance(first, dict):
        return {name: stacked([sample[name] for sample in batch]) for name in first}
    if isinstance(first, tuple):
        return tuple(stacked(list(field)) for field in zip(*batch, strict=True))
    return batch if isinstance(first, str | bytes) else np.array(batch)


def batches(elements: Iterable[Any], size: int = BATCH_SIZE) -> Iterator[Any]:
    """What `.batch(size).collate()` does."""
    return map(stacked, lists_of(elements, size))
