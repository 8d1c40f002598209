"""From an image to the layout that models take."""

import copy
from typing import Any, Self

import numpy as np

from feedline.batchify.deferred import DeferredImage
from feedline.transforms.base import TensorTransform
from feedline.vision.images import as_image, opencv

_FLOAT = np.dtype(np.float32)
_TO_UNIT = (np.multiply, np.array(1 / 255, _FLOAT))


class ToTensor(TensorTransform):
    """An HWC image as a CHW float32 array. uint8 is scaled to [0, 1]."""

    _is_deferred = False

    def __call__(self, image: Any, /) -> Any:
        image = as_image(image)
        if image.dtype == np.uint8:
            deferred = DeferredImage(opencv().split(image), (_TO_UNIT,))
        else:
            deferred = DeferredImage(list(np.moveaxis(np.atleast_3d(image), 2, 0)), ())
        return (
            deferred if self._is_deferred else deferred.written_to(np.empty(deferred.shape, _FLOAT))
        )

    def _deferring(self) -> Self:
        twin = copy.copy(self)
        twin._is_deferred = True
        return twin
