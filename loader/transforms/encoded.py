"""What the decoders of images, sound and video take."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.errors import AmbiguityError, DataError


def is_file_struct(value: Any) -> bool:
    """Whether it is a file as Hugging Face's data sets store one."""
    return (
        isinstance(value, Mapping)
        and "bytes" in value
        and len(value) == 1 + ("path" in value)
        # A listing of files has the same keys, with a size.
        and isinstance(value["bytes"], bytes | bytearray | memoryview | np.ndarray | None)
    )


def is_file_list(value: Any) -> bool:
    """Whether it is a row of a column with any number of such files, of which some may be null."""
    return isinstance(value, list) and all(v is None or is_file_struct(v) for v in value)


def encoded_bytes(data: Any, kind: str) -> bytes:
    """A file's content. `kind` is how the message refers to the file, such as "a sound"."""
    if type(data) is bytes:
        return data
    if is_file_struct(data):
        if data["bytes"] is None and data.get("path"):
            raise AmbiguityError(
                f"it needs {kind} file's bytes, and the data holds only a path, which could name "
                "any file or URL. If you trust the data, read it first: .map(lambda file: "
                'file["bytes"] or Path(file["path"]).read_bytes(), input_col=...).'
            )
        data = data["bytes"]
    if data is None:
        raise DataError(f"it needs {kind} file's bytes, and the value is None. Filter it out.")
    is_byte_array = isinstance(data, np.ndarray) and data.ndim == data.itemsize == 1
    if not is_byte_array and not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(
            f"it needs {kind} file's bytes, not a {type(data).__name__}. Read the file first, or "
            "name the field with input_col."
        )
    return bytes(data)
