"""Warnings of transforms that leave a part of a sample unchanged, and wouldn't say so."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline.errors import FeedlineWarning

V2 = "torchvision.transforms.v2"
_TAKE_ARRAYS = "ToImage", "ToPILImage", "ToTensor", "Lambda", "Identity"


def warn_of_annotations(transform: Any, sample: Any, image: Any, *others: Any) -> None:
    """Warn of a mask or boxes for `image` that the transform doesn't move, as it does `others`."""
    if isinstance(sample, tuple) and len(sample) == 2 and type(sample[1]) is int:
        return  # an image and its class, for which the search would cost as much as a flip
    for name, value in _leaves(sample):
        if value is image or not (name in ("boxes", "bboxes") or _covers(value, image)):
            continue
        if not any(value is other for other in others):
            changed = "the fields that it names" if others else "the image"
            message = (
                f"{type(transform).__name__} changes only {changed}, so the mask or boxes in the "
                f"sample's field {name!r} no longer fit it. To change them together, name them in "
                "vision.Torchvision(transform, mask=..., boxes=...)."
            )
            warnings.warn(message, FeedlineWarning, stacklevel=1)


def warning_of_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function itself, unless it is one of torchvision's that pass NumPy images through."""
    first = function
    while is_v2(first) and getattr(first, "transforms", None):
        first = first.transforms[0]  # type: ignore[attr-defined]
    if is_v2(first) and type(first).__name__ not in _TAKE_ARRAYS:
        return functools.partial(_call_v2, function)
    return function


def is_v2(function: Any) -> bool:
    return str(type(function).__module__).startswith(V2)


def _call_v2(function: Callable[..., Any], *inputs: Any) -> Any:
    values = [value for _, value in _leaves(inputs)]
    if any(isinstance(value, np.ndarray) and value.ndim > 1 for value in values) and not any(
        _is_pillow(value) or (hasattr(value, "requires_grad") and value.ndim > 2)
        for value in values
    ):
        message = (
            f"torchvision's {type(function).__name__} does nothing to NumPy images. "
            "Wrap it: .map(vision.Torchvision(transform))."
        )
        warnings.warn(message, FeedlineWarning, stacklevel=1)
    return function(*inputs)


def _leaves(sample: Any, depth: int = 3) -> Iterator[tuple[Any, Any]]:
    """Each field with its name, and the fields within it. Inner lists may be long, so stay shut."""
    for name, value in sample.items() if isinstance(sample, Mapping) else enumerate(sample):
        yield name, value
        is_open = isinstance(value, dict | tuple) or (isinstance(value, list) and len(value) < 4)
        if depth and is_open and name not in ("boxes", "bboxes"):
            yield from _leaves(value, depth - 1)


def _is_pillow(value: Any) -> bool:
    return hasattr(value, "getbands")


def _shape(value: Any) -> tuple[int, ...]:
    shape = (value.height, value.width) if _is_pillow(value) else getattr(value, "shape", ())
    return shape if isinstance(shape, tuple) else ()


def _covers(mask: Any, image: Any) -> bool:
    if len(shape := _shape(mask)) < 2:
        return False
    own = _shape(image)
    is_channels_first = len(own) == 3 and own[2] > 4
    size = own[1:3] if len(own) == 4 or is_channels_first else own[:2]
    return size in (shape[:2], shape[-2:])
