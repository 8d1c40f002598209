"""The optimizer's rule for video, by which a clip's whole frames are never stored."""

from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.batchify.deferred_array import DeferredArray, finished
from feedline.plan.image_rules import decode_late, pads
from feedline.vision.geometry import CenterCrop, RandomCrop, RandomResizedCrop
from feedline.vision.images import Image, each_frame

if TYPE_CHECKING:
    from feedline.plan.optimize import Optimizer, Places, Rule
    from feedline.video import Clip
    from feedline.video.reading import Reading


def _crop_within_clip(optimizer: "Optimizer") -> "Places":
    """Each frame is cropped as it is decoded, while it is in the processor's cache."""
    crops = optimizer.maps_of(CenterCrop, RandomCrop, RandomResizedCrop)
    # By name, since importing it would make every plan depend on the storage layer.
    for node in (n for n in optimizer.transforms if type(n.function).__name__ == "Clip"):
        crop = optimizer.next_transform(node)
        if crop in crops and crop.takes_result_of(node):
            decode_late(optimizer, node, _undecoded, crop, _cropped)
            yield [node, crop]


def _undecoded(clip: "Clip", data: Any, rng: np.random.Generator) -> Image | DeferredArray:
    reading = clip._reading(data, rng)
    if not (shape := reading.expected_shape()):
        return reading.pixels()
    return DeferredArray(reading, _decoded, shape, np.dtype(np.uint8))


def _decoded(reading: "Reading", _: Any) -> Image:
    return reading.pixels()


def _cropped(crop: Any, clip: Any, *rng: np.random.Generator) -> Any:
    if type(clip) is DeferredArray:
        state, box = rng[0].bit_generator.state if rng else {}, None

        def window(rows: int, columns: int) -> tuple[int, int, int, int]:
            nonlocal box
            if rng:  # a reading may start again
                rng[0].bit_generator.state = state
            box = None if pads(crop, rows, columns) else crop._box(rows, columns, *rng)
            return box or (0, 0, rows, columns)

        clip.source.window = window
        clip = finished(clip)
        if box:
            return each_frame(crop._resized, clip) if isinstance(crop, RandomResizedCrop) else clip
    return crop._draw(clip, *rng) if rng else crop(clip)


RULES: "dict[str, Rule]" = {"crop within the clip": _crop_within_clip}
