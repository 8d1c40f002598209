"""Drawing one sample: images with a mask and boxes, strips of frames, or a waveform."""

import colorsys
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline.preview.media_fields import Array, Marks
from feedline.transforms import Normalize
from feedline.vision.images import pillow

CELL, MARKED_CELL = 192, 320
_FRAME, _MOST_FRAMES, _FRAME_GAP = 128, 8, 2
_WAVE_WIDTH, _WAVE_HEIGHT = 480, 96
_TAG_SIZE = 11
_GAP, _MARGIN = 6, 4
_FONT_SIZE, _LINE, _LETTER, _MOST_LINES = 13, 16, 7, 3
# The class that segmentation sets give to pixels that don't count.
_IGNORED = 255


def as_bytes(pictures: Sequence[Array], normalize: Normalize | None) -> list[Array]:
    """Images or clips as uint8 RGB. Values beyond [0, 1] are stretched by channel, all alike."""
    rgb = [np.broadcast_to(p[..., :3], (*p.shape[:-1], 3)) for p in pictures]
    if all(picture.dtype == np.uint8 for picture in rgb):
        return rgb
    rgb = [np.nan_to_num(picture, posinf=0, neginf=0) for picture in rgb]
    if normalize and {normalize.mean.size, normalize.stddev.size} <= {1, 3}:
        undone = [picture * normalize.stddev + normalize.mean for picture in rgb]
        if all(np.abs(picture - 0.5).max() < 0.501 for picture in undone):
            rgb = [picture.clip(0, 1) for picture in undone]
    low = np.min([picture.reshape(-1, 3).min(0) for picture in rgb], 0).astype(float)
    high = np.max([picture.reshape(-1, 3).max(0) for picture in rgb], 0).astype(float)
    if low.min() >= 0 and high.max() <= 1:
        low, high = np.zeros(3), np.ones(3)
    scale = 255 / np.maximum(high - low, 1e-12)
    return [np.rint((picture - low) * scale).astype(np.uint8) for picture in rgb]


def draw_images(
    views: Sequence[Array], marks: Marks, side: int, name_of: Callable[[Any], str]
) -> list[Any]:
    """The marks go on the first."""
    first, *sides = _sides([view.shape[:2] for view in views], side)
    return [_marked(views[0], marks, first, name_of), *map(_scaled, views[1:], sides)]


def _sides(sizes: Sequence[tuple[int, ...]], largest: int) -> list[int]:
    """The longer side at which to draw each view. All are on one scale, unless one would vanish."""
    longest = max(map(max, sizes))
    return [max(largest * max(size) // longest, largest // 4) for size in sizes]


def side_by_side(views: Sequence[Any], names: Sequence[str]) -> Any:
    """Several views in a row, each under the part of its name that tells it from the others."""
    if len(views) == 1:
        return views[0]
    parents = {name.rpartition(".")[0] for name in names}
    names = [name.rpartition(".")[2] for name in names] if len(parents) == 1 else names
    width = sum(view.width + _GAP for view in views) - _GAP
    height = max(view.height for view in views) + _LINE
    row, left = pillow().new("RGB", (width, height), "white"), 0
    for view, name in zip(views, names, strict=True):
        heading = pillow().new("RGB", (view.width, _LINE), "white")
        _tag(heading, (0, 0), name, "white")
        row.paste(heading, (left, height - view.height - _LINE))
        row.paste(view, (left, height - view.height))
        left += view.width + _GAP
    return row


def _marked(pixels: Array, marks: Marks, side: int, name_of: Callable[[Any], str]) -> Any:
    image = _scaled(pixels if marks.regions is None else _tinted(pixels, marks.regions), side)
    if marks.boxes is None:
        return image
    boxes, size = np.nan_to_num(marks.boxes), np.array(pixels.shape[1::-1] * 2)
    boxes = boxes * (image.size * 2) / (1 if boxes.max(initial=0) <= 1 else size)
    rows = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))  # padding has no area
    corners = boxes.clip(0, np.array(image.size * 2) - 1).tolist()
    drawing = pillow("ImageDraw").Draw(image)
    colours = {row: _colour(_number(marks, row)) for row in rows}
    for row in rows:
        drawing.rectangle(corners[row], outline=colours[row], width=2)
    if marks.labels is not None:
        for row in rows:
            _tag(image, corners[row], name_of(marks.labels[row]), colours[row])
    return image


def _number(marks: Marks, row: Any) -> Any:
    """What a box is coloured by, so that it matches its part of the mask."""
    if marks.is_by_object or marks.labels is None or marks.labels.dtype.kind not in "iu":
        return row + 1
    return marks.labels[row]


def doubts(marks: Marks, size: tuple[int, ...]) -> list[str]:
    """What the picture can't show of marks that don't fit their image."""
    found = []
    if marks.regions is not None and marks.regions.shape != size:
        found.append(f"its mask has the size {marks.regions.shape}, and its image {size}")
    if marks.boxes is not None and (marks.boxes[:, 2:] < marks.boxes[:, :2]).any():
        found.append("some boxes aren't drawn, as they aren't (left, top, right, bottom)")
    return found


def shown_frames(frames: int) -> list[int]:
    """Evenly spread, from the first to the last."""
    return [round(at) for at in np.linspace(0, frames - 1, min(frames, _MOST_FRAMES))]


def draw_strips(views: Sequence[Array], lengths: Sequence[int]) -> list[Any]:
    """Each view has the `shown_frames` of a clip of that length."""
    sides = _sides([frames.shape[1:3] for frames in views], _FRAME)
    return list(map(_strip, views, map(shown_frames, lengths), sides))


def _strip(frames: Array, numbers: Sequence[int], side: int) -> Any:
    images = [_scaled(frame, side) for frame in frames]
    across = images[0].width + _FRAME_GAP
    strip = pillow().new("RGB", (across * len(images) - _FRAME_GAP, images[0].height), "white")
    for place, (image, number) in enumerate(zip(images, numbers, strict=True)):
        _tag(image, (0, 0), str(number), "white")
        strip.paste(image, (place * across, 0))
    return strip


def draw_waveforms(sounds: Sequence[Array]) -> list[Any]:
    """All on one scale, so that their lengths and loudness can be compared."""
    sounds = [np.nan_to_num(sound, posinf=0, neginf=0) for sound in sounds]
    longest = max(max(sound.shape[1] for sound in sounds), 1)
    peak = max(float(np.abs(sound).max(initial=0)) for sound in sounds) or 1
    return [_waveform(sound / peak, longest) for sound in sounds]


def _waveform(sound: Array, longest: int) -> Any:
    channels, length = sound.shape
    width, height = max(_WAVE_WIDTH * length // longest, 1), _WAVE_HEIGHT // min(channels, 2)
    image = pillow().new("RGB", (width, height * channels), "#eef1f5")
    drawing, starts = pillow("ImageDraw").Draw(image), np.arange(width) * length // width
    for number, channel in enumerate(sound if length else ()):
        ends = np.array([each.reduceat(channel, starts) for each in (np.maximum, np.minimum)])
        heights = np.rint(height * (number + 0.5) - ends * (height / 2 - 2))
        for x, (top, bottom) in enumerate(heights.T.tolist()):
            drawing.line((x, top, x, bottom), "#1f5fa8")
    return image


def _scaled(pixels: Array, side: int) -> Any:
    zoom = side / max(pixels.shape[:2])
    shape = [max(round(length * zoom), 1) for length in pixels.shape[1::-1]]
    image = pillow().fromarray(np.ascontiguousarray(pixels))
    return image.resize(shape, pillow().NEAREST if zoom > 2 else None)


def _tinted(pixels: Array, regions: Array) -> Array:
    """Both begin at the top left, as padded arrays do. Class 0 and below stay clear."""
    tinted, regions = pixels.copy(), regions[: pixels.shape[0], : pixels.shape[1]]
    under, inside = tinted[: regions.shape[0], : regions.shape[1]], regions > 0
    # Stripes tell the ignored class, and so padding, from a grey background.
    diagonals = np.add.outer(np.arange(regions.shape[0]), np.arange(regions.shape[1]))
    stripes = diagonals // (max(pixels.shape) // 40 + 1) % 2
    inside &= (regions != _IGNORED) | (stripes == 0)
    classes, which = np.unique(regions[inside], return_inverse=True)
    colours = [(255, 255, 255) if each == _IGNORED else _colour(each) for each in classes]
    under[inside] = (under[inside] + np.array(colours, int).reshape(-1, 3)[which]) // 2
    return tinted


def _colour(number: Any) -> tuple[int, ...]:
    # Steps of the golden ratio keep neighbouring numbers' hues far apart.
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb(int(number) * 0.618 % 1, 0.7, 1))


def _tag(image: Any, corner: Sequence[float], text: str, colour: Any) -> None:
    """Above the corner if there is room, and never past the right edge."""
    drawing, height = pillow("ImageDraw").Draw(image), _TAG_SIZE + 2
    text = " ".join(text.split())
    width = drawing.textlength(text, font_size=_TAG_SIZE) + 3
    left, top = max(min(corner[0], image.width - width), 0), max(corner[1] - height, 0)
    drawing.rectangle((left, top, left + width, top + height), colour)
    drawing.text((left + 2, top), text, "black", font_size=_TAG_SIZE)


def draw_grid(pictures: Sequence[Any], captions: Sequence[str]) -> Any:
    """About as wide as it is high."""
    width = max(CELL, *(picture.width for picture in pictures))
    height = max(picture.height for picture in pictures)
    texts = [
        textwrap.wrap(caption, width // _LETTER, max_lines=_MOST_LINES, placeholder="...")
        for caption in captions
    ]
    cell_size = width, height + _MARGIN + _LINE * max(1, *map(len, texts))
    across, down = (side + _GAP for side in cell_size)
    columns = math.ceil(math.sqrt(len(pictures)) / max(round(math.sqrt(width / height)), 1))
    size = columns * across + _GAP, math.ceil(len(pictures) / columns) * down + _GAP
    grid = pillow().new("RGB", size, "white")
    for number, (picture, lines) in enumerate(zip(pictures, texts, strict=True)):
        cell = pillow().new("RGB", cell_size, "white")
        cell.paste(picture, (0, height - picture.height))
        drawing = pillow("ImageDraw").Draw(cell)
        for row, line in enumerate(lines):
            drawing.text((0, height + 3 + row * _LINE), line, "black", font_size=_FONT_SIZE)
        left, top = _GAP + number % columns * across, _GAP + number // columns * down
        grid.paste(cell, (left, top))
        # Without a frame, a white image would have no edge.
        frame = left - 1, top + height - picture.height - 1, left + picture.width, top + height
        pillow("ImageDraw").Draw(grid).rectangle(frame, outline="lightgrey")
    return grid
