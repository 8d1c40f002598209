"""Resizing, cropping and flipping, with torchvision's arguments. A clip's frames share one draw."""

import copy
import math
from functools import partial
from typing import Any

import numpy as np

from feedline import arguments
from feedline.errors import ArgumentError
from feedline.transforms.base import Fields, RandomTransform, TensorTransform, with_one_draw
from feedline.transforms.companions import MOST_CHANNELS
from feedline.vision import images, together
from feedline.vision.images import Image, Size, as_image_or_clip, each_frame, frame_size, window

_STRONG_SHRINK = 3
_LONGEST_WARP = 8192
_CROP_TRIES = 10


class Resampler:
    """Resizing that follows Pillow's filters closely, at OpenCV's speed."""

    def __init__(self, owner: str, interpolation: Any, antialias: bool | None) -> None:
        self._filter = images.filter_name(owner, interpolation, nearest="INTER_NEAREST_EXACT")
        self.blends = "NEAREST" not in self._filter
        self._antialias = antialias is not False and self.blends

    def __call__(self, image: Image, height: int, width: int, out: Image | None = None) -> Image:
        cv2, source = images.opencv(), image
        if image.shape[2:] > (MOST_CHANNELS,):
            return images.placed(images.in_channel_groups(self, image, height, width), out)
        if self.blends and image.dtype == np.int32:
            if image.shape[:2] == (height, width):
                return images.placed(image.copy(), out)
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
        return images.shaped_like(resized, image)


def _smoothed(image: Image, height: int, width: int, is_cubic: bool) -> Image:
    """The image, blurred to remove the detail that would alias at the new size."""
    cv2, (rows, columns) = images.opencv(), image.shape[:2]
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


_NEAREST = Resampler("mask", "nearest", False)


class _Geometric(TensorTransform):
    """Moves pixels. Masks move with their image, and keep their classes."""

    _moves_data = True
    # Whether fields of different sizes would show different parts of the scene afterwards.
    _needs_one_size = True
    _resample: Resampler
    _border: tuple[str, Any] = "constant", 0

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        blends = hasattr(self, "_resample") and self._resample.blends
        image, masks = together.image_and_masks(self, fields, blends)
        if self._needs_one_size:
            together.check_one_size(self, fields, image)
        exact, (mode, fill) = copy.copy(self), self._border
        exact._resample, exact._border = _NEAREST, (mode, 0)
        is_random = isinstance(self, RandomTransform)
        pairs = with_one_draw(fields, rng) if is_random else ((v, None) for v in fields.values())
        mask_fill = fill if isinstance(fill, int) or not np.ndim(fill) else 0
        return [
            together.moved_mask(partial(exact._moved, same), value, image, mask_fill)
            if name in masks
            else self._moved(same, value)
            for name, (value, same) in zip(fields, pairs, strict=True)
        ]

    def _moved(self, rng: Any, image: Any) -> Any:
        return self._draw(image, rng) if isinstance(self, RandomTransform) else self(image)


class Resize(_Geometric):
    """Resizes to `(height, width)`, or with one number so that the shorter side has that length.

    Args:
        size: One number, or (height, width).
        interpolation: "bilinear", "bicubic" or "nearest". A mask on its own needs "nearest".
        max_size: With one number as the size, the most that the longer side may have.
        antialias: Smooths before shrinking. On photographs the result is then within 2 grey
            levels of Pillow's bilinear filter, on average.

    Examples:
        >>> vision.Resize(20)(np.zeros((40, 60, 3), np.uint8)).shape
        (20, 30, 3)
    """

    _needs_one_size = False

    def __init__(
        self,
        size: Size,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        self._size = images.height_and_width("Resize: size", size)
        self._keeps_aspect = np.size(size) == 1
        self._max_size = arguments.optional_integer("Resize: max_size", max_size, self._size[0] + 1)
        if max_size and not self._keeps_aspect:
            raise ArgumentError("Resize: max_size goes with one number as the size, not with two.")
        self._resample = Resampler("Resize", interpolation, antialias)

    @images.keeping_layout
    def __call__(self, image: Any, /) -> Image:
        image, (height, width) = as_image_or_clip(image), self._size
        if self._keeps_aspect:
            rows, columns = frame_size(image)
            shorter, longer = sorted((rows, columns))
            short, long = height, int(height * longer / shorter)
            if self._max_size and long > self._max_size:
                short, long = max(int(self._max_size * short / long), 1), self._max_size
            height, width = (long, short) if rows >= columns else (short, long)
        return each_frame(self._resample, image, height, width)


class CenterCrop(_Geometric):
    """Cuts out the middle of the image. A smaller image is padded with black.

    Examples:
        >>> vision.CenterCrop((20, 30))(np.zeros((40, 60, 3), np.uint8)).shape
        (20, 30, 3)
    """

    def __init__(self, size: Size) -> None:
        self._size = images.height_and_width("CenterCrop: size", size)

    @images.keeping_layout
    def __call__(self, image: Any, /) -> Image:
        image = as_image_or_clip(image)
        if shortfall := _shortfall(image, self._size):
            rows, columns = shortfall
            image = _padded(image, (columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2))
        return window(image, *self._box(*frame_size(image))).copy()

    def _box(self, rows: int, columns: int) -> tuple[int, int, int, int]:
        height, width = self._size
        return round((rows - height) / 2), round((columns - width) / 2), height, width


class RandomCrop(_Geometric, RandomTransform):
    """Cuts out `size` at a random place.

    Args:
        size: One number, or (height, width).
        padding: Pixels to add first: one number, (left and right, top and bottom), or (left, top,
            right, bottom).
        pad_if_needed: Pads an image that is too small, which is otherwise a bad sample.
        fill: The level or colour of "constant" padding.
        padding_mode: "constant", "edge", "reflect" or "symmetric".

    Examples:
        >>> vision.RandomCrop(32, padding=4)(np.zeros((32, 32, 3), np.uint8)).shape
        (32, 32, 3)
    """

    def __init__(
        self,
        size: Size,
        padding: int | tuple[int, ...] | list[int] | None = None,
        pad_if_needed: bool = False,
        fill: float | tuple[float, ...] = 0,
        padding_mode: str = "constant",
    ) -> None:
        self._size = images.height_and_width("RandomCrop: size", size)
        sides = list(padding) if isinstance(padding, tuple | list) else [padding or 0]
        if len(sides) not in (1, 2, 4):
            raise ArgumentError(f"RandomCrop: padding has 1, 2 or 4 numbers, not {len(sides)}.")
        self._padding = [arguments.integer("RandomCrop: padding", n) for n in (sides * 4)[:4]]
        self._pad_if_needed = pad_if_needed
        modes = "constant", "edge", "reflect", "symmetric"
        self._border = arguments.choice("RandomCrop: padding_mode", padding_mode, modes), fill

    @images.keeping_layout
    def _draw(self, image: Any, rng: np.random.Generator) -> Image:
        # A view would keep the whole image alive until its batch is made.
        return self._window(image, rng).copy()

    def _window(self, image: Any, rng: np.random.Generator) -> Image:
        image = _padded(as_image_or_clip(image), self._padding, *self._border)
        if shortfall := _shortfall(image, self._size):
            if not self._pad_if_needed:
                raise ValueError(
                    f"the crop {self._size} is larger than the image, {frame_size(image)}. Put "
                    "Resize before it, or pass pad_if_needed=True."
                )
            rows, columns = shortfall
            image = _padded(image, (columns, rows, columns, rows), *self._border)
        return window(image, *self._box(*frame_size(image), rng))

    def _box(self, rows: int, columns: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        height, width = self._size
        # One call with a pair would draw the same, in three times as long.
        top, left = rng.integers(rows - height + 1), rng.integers(columns - width + 1)
        return int(top), int(left), height, width


class RandomResizedCrop(_Geometric, RandomTransform):
    """Cuts out a random box, and resizes it to `size`.

    The box's share of the area is drawn from `scale`, and its width over its height from `ratio`.
    The other arguments are as in `Resize`.

    Examples:
        >>> vision.RandomResizedCrop(24, scale=(0.4, 1))(np.zeros((40, 60, 3), np.uint8)).shape
        (24, 24, 3)
    """

    def __init__(
        self,
        size: Size,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self._size = images.height_and_width("RandomResizedCrop: size", size)
        self._scale = images.interval("RandomResizedCrop: scale", scale, 0)
        self._ratio = images.interval("RandomResizedCrop: ratio", ratio, 1e-6, 1e6)
        self._resample = Resampler("RandomResizedCrop", interpolation, antialias)

    @images.keeping_layout
    def _draw(self, image: Any, rng: np.random.Generator) -> Image:
        image = as_image_or_clip(image)
        return each_frame(self._resized, window(image, *self._box(*frame_size(image), rng)))

    def _resized(self, crop: Image, out: Image | None = None) -> Image:
        return self._resample(crop, *self._size, out)

    def _box(self, rows: int, columns: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        (least, most), (narrowest, widest) = self._scale, self._ratio
        for _ in range(_CROP_TRIES):
            share, shape, down, across = rng.random(4).tolist()
            area = rows * columns * (least + (most - least) * share)
            ratio = narrowest * (widest / narrowest) ** shape
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= rows and 0 < width <= columns:
                top, left = int(down * (rows - height + 1)), int(across * (columns - width + 1))
                return top, left, height, width
        height = min(rows, max(round(columns / narrowest), 1))
        width = min(columns, max(round(rows * widest), 1))
        return (rows - height) // 2, (columns - width) // 2, height, width


class _Flip(_Geometric, RandomTransform):
    _needs_one_size = False

    def __init__(self, p: float = 0.5) -> None:
        self._p = images.number(f"{type(self).__name__}: p", p, 0, 1)

    def _flips(self, rng: np.random.Generator) -> bool:
        return rng.random() < self._p


class RandomHorizontalFlip(_Flip):
    """Mirrors the image with probability `p`.

    Examples:
        >>> vision.RandomHorizontalFlip(p=1)(np.uint8([[1, 2], [3, 4]])).tolist()
        [[2, 1], [4, 3]]
    """

    @images.keeping_layout
    def _draw(self, image: Any, rng: np.random.Generator) -> Image:
        pixels = as_image_or_clip(image)
        if not self._flips(rng):
            return pixels
        rows = pixels.reshape(-1, *pixels.shape[2:]) if pixels.ndim == 4 else pixels
        return images.in_channel_groups(flipped, rows).reshape(pixels.shape)


class RandomVerticalFlip(_Flip):
    """Turns the image upside down with probability `p`.

    Examples:
        >>> vision.RandomVerticalFlip(p=1)(np.uint8([[1, 2], [3, 4]])).tolist()
        [[3, 4], [1, 2]]
    """

    @images.keeping_layout
    def _draw(self, image: Any, rng: np.random.Generator) -> Image:
        pixels = as_image_or_clip(image)
        if not self._flips(rng):
            return pixels
        return (pixels[:, ::-1] if pixels.ndim == 4 else pixels[::-1]).copy()


def flipped(image: Image, out: Image | None = None) -> Image:
    result: Image = images.opencv().flip(image, 1, out)
    return result


def _shortfall(image: Image, size: tuple[int, int]) -> tuple[int, int] | None:
    """The rows and columns that the image lacks for this size, or None if it lacks neither."""
    (rows, columns), (height, width) = frame_size(image), size
    if rows >= height and columns >= width:
        return None
    return max(height - rows, 0), max(width - columns, 0)


def _padded(image: Image, sides: Any, mode: Any = "constant", fill: Any = 0) -> Image:
    left, top, right, bottom = sides
    if not any(sides):
        return image
    if image.ndim == 4:
        return each_frame(_padded, image, sides, mode, fill)
    if mode != "constant":
        return np.pad(image, [(top, bottom), (left, right), (0, 0)][: image.ndim], mode)
    rows, columns, *channels = image.shape
    padded = np.full((top + rows + bottom, left + columns + right, *channels), fill, image.dtype)
    padded[top : top + rows, left : left + columns] = image
    return padded
