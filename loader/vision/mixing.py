"""Augmentations that blend the images of a batch, and their labels."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from feedline import arguments
from feedline.batchify import Stack
from feedline.batchify.containers import rebuild
from feedline.errors import AmbiguityError
from feedline.transforms.base import Fields, RandomTransform, globally_seeded
from feedline.transforms.companions import MOST_CHANNELS, left_behind
from feedline.vision import images
from feedline.vision.images import Image


class _Mixing(RandomTransform):
    """Pairs each image with the one before it. Labels become float32 rows of `num_classes`."""

    _takes_batches = True

    def __init__(self, alpha: float = 1.0, num_classes: int | None = None) -> None:
        name = type(self).__name__
        self._alpha = images.number(f"{name}: alpha", alpha, 1e-6)
        self._classes = arguments.optional_integer(f"{name}: num_classes", num_classes, 1)

    def _apply_random(self, batch: Any, rng: np.random.Generator) -> Any:
        return self._draw(batch, rng)

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        return list(self._draw(tuple(fields.values()), rng or globally_seeded()))

    def _draw(self, batch: Any, rng: np.random.Generator) -> Any:
        if isinstance(batch, list) and isinstance(batch[0], tuple | dict):
            batch = Stack()(batch)
        fields = dict(batch) if isinstance(batch, dict) else dict(enumerate(batch))
        data, target = ("data", "target") if isinstance(batch, dict) else (0, 1)
        pixels = fields.get(data)
        if not isinstance(pixels, np.ndarray) or pixels.ndim != 4 or target not in fields:
            raise TypeError(
                "it needs a batch of images, (N, C, H, W) or (N, H, W, C), and their labels, as a "
                'pair or as the keys "data" and "target". Put it after batch and collate.'
            )
        if len(fields) > 2 and (name := left_behind(batch, [(data,), (target,)])) is not None:
            raise AmbiguityError(
                f"{type(self).__name__} would leave the field {name!r} as it is, which then no "
                "longer fits the mixed images. Mix them in a function of your own, or to leave "
                f"it, pass input_col={[data, target]}."
            )
        labels = self._probabilities(np.asarray(fields[target]))
        fields[data], share = self._mix(pixels, float(rng.beta(self._alpha, self._alpha)), rng)
        fields[target] = _blend(labels, share)
        return rebuild(batch, fields)

    @abstractmethod
    def _mix(self, pixels: Image, share: float, rng: np.random.Generator) -> tuple[Image, float]:
        """The mixed images, and the share that each has kept of itself."""

    def _probabilities(self, labels: Image) -> Image:
        if labels.shape[1:] == (1,) and (self._classes or 0) > 1:  # a column of class numbers
            labels = labels[:, 0]
        if labels.ndim == 2:
            return labels.astype(np.float32)
        if not self._classes or not np.isin(labels, np.arange(self._classes)).all():
            raise ValueError(
                f"the labels run from {labels.min()} to {labels.max()}, and num_classes is "
                f"{self._classes}. Pass the number of classes."
            )
        one_hot: Image = labels[:, None] == np.arange(self._classes)
        return one_hot.astype(np.float32)


def _blend(rows: Image, share: float) -> Image:
    blended = np.roll(rows, 1, 0)
    blended *= 1 - share
    blended += rows * share
    return blended


class MixUp(_Mixing):
    """Blends pairs of images, with a weight drawn from Beta(`alpha`, `alpha`) for each batch."""

    def _mix(self, pixels: Image, share: float, rng: np.random.Generator) -> tuple[Image, float]:
        if pixels.dtype.kind != "f":
            raise TypeError(f"it blends floats, not {pixels.dtype}. Put ToTensor before it.")
        return _blend(pixels, share), share


class CutMix(_Mixing):
    """Pastes one random box from each image into the next, and weighs the labels by area.

    `layout` is "NCHW" or "NHWC". It is needed unless just one of those axes is at most 4 long.
    """

    def __init__(
        self, alpha: float = 1.0, num_classes: int | None = None, layout: str | None = None
    ) -> None:
        super().__init__(alpha, num_classes)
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

    def _mix(self, pixels: Image, share: float, rng: np.random.Generator) -> tuple[Image, float]:
        reach, box = math.sqrt(1 - share) / 2, []
        channels_last = self._is_channels_last(pixels.shape)
        for side in pixels.shape[1:3] if channels_last else pixels.shape[2:]:
            middle, half = int(rng.integers(side)), int(reach * side)
            box.append(slice(max(middle - half, 0), middle + half))
        region = (slice(None), *box) if channels_last else (slice(None), slice(None), *box)
        mixed, patch = pixels.copy(), np.roll(pixels[region], 1, 0)
        mixed[region] = patch
        return mixed, 1 - patch.size / pixels.size
