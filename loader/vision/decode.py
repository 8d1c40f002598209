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
    """Decodes an image file's bytes to an upright HWC uint8 RGB array.

    It takes whatever Pillow reads, and tells the format by content. A truncated file is a bad
    sample, and so is one of over 175 million pixels.

    Args:
        min_size: Decodes a JPEG faster, at a half, a quarter or an eighth of its size, where its
            shorter side keeps this length.
        apply_exif_orientation: Turns the image upright. Pass False if your boxes refer to the
            stored pixels. A TIFF is always turned.
        mode: "RGB", "RGBA", "L" (grey, as HW), or "unchanged" for masks and depth maps.

    Examples:
        >>> vision.Decode()(b"P6 1 1 255 abc").tolist()
        [[[97, 98, 99]]]
        >>> vision.Decode(mode="unchanged")(b"P5 1 1 65535 dd")
        array([[25700]], dtype=uint16)

    Notes:
        "RGB", "RGBA" and "L" give a palette's colours, and drop the lower 8 of 16 bits. They
        refuse floats and wider integers, since nothing says which value is white.

        "unchanged" keeps the file's channels and dtype: uint8, uint16, int32 or floats. One
        channel is HW. A palette gives its indices, a 1-bit image 0 and 1, and grey of 2 or 4 bits
        is scaled to 8. It refuses colours of over 8 bits in separate planes or as CMYK.

        Damaged metadata is passed over, and an image whose EXIF can't be read is not turned. EPS
        and IPTC are refused, since they can start Ghostscript. A JPEG has no checksum, so damage
        among its pixels may go unnoticed.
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
