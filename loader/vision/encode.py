"""Pixels to a JPEG of which any area can be decoded alone."""

from typing import Any

import numpy as np

from feedline import arguments
from feedline.errors import ArgumentError, DataError
from feedline.transforms.base import TensorTransform
from feedline.vision.geometry import Resampler
from feedline.vision.images import as_image, channels_last, opencv

_LONGEST_SIDE = 65_500  # libjpeg's limit


class Encode(TensorTransform):
    """Encodes a uint8 RGB or grey image as a JPEG that is fast to crop.

    A crop straight after `Decode` then decodes only its own area. Any decoder reads the file.

    Args:
        quality: From 1 to 100.
        max_size: An image whose longer side exceeds it is first shrunk to this length.

    Examples:
        >>> jpeg = vision.Encode(max_size=32)(np.zeros((48, 64, 3), np.uint8))
        >>> vision.Decode()(jpeg).shape
        (24, 32, 3)

    Notes:
        The file has a restart marker after each block of 16 x 16 pixels, or 8 x 8 if grey, which
        adds about 4% to its size. Colours are stored at half the resolution.
    """

    def __init__(self, quality: int = 90, max_size: int | None = None) -> None:
        self._quality = arguments.integer("Encode: quality", quality, 1)
        if self._quality > 100:
            raise ArgumentError(f"Encode: quality must be from 1 to 100, not {quality}.")
        self._max_size = arguments.optional_integer("Encode: max_size", max_size, 1)
        self._resample = Resampler("Encode", "bilinear", True)
        # A mask or boxes beside an image that shrinks would no longer fit it.
        self._moves_data = self._max_size is not None
        opencv()

    def __call__(self, image: Any, /) -> bytes:
        cv2, image = opencv(), as_image(channels_last(image))
        if image.dtype != np.uint8 or image.shape[2:] not in ((), (1,), (3,)):
            raise TypeError(
                f"a JPEG holds uint8 RGB or grey, not {image.dtype} of the shape {image.shape}. "
                'Put it after vision.Decode() in the mode "RGB" or "L", and before ToTensor.'
            )
        sides = image.shape[:2]
        if self._max_size and max(sides) > self._max_size:
            height, width = (max(round(side * self._max_size / max(sides)), 1) for side in sides)
            image = self._resample(image, height, width)
        if image.shape[2:] == (3,):
            image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        if max(image.shape) > _LONGEST_SIDE:
            raise DataError(
                f"the image has a side of {max(image.shape):,} pixels, and a JPEG's limit is "
                f"{_LONGEST_SIDE:,}. Pass max_size."
            )
        # A restart marker after each block of pixels lets decoding begin at any block.
        options = cv2.IMWRITE_JPEG_QUALITY, self._quality, cv2.IMWRITE_JPEG_RST_INTERVAL, 1
        return bytes(cv2.imencode(".jpg", image, (*options, cv2.IMWRITE_JPEG_OPTIMIZE, 1))[1])
