"""The optimizer's rules for images, which let neighbouring transforms share their work.

Each gives transforms another function for their data, made of the transform's own parts.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.batchify.deferred_array import DeferredArray, finished
from feedline.errors import DataError
from feedline.graph.contexts import TaskContext
from feedline.graph.rows import Rows
from feedline.ops.transforming import TransformCall
from feedline.transforms import Normalize
from feedline.transforms.base import encoded_bytes
from feedline.vision import jpeg, tensor
from feedline.vision.decode import Decode
from feedline.vision.erasing import RandomErasing
from feedline.vision.geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    flipped,
)
from feedline.vision.images import Image, placed, window

if TYPE_CHECKING:
    from feedline.plan.optimize import Optimizer, Places, Rule

Rng = np.random.Generator
_UINT8 = np.dtype(np.uint8)


def _use(optimizer: "Optimizer", node: TransformCall, change: Callable[..., Any]) -> None:
    """Have the node call `change(transform, data)`, with a generator too if it draws."""
    optimizer.shortcuts.apply[node] = partial(node.apply_changing, partial(change, node.function))


def _decode_within_crop(optimizer: "Optimizer") -> "Places":
    """A JPEG is decoded only around its crop, or without restart markers only down to it."""
    crops = optimizer.maps_of(RandomResizedCrop, RandomCrop, CenterCrop)
    for node in optimizer.maps_of(Decode):
        crop = optimizer.next_transform(node)
        is_plain = node.function._mode == "RGB" and not node.function._min_size
        if is_plain and crop in crops and crop.takes_result_of(node):
            decode_late(optimizer, node, _undecoded, crop, _cropped_jpeg)
            yield [node, crop]


def _undecoded(decode: Decode, data: Any) -> Image | DeferredArray:
    areas = jpeg.areas_of(data := encoded_bytes(data, "an image"))
    if areas is None:
        return decode(data)

    def compute(data: bytes, out: Any, box: jpeg.Box | None = None) -> Image:
        if box is None:
            return decode(data)
        part = areas.decoded(box)
        return window(decode(data), *box) if part is None else part

    return DeferredArray(data, compute, areas.shape, _UINT8)


def decode_late(
    optimizer: "Optimizer",
    decode: TransformCall,
    put_off: Callable[..., Any],
    crop: TransformCall,
    cropped: Callable[..., Any],
) -> None:
    """Has the crop's node decode, while bad files are still reported as the decoder's."""

    def decode_and_crop(context: TaskContext, rows: Rows) -> Rows:
        rows = crop.apply_changing(partial(cropped, crop.function), context, rows)
        for row, failure in rows.failures().items():
            # No crop raises a `DataError`.
            if failure.stage == crop.label and isinstance(failure.cause, DataError):
                rows.values[row] = replace(failure, stage=decode.label)
        return rows

    _use(optimizer, decode, put_off)
    optimizer.shortcuts.apply[crop] = decode_and_crop


def _cropped_jpeg(crop: Any, image: Any, *rng: Rng) -> Any:
    if type(image) is not DeferredArray or pads(crop, *image.shape[:2]):
        return crop._draw(finished(image), *rng) if rng else crop(finished(image))
    box = crop._box(*image.shape[:2], *rng)
    image.compute = partial(image.compute, box=box)  # type: ignore[call-arg]
    part = finished(image)
    return crop._resized(part) if isinstance(crop, RandomResizedCrop) else part.copy()


def pads(crop: CenterCrop | RandomCrop | RandomResizedCrop, rows: int, columns: int) -> bool:
    """Whether the crop may reach beyond an image of this size."""
    if isinstance(crop, RandomResizedCrop):
        return False
    has_padding = isinstance(crop, RandomCrop) and any(crop._padding)
    return has_padding or crop._size[0] > rows or crop._size[1] > columns


def _crop_from_cache(optimizer: "Optimizer") -> "Places":
    """A cached image costs no memory to hold, so its crop can wait for its place in the batch."""
    for cache in list(optimizer.shortcuts.lend):
        crop = optimizer.next_transform(cache)
        if crop in optimizer.maps_of(RandomCrop, RandomResizedCrop):
            optimizer.shortcuts.lend[cache] = _held
            _use(optimizer, crop, _crop_later if _is_only_stacked(optimizer, crop) else _crop_now)
            yield [cache, crop]


def _held(image: Image) -> Image | DeferredArray:
    """The image as one that stays where it is until it is needed."""
    return DeferredArray(image, placed, image.shape, _UINT8) if _is_rgb(image) else image


def _crop_later(crop: RandomCrop | RandomResizedCrop, image: Any, rng: Rng) -> Any:
    if type(image) is not DeferredArray:  # It isn't cached, and is too large to hold.
        return crop._draw(image, rng)
    if isinstance(crop, RandomCrop):
        part = crop._window(image.source, rng)
        return DeferredArray(part, placed, part.shape, _UINT8)
    part = window(image.source, *crop._box(image.shape[0], image.shape[1], rng))
    return DeferredArray(part, partial(_resized_copy, crop), (*crop._size, 3), _UINT8)


def _resized_copy(crop: RandomResizedCrop, part: Image, out: Image | None) -> Image:
    # These pixels are seldom in the processor's cache, and a copy fetches them fastest.
    return crop._resized(part.copy(), out)


def _crop_now(crop: RandomCrop | RandomResizedCrop, image: Any, rng: Rng) -> Any:
    if isinstance(crop, RandomCrop):
        return crop._draw(finished(image), rng)
    return finished(_crop_later(crop, image, rng))


def _write_into_batch(optimizer: "Optimizer") -> "Places":
    """The last flips, `ToTensor`, `Normalize` and erasing write to each image's batch row."""
    nodes = [n for n in optimizer.maps_of(*_LATER) if _is_only_stacked(optimizer, n)]
    chosen: list[TransformCall] = []
    for node in nodes:
        if type(node.function) is not Normalize or node.input in chosen:
            _use(optimizer, node, _LATER[type(node.function)])
            chosen.append(node)
    if chosen:
        yield chosen


def _is_only_stacked(optimizer: "Optimizer", node: TransformCall) -> bool:
    """Whether its results reach the default collate only through transforms that can wait."""
    reader = optimizer.reader(node)
    if not isinstance(reader, TransformCall) or reader not in optimizer.maps_of(*_LATER):
        return bool(optimizer.stack_of(reader))
    # `Normalize` can wait only as a part of `ToTensor`, and after those only a last erasing can.
    gives_floats = isinstance(node.function, tensor.ToTensor | Normalize)
    can_follow = gives_floats == isinstance(reader.function, Normalize)
    if isinstance(reader.function, RandomErasing) and optimizer.stack_of(optimizer.reader(reader)):
        can_follow = True
    return can_follow and reader.takes_result_of(node) and _is_only_stacked(optimizer, reader)


def _flip_later(flip: RandomHorizontalFlip, image: Any, rng: Rng) -> Any:
    if type(image) is not DeferredArray and not (_is_rgb(image) and image.flags.forc):
        return flip._draw(image, rng)
    if not flip._flips(rng):
        return image
    is_held = type(image) is DeferredArray and image.compute is placed
    return DeferredArray(image.source if is_held else image, flipped, image.shape, _UINT8)


def _to_tensor_later(_: tensor.ToTensor, image: Any) -> DeferredArray:
    if type(image) is not DeferredArray:
        image = tensor.as_input(image)
        # A view would keep a larger image alive until the batch is made.
        image = image if image.flags.forc else image.copy()
    shape, operations = tensor.conversion_of(image)
    return DeferredArray(image, partial(tensor.planes, shape, operations), shape, tensor.FLOAT)


def _normalize_later(normalize: Normalize, image: Any) -> Any:
    if type(image) is not DeferredArray:
        return normalize(image)
    shape, operations = image.compute.args  # type: ignore[attr-defined]
    compute = partial(tensor.planes, shape, operations + normalize._operations(shape, image.dtype))
    return DeferredArray(image.source, compute, shape, image.dtype, image.owners)


def _erase_later(erasing: RandomErasing, image: Any, rng: Rng) -> Any:
    if type(image) is not DeferredArray:
        return erasing._draw(image, rng)
    if not (patch := erasing._patch(image.shape, image.dtype, rng)):
        return image

    def compute(source: Any, out: Image | None) -> Image:
        # Without a place of its own, the result could be the cache's array.
        result = image.compute(source, np.empty(image.shape, image.dtype) if out is None else out)
        result[patch[0]] = patch[1]
        return result

    return DeferredArray(image.source, compute, image.shape, image.dtype, image.owners)


def _is_rgb(image: Any) -> bool:
    """Whether it is what `Decode` gives, on which no work that is put off can fail."""
    is_array = type(image) is np.ndarray and image.size > 0
    return is_array and image.shape[2:] == (3,) and image.dtype == np.uint8


_LATER: dict[type, Callable[..., Any]] = {
    RandomHorizontalFlip: _flip_later,
    tensor.ToTensor: _to_tensor_later,
    Normalize: _normalize_later,
    RandomErasing: _erase_later,
}

RULES: "dict[str, Rule]" = {
    "decode within the crop": _decode_within_crop,
    "crop from the cache": _crop_from_cache,
    "write into the batch": _write_into_batch,
}
