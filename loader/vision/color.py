"""Random changes of colour and sharpness. A clip's frames share one draw."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import AmbiguityError, ArgumentError
from feedline.transforms.base import Fields, RandomTransform
from feedline.vision import images
from feedline.vision.images import Image, Size, as_image_or_clip, each_frame, opencv
from feedline.vision.together import image_and_masks

Amount = float | tuple[float, float]
_GREY_WEIGHTS = np.array(images.GREY_WEIGHTS)
# Bicubic resizing takes floats somewhat beyond 0 and 1.
_OVERSHOOT = 0.5
_LEVELS = np.arange(256.0)
_IDENTITY = np.eye(3)
_VISIBLE_SIGMAS = 3


class Photometric(RandomTransform):
    """Changes the pixels' values, and leaves them in their places."""

    _augments = True

    def _check_fields(self, fields: Fields) -> None:
        if masks := image_and_masks(self, fields, blends=False)[1]:
            raise AmbiguityError(
                f"{type(self).__name__} would change the classes in the field {masks[0]!r}, which "
                "looks like a mask. Give it a map of its own, whose input_col names only images."
            )

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        self._check_fields(fields)
        return super()._apply_together(fields, rng)


class ColorJitter(Photometric):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Each argument is how far its factor may stray from 1, or (least, most). `hue` is a shift from
    0 instead, of at most 0.5.

    Examples:
        >>> vision.ColorJitter(brightness=(2, 2))(np.uint8([[10, 200]])).tolist()
        [[20, 255]]
    """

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

    @images.keeping_layout
    def _draw(self, image: Any, rng: np.random.Generator) -> Image:
        pixels = _as_levels(image)
        if pixels.dtype == np.float32:
            pixels = pixels.clip(0, 1)
        changes = self._changes.copy()
        rng.shuffle(changes)
        for (change, (least, most)), share in zip(
            changes, rng.random(len(changes)).tolist(), strict=True
        ):
            pixels = each_frame(_changed, pixels, change, least + (most - least) * share)
        return pixels


class GaussianBlur(Photometric):
    """Blurs with a deviation drawn from `sigma`. `kernel_size` is odd, or (width, height).

    The result is within 1 grey level of torchvision's.

    Examples:
        >>> vision.GaussianBlur(3, sigma=1)(np.uint8([[0, 0, 90, 0, 0]])).tolist()
        [[0, 25, 41, 25, 0]]
    """

    def __init__(self, kernel_size: Size, sigma: Amount = (0.1, 2.0)) -> None:
        self._kernel = images.height_and_width("GaussianBlur: kernel_size", kernel_size)
        if not all(side % 2 for side in self._kernel):
            raise ArgumentError(f"GaussianBlur: kernel_size must be odd, not {kernel_size!r}.")
        sigmas = list(sigma) if isinstance(sigma, tuple | list) else [sigma]
        span = sigmas * 2 if len(sigmas) == 1 else sigmas
        self._sigma = images.interval("GaussianBlur: sigma", span, 1e-6, 1e6)

    @images.keeping_layout
    def _draw(self, image: Any, rng: np.random.Generator) -> Image:
        pixels, sigma = as_image_or_clip(image), rng.uniform(*self._sigma)
        if pixels.dtype not in (np.uint8, np.uint16, np.int16, np.float32, np.float64):
            raise TypeError(f"it can't blur {pixels.dtype}. Convert the image to float32.")
        return each_frame(partial(images.in_channel_groups, self._blurred), pixels, sigma)

    def _blurred(self, image: Image, sigma: float) -> Image:
        # The taps further out weigh too little to show in 8 bits, and cost as much as the others.
        reach = int(_VISIBLE_SIGMAS * sigma + 0.5) if image.dtype == np.uint8 else max(self._kernel)
        cv2, depth = opencv(), opencv().CV_64F if image.dtype == np.float64 else opencv().CV_32F
        taps = [cv2.getGaussianKernel(min(n, 2 * reach + 1), sigma, depth) for n in self._kernel]
        # OpenCV's own GaussianBlur works in fixed point, which takes twice as long.
        blurred: Image = cv2.sepFilter2D(image, -1, *taps)
        return blurred


class RandomGrayscale(Photometric):
    """With probability `p`, gives all three channels the image's grey.

    The result is within 1 grey level of torchvision's.

    Examples:
        >>> vision.RandomGrayscale(p=1)(np.uint8([[[255, 0, 0]]])).tolist()
        [[[76, 76, 76]]]
    """

    def __init__(self, p: float = 0.1) -> None:
        self._p = images.number("RandomGrayscale: p", p, 0, 1)

    @images.keeping_layout
    def _draw(self, image: Any, rng: np.random.Generator) -> Image:
        pixels = _as_grey_or_rgb(image)
        return each_frame(grey, pixels) if rng.random() < self._p else pixels


class RandomSolarize(Photometric):
    """With probability `p`, inverts the values from `threshold` up.

    Floats run from 0 to 1, so their threshold is at most 1.

    Examples:
        >>> vision.RandomSolarize(128, p=1)(np.uint8([[100, 200]])).tolist()
        [[100, 55]]
    """

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self._threshold = images.number("RandomSolarize: threshold", threshold, 0, 255)
        self._p = images.number("RandomSolarize: p", p, 0, 1)

    @images.keeping_layout
    def _draw(self, image: Any, rng: np.random.Generator) -> Image:
        pixels = _as_levels(image)
        if pixels.dtype == np.float32 and self._threshold > 1:
            raise ValueError(
                f"the threshold {self._threshold:g} is beyond floats from 0 to 1. Divide it by "
                "255, or apply this before ToTensor."
            )
        return each_frame(solarized, pixels, self._threshold) if rng.random() < self._p else pixels


def solarized(image: Image, threshold: float) -> Image:
    if image.dtype != np.uint8:
        return np.where(image >= threshold, 1 - image, image)
    cv2 = opencv()
    inverting = cv2.threshold(image, math.ceil(threshold) - 1, 255, cv2.THRESH_BINARY)[1]
    return images.shaped_like(cv2.bitwise_xor(image, inverting, inverting), image)


def _as_grey_or_rgb(image: Any) -> Image:
    pixels = as_image_or_clip(image)
    is_grey_or_rgb = pixels.ndim == 2 or pixels.shape[-1] in (1, 3)
    if not is_grey_or_rgb or not (pixels.dtype == np.uint8 or pixels.dtype == np.float32):
        raise TypeError(
            f"it needs a uint8 or float32 image in grey or RGB, not {pixels.dtype} in the "
            f'shape {pixels.shape}. Decode it as "RGB" or "L".'
        )
    return pixels


def _as_levels(image: Any) -> Image:
    """A grey or RGB image or clip whose values run from black to white."""
    pixels = _as_grey_or_rgb(image)
    if pixels.dtype == np.float32 and (pixels.min() < -_OVERSHOOT or pixels.max() > 1 + _OVERSHOOT):
        raise ValueError(
            f"it needs floats from 0 to 1, not from {pixels.min():g} to {pixels.max():g}. "
            "Scale them, or apply it before they are normalized."
        )
    return pixels


def _changed(image: Image, change: Callable[[Image, float], Image], amount: float) -> Image:
    result = images.shaped_like(change(image, amount), image)
    return result if result.dtype == np.uint8 else result.clip(0, 1)


def grey(image: Image) -> Image:
    if not _is_rgb(image):
        return image
    cv2 = opencv()
    result: Image = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return result


def mean_grey(image: Image) -> Any:
    means = opencv().mean(image)
    return means[:3] @ _GREY_WEIGHTS if _is_rgb(image) else means[0]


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
    table = np.rint(_LEVELS * factor + level * (1 - factor))
    table = np.minimum(np.maximum(table, 0.0), 255.0)  # `clip` takes as long as a small image
    blended: Image = opencv().LUT(image, table.astype(np.uint8))
    return blended


def _brightness(image: Image, factor: float) -> Image:
    return _blended(image, factor, 0)


def _contrast(image: Image, factor: float) -> Image:
    return _blended(image, factor, mean_grey(image))


def _saturation(image: Image, factor: float) -> Image:
    mixing = factor * _IDENTITY + (1 - factor) * _GREY_WEIGHTS
    return opencv().transform(image, mixing) if _is_rgb(image) else image


def _hue(image: Image, shift: float) -> Image:
    if not _is_rgb(image):
        return image
    cv2 = opencv()
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    if image.dtype == np.uint8:
        # Adding to whole rows is several times as fast as adding to every third byte.
        row = bytes((round(shift * 256) % 256, 0, 0)) * hsv.shape[1]
        hsv += np.frombuffer(row, np.uint8).reshape(-1, 3)
    else:
        hsv[..., 0] = (hsv[..., 0] + shift * 360) % 360
    shifted: Image = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)
    return shifted
