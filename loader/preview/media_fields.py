"""Telling by their shapes and names which of a sample's fields are media, or marks on an image."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline import vision
from feedline.columns.kinds import Ragged
from feedline.columns.values import is_tensor, to_array

Sample = dict[str, Any]
Array = NDArray[Any]

_SMALLEST_SIDE = 5
_MOST_CHANNELS = 8
# Shorter vectors of floats are more likely to be embeddings.
SHORTEST_SOUND, SHORTEST_NAMED_SOUND = 4097, 64
MASK_WORDS = "mask|seg|label|target|annot"
_PLANE_WORDS = "image|depth|spectro|mel(?![a-z])"
_SIGNATURES = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8", re.DOTALL)


def fields_of(element: Any, prefix: str = "") -> Sample:
    """The leaves of nested tuples and dicts, under paths such as "1.boxes"."""
    if isinstance(element, tuple):
        element = dict(zip(getattr(element, "_fields", range(len(element))), element, strict=True))
    if not isinstance(element, Mapping):
        return {prefix.rstrip(".") or "value": element}
    parts = (fields_of(value, f"{prefix}{name}.") for name, value in element.items())
    return {name: value for part in parts for name, value in part.items()}


def with_listed_views(sample: Sample) -> Sample:
    """With a field for each item of a list of images that differ in size, and so are no clip."""
    fields: Sample = {}
    for name, value in sample.items():
        shapes = {getattr(item, "shape", ()) for item in value} if isinstance(value, list) else ()
        are_views = len(shapes) > 1 and all(len(shape) > 2 for shape in shapes)
        fields |= fields_of(tuple(value), f"{name}.") if are_views else {name: value}
    return fields


def rows_of(batch: Any, rows: int, is_by_user: bool) -> list[Sample] | None:
    """None unless every field has one entry a row, or is one number for them all."""
    if isinstance(batch, list) and len(batch) != rows:
        batch = tuple(batch)
    if is_by_user and type(batch) is tuple:  # as from `tuple(zip(*samples))`
        batch = tuple(list(part) if _is_column(part, rows) else part for part in batch)
    columns = {name: _column(value, rows) for name, value in fields_of(batch).items()}
    if not columns or any(column is None for column in columns.values()):
        return None
    if isinstance(batch, list):
        return list(map(fields_of, batch))
    return [fields_of({name: c[row] for name, c in columns.items()}) for row in range(rows)]


def _is_column(part: Any, rows: int) -> bool:
    if type(part) is not tuple or len(part) != rows:
        return False
    return len({(type(item), getattr(item, "ndim", 0)) for item in part}) == 1


def _column(value: Any, rows: int) -> Any:
    if isinstance(value, int | float):
        return [value] * rows
    shape = (len(value),) if isinstance(value, list | Ragged) else getattr(value, "shape", None)
    if shape is None or (len(shape) and shape[0] != rows):
        return None
    return value if len(shape) else [value] * rows


class Marks(NamedTuple):
    """What is drawn over an image, and the names of the fields that it is from."""

    regions: Array | None
    boxes: Array | None
    labels: Array | None
    fields: set[str]
    is_by_object: bool


def is_named(name: str, words: str) -> bool:
    return bool(re.search(words, name, re.IGNORECASE))


def as_array(value: Any) -> Array:
    """An empty one for what is no array."""
    if is_tensor(value):
        return to_array(value)
    if isinstance(value, list) or hasattr(value, "shape") or hasattr(value, "__array_interface__"):
        with contextlib.suppress(ValueError):  # a ragged list
            return np.asarray(value)
    return np.empty(0, object)


def as_picture(name: str, value: Any) -> Array | None:
    """The value as (height, width, channels), if it looks like an image."""
    if isinstance(value, bytes) and _SIGNATURES.match(value):
        return vision.Decode()(value)  # at its full size, which boxes refer to
    array = as_array(value)
    is_plane = array.dtype in (np.uint8, np.uint16) or is_named(name, _PLANE_WORDS)
    return _channels_last(array[..., None] if array.ndim == 2 and is_plane else array)


def as_clip(name: str, value: Any) -> Array | None:
    """(T, H, W, C), from that, from (T, C, H, W) or from (C, T, H, W)."""
    array = as_array(value)
    if array.ndim != 4 or not array.size:
        return None
    for frames in (array, array.swapaxes(0, 1)):
        if _channels_last(frames[0]) is not None:
            return frames if frames.shape[3] < _SMALLEST_SIDE else frames.transpose(0, 2, 3, 1)
    return None


def as_sound(name: str, value: Any) -> Array | None:
    """Floats as (channels, samples). The longer axis is the time."""
    array = as_array(value)
    if array.dtype.kind != "f" or array.ndim not in (1, 2):
        return None
    array = np.atleast_2d(array.T if array.shape[0] > array.shape[-1] else array)
    return array if 0 < len(array) <= _MOST_CHANNELS else None


def _channels_last(array: Array) -> Array | None:
    if array.ndim != 3 or array.dtype.kind not in "uif":
        return None
    if array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    return array if array.shape[2] in (1, 3, 4) and min(array.shape[:2]) >= _SMALLEST_SIDE else None


def is_mask(name: str, value: Any, pictures: list[Array], image: Array, has_views: bool) -> bool:
    """Whether a field that looks like pictures belongs to `image`, rather than being another view.

    `value` is the field in the first sample, and `has_views` whether the pipe makes views.
    """
    if is_named(name, "mask|seg"):
        return True
    has_colours = pictures[0].shape[2] == 3 and any(len(np.unique(p)) > 2 for p in pictures)
    if has_colours or (has_views and not is_named(name.rpartition(".")[2], MASK_WORDS)):
        return False
    is_plane = pictures[0].shape[2] == 1 and pictures[0].dtype.kind != "f"
    is_drawn_over = marks_of({name: value}, image.shape[:2]).regions is not None
    return is_drawn_over or (is_plane and is_named(name, MASK_WORDS))


def marks_of(others: Sample, size: tuple[int, ...]) -> Marks:
    """The mask, boxes and boxes' labels among the fields beside an image of this size."""
    arrays = {name: as_array(value) for name, value in others.items()}
    masks = {name: _regions(name, array, size) for name, array in arrays.items()}
    mask = _best([name for name, regions in masks.items() if regions is not None], MASK_WORDS)
    boxes = _best([name for name, array in arrays.items() if _are_boxes(name, array)], "box")
    corners = arrays[boxes].reshape(-1, 4).astype(float) if boxes else None
    each = [
        name
        for name, array in arrays.items()
        if corners is not None and name != boxes and array.shape == (len(corners),)
        if array.dtype.kind in "iuU" or (isinstance(others[name], list) and not others[name])
    ]
    labels = _best(each, "label|class|categor")
    used = set(filter(None, (mask, boxes, labels)))
    regions, names = masks[mask] if mask else None, arrays[labels] if labels else None
    return Marks(regions, corners, names, used, bool(mask and arrays[mask].ndim == 3))


def _best(names: list[str], words: str) -> str | None:
    """One that is named so, or else one that has only a place in a tuple."""
    named = [name for name in names if is_named(name, words)]
    return next(iter(named + [name for name in names if not is_named(name, "[a-z]")]), None)


def padding_masks(sample: Sample) -> set[str]:
    return {name for name, value in sample.items() if _marks_padding(name, as_array(value))}


def _marks_padding(name: str, array: Array) -> bool:
    """Whether it is like the mask from `Pad`: by its name, and true only in its first corner."""
    if array.dtype != bool or not array.ndim or not is_named(name, r"\b[12]$|pad|pixel_mask"):
        return False
    ends = [slice(int(index.max(initial=-1)) + 1) for index in array.nonzero()]
    return bool(array[tuple(ends)].all())


def _are_boxes(name: str, array: Array) -> bool:
    is_one_or_none = array.shape in ((4,), (0,), (0, 0)) and is_named(name, "box")
    return array.dtype.kind in "iuf" and (array.shape[1:] == (4,) or is_one_or_none)


def _regions(name: str, array: Array, size: tuple[int, ...]) -> Array | None:
    """A number for each pixel: its class, or with one mask an object that object's, from 1."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf":
        return None
    is_like_mask = array.shape[-2:] == size and array.dtype.kind != "f"
    is_wide = array.shape[-1] >= _SMALLEST_SIDE
    if not is_like_mask and not (is_wide and is_named(name, "mask|seg")):
        return None
    planes = np.rint(np.nan_to_num(array)) if array.dtype.kind == "f" else array
    if planes.ndim == 2 or len(planes) == 1:
        return planes.reshape(planes.shape[-2:]).astype(np.int64)
    regions = np.zeros(planes.shape[1:], np.int64)
    for number, plane in enumerate(planes, 1):
        regions[plane > 0] = number
    return regions
