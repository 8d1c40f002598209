"""The fields of a sample that belong with its image: masks, boxes and other views."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from operator import countOf
from typing import Any

import numpy as np

from feedline.batchify.containers import rebuild
from feedline.errors import AmbiguityError
from feedline.transforms.field_names import MAPPINGS

# The keys that lead from a sample to one of its fields.
Path = tuple[Any, ...]

MOST_CHANNELS = 4
_PLAIN = {int, float, bool, str, type(None), np.int64, np.int32, np.uint8, np.float32, np.float64}
_POINT_WORDS = {"box", "boxes", "bbox", "bboxes", "bndbox", "keypoints", "landmarks", "polygons"}
_MASK_WORDS = {"mask", "masks", "seg", "segmentation", "label", "labels", "annotation"}
# A longer list holds objects or tokens, which are alike, so its first member stands for all.
_LONGEST_LIST = 16


class ViewTuple(tuple[Any, ...]):
    """What `vision.Views` gives. A plain tuple may be a stereo pair, or an image and its mask."""

    __slots__ = ()


def has_only_labels(sample: Any, data: Any) -> bool:
    """Whether only numbers and text lie beside the data. A search would cost as much as a flip."""
    if type(sample) is dict and type(data) is np.ndarray:
        return countOf(map(_PLAIN.__contains__, map(type, sample.values())), False) == 1
    if not isinstance(sample, tuple) or isinstance(sample[0], (tuple, list)):
        return False
    if len(sample) == 2:
        return type(sample[1]) in _PLAIN
    return _PLAIN.issuperset(map(type, sample[1:]))


def fields_in(sample: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """The path, name and value of each field at any depth, except for numbers and text."""
    if isinstance(sample, MAPPINGS):
        pairs: Any = sample.items()
    else:
        pairs = enumerate(sample[:1] if len(sample) > _LONGEST_LIST else sample)
    names = getattr(sample, "_fields", None) if isinstance(sample, tuple) else None
    for key, value in pairs:
        if type(value) not in _PLAIN:
            yield (*path, key), names[key] if names else key, value
            if len(path) < 3 and isinstance(value, (tuple, list, dict, Mapping)):
                yield from fields_in(value, (*path, key))


def field_at(sample: Any, path: Path) -> Any:
    return field_at(sample[path[0]], path[1:]) if path else sample


def replaced(sample: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    return with_field(sample, path[0], replaced(sample[path[0]], path[1:], value))


def with_field(sample: Any, key: Any, value: Any) -> Any:
    """A copy of the sample that has this value under the key or position."""
    if type(sample) is tuple:
        return (*sample[:key], value, *sample[key + 1 :])
    fields = dict(enumerate(sample) if isinstance(sample, (tuple, list)) else sample)
    fields[key] = value
    return rebuild(sample, fields)


def is_pillow(value: Any) -> bool:
    return hasattr(value, "getbands")


def shape_of(value: Any) -> tuple[int, ...]:
    if type(value) is not np.ndarray and is_pillow(value):
        channels = len(value.getbands())
        return (value.height, value.width, channels)[: 2 + (channels > 1)]
    shape = getattr(value, "shape", ())
    return tuple(shape) if isinstance(shape, tuple) else ()


def row_axis(shape: tuple[int, ...]) -> int:
    """The axis of an image's or a clip's rows, which that of its columns follows."""
    is_channels_last = len(shape) > 2 and shape[-1] <= MOST_CHANNELS
    return len(shape) - 2 - is_channels_last


def has_bands(shape: tuple[int, ...]) -> bool:
    """Whether it ends in rows, columns and more channels than colours have, as a satellite's do.

    The channels must stand out from the sides, or (13, H, W) would pass for such an image.
    """
    if len(shape) < 3 or min(shape[-3], shape[-1]) <= MOST_CHANNELS:
        return False
    rows, columns, channels = shape[-3:]
    return channels < min(rows, columns) or rows == columns


def size_of(image: Any) -> tuple[int, ...]:
    return _size_in(shape_of(image))


def _size_in(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[-3:-1] if has_bands(shape) else shape[row_axis(shape) :][:2]


def channels_of(image: Any) -> int:
    """0 for what is no image."""
    if len(shape := shape_of(image)) not in (3, 4, 5):
        return int(len(shape) == 2)
    channels = shape[-1] if shape[-1] <= MOST_CHANNELS else shape[-3]
    return channels if channels <= MOST_CHANNELS else 0


def covered_axis(value: Any, image: Any) -> int | None:
    """Where the value has the image's rows and columns, if it does."""
    return _covered_axis(shape_of(value), shape_of(image))


@lru_cache(maxsize=256)  # each sample's fields are asked about several times
def _covered_axis(shape: tuple[int, ...], image_shape: tuple[int, ...]) -> int | None:
    if len(shape) < 2 or len(size := _size_in(image_shape)) != 2:
        return None
    axes = row_axis(shape), *range(len(shape) - 1)
    return next((axis for axis in axes if shape[axis : axis + 2] == size), None)


def is_like(value: Any, image: Any) -> bool:
    """Whether both are images of one kind, whatever their sizes."""
    return (
        len(shape_of(value)) == len(shape_of(image))
        and getattr(value, "dtype", None) == getattr(image, "dtype", None)
        and channels_of(value) == channels_of(image) > 0
    )


@lru_cache(maxsize=4096)
def _words(name: Any) -> frozenset[str]:
    return frozenset(re.findall("[a-z]+", name.lower()) if isinstance(name, str) else ())


def is_mask_name(name: Any) -> bool:
    return not _MASK_WORDS.isdisjoint(_words(name))


def holds_points(name: Any, value: Any) -> bool:
    """Whether it holds coordinates, such as boxes, by its name or its shape."""
    if not _POINT_WORDS.isdisjoint(_words(name)):
        return True
    if type(value) is list and value and isinstance(first := value[0], (list, tuple)):
        return len(first) == 4 and isinstance(first[0], int | float | np.number)
    return shape_of(value)[1:] == (4,)


def _is_view(value: Any, image: Any) -> bool:
    """Beside a grey image, any other matrix would look like one, so that needs its size."""
    if not is_like(value, image):
        return False
    return len(shape_of(image)) > 2 or covered_axis(value, image) is not None


def left_behind(sample: Any, paths: Sequence[Path], moves_pixels: bool = True) -> Any:
    """The name of a field that belongs with the image at the first path and is at none, or None.

    For a transform that moves no pixels, only another view counts.
    """
    image = field_at(sample, paths[0])
    while type(image) is ViewTuple:
        image = image[0]
    for path, name, value in fields_in(sample):
        if any(path[: len(own)] == own for own in paths):
            continue
        if not moves_pixels:
            if channels_of(image) > 1 and _is_view(value, image) and not is_mask_name(name):
                return name
        elif holds_points(name, value) or (
            len(shape_of(value)) > 1
            and (covered_axis(value, image) is not None or _is_view(value, image))
        ):
            return name
    return None


def views_in(transform: Any, sample: Any) -> list[Path]:
    """The sample's first field, and if that is an image, all others of its kind."""
    leaves = list(_leaves(sample))
    (first, _, image), others = leaves[0], leaves[1:]
    views = [(path, name) for path, name, value in others if _is_view(value, image)]
    views = [(path, name) for path, name in views if not is_mask_name(name)]
    if views and channels_of(image) == 1:
        raise AmbiguityError(
            f"{type(transform).__name__} can't tell whether the field {views[0][1]!r} is a second "
            "grey image or a mask. Pass input_col=[...] to change several fields, or "
            f"input_col={first[0]!r} to change only the first."
        )
    return [first, *(path for path, _ in views)]


def _leaves(sample: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    names = getattr(sample, "_fields", None) if isinstance(sample, tuple) else None
    for key, value in sample.items() if isinstance(sample, Mapping) else enumerate(sample):
        if holds_images(value):
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), names[key] if names else key, value


def holds_images(value: Any) -> bool:
    """Whether it is a tuple or list that begins with an image."""
    if not isinstance(value, (tuple, list)) or not value:
        return False
    return channels_of(value[0]) > 0 or holds_images(value[0])
