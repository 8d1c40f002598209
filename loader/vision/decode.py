"""Encoded bytes to pixels. Ordinary JPEGs go through OpenCV, and other files through Pillow."""

from typing import Any

import numpy as np

from feedline import arguments
from feedline.errors import ArgumentError, DataError
from feedline.transforms.base import TensorTransform, encoded_bytes
from feedline.vision.image_file import ImageFile, check_size
from feedline.vision.images import EXTENSIONS, Image, decoded, opencv, pillow
from feedline.vision.jpeg import Header, opencv_header

_MODES = "RGB", "L", "RGBA", "unchanged"


class Decode(TensorTransform):
    """Decodes any image that Pillow reads, by content, to HWC uint8 RGB.

    `mode` may also be "L" (HW), "RGBA", or "unchanged", which keeps the file's channels, 16 bits,
    floats and a palette's indices. An image of floats needs it. With `min_size`, a JPEG is decoded
    at a half, a quarter or an eighth of its size where its shorter side still has that length.
    `apply_exif_orientation` turns the image upright.
    """

    _extensions = " ".join(EXTENSIONS)

    def __init__(
        self, min_size: int | None = None, apply_exif_orientation: bool = True, mode: str = "RGB"
    ) -> None:
        if isinstance(min_size, str):
            raise ArgumentError(f"Decode: min_size comes first. Write Decode(mode={min_size!r}).")
        self._mode = arguments.choice("Decode: mode", mode, _MODES)
        self._min_size = arguments.optional_integer("Decode: min_size", min_size, 1)
        self._turns_upright = bool(apply_exif_orientation)
        opencv()

    def __call__(self, data: Any, /) -> Image:
        data = encoded_bytes(data, "an image")
        if not data:
            raise DataError("the image file is empty. Replace or remove it.")
        header = opencv_header(data) if self._mode == "RGB" else None
        image = self._with_opencv(data, header) if header else None
        return self._with_pillow(data) if image is None else image

    def _with_opencv(self, data: bytes, header: Header) -> Image | None:
        cv2, shorter = opencv(), min(header.height, header.width)
        flags = cv2.IMREAD_COLOR_RGB | (0 if self._turns_upright else cv2.IMREAD_IGNORE_ORIENTATION)
        for scale in (8, 4, 2):
            if self._min_size and shorter // scale >= self._min_size:
                flags |= getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{scale}")  # the scale's bit alone
                break
        return decoded(data, flags)

    def _with_pillow(self, data: bytes) -> Image:
        unidentified = pillow().UnidentifiedImageError
        try:
            file = ImageFile(data, self._before_load)
        except (DataError, MemoryError):
            raise
        except unidentified:
            raise DataError(
                f"the file begins with {data[:12]!r} and is no whole image in a format that Pillow "
                "reads without another program. Replace or remove it."
            ) from None
        except Exception as error:  # Pillow's readers raise many kinds
            raise DataError(f"the image can't be decoded: {error}. Replace or remove it.") from None
        if self._mode == "unchanged":
            return file.unchanged(self._turns_upright)
        return np.array(file.converted(self._mode, self._turns_upright))

    def _before_load(self, image: Any) -> None:
        check_size(image.height, image.width)
        # Each mode gives the size that OpenCV gives for RGB, and CMYK never goes that way.
        if self._min_size and self._mode != "RGB" and image.mode != "CMYK":
            image.draft(None, (self._min_size, self._min_size))
