"""Hiding a random box of an image."""

import math
from typing import Any

import numpy as np

from feedline import arguments
from feedline.errors import ArgumentError
from feedline.transforms import companions
from feedline.vision import images
from feedline.vision.color import Photometric
from feedline.vision.images import Image

_TRIES = 10
# The index of a box, and what to write there.
Patch = tuple[tuple[slice, ...], Image]


class RandomErasing(Photometric):
    """With probability `p`, fills a random box of the image. Masks are left as they are.

    It takes uint8, or floats after `ToTensor` and `Normalize`. Put it before `batch`: a collated
    batch looks like a clip, and gets one box.

    Args:
        p: The probability.
        scale: The least and the most of the area that the box takes.
        ratio: The least and the most of its height over its width.
        value: One number, one for each channel, or "random": normal noise for floats, as in timm,
            and any level for uint8.
        inplace: Has no effect. The input is never changed, since it may be a data set's own.

    Examples:
        >>> erased = vision.RandomErasing(p=1, value=9)(np.zeros((64, 64, 3), np.uint8))
        >>> np.unique(erased).tolist()
        [0, 9]
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: tuple[float, float] = (0.02, 0.33),
        ratio: tuple[float, float] = (0.3, 3.3),
        value: float | tuple[float, ...] | list[float] | str = 0,
        inplace: bool = False,
    ) -> None:
        self._p = images.number("RandomErasing: p", p, 0, 1)
        self._scale = images.interval("RandomErasing: scale", scale, 0, 1)
        self._ratio = images.interval("RandomErasing: ratio", ratio, 1e-6, 1e6)
        self._levels: list[float] = []  # none for noise
        if isinstance(value, str):
            arguments.choice("RandomErasing: value", value, ("random",))
        elif levels := list(value) if isinstance(value, tuple | list) else [value]:
            self._levels = [images.number("RandomErasing: value", n, -np.inf) for n in levels]
        else:
            raise ArgumentError("RandomErasing: value is empty. Give a number for each channel.")

    def _draw(self, image: Any, rng: np.random.Generator) -> Image:
        # Unlike `as_image`, this takes what `ToTensor` gives for clips and for many channels.
        is_array = len(getattr(image, "shape", ())) in (3, 4)
        pixels = np.asarray(image) if is_array else images.as_image(image)
        if patch := self._patch(pixels.shape, pixels.dtype, rng):
            pixels = pixels.copy()
            pixels[patch[0]] = patch[1]
        return pixels

    def _patch(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], rng: np.random.Generator
    ) -> Patch | None:
        axis = len(shape) - 3 if companions.has_bands(shape) else companions.row_axis(shape)
        is_planar = axis > 0 and axis == len(shape) - 2
        channels = 1 if len(shape) == 2 else shape[-3 if is_planar else -1]
        self._check(channels, dtype)
        if rng.random() >= self._p or not (box := self._box(shape[axis], shape[axis + 1], rng)):
            return None
        top, left, height, width = box
        index = (*[slice(None)] * axis, slice(top, top + height), slice(left, left + width))
        if self._levels:
            return index, np.array(self._levels, dtype).reshape((-1, 1, 1) if is_planar else -1)
        size = (channels, height, width) if is_planar else (height, width, channels)[: len(shape)]
        if dtype.kind == "f":
            return index, rng.standard_normal(size, np.float32)
        return index, rng.integers(0, 256, size, np.uint8)

    def _check(self, channels: int, dtype: np.dtype[Any]) -> None:
        """For each image, so that a mistake doesn't show only in those that are erased."""
        if dtype.kind != "f" and dtype != np.uint8:
            raise TypeError(f"it needs an image of uint8 or floats, not {dtype}. Convert it.")
        if len(self._levels) not in (0, 1, channels):
            raise ValueError(
                f"value has {len(self._levels)} numbers, and the image {channels} channels. Give "
                "one number, or one for each channel."
            )
        if dtype.kind != "f" and not all(0 <= n <= 255 and n.is_integer() for n in self._levels):
            raise ValueError(
                f"the value {self._levels} is no level of a uint8 image. Give whole numbers from 0 "
                "to 255, or put ToTensor before it."
            )

    def _box(
        self, rows: int, columns: int, rng: np.random.Generator
    ) -> tuple[int, int, int, int] | None:
        (least, most), (flattest, tallest) = self._scale, self._ratio
        for _ in range(_TRIES):
            share, shape, down, across = rng.random(4).tolist()
            area = rows * columns * (least + (most - least) * share)
            ratio = flattest * (tallest / flattest) ** shape
            height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if height < rows and width < columns:
                top, left = int(down * (rows - height + 1)), int(across * (columns - width + 1))
                return top, left, height, width
        return None
