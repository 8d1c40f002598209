"""Moving several images and masks with one draw."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.errors import AmbiguityError
from feedline.transforms import companions
from feedline.transforms.base import Fields
from feedline.vision.images import Image


def image_and_masks(owner: Any, fields: Fields, blends: bool) -> tuple[Any, list[Any]]:
    """The main image, and the names of the fields whose values are classes, never to be blended."""
    unmarked = [value for name, value in fields.items() if not companions.is_mask_name(name)]
    image = max(unmarked or fields.values(), key=_likeness_to_image)
    if unmarked and _is_multiband(unmarked[0]) and not _likeness_to_image(image)[0]:
        image = unmarked[0]
    masks, own = [], next(name for name, value in fields.items() if value is image)
    for name, value in fields.items():
        if name == own:
            continue
        if companions.covered_axis(value, image) is None and companions.holds_points(name, value):
            raise AmbiguityError(
                f"{type(owner).__name__} moves pixels, and the field {name!r} holds coordinates. "
                f"Use vision.Torchvision(transform, boxes={name!r}), without input_col."
            )
        if np.asarray(value).dtype.kind not in "biu":
            continue
        if companions.is_mask_name(name):
            masks.append(name)
        elif not companions.is_like(value, image):
            if not all(_likeness_to_image(value)) and not _has_same_bands(value, image):
                masks.append(name)
        elif blends and companions.channels_of(image) == 1 and not isinstance(name, str):
            raise AmbiguityError(
                f"{type(owner).__name__} can't tell whether field {name} is a second grey image or "
                'a mask, which must not be interpolated. For a mask, name the field "mask" or '
                "convert it to int64. For an image, give it another name, in a dict."
            )
    return image, masks


def _likeness_to_image(value: Any) -> tuple[bool, bool]:
    dtype = np.asarray(value).dtype
    has_levels = dtype.kind == "f" or dtype == np.uint8
    return has_levels and companions.channels_of(value) > 2, has_levels


def _is_multiband(value: Any) -> bool:
    """Sensors give floats or up to 16 bits, so wider integers are classes."""
    array = np.asarray(value)
    has_levels = array.dtype.kind == "f" or array.dtype in (np.uint8, np.uint16, np.int16)
    return has_levels and companions.has_bands(array.shape)


def _has_same_bands(value: Any, image: Any) -> bool:
    if not (_is_multiband(value) and _is_multiband(image)):
        return False
    return bool(value.dtype == image.dtype and value.shape[-1] == image.shape[-1])


def check_one_size(owner: Any, fields: Fields, image: Any) -> None:
    for name, value in fields.items():
        if companions.covered_axis(value, image) is None:
            raise ValueError(
                f"{type(owner).__name__} cuts one place out of all fields, but {name!r} has the "
                f"shape {companions.shape_of(value)} and the image the size "
                f"{companions.size_of(image)}. Put Resize before it, with the same input_col."
            )


def moved_mask(move: Callable[[Image], Image], value: Any, image: Any, fill: Any) -> Image:
    """`move` is applied to the pixels' numbers, so the mask may have any dtype and other axes."""
    mask = np.asarray(value)
    if mask.ndim < 2:
        raise TypeError(f"it needs a mask with rows and columns, not the shape {mask.shape}.")
    axis = companions.covered_axis(mask, image)
    axis = companions.row_axis(mask.shape) if axis is None else axis
    before, after = mask.shape[:axis], mask.shape[axis + 2 :]
    rows, columns = mask.shape[axis : axis + 2]
    numbers = move(np.arange(1, rows * columns + 1, dtype=np.int32).reshape(rows, columns))
    places = np.subtract(numbers, 1, dtype=np.intp)  # `take` would convert them in a second pass
    moved: Image = mask.reshape(*before, rows * columns, *after).take(places, axis)
    if np.count_nonzero(numbers) < numbers.size:  # 0 is padding
        moved[(slice(None),) * axis + (numbers == 0,)] = 0 if mask.dtype == bool else fill
    return moved
