"""The elements of tests/stored/saved-1, which `pipe.save`'s writer wrote in version 1."""

import numpy as np

import feedline as fl


def element(n):
    return {
        "ids": np.arange(128000, 128000 + n, dtype=np.int32),
        "image": fl.Example(np.full((n, 2, 3), n, np.uint8), np.int16(-n)),
        "mask": np.arange(4).reshape(2, 2) < n,
        "python": (n, n / 4, n % 2 == 0, "é" * n, b"\xff" * n),
        "late": None if n < 4 else {"scale": np.array(n / 2, np.float16)},
        "messages": [{"role": "user", "parts": [k, None]} for k in range(n)],
        "spectrum": (np.arange(n, dtype=np.complex64) * 1j, np.complex128(n), np.bool_(n)),
    }


ELEMENTS = [element(n) for n in range(6)]
ORIGINS = [[("even", None, n // 2)] if n % 2 == 0 else [("odd", None, n // 2)] for n in range(6)]
