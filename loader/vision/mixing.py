"""Augmentations that blend the images of a batch, and their labels."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline import arguments
from feedline.batchify import Stack
from feedline.batchify.containers import rebuild
from feedline.columns.values import is_tensor, loaded_torch
from feedline.errors import AmbiguityError
from feedline.protocol import slots
from feedline.transforms.base import Fields, RandomTransform, globally_seeded
from feedline.transforms.companions import MOST_CHANNELS, left_behind
from feedline.transforms.device_draws import drawn_from
from feedline.transforms.field_names import data_key, target_key
from feedline.vision import images
from feedline.vision.images import Image


class _Mixing(RandomTransform):
    """Pairs each image with the one before it. Labels become float32 rows of `num_classes`.

    It takes arrays or torch tensors. A batch is mixed with probability `p`.
    """

    _takes_batches = True

    def __init__(
        self,
        alpha: float = 1.0,
        num_classes: int | None = None,
        *,
        p: float = 1.0,
        label_smoothing: float = 0.0,
    ) -> None:
        name = type(self).__name__
        self._alpha = images.number(f"{name}: alpha", alpha, 1e-6)
        self._classes = arguments.optional_integer(f"{name}: num_classes", num_classes, 1)
        self._p = images.number(f"{name}: p", p, 0, 1)
        self._smoothing = images.number(f"{name}: label_smoothing", label_smoothing, 0, 1)

    def __call__(self, batch: Any, generator: Any = None, /) -> Any:
        """With a `torch.Generator`, as `Loader(on_device=...)` gives one, it draws from that."""
        return self._draw(batch, globally_seeded() if generator is None else drawn_from(generator))

    def _apply_random(self, batch: Any, rng: np.random.Generator) -> Any:
        return self._draw(batch, rng)

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        return list(self._draw(tuple(fields.values()), rng or globally_seeded()))

    def _draw(self, batch: Any, rng: np.random.Generator) -> Any:
        if isinstance(batch, list) and isinstance(batch[0], tuple | dict):
            batch = Stack()(batch)
        fields = dict(batch) if isinstance(batch, Mapping) else dict(enumerate(batch))
        data, target = data_key(batch, self), target_key(batch, self)
        pixels: Any = fields.get(data)
        is_array = isinstance(pixels, np.ndarray) or is_tensor(pixels)
        if not is_array or pixels.ndim != 4 or target not in fields:
            raise TypeError(
                "it needs a batch of images, (N, C, H, W) or (N, H, W, C), and their labels, as a "
                'pair or under keys such as "image" and "label". Put it after batch and collate, '
                "and name other keys with input_col=[images, labels]."
            )
        if len(fields) > 2 and (name := left_behind(batch, [(data,), (target,)])) is not None:
            raise AmbiguityError(
                f"{type(self).__name__} would leave the field {name!r} as it is, which then no "
                "longer fits the mixed images. Mix them in a function of your own, or to leave "
                f"it, pass input_col={[data, target]}."
            )
        labels = self._probabilities(fields[target])
        if self._smoothing:
            labels = labels * (1 - self._smoothing) + self._smoothing / labels.shape[1]
        if self._p == 1 or rng.random() < self._p:
            fields[data], share = self._mix(pixels, float(rng.beta(self._alpha, self._alpha)), rng)
            labels = _blend(labels, share)
        fields[target] = labels
        return rebuild(batch, fields)

    @abstractmethod
    def _mix(self, pixels: Any, share: float, rng: np.random.Generator) -> tuple[Any, float]:
        """The mixed images, and the share that each has kept of itself."""

    def _probabilities(self, labels: Any) -> Any:
        labels = labels if is_tensor(labels) else np.asarray(labels)
        if labels.shape[1:] == (1,) and (self._classes or 0) > 1:  # a column of class numbers
            labels = labels[:, 0]
        if labels.ndim > 2:
            raise TypeError(
                "it needs a class number or a row of probabilities for each image, not labels of "
                f"the shape {tuple(labels.shape)}. Mix masks in a function of your own."
            )
        if labels.ndim != 2:
            labels = self._one_hot(labels)
        return labels.float() if is_tensor(labels) else labels.astype(np.float32)

    def _one_hot(self, labels: Any) -> Any:
        if self._classes and is_tensor(labels) and not labels.is_cpu:
            # Reading the labels would wait for the GPU, whose kernel checks them itself.
            return loaded_torch().nn.functional.one_hot(labels.long(), self._classes)
        numbers = np.asarray(labels)
        if not self._classes or not np.isin(numbers, np.arange(self._classes)).all():
            raise ValueError(
                f"the labels run from {numbers.min()} to {numbers.max()}, and num_classes is "
                f"{self._classes}. Pass the number of classes."
            )
        one_hot = numbers[:, None] == np.arange(self._classes)
        return loaded_torch().from_numpy(one_hot) if is_tensor(labels) else one_hot


def _rolled(rows: Any) -> Any:
    """A copy with each row in the place of the next."""
    return rows.roll(1, 0) if is_tensor(rows) else np.roll(rows, 1, 0)


def _copied(pixels: Any) -> Any:
    if is_tensor(pixels):
        return pixels.clone()
    copy = slots.empty(pixels.shape, pixels.dtype)
    copy[...] = pixels
    return copy


def _blend(rows: Any, share: float) -> Any:
    blended = _rolled(rows)
    blended *= 1 - share
    blended += rows * share
    return blended


def _blend_images(pixels: Image, share: float) -> Image:
    """One image at a time, which stays in the processor's cache as a batch wouldn't."""
    mixed = slots.empty(pixels.shape, pixels.dtype)
    for number, place in enumerate(mixed):
        own, other = pixels[number], pixels[number - 1]
        if pixels.dtype == np.uint8:
            own, other, place = (array.reshape(1, -1) for array in (own, other, place))
            images.opencv().addWeighted(own, share, other, 1 - share, 0, place)
        else:
            np.multiply(other, 1 - share, place)
            place += own * share
    return mixed


class MixUp(_Mixing):
    """Blends each image of a batch with the one before it, and their labels likewise.

    Map it after `collate`, or use it as a loader's `on_device`. It takes arrays or tensors, NCHW
    or NHWC, of floats or uint8, which is rounded to uint8 again. Labels become float32 rows of
    probabilities, also in a batch that isn't mixed.

    Args:
        alpha: Each batch's weight is drawn from Beta(`alpha`, `alpha`).
        num_classes: Needed where the labels are class numbers.
        p: The probability that a batch is mixed.
        label_smoothing: The share of each label that is spread over all classes.

    Examples:
        >>> images, labels = np.zeros((4, 3, 8, 8), np.float32), np.array([0, 1, 2, 9])
        >>> images, labels = vision.MixUp(0.8, num_classes=10)((images, labels))
        >>> labels.shape
        (4, 10)

    Notes:
        As `on_device` it is called as `mix(batch, generator)`. Its draws repeat after a resume,
        and it reads nothing back from the device. That is tested on the CPU only. To normalize
        first, pass `on_device=lambda batch, generator: mix(normalize(batch), generator)`.
    """

    def _mix(self, pixels: Any, share: float, rng: np.random.Generator) -> tuple[Any, float]:
        is_bytes = str(pixels.dtype).endswith("uint8")
        if not is_bytes and "float" not in str(pixels.dtype):
            raise TypeError(
                f"it blends uint8 or floats, not {pixels.dtype}. Put ToTensor before it."
            )
        if not is_tensor(pixels):
            return _blend_images(pixels, share), share
        floats = pixels.float() if is_bytes else pixels
        mixed = floats.lerp(_rolled(floats), 1 - share)
        return mixed.round_().to(pixels.dtype) if is_bytes else mixed, share


class CutMix(_Mixing):
    """Pastes one random box from each image of a batch into the next, and weighs labels by area.

    It is used as `MixUp` is, with the same arguments. `layout` is "NCHW" or "NHWC", and is needed
    only if both or neither of the axes that could be the channels are at most 4 long.

    Examples:
        >>> images, labels = np.zeros((4, 8, 8, 3), np.uint8), np.array([0, 1, 2, 9])
        >>> images, labels = vision.CutMix(num_classes=10)((images, labels))
        >>> labels.shape
        (4, 10)
    """

    def __init__(
        self,
        alpha: float = 1.0,
        num_classes: int | None = None,
        layout: str | None = None,
        *,
        p: float = 1.0,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(alpha, num_classes, p=p, label_smoothing=label_smoothing)
        self._layout = arguments.choice("CutMix: layout", layout, (None, "NCHW", "NHWC"))

    def _is_channels_last(self, shape: tuple[int, ...]) -> bool:
        if self._layout:
            return self._layout == "NHWC"
        is_first, is_last = shape[1] <= MOST_CHANNELS, shape[3] <= MOST_CHANNELS
        if is_first == is_last:
            raise AmbiguityError(
                f"CutMix can't tell which axis of the shape {shape} has the channels. Pass "
                'layout="NCHW" or layout="NHWC".'
            )
        return is_last

    def _mix(self, pixels: Any, share: float, rng: np.random.Generator) -> tuple[Any, float]:
        reach, box = math.sqrt(1 - share) / 2, []
        channels_last = self._is_channels_last(tuple(pixels.shape))
        for side in pixels.shape[1:3] if channels_last else pixels.shape[2:]:
            middle, half = int(rng.integers(side)), int(reach * side)
            box.append(slice(max(middle - half, 0), middle + half))
        region = (slice(None), *box) if channels_last else (slice(None), slice(None), *box)
        mixed, patch = _copied(pixels), _rolled(pixels[region])
        mixed[region] = patch
        return mixed, 1 - math.prod(patch.shape) / math.prod(pixels.shape)
