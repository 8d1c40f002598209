"""The optimizer's rule for video, by which a clip's whole frames are never stored."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.batchify.deferred_array import DeferredArray, finished
from feedline.errors import DataError
from feedline.graph.contexts import TaskContext
from feedline.graph.node import Node
from feedline.graph.rows import Rows
from feedline.ops.transforming import TransformCall
from feedline.vision.geometry import CenterCrop, RandomCrop, RandomResizedCrop
from feedline.vision.images import Image, each_frame

if TYPE_CHECKING:
    from feedline.plan.optimize import Optimizer, Places, Rule
    from feedline.video import Clip
    from feedline.video.reading import Reading

Crop = CenterCrop | RandomCrop | RandomResizedCrop
Box = tuple[int, int, int, int]


def _crop_within_clip(optimizer: "Optimizer") -> "Places":
    """Each frame is cropped as it is decoded, while it is in the processor's cache."""
    crops = optimizer.maps_of(CenterCrop, RandomCrop, RandomResizedCrop)
    # By name, since importing it would make every plan depend on the storage layer.
    for node in (n for n in optimizer.transforms if type(n.function).__name__ == "Clip"):
        crop = optimizer.next_transform(node)
        if crop not in crops or not crop.takes_result_of(node):
            continue
        if not any(getattr(crop.function, "_padding", ())):
            undecoded = partial(_undecoded, node.function)
            optimizer.shortcuts.apply[node] = partial(node.apply_changing, undecoded)
            optimizer.shortcuts.apply[crop] = partial(_decode_and_crop, node, crop)
            yield [node, crop]


def _undecoded(clip: "Clip", data: Any, rng: np.random.Generator) -> Image | DeferredArray:
    reading = clip._reading(data, rng)
    if not (shape := reading.expected_shape()):
        return reading.pixels()
    return DeferredArray(reading, _decoded, shape, np.dtype(np.uint8))


def _decoded(reading: "Reading", _: Any) -> Image:
    return reading.pixels()


def _decode_and_crop(clip: Node, crop: TransformCall, context: TaskContext, rows: Rows) -> Rows:
    rows = crop.apply_changing(partial(_cropped, crop.function), context, rows)
    for row, failure in rows.failures().items():
        if failure.stage == crop.label and isinstance(failure.cause, DataError):  # never a crop's
            rows.values[row] = replace(failure, stage=clip.label)
    return rows


def _cropped(crop: Crop, clip: Any, rng: Any = None) -> Image:
    if type(clip) is DeferredArray:
        state, box = rng and rng.bit_generator.state, None

        def window(rows: int, columns: int) -> Box:
            nonlocal box
            if rng:  # a reading may start again
                rng.bit_generator.state = state
            box = _box(crop, rows, columns, rng)
            return box or (0, 0, rows, columns)

        clip.source.window = window
        part: Image = finished(clip)
        if box:
            return each_frame(crop._resized, part) if isinstance(crop, RandomResizedCrop) else part
        clip = part
    return crop(clip) if isinstance(crop, CenterCrop) else crop._draw(clip, rng)


def _box(crop: Crop, rows: int, columns: int, rng: Any) -> Box | None:
    """None, and no draw, if the crop is larger than the frames."""
    if isinstance(crop, RandomResizedCrop):
        return crop._box(rows, columns, rng)
    height, width = crop._size
    if height > rows or width > columns:
        return None
    if isinstance(crop, CenterCrop):
        return round((rows - height) / 2), round((columns - width) / 2), height, width
    top, left = rng.integers((rows - height + 1, columns - width + 1)).tolist()
    return top, left, height, width


RULES: "dict[str, Rule]" = {"crop within the clip": _crop_within_clip}
