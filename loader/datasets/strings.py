"""Many strings in two arrays, whose pages forked workers share. A list's would be copied."""

import os
from collections.abc import Iterable

import numpy as np


class Strings:
    def __init__(self, strings: Iterable[str]) -> None:
        encoded = list(map(os.fsencode, strings))
        self._text = np.frombuffer(b"".join(encoded), np.uint8)
        self._starts = np.cumsum([0, *map(len, encoded)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        return os.fsdecode(self._text[self._starts[index] : self._starts[index + 1]].tobytes())
