"""What the decoders of images, sound and video take."""

from typing import Any

import numpy as np


def encoded_bytes(data: Any, kind: str) -> bytes:
    """A file's content. `kind` is how the message refers to the file, such as "a sound"."""
    is_byte_array = isinstance(data, np.ndarray) and data.ndim == data.itemsize == 1
    if not is_byte_array and not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(
            f"it needs {kind} file's bytes, not a {type(data).__name__}. Read the file first, or "
            "name the field with input_col."
        )
    return bytes(data)
