"""Resizing that follows Pillow's filters closely, at OpenCV's speed."""

from typing import Any

import numpy as np

from feedline import arguments
from feedline.vision.images import Image, opencv, shaped_like

_FILTERS = {
    "nearest": "INTER_NEAREST_EXACT",
    "nearest-exact": "INTER_NEAREST_EXACT",
    "bilinear": "INTER_LINEAR",
    "bicubic": "INTER_CUBIC",
}
_STRONG_SHRINK = 3
_LONGEST_WARP = 8192


class Resampler:
    def __init__(self, owner: str, interpolation: Any, antialias: bool | None) -> None:
        name = getattr(interpolation, "value", interpolation)  # torchvision's enum
        self._filter = _FILTERS[arguments.choice(f"{owner}: interpolation", name, list(_FILTERS))]
        self._antialias = antialias is not False and "nearest" not in name
        self.blends = "nearest" not in name

    def __call__(self, image: Image, height: int, width: int, out: Image | None = None) -> Image:
        cv2, source = opencv(), image
        if image.dtype == np.int32 and "NEAREST" not in self._filter:
            if image.shape[:2] == (height, width):
                return image.copy()
            raise TypeError(
                'it can\'t interpolate int32. Pass interpolation="nearest", or convert to floats.'
            )
        if self._antialias:
            source = _smoothed(source, height, width, is_cubic="CUBIC" in self._filter)
        if self._filter == "INTER_LINEAR" and max(*source.shape, height, width) <= _LONGEST_WARP:
            # The same interpolation, in two thirds of the time that `resize` takes.
            down, across = source.shape[0] / height, source.shape[1] / width
            matrix = np.array([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2]])
            flags, border = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
            resized = cv2.warpAffine(source, matrix, (width, height), out, flags, border)
        else:
            method = getattr(cv2, self._filter)
            resized = cv2.resize(source, (width, height), out, interpolation=method)
        return shaped_like(resized, image)


def _smoothed(image: Image, height: int, width: int, is_cubic: bool) -> Image:
    """The image, blurred to remove the detail that would alias at the new size."""
    cv2, (rows, columns) = opencv(), image.shape[:2]
    # Halving averages neighbours, several times faster than the area filter.
    while rows > height * _STRONG_SHRINK or columns > width * _STRONG_SHRINK:
        rows = (rows + 1) // 2 if rows > height * _STRONG_SHRINK else rows
        columns = (columns + 1) // 2 if columns > width * _STRONG_SHRINK else columns
        image = cv2.resize(image, (columns, rows))
    taps = _taps(columns / width, is_cubic), _taps(rows / height, is_cubic)
    if taps == (1, 1):
        return image
    # With no sigma the kernel is binomial, for which OpenCV has a path three times as fast.
    smoothed: Image = cv2.GaussianBlur(image, taps, 0, borderType=cv2.BORDER_REPLICATE)
    return smoothed


def _taps(ratio: float, is_cubic: bool) -> int:
    """The length of the binomial kernel that comes nearest to Pillow's filter on photographs."""
    # Pillow's triangle has the variance ratio² / 6, of which interpolation supplies a sixth.
    variance = (ratio**2 - 1) / (12 if is_cubic else 6)
    return 1 if variance < 0.18 else 3 if variance < 0.72 else 5
