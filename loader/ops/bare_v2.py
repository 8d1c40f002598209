"""Lets a torchvision v2 transform that is given straight to `map` work on NumPy images."""

import copy
from typing import Any

from feedline import transforms
from feedline.transforms import v2

_LAMBDAS = transforms.Lambda, transforms.TensorLambda, transforms.BatchLambda


class BareV2:
    """The transform itself on tensors and Pillow images, and `vision.Torchvision` on arrays."""

    def __init__(self, transform: Any) -> None:
        from feedline.vision import Torchvision  # most pipes have no images

        self.__name__ = type(transform).__name__
        self._transform = transform
        self.wrapped = Torchvision(transform)

    def __call__(self, *inputs: Any) -> Any:
        if v2.has_only_array_images(inputs):
            return self.wrapped.apply(*inputs)
        return self._transform(*inputs)


def taking_arrays(function: Any) -> Any:
    """The function, with each v2 transform in it that would pass over arrays made a `BareV2`."""
    if v2.ignores_arrays(function):
        return BareV2(function)
    if isinstance(function, transforms.Compose):
        steps = tuple(map(taking_arrays, function.steps))
        if steps != function.steps:
            function = copy.copy(function)
            function.steps = steps
    elif isinstance(function, _LAMBDAS) and v2.ignores_arrays(function.fn):
        function = copy.copy(function)
        function.fn = BareV2(function.fn)
    return function
