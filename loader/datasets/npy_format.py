"""The header of a .npy file, for readers that fetch the data themselves."""

from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np

# NumPy parses a header as Python, and lets these through if it is damaged.
HEADER_ERRORS = ValueError, TypeError, SyntaxError, TokenError, OverflowError


def read_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype. The data follows in `file`."""
    formats = np.lib.format
    is_first = formats.read_magic(file) == (1, 0)
    return (formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0)(file)
