"""Recognizing torchvision's v2 transforms, most of which pass NumPy images through unchanged."""

from typing import Any

import numpy as np

from feedline.transforms.companions import fields_in, is_pillow

V2 = "torchvision.transforms.v2"
_TAKE_ARRAYS = "ToImage", "ToPILImage", "ToTensor", "Lambda", "Identity"


def _is_v2(function: Any) -> bool:
    return str(type(function).__module__).startswith(V2)


def ignores_arrays(function: Any) -> bool:
    while _is_v2(function) and getattr(function, "transforms", None):
        function = function.transforms[0]
    return _is_v2(function) and type(function).__name__ not in _TAKE_ARRAYS


def has_only_array_images(inputs: tuple[Any, ...]) -> bool:
    values = [value for _, _, value in fields_in(inputs)]
    if any(is_pillow(v) or (hasattr(v, "requires_grad") and v.ndim > 2) for v in values):
        return False
    return any(isinstance(value, np.ndarray) and value.ndim > 1 for value in values)
