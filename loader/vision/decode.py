"""Encoded bytes to pixels."""

import io
import struct
from typing import Any, NamedTuple

import numpy as np

from feedline import arguments, extras
from feedline.errors import DataError
from feedline.transforms.base import TensorTransform
from feedline.vision.images import Image, opencv

# Above a 150-megapixel photograph, and below what Pillow takes for a decompression bomb.
MOST_PIXELS = 175_000_000
_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"
_FRAME_MARKERS = {0xC0, 0xC1, 0xC2}
_SCAN_MARKER = 0xDA


class Decode(TensorTransform):
    """Decodes JPEG, PNG, WebP, BMP, GIF, TIFF or PNM, by content, to HWC uint8 RGB.

    With `min_size`, a JPEG is decoded at a half, a quarter or an eighth of its size where its
    shorter side still has that length. Transparency is dropped. `apply_exif_orientation` turns
    the image upright.
    """

    _bulky = True

    def __init__(self, min_size: int | None = None, apply_exif_orientation: bool = True) -> None:
        self._min_size = arguments.optional_integer("Decode: min_size", min_size, 1)
        self._turns_upright = bool(apply_exif_orientation)
        opencv()

    def __call__(self, data: Any, /) -> Image:
        is_byte_array = isinstance(data, np.ndarray) and data.ndim == data.itemsize == 1
        if not is_byte_array and not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(
                f"it needs an image file's bytes, not a {type(data).__name__}. Read the file "
                "first, or name the field with input_col."
            )
        data = bytes(data)
        if not data:
            raise DataError("the image file is empty. Replace or remove it.")
        frame = _jpeg_frame(data)
        image = self._with_opencv(data, frame) if frame else None
        return self._with_pillow(data) if image is None else image

    def _with_opencv(self, data: bytes, frame: "_Frame") -> Image | None:
        """None for what Pillow does better: CMYK, and saying what is wrong with a file."""
        _check_size(frame.height, frame.width)
        if frame.channels == 4 or data.rfind(b"\xff\xd9") < frame.end:
            return None
        cv2, shorter = opencv(), min(frame.height, frame.width)
        flags = cv2.IMREAD_COLOR_RGB | (0 if self._turns_upright else cv2.IMREAD_IGNORE_ORIENTATION)
        for scale in (8, 4, 2):
            if self._min_size and shorter // scale >= self._min_size:
                flags |= getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{scale}")  # the scale's bit alone
                break
        image: Image | None = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
        return image

    def _with_pillow(self, data: bytes) -> Image:
        pillow = extras.require("PIL.Image", "vision")
        try:
            image = pillow.open(io.BytesIO(data), formats=_FORMATS)
            _check_size(image.height, image.width)
            image.load()
        except DataError:
            raise
        except pillow.UnidentifiedImageError:
            raise DataError(
                f"the file begins with {data[:12]!r} and is no whole image in a known format "
                f"({', '.join(_FORMATS)}). Replace or remove it."
            ) from None
        except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
            raise DataError(f"the image can't be decoded: {error}. Replace or remove it.") from None
        if self._turns_upright:
            image = extras.require("PIL.ImageOps", "vision").exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits instead of scaling them
            image = pillow.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        elif image.mode == "P":
            image = image.convert("RGBA")
        return np.array(image.convert("RGB"))


class _Frame(NamedTuple):
    height: int
    width: int
    channels: int
    # The offset after the frame header. An earlier end marker belongs to a thumbnail.
    end: int


def _jpeg_frame(data: bytes) -> _Frame | None:
    """The size of an ordinary JPEG. Pillow would take twenty times as long to tell."""
    offset = 2 if data.startswith(b"\xff\xd8") else len(data)
    while offset + 10 <= len(data) and data[offset] == 0xFF and data[offset + 1] != _SCAN_MARKER:
        marker, length, _, height, width, channels = struct.unpack_from(">xBHBHHB", data, offset)
        offset += 2 + length
        if marker in _FRAME_MARKERS:
            return _Frame(height, width, channels, offset)
    return None


def _check_size(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise DataError(
            f"the image has {width} x {height} pixels, and the limit is {MOST_PIXELS:,}. Scale it "
            "down or cut it into tiles."
        )
