"""The samples of Mosaic's MDS format, and the encodings of their columns.

A sample is a 32-bit size for each column whose size varies, and then the value of each column.
"""

import json
import math
import struct
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import DataError
from feedline.extras import require

Decode = Callable[[bytes], Any]

# A type's byte is its width in bits, plus 0 if it is unsigned, 1 if signed and 2 for a float.
_DTYPES = {
    bits + number: np.dtype(f"<{kind}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for number, kind in enumerate("uif" if bits > 8 else "ui")
}
_DTYPES_BY_NAME = {dtype.name: dtype for dtype in _DTYPES.values()}
MOST_ITEMS, MOST_PIXELS = 1 << 20, 1 << 28
# What decoding damaged bytes may raise.
_ERRORS = (ValueError, LookupError, ArithmeticError, struct.error, RecursionError)


class Layout:
    """Decodes the samples of shards with these columns. Raises ValueError for a damaged one."""

    def __init__(
        self, sizes: Sequence[int | None], columns: Sequence[tuple[str, int, Decode]]
    ) -> None:
        """`columns` has the name, number and decoding of each one that is wanted."""
        self._sizes, self._columns = list(sizes), list(columns)
        self._varying = [number for number, size in enumerate(sizes) if size is None]
        self._head = f"<{len(self._varying)}I"

    def __call__(self, data: bytes) -> dict[str, Any]:
        sizes: list[Any] = self._sizes.copy()
        if len(data) < (head := 4 * len(self._varying)):
            raise ValueError("it is too short for its columns")
        for number, size in zip(self._varying, struct.unpack_from(self._head, data), strict=True):
            sizes[number] = size
        bounds = list(accumulate(sizes, initial=head))
        if bounds[-1] != len(data):
            raise ValueError(f"its columns claim {bounds[-1]:,} bytes of {len(data):,}")
        sample = {}
        for name, number, decode in self._columns:
            try:
                sample[name] = decode(data[bounds[number] : bounds[number + 1]])
            except DataError as error:
                raise DataError(f"in column {name!r}, {error}. Split the value.") from None
            except _ERRORS as error:
                raise ValueError(f"in column {name!r}, {type(error).__name__}: {error}") from None
        return sample


def decoding(encoding: str) -> Decode | None:
    """None for pickles, and for encodings that aren't known."""
    kind, *options = encoding.split(":")
    if kind in _DTYPES_BY_NAME:
        return partial(_scalar, _DTYPES_BY_NAME[kind])
    if kind != "ndarray":
        return _DECODINGS.get(kind)
    dtype = _DTYPES_BY_NAME[options[0]] if options else None
    return partial(_array, dtype, tuple(map(int, options[1].split(","))) if options[1:] else None)


def _scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    if len(data) != dtype.itemsize:
        raise ValueError(f"{len(data)} bytes are no {dtype}")
    return np.frombuffer(data, dtype)[0]


def _integer(data: bytes) -> Any:
    return struct.unpack("<q", data)[0]


def _array(dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None, data: bytes) -> NDArray[Any]:
    at = 0
    if dtype is None:
        dtype, at = _DTYPES[data[0]], 1
    if shape is None:
        axes, width = divmod(data[at], 4)
        shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", data, at + 1)
        at += 1 + (axes << width)
    if math.prod(shape) * dtype.itemsize != len(data) - at:
        raise ValueError(f"{len(data) - at:,} bytes are no {dtype} array of the shape {shape}")
    return np.ndarray(shape, dtype, data, at).copy()


def _pixels(data: bytes) -> NDArray[Any]:
    width, height, length = struct.unpack_from("<3I", data)
    mode, pixels = data[12 : 12 + length].decode(), data[12 + length :]
    # Pillow allocates first. No mode has less than a bit for a pixel.
    if max(width, 1) * max(height, 1) > 8 * max(len(pixels), 1):
        raise ValueError(f"{len(pixels):,} bytes are no image of {width:,} by {height:,}")
    if width * height > MOST_PIXELS:
        raise DataError(f"{width:,} by {height:,} pixels are over the limit of {MOST_PIXELS:,}")
    return np.array(require("PIL.Image", "vision").frombytes(mode, (width, height), pixels))


def _items(decode: Decode, at: int, data: bytes) -> Any:
    """A count at the offset `at`, that many sizes, and the items."""
    (count,) = struct.unpack_from("<I", data, at)
    if count > MOST_ITEMS:
        raise DataError(f"{count:,} items are over the limit of {MOST_ITEMS:,}")
    sizes = struct.unpack_from(f"<{count}I", data, at + 4)
    bounds = list(accumulate(sizes, initial=at + 4 + 4 * count))
    if bounds[-1] != len(data):
        raise ValueError(f"its items claim {bounds[-1]:,} bytes of {len(data):,}")
    return [decode(data[start:stop]) for start, stop in pairwise(bounds)]


def _json(data: bytes) -> Any:
    return json.loads(data.decode())


def _decimal(data: bytes) -> Decimal:
    return Decimal(data.decode())


_DECODINGS: dict[str, Decode] = {
    **dict.fromkeys(["bytes", "jpeg", "png"], bytes),
    **dict.fromkeys(["list[jpeg]", "list[png]"], partial(_items, bytes, 4)),
    **dict.fromkeys(["jpeg_array", "jpegarray"], partial(_items, bytes, 0)),
    "pil": _pixels,
    "list[pil]": partial(_items, _pixels, 4),
    "str": bytes.decode,
    "json": _json,
    "int": _integer,
    "str_int": int,
    "str_float": float,
    "str_decimal": _decimal,
}
