"""Writes Megatron's token files, which Feedline only reads."""

import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

_TYPE_CODES = {"uint16": 8, "int32": 4}


def write_megatron(
    prefix: Path, documents: Iterable[ArrayLike], dtype: DTypeLike = np.uint16
) -> None:
    """Write PREFIX.bin and PREFIX.idx, with each document as one sequence."""
    stored, lengths = np.dtype(dtype).newbyteorder("<"), []
    with open(f"{prefix}.bin", "wb") as file:
        for number, document in enumerate(map(np.asarray, documents)):
            if ((tokens := document.astype(stored)) != document).any():
                raise ValueError(f"document {number:,} has a token that {stored.name} can't hold.")
            file.write(tokens.tobytes())
            lengths.append(len(tokens))
    count, starts = len(lengths), np.cumsum([0, *lengths])[:-1] * stored.itemsize
    with open(f"{prefix}.idx", "wb") as file:
        file.write(
            struct.pack("<9sQBQQ", b"MMIDIDX", 1, _TYPE_CODES[stored.name], count, count + 1)
        )
        file.write(np.array(lengths, "<i4").tobytes())
        file.write(starts.astype("<i8").tobytes())
        file.write(np.arange(count + 1, dtype="<i8").tobytes())
