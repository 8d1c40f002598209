"""Albumentations' and torchvision's v2 transforms on HWC arrays, under Feedline's keyed draws."""

import contextlib
import random
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline import arguments
from feedline.errors import ArgumentError
from feedline.transforms.base import Fields, RandomTransform, globally_seeded, with_one_draw
from feedline.transforms.companions import (
    Path,
    ViewTuple,
    field_at,
    has_only_labels,
    is_pillow,
    replaced,
)
from feedline.transforms.compose import V2
from feedline.transforms.field_names import data_key
from feedline.vision import together
from feedline.vision.images import Image, as_image, opencv

# A tensor for the transform, and the function that makes an array of what it becomes.
Wrapped = tuple[Any, Callable[[Any], Any]]
Values = dict[str, Any]
Field = str | int
# RandAugment and its kin also shear, shift and rotate.
_GEOMETRIC = f"{V2}._geometry", f"{V2}._auto_augment"


class _Adapter(RandomTransform):
    """Another library's transform, which moves a mask itself when it is given one with an image."""

    _augments = True
    builtin = False

    @abstractmethod
    def _draw_values(self, values: Values, rng: np.random.Generator) -> Any:
        """The results for an "image" and what goes with it, such as a "mask", by those names."""

    def _draw(self, image: Any, rng: np.random.Generator) -> Any:
        return self._draw_values({"image": image}, rng)["image"]

    def _draw_together(self, fields: Fields, rng: Any, blends: bool) -> list[Any]:
        image, masks = together.image_and_masks(self, fields, blends)
        if self._moves_data:
            together.check_one_size(self, fields, image)
        return [
            self._draw_values({"image": image, "mask": value}, same)["mask"]
            if name in masks
            else self._draw(value, same)
            for name, (value, same) in zip(fields, with_one_draw(fields, rng), strict=True)
        ]


class Albumentations(_Adapter):
    """Applies an Albumentations 2 transform or `Compose` to the image, seeded for each sample.

    Examples:
        >>> import os
        >>> os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or its import looks for a new release
        >>> import albumentations as A
        >>> vision.Albumentations(A.RandomCrop(8, 8))(np.zeros((40, 60, 3), np.uint8)).shape
        (8, 8, 3)
    """

    def __init__(self, transform: Any) -> None:
        if not callable(transform) or not hasattr(transform, "set_random_state"):
            raise ArgumentError(
                "Albumentations needs a transform with set_random_state, as in albumentations 2, "
                f"not a {type(transform).__name__}."
            )
        self._transform = transform
        self._moves_data = _is_spatial(transform)

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        return self._draw_together(fields, rng, blends=True)

    def _draw_values(self, values: Values, rng: np.random.Generator) -> Any:
        # Its `set_random_seed` would give each step of a `Compose` the same draws.
        seed = int(rng.integers(1 << 32))
        self._transform.set_random_state(np.random.default_rng(seed), random.Random(seed))
        masks = {"mask": np.asarray(values["mask"])} if "mask" in values else {}
        return self._transform(image=as_image(values["image"]), **masks)


def _is_spatial(transform: Any) -> bool:
    is_dual = any(kind.__name__ == "DualTransform" for kind in type(transform).__mro__)
    return is_dual or any(map(_is_spatial, getattr(transform, "transforms", ())))


class Torchvision(_Adapter):
    """Applies a torchvision v2 transform to an image, and to its mask, boxes and labels with it.

    It needs torchvision. Images come back as HWC arrays, also after `ToDtype` or `Normalize`. A
    v2 transform that is given straight to `map` runs as `Torchvision(transform)` on NumPy images.

    Args:
        transform: Any v2 transform, such as `AutoAugment` or a `Compose`.
        image: The key or position of the image. Without a field "image", it is where other
            transforms find their data.
        mask: That of a mask: (H, W), (H, W, C), or (N, H, W) with one for each box. It keeps its
            dtype.
        boxes: That of rows of x1, y1, x2, y2 in pixels, which come back as float32. For another
            format, let the field hold `tv_tensors.BoundingBoxes`.
        labels: That of a number or name for each box. `SanitizeBoundingBoxes` drops them with
            their boxes.

    Examples:
        >>> from torchvision.transforms import v2
        >>> sample = {"image": np.zeros((40, 60, 3), np.uint8), "boxes": [[0, 5, 10, 15]]}
        >>> vision.Torchvision(v2.RandomHorizontalFlip(p=1), boxes="boxes")(sample)["boxes"]
        array([[50.,  5., 60., 15.]], dtype=float32)

    Notes:
        A key is also found in the dict of `(image, target)`. Fields that aren't named are kept, so
        one such as `area` keeps the rows of boxes that were dropped. A clip gets one draw. The
        trainer's own torch generator is left alone.
    """

    def __init__(
        self,
        transform: Callable[[Any], Any],
        image: Field = "image",
        mask: Field | None = None,
        boxes: Field | None = None,
        labels: Field | None = None,
    ) -> None:
        if isinstance(transform, type):
            name = transform.__name__
            raise ArgumentError(f"Torchvision got the class {name}. Pass an instance: {name}(...).")
        self._transform = arguments.function("Torchvision: transform", transform)
        named = {"mask": mask, "boxes": boxes, "labels": labels}
        self._fields = {"image": image} | {k: v for k, v in named.items() if v is not None}
        for role, field in self._fields.items():
            if type(field) not in (str, int):
                raise ArgumentError(
                    f"Torchvision: {role} must be one field's key or position, not {field!r}."
                )
        self._moves_data = _is_geometric(transform)

    def __call__(self, sample: Any, /) -> Any:
        return self.apply(sample)

    def _apply_random(self, example: Any, rng: np.random.Generator, checks: bool = True) -> Any:
        if type(example) is ViewTuple:
            return ViewTuple(self._apply_random(view, rng) for view in example)
        paths = {role: self._path(example, role) for role in self._fields}
        if len(set(paths.values())) < len(paths):
            raise ArgumentError(f"Torchvision: {self._fields} names one field twice.")
        values = {role: field_at(example, path) for role, path in paths.items()}
        if type(values["image"]) is ViewTuple and len(values) == 1:
            if self._moves_data:
                self._check_others(example, [paths["image"]])
            return replaced(example, paths["image"], self._apply_random(values["image"], rng))
        if checks:
            self._check_example(example)
        for role, value in self._draw_values(values, rng).items():
            example = replaced(example, paths[role], value)
        return example

    def _check_example(self, example: Any) -> None:
        paths = [self._path(example, role) for role in self._fields]
        if paths[0] and not has_only_labels(example, field_at(example, paths[0])):
            self._check_others(example, paths)

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        if len(self._fields) > 1:  # It has named them itself, by key or by their place in the list.
            is_by_key = any(type(name) is str and name in fields for name in self._fields.values())
            sample = fields if is_by_key else tuple(fields.values())
            changed = self._apply_random(sample, rng or globally_seeded(), checks=False)
            return list(changed.values() if is_by_key else changed)
        return self._draw_together(fields, rng, blends=self._moves_data)

    def _draw_values(self, values: Values, rng: np.random.Generator) -> Any:
        inputs, restore = _wrapped(values)
        with _repeatable(int(rng.integers(1 << 63))):
            if len(inputs) == 1:
                return restore({"image": self._transform(inputs["image"])})
            return restore(self._transform(inputs))

    def _path(self, sample: Any, role: str) -> Path:
        field = self._fields[role]
        if (key := _key(sample, field)) is not None:
            return (key,)
        if isinstance(sample, tuple | list):
            for position, target in enumerate(sample):
                if isinstance(target, Mapping) and field in target:
                    return position, field
        if role == field == "image" and (not isinstance(sample, Mapping) or data_key(sample, self)):
            return () if (key := self._data_key(sample)) is None else (key,)
        found = f"the keys {list(sample)}" if isinstance(sample, Mapping) else type(sample).__name__
        raise ArgumentError(
            f"Torchvision: the sample ({found}) has no field {field!r}. "
            f"Pass {role}= the key or position of the field that holds it."
        )


def _key(sample: Any, field: Field) -> Field | None:
    if isinstance(sample, Mapping):
        return field if field in sample else None
    if not isinstance(sample, tuple | list):
        return None
    if isinstance(field, int):
        return field % len(sample) if -len(sample) <= field < len(sample) else None
    names: tuple[str, ...] = getattr(sample, "_fields", ())
    return names.index(field) if field in names else None


def _is_geometric(transform: Any) -> bool:
    steps = getattr(transform, "transforms", ())
    return type(transform).__module__ in _GEOMETRIC or any(map(_is_geometric, steps))


@contextlib.contextmanager
def _repeatable(seed: int) -> Iterator[None]:
    """Seeds torch on one thread, as in a worker: a sum's rounding depends on the threads."""
    import torch

    generator, threads = torch.default_generator, torch.get_num_threads()
    state = generator.get_state()
    try:
        generator.manual_seed(seed)
        if threads > 1:
            torch.set_num_threads(1)
        yield
    finally:
        generator.set_state(state)
        if threads > 1:
            torch.set_num_threads(threads)


def _wrapped(values: Values) -> tuple[Values, Callable[[Any], Values]]:
    """Copies of an "image" and of any "mask", "boxes" and "labels", and the way back."""
    fields = {"image": _image(values["image"])}
    size = tuple(fields["image"][0].shape[-2:])
    if "mask" in values:
        fields["mask"] = _mask(values["mask"], size, len(values.get("boxes", ())))
    if "boxes" in values:
        fields["boxes"] = _boxes(values["boxes"], size)
    if "labels" in values:
        fields["labels"] = _labels(values["labels"])
    inputs = {role: tensor for role, (tensor, _) in fields.items()}
    if "boxes" in inputs and "labels" in inputs:
        count, shape = len(inputs["boxes"]), tuple(inputs["labels"].shape)
        if shape[:1] != (count,):
            raise ValueError(
                f"there are {count} boxes, but labels of shape {shape}. Give one each."
            )

    def restore(results: Any) -> Values:
        if not isinstance(results, Mapping) or not results.keys() >= fields.keys():
            raise TypeError(f"the transform must return a dict with the keys {list(fields)}.")
        return {role: back(results[role]) for role, (_, back) in fields.items()}

    return inputs, restore


def _tensor(array: Any, dtype: Any = None) -> Any:
    """A copy, since some transforms work in place."""
    import torch

    return torch.from_numpy(np.array(array, dtype, order="C"))


def _array(tensor: Any) -> Image:
    if not hasattr(tensor, "numpy"):
        raise TypeError(
            f"the transform must return one tensor for each field, not a {type(tensor).__name__}."
        )
    array: Image = tensor.numpy()
    return array


def _image(value: Any) -> Wrapped:
    from torchvision import tv_tensors

    is_clip = isinstance(value, np.ndarray) and value.ndim == 4 and value.shape[3] <= 4
    image = value if is_clip else as_image(value)
    is_flat = image.ndim == 2

    def back(result: Any) -> Image:
        if is_pillow(result):
            return as_image(result)
        planes = _array(result)
        return planes[0] if is_flat and planes.shape[:-2] == (1,) else _channels_last(planes)

    # The channels stay last in memory, where torch resizes fastest.
    tensor = _tensor(np.atleast_3d(image)).movedim(-1, -3)
    return (tv_tensors.Video if is_clip else tv_tensors.Image)(tensor), back


def _channels_last(planes: Image) -> Image:
    if planes.ndim < 3:
        return planes
    is_planar = planes.ndim == 3 and len(planes) == 3 and planes.strides[2] == planes.itemsize
    if is_planar and planes.dtype in (np.uint8, np.float32):  # several times as fast as NumPy
        merged: Image = opencv().merge(list(planes))
        return merged
    return np.ascontiguousarray(np.moveaxis(planes, -3, -1))


def _mask(value: Any, size: tuple[int, ...], boxes: int) -> Wrapped:
    from torchvision import tv_tensors

    if isinstance(value, bytes | bytearray | memoryview):
        raise TypeError('the mask is encoded. Decode it first, with Decode(mode="unchanged").')
    mask = np.asarray(value)
    if mask.shape == (0,):
        mask = np.empty((0, *size), np.uint8)
    has_channels = mask.ndim == 3 and mask.shape[1:] != size
    planes = np.moveaxis(mask, 2, 0) if has_channels else mask
    if planes.shape[-2:] != size:
        raise ValueError(
            f"the mask has shape {mask.shape}, but the image's height and width are {size}. "
            "Leave all resizing and cropping before this to vision.Torchvision."
        )
    # SanitizeBoundingBoxes takes a first axis as long as the boxes for objects, also if it holds
    # rows or channels. So those get another before them, of a different length.
    is_stacked = boxes > 0 and (mask.ndim == 2 or has_channels)
    if is_stacked:
        planes = np.broadcast_to(planes, (2 if boxes == 1 else 1, *planes.shape))
    # Few of torch's operations take wide unsigned integers.
    is_widened = mask.dtype.kind == "u" and mask.itemsize > 1

    def back(result: Any) -> Image:
        array = _array(result).astype(mask.dtype) if is_widened else _array(result)
        if is_stacked and not len(array):
            raise ValueError(
                "a second SanitizeBoundingBoxes dropped the whole mask with the last box. "
                "Give each of them its own vision.Torchvision."
            )
        array = array[0] if is_stacked else array
        return _channels_last(array) if has_channels else np.ascontiguousarray(array)

    return tv_tensors.Mask(_tensor(planes, np.int64 if is_widened else None)), back


def _boxes(value: Any, size: tuple[int, ...]) -> Wrapped:
    from torchvision import tv_tensors

    if isinstance(value, tv_tensors.BoundingBoxes):
        return value.clone(), _array
    # Integers would be cut off at each step.
    boxes = np.asarray(value).astype(np.float32)
    boxes = boxes.reshape(0, 4) if boxes.shape == (0,) else boxes
    if boxes.shape[1:] != (4,):
        raise ValueError(f"boxes must be rows of x1, y1, x2, y2, not of shape {boxes.shape}.")
    return tv_tensors.BoundingBoxes(_tensor(boxes), format="XYXY", canvas_size=size), _array


def _labels(value: Any) -> Wrapped:
    labels = np.asarray(value)
    if labels.dtype.kind in "biuf":
        is_untyped = not labels.size and not hasattr(value, "dtype")
        return _tensor(labels, np.int64 if is_untyped else None), _array
    if not labels.ndim:
        raise TypeError(f"labels must be numbers or a list, not a {type(value).__name__}.")
    # A tensor can't hold names, so their positions stand for them.
    return _tensor(np.arange(len(labels))), lambda kept: [value[n] for n in kept.tolist()]
