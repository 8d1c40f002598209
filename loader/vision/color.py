"""Random changes of brightness, contrast, saturation and hue."""

from typing import Any

import numpy as np

from feedline.errors import AmbiguityError
from feedline.transforms.base import Fields, RandomTransform
from feedline.vision import images
from feedline.vision.images import Image, as_image, opencv
from feedline.vision.together import image_and_masks

Amount = float | tuple[float, float]
_GREY_WEIGHTS = np.array([0.299, 0.587, 0.114])
# Bicubic resizing takes floats somewhat beyond 0 and 1.
_OVERSHOOT = 0.5


class ColorJitter(RandomTransform):
    """Each argument is how far a factor may stray from 1 (hue: a shift from 0), or (least, most).

    The four changes are made in a random order.
    """

    _augments = True

    def __init__(
        self, brightness: Amount = 0, contrast: Amount = 0, saturation: Amount = 0, hue: Amount = 0
    ) -> None:
        changes = [
            (_brightness, _range("brightness", brightness, 1, 0, np.inf), 1),
            (_contrast, _range("contrast", contrast, 1, 0, np.inf), 1),
            (_saturation, _range("saturation", saturation, 1, 0, np.inf), 1),
            (_hue, _range("hue", hue, 0, -0.5, 0.5), 0),
        ]
        self._changes = [(change, span) for change, span, none in changes if span != (none, none)]

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        if masks := image_and_masks(self, fields, blends=False)[1]:
            raise AmbiguityError(
                f"ColorJitter would change the classes in the field {masks[0]!r}, which looks like "
                "a mask. Give it a map of its own, whose input_col names only images."
            )
        return super()._apply_together(fields, rng)

    @images.keeping_layout
    def _draw(self, image: Any, rng: np.random.Generator) -> Image:
        result = original = as_image(image)
        is_float = result.dtype == np.float32
        if not (is_float or result.dtype == np.uint8) or result.shape[2:] not in ((), (1,), (3,)):
            raise TypeError(
                f"it needs a uint8 or float32 image in grey or RGB, not {result.dtype} in the "
                f'shape {result.shape}. Decode it as "RGB" or "L".'
            )
        if is_float:
            if result.min() < -_OVERSHOOT or result.max() > 1 + _OVERSHOOT:
                raise ValueError(
                    f"it needs floats from 0 to 1, not from {result.min():g} to {result.max():g}. "
                    "Scale them, or apply it before they are normalized."
                )
            result = result.clip(0, 1)
        for number in rng.permutation(len(self._changes)):
            change, span = self._changes[number]
            result = change(result, rng.uniform(*span))
            result = result.clip(0, 1) if is_float else result
        return images.shaped_like(result, original)


def _range(name: str, amount: Amount, none: float, low: float, high: float) -> tuple[float, float]:
    name = f"ColorJitter: {name}"
    if isinstance(amount, tuple | list):
        return images.interval(name, amount, low, high)
    reach = images.number(name, amount, 0, high)
    return max(none - reach, low), none + reach


def _is_rgb(image: Image) -> bool:
    return image.shape[2:] == (3,)


def _blended(image: Image, factor: float, level: float) -> Image:
    if image.dtype != np.uint8:
        return image * np.float32(factor) + np.float32(level * (1 - factor))
    table = np.clip(np.rint(np.arange(256) * factor + level * (1 - factor)), 0, 255)
    blended: Image = opencv().LUT(image, table.astype(np.uint8))
    return blended


def _brightness(image: Image, factor: float) -> Image:
    return _blended(image, factor, 0)


def _contrast(image: Image, factor: float) -> Image:
    means = opencv().mean(image)
    return _blended(image, factor, means[:3] @ _GREY_WEIGHTS if _is_rgb(image) else means[0])


def _saturation(image: Image, factor: float) -> Image:
    mixing = factor * np.eye(3) + (1 - factor) * _GREY_WEIGHTS
    return opencv().transform(image, mixing) if _is_rgb(image) else image


def _hue(image: Image, shift: float) -> Image:
    if not _is_rgb(image):
        return image
    cv2 = opencv()
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    if image.dtype == np.uint8:
        hsv[..., 0] += np.uint8(round(shift * 256) % 256)
    else:
        hsv[..., 0] = (hsv[..., 0] + shift * 360) % 360
    shifted: Image = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)
    return shifted
