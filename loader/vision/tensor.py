"""From an image to the layout that models take, in the workers or on the training device."""

from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feedline import lazy
from feedline.batchify import containers
from feedline.batchify.containers import Kind
from feedline.columns.deferred import Operation
from feedline.columns.values import is_tensor
from feedline.errors import ArgumentError
from feedline.transforms.base import TensorTransform
from feedline.transforms.companions import (
    MOST_CHANNELS,
    Path,
    field_at,
    holds_images,
    replaced,
    views_in,
)
from feedline.transforms.field_names import data_key
from feedline.transforms.normalize import Normalize
from feedline.transforms.printing import ShowsArguments
from feedline.vision.images import Image, as_image_or_clip, channels_last, opencv

FLOAT = np.dtype(np.float32)
_TO_UNIT = (np.multiply, np.array(1 / 255, FLOAT))


class ToTensor(TensorTransform):
    """Turns an HWC image into a CHW float32 NumPy array, or a THWC clip into TCHW.

    Only uint8 is scaled to [0, 1]. With `Normalize`, `batch` and `collate()` next, all four are
    done in one pass that writes straight into the batch.

    Examples:
        >>> planes = vision.ToTensor()(np.full((4, 6, 3), 255, np.uint8))
        >>> planes.shape, float(planes.max())
        ((3, 4, 6), 1.0)
    """

    _takes_views = True

    def __call__(self, image: Any, /) -> Any:
        image = as_input(image)
        return planes(*conversion_of(image), image, None)


def as_input(image: Any) -> Image:
    return as_image_or_clip(channels_last(image))


def conversion_of(image: Any) -> tuple[tuple[int, ...], tuple[Operation, ...]]:
    """The shape that `ToTensor` gives the image, and the arithmetic on its values."""
    *frames, height, width, channels = image.shape if len(image.shape) > 2 else (*image.shape, 1)
    return (*frames, channels, height, width), (_TO_UNIT,) if image.dtype == np.uint8 else ()


def planes(
    shape: tuple[int, ...], operations: tuple[Operation, ...], image: Image, out: Image | None
) -> Image:
    """The image's channels as floats. Each goes through all operations before the next does.

    An operand is one number, or one for each channel in the shape (C, 1, 1).
    """
    result = np.empty(shape, FLOAT) if out is None else out
    places = result if result.ndim == 3 else chain.from_iterable(result)
    for number, (channel, place) in enumerate(zip(_channels(image), places, strict=True)):
        place[...] = channel
        for ufunc, operand in operations:
            ufunc(place, operand[number % shape[-3], 0, 0, ...] if operand.ndim else operand, place)
    return result


def _channels(image: Image) -> list[Image]:
    if image.ndim == 4:
        return [channel for frame in image for channel in _channels(frame)]
    if image.dtype == np.uint8 and image.shape[2:] <= (MOST_CHANNELS,):
        return list(opencv().split(image))
    return list(np.moveaxis(np.atleast_3d(image), 2, 0))


def _are_images(value: Any) -> bool:
    return holds_images(value) or getattr(value, "ndim", 0) == 4


class NormalizeOnDevice(ShowsArguments):
    """Does the work of `ToTensor` and `Normalize` on a whole batch, as a loader's `on_device`.

    It takes uint8 NHWC images, and gives NCHW in channels-last memory. Staying in uint8 until
    then is the fastest order.

    Args:
        mean: One number or one for each channel, on the scale from 0 to 1.
        stddev: The same.
        dtype: A torch dtype, to which the float32 result is rounded.
        input_col: The field or fields to change. By default the images, and any other views
            beside them; in a batch with the field "data", only that.

    Examples:
        >>> pipe = fl.source([(np.zeros((8, 8, 3), np.uint8), 7)] * 4).batch(4).collate()
        >>> normalize = vision.NormalizeOnDevice(0.5, 0.25)
        >>> ((images, labels),) = fl.Loader(pipe, workers=0, output="torch", on_device=normalize)
        >>> images.shape
        torch.Size([4, 3, 8, 8])

    Notes:
        A batch without "data" that begins with images is taken whatever their name.
    """

    def __init__(
        self, mean: ArrayLike, stddev: ArrayLike, dtype: Any = None, input_col: Any = None
    ) -> None:
        is_list = input_col is None or isinstance(input_col, list | tuple)
        self._columns = input_col if is_list else [input_col]
        torch = lazy.require("torch", "torch")
        checked = Normalize(mean, stddev)
        self.mean, self.stddev = checked.mean, checked.stddev
        self.dtype = torch.float32 if dtype is None else dtype
        if not isinstance(self.dtype, torch.dtype) or not self.dtype.is_floating_point:
            raise ArgumentError(
                f"NormalizeOnDevice: dtype must be one of torch's floats, such as torch.bfloat16, "
                f"not {dtype!r}."
            )
        # By device, since a copy from the host for each batch would wait for the GPU.
        self._operands: dict[Any, list[Any]] = {}

    def __call__(self, batch: Any, generator: Any = None) -> Any:
        kind = containers.kind_of(batch.__class__)
        if kind in (Kind.NUMERIC, Kind.OPAQUE) or not batch:
            return self._normalized(batch)
        columns = containers.split([batch], {type(batch)}, kind, "batch")
        fields = {key: values[0] for key, values in columns.items()}
        names = getattr(batch, "_fields", None) or list(fields)
        named = dict(zip(names, fields.values(), strict=True))
        for path in self._paths(named):
            named = replaced(named, path, self._normalized(field_at(named, path)))
        return containers.rebuild(batch, dict(zip(fields, named.values(), strict=True)))

    def _paths(self, fields: dict[Any, Any]) -> list[Path]:
        if self._columns is None:
            if "data" in fields:  # As with the other transforms, such a batch has no other.
                return views_in(self, {"data": fields["data"]})
            if not _are_images(next(iter(fields.values()))) and (key := data_key(fields, self)):
                fields = {key: fields[key]} | fields
            return views_in(self, fields)
        keys = dict(enumerate(fields)) | {key: key for key in fields}
        if unknown := [column for column in self._columns if column not in keys]:
            raise ArgumentError(
                f"{self!r}: the batch has no field {unknown[0]!r}. Pick from {list(fields)}."
            )
        return [path for n in self._columns for path in views_in(self, {keys[n]: fields[keys[n]]})]

    def _normalized(self, images: Any) -> Any:
        torch = lazy.require("torch", "torch")
        self._check(images, torch)
        if images.device not in self._operands:
            self._operands[images.device] = [
                torch.tensor(operand, dtype=torch.float32, device=images.device)
                for operand in (-self.mean / self.stddev, 1 / (255 * self.stddev))
            ]
        shift, scale = self._operands[images.device]
        result = torch.empty(images.shape, dtype=self.dtype, device=images.device)
        return torch.addcmul(shift, images, scale, out=result).permute(0, 3, 1, 2)

    def _check(self, images: Any, torch: Any) -> None:
        found = f"a {type(images).__name__}"
        if is_tensor(images):
            channels = max(self.mean.size, self.stddev.size)
            is_images = images.dtype == torch.uint8 and images.ndim == 4
            if is_images and (channels == images.shape[3] or channels == 1 <= images.shape[3] <= 4):
                return
            found = f"{images.dtype} of shape {tuple(images.shape)}"
        raise ArgumentError(
            f"{self!r} needs uint8 images of shape (N, H, W, C), with a mean for each channel, as "
            f"the batch or its first field, but got {found}. End the pipe with batch and collate, "
            "and leave ToTensor and Normalize out of it, or name the images with input_col."
        )
