"""The check that a pipe and its plain code do the same work."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.agreement import Disagreement
from benchmarks.sweep.case import Work

# Random crops, buckets and packed rows hold somewhat different amounts for different draws.
_AMOUNT_TOLERANCE = 0.15


def check(work: Work) -> None:
    with fl.Loader(work.pipe(), workers=0, seed=0, epochs=1) as loader:
        _compare(work, loader, "The pipe")
    if work.drop_in:
        from feedline.torch import DataLoader

        _compare(work, DataLoader(**work.drop_in()), "The drop-in")


def _compare(work: Work, batches: Iterable[Any], name: str) -> None:
    found, expected = _fields(batches), _fields(work.plain())
    if not work.same_values:
        amount, plain_amount = (sum(each.size for each in side) for side in (found, expected))
        if not amount or abs(amount - plain_amount) > _AMOUNT_TOLERANCE * plain_amount:
            raise Disagreement(f"{name} gives {amount} values, and the plain code {plain_amount}.")
        return
    number = None
    for number, (ours, plain) in enumerate(zip_longest(found, expected)):
        if ours is None or plain is None or not _agree(ours, plain, work.tolerance):
            raise Disagreement(f"{name} has {ours!r} as field {number}, the plain code {plain!r}.")
    if number is None:
        raise Disagreement(f"{name} gives no data.")


def _agree(ours: np.ndarray, plain: np.ndarray, tolerance: float) -> bool:
    if ours.shape != plain.shape:
        return False
    if ours.size and ours.dtype.kind in "iuf" and plain.dtype.kind in "iuf":
        return bool(np.nanmean(np.abs(ours.astype(float) - plain)) <= tolerance)
    return bool(np.array_equal(ours, plain))


def _fields(value: Any) -> Iterator[np.ndarray]:
    """The arrays in a batch or an epoch, whatever their containers."""
    if isinstance(value, fl.Ragged):
        yield from _fields((value.values, value.offsets))
    elif isinstance(value, Mapping):
        yield from _fields(value[name] for name in sorted(value))
    elif is_dataclass(value):
        yield from _fields(vars(value))
    elif hasattr(value, "toarray"):  # a sparse matrix
        yield value.toarray()
    elif isinstance(value, bytes):
        yield np.frombuffer(value, np.uint8)
    elif isinstance(value, str):
        yield from _fields(value.encode())
    elif isinstance(value, Iterable) and not hasattr(value, "__array__"):
        for member in value:
            yield from _fields(member)
    else:
        yield np.asarray(value)
