"""The header of a .npy file, for readers that fetch the data themselves."""

import io
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np

# NumPy parses a header as Python, and lets these through if it is damaged.
HEADER_ERRORS = ValueError, TypeError, SyntaxError, TokenError, OverflowError, RecursionError
# More than the longest header that NumPy takes.
_HEAD_BYTES = 1 << 16


def read_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype. The data follows in `file`."""
    formats = np.lib.format
    is_first = formats.read_magic(file) == (1, 0)
    return (formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0)(file)


def mapped(path: str) -> Any:
    with open(path, "rb") as file:  # NumPy would allocate whatever length the header claims
        read_header(io.BytesIO(file.read(_HEAD_BYTES)))
    return np.lib.format.open_memmap(path, "r")
