"""64-bit keys, from which every shuffle and random draw is derived.

Saved states stay valid only while these functions give the same values.
"""

import functools
import hashlib
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
Indices = NDArray[np.int64]

# SplitMix64's constants.
_STEP = 0x9E3779B97F4A7C15
_FIRST, _SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MASK = (1 << 64) - 1
_BLOCK = 256


@functools.lru_cache(typed=True)
def name_key(*parts: int | str) -> int:
    """The key of a sequence of words and numbers of any size."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def derive(key: int, number: int) -> int:
    """A key unrelated to `key` and to what any other number gives."""
    value = (key + (number + 1) * _STEP) & _MASK
    value = ((value ^ (value >> 30)) * _FIRST) & _MASK
    value = ((value ^ (value >> 27)) * _SECOND) & _MASK
    return value ^ (value >> 31)


def derive_each(key: int, numbers: Keys | Indices) -> Keys:
    """`derive` for every number."""
    values: Keys = numbers.view(np.uint64) * np.uint64(_STEP)
    values += np.uint64((key + _STEP) & _MASK)
    values ^= values >> np.uint64(30)
    values *= np.uint64(_FIRST)
    values ^= values >> np.uint64(27)
    values *= np.uint64(_SECOND)
    values ^= values >> np.uint64(31)
    return values


def derived(key: int, first: int) -> Iterator[int]:
    """`derive` for every number from `first` on."""
    blocks = (np.arange(start, start + _BLOCK) for start in count(first, _BLOCK))
    return chain.from_iterable(derive_each(key, block).tolist() for block in blocks)


def position_keys(index: Indices, pass_key: int) -> Keys:
    """The keys of the elements at these positions of a pass. They are hashed before any draw."""
    return index.view(np.uint64) + np.uint64(pass_key)


def uniform(key: int, numbers: Keys | Indices) -> NDArray[np.float64]:
    """One draw from [0, 1) for every number."""
    return (derive_each(key, numbers) >> np.uint64(11)) * 2.0**-53


class _Seed(ISeedSequence):
    """Words that are hashed already; NumPy's SeedSequence would take five times as long."""

    def __init__(self, words: Keys) -> None:
        self._words = words

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray[Any]:
        return self._words


def keyed_generators(key: int, positions: Keys) -> Iterator[np.random.Generator]:
    """An independent generator for every position."""
    numbers: Any = derive_each(key, positions)[:, None] + np.arange(4, dtype=np.uint64)
    for words in derive_each(key, numbers):
        yield np.random.Generator(np.random.PCG64(_Seed(words)))  # type: ignore[arg-type]
