"""Encoded bytes to pixels."""

import io
from typing import Any

import numpy as np

from feedline import arguments, extras
from feedline.errors import DataError
from feedline.transforms.base import TensorTransform
from feedline.vision import jpeg
from feedline.vision.images import Image, converted, opencv

# Above a 150-megapixel photograph, and below what Pillow takes for a decompression bomb.
MOST_PIXELS = 175_000_000
_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"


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
        header = _opencv_header(data)
        image = self._with_opencv(data, header) if header else None
        return self._with_pillow(data) if image is None else image

    def _apply_for(self, reader: Any, example: Any) -> Any:
        if self._min_size or not getattr(reader, "_takes_undecoded", False):
            return self.apply(example)
        return self._with_data_changed(example, self._undecoded)

    def _undecoded(self, data: Any) -> Image | jpeg.Undecoded:
        header = _opencv_header(data) if type(data) is bytes else None
        return jpeg.Undecoded(data, header, self) if header and header.is_top_down else self(data)

    def _with_opencv(self, data: bytes, header: jpeg.Header) -> Image | None:
        cv2, shorter = opencv(), min(header.height, header.width)
        flags = cv2.IMREAD_COLOR_RGB | (0 if self._turns_upright else cv2.IMREAD_IGNORE_ORIENTATION)
        for scale in (8, 4, 2):
            if self._min_size and shorter // scale >= self._min_size:
                flags |= getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{scale}")  # the scale's bit alone
                break
        return jpeg.decoded(data, flags)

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
        return np.array(converted(image, "RGB"))


def _opencv_header(data: bytes) -> jpeg.Header | None:
    """None for what Pillow does better: other formats, CMYK, and saying what is wrong."""
    if (header := jpeg.read_header(data)) is None:
        return None
    _check_size(header.height, header.width)
    is_ordinary = header.channels != 4 and header.height and header.width
    return header if is_ordinary and jpeg.is_whole(data, header) else None


def _check_size(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise DataError(
            f"the image has {width} x {height} pixels, and the limit is {MOST_PIXELS:,}. Scale it "
            "down or cut it into tiles."
        )
