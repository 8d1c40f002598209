"""From an image to the layout that models take."""

import copy
from typing import Any, Self

import numpy as np

from feedline.batchify.deferred_images import DeferredImage, DeferredPixels
from feedline.transforms.base import TensorTransform
from feedline.vision.clips import as_image_or_clip
from feedline.vision.images import Image, channels_last, is_cut_out, opencv

_FLOAT = np.dtype(np.float32)
_TO_UNIT = (np.multiply, np.array(1 / 255, _FLOAT))


class ToTensor(TensorTransform):
    """An HWC image as a CHW float32 array, or a THWC clip as TCHW. uint8 is scaled to [0, 1]."""

    _takes_views = True

    def __call__(self, image: Any, /) -> Any:
        if type(image) is not DeferredPixels:
            image = as_image_or_clip(channels_last(image))
            image = image.copy() if self._is_deferred and is_cut_out(image) else image
        *frames, height, width, channels = image.shape if image.ndim > 2 else (*image.shape, 1)
        shape = *frames, channels, height, width
        operations = (_TO_UNIT,) if image.dtype == np.uint8 else ()
        deferred = DeferredImage(image, _planes, shape, operations)
        if self._is_deferred:
            return deferred
        return deferred.written_to(np.empty(shape, _FLOAT), image)

    def _deferring(self) -> Self:
        twin = copy.copy(self)
        twin._is_deferred = True
        return twin


def _planes(image: Image) -> list[Image]:
    if image.ndim == 4:
        return [plane for frame in image for plane in _planes(frame)]
    if image.dtype == np.uint8:
        return list(opencv().split(image))
    return list(np.moveaxis(np.atleast_3d(image), 2, 0))
