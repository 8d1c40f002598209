"""Copying from many mapped files with one call, by addresses that the caller has checked."""

from functools import cache
from typing import Any

import numpy as np

from feedline.columns.kinds import Array
from feedline.datasets.tables.arrow_rows import arrow

# Addresses count from here, since an array can't begin at the null pointer.
_BASE, _ALL_MEMORY = 8, 1 << 59
EVERYWHERE = range(_BASE, _ALL_MEMORY)


def of_bytes(buffer: Any) -> int:
    return int(buffer.address - _BASE)


def of_buffer(buffer: Any, bits: int, lasting: range) -> int:
    """In units of `bits`. It is 0 unless the buffer is aligned and its memory will last."""
    address: int = 0 if buffer is None else buffer.address
    return (address - _BASE) * 8 // bits if address in lasting and not address * 8 % bits else 0


def integers_at(addresses: Array, bits: int) -> Array:
    """The integers of so many bits at these addresses, which are in that unit."""
    if bits == 1:
        return np.asarray((integers_at(addresses >> 3, 8) >> (addresses & 7)) & 1)
    return _all_memory(bits).take(addresses, mode="clip")


@cache
def _all_memory(bits: int) -> Array:
    """Most of it isn't mapped. Never put it in a variable, lest a debugger try to show it."""
    return np.frombuffer(arrow().foreign_buffer(_BASE, _ALL_MEMORY), f"i{bits // 8}")


def copied_runs(addresses: Array, lengths: Array) -> Any:
    """A new buffer with so many bytes from each address."""
    total = int(lengths.sum())
    pa, make = arrow(), arrow().Array.from_buffers
    if not total:
        return pa.py_buffer(bytearray())
    # Flattening views of all memory copies each run in C.
    memory = [None, pa.foreign_buffer(_BASE, _ALL_MEMORY)]
    views = [None, pa.py_buffer(addresses), pa.py_buffer(lengths)]
    kind = pa.large_list_view(pa.uint8())
    flat = make(
        kind, len(lengths), views, children=[make(pa.uint8(), _ALL_MEMORY, memory)]
    ).flatten()
    # Runs that are all adjacent come back as a slice of the memory itself.
    data = flat.buffers()[1]
    return data if data.is_mutable else pa.py_buffer(bytearray(data.slice(flat.offset, total)))
