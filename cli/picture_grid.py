"""Drawing samples' images side by side, with captions."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import extras, vision

Pixels = NDArray[Any]

_CELL, _CAPTION, _GAP = 192, 20, 6
_SMALLEST_SIDE = 5
_SIGNATURES = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8", re.DOTALL)


def as_picture(value: Any) -> Pixels | None:
    """The value as (height, width, channels), if it looks like an image."""
    if isinstance(value, bytes) and _SIGNATURES.match(value):
        return vision.Decode(min_size=_CELL)(value)
    if not hasattr(value, "shape") and not hasattr(value, "__array_interface__"):
        return None
    array = np.asarray(value.float() if hasattr(value, "bfloat16") else value)
    if array.ndim == 2 and array.dtype == np.uint8:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[0] in (1, 3):
        array = array.transpose(1, 2, 0)
    is_image = array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.dtype.kind in "uif"
    return array if is_image and min(array.shape[:2]) >= _SMALLEST_SIDE else None


def draw_grid(pictures: Sequence[Pixels], captions: Sequence[str]) -> Any:
    pillow, drawing = (extras.require(f"PIL.{name}", "vision") for name in ("Image", "ImageDraw"))
    columns = math.ceil(math.sqrt(len(pictures)))
    across, down = _CELL + _GAP, _CELL + _CAPTION + _GAP
    size = columns * across + _GAP, math.ceil(len(pictures) / columns) * down + _GAP
    grid = pillow.new("RGB", size, "white")
    for number, (pixels, caption) in enumerate(zip(_as_bytes(pictures), captions, strict=True)):
        zoom = _CELL / max(pixels.shape[:2])
        shape = [max(round(side * zoom), 1) for side in pixels.shape[1::-1]]
        image = pillow.fromarray(pixels).resize(shape, pillow.NEAREST if zoom > 2 else None)
        cell = pillow.new("RGB", (_CELL, _CELL + _CAPTION), "white")
        cell.paste(image, (0, _CELL - image.height))
        drawing.Draw(cell).text((0, _CELL + 3), " ".join(caption.split()), "black", font_size=13)
        grid.paste(cell, (_GAP + number % columns * across, _GAP + number // columns * down))
    return grid


def _as_bytes(pictures: Sequence[Pixels]) -> list[Pixels]:
    """Normalized images are stretched by channel, all alike, which about undoes it."""
    rgb = [np.broadcast_to(np.nan_to_num(p[..., :3]), (*p.shape[:2], 3)) for p in pictures]
    if all(picture.dtype == np.uint8 for picture in rgb):
        return [picture.copy() for picture in rgb]
    low = np.min([picture.min((0, 1)) for picture in rgb], 0).astype(float)
    high = np.max([picture.max((0, 1)) for picture in rgb], 0).astype(float)
    if low.min() >= 0 and high.max() <= 1:
        low, high = np.zeros(3), np.ones(3)
    scale = 255 / np.maximum(high - low, 1e-12)
    return [np.rint((picture - low) * scale).astype(np.uint8) for picture in rgb]
