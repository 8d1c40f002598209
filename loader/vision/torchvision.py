"""torchvision's v2 transforms on HWC arrays, under Feedline's keyed draws."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline import arguments
from feedline.errors import ArgumentError
from feedline.transforms.base import Fields, RandomTransform, globally_seeded, with_one_draw
from feedline.transforms.companions import Path, field_at, has_only_labels, replaced
from feedline.transforms.v2 import V2
from feedline.vision import together, tv_tensors

Field = str | int
# RandAugment and its kin also shear, shift and rotate.
_GEOMETRIC = f"{V2}._geometry", f"{V2}._auto_augment"


class Torchvision(RandomTransform):
    """Applies a torchvision v2 transform to an image, and to its mask, boxes and labels with it.

    The arguments name fields by key or position, also within a dict that is an example's target.
    A sample without the field "image" has its image where other transforms find their data.
    Boxes are rows of x1, y1, x2, y2 in pixels. Images stay HWC arrays.
    """

    _augments = True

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

    @property
    def builtin(self) -> bool:
        return False

    def __call__(self, sample: Any, /) -> Any:
        return self.apply(sample)

    def _apply_random(self, example: Any, rng: np.random.Generator, checks: bool = True) -> Any:
        paths = {role: self._path(example, role) for role in self._fields}
        if len(set(paths.values())) < len(paths):
            raise ArgumentError(f"Torchvision: {self._fields} names one field twice.")
        values = {role: field_at(example, path) for role, path in paths.items()}
        if paths["image"] and checks and not has_only_labels(example):
            self._check_others(example, list(paths.values()))
        for role, value in self._draw(values, rng).items():
            example = replaced(example, paths[role], value)
        return example

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        if len(self._fields) > 1:  # It has named them itself, by key or by their place in the list.
            is_by_key = any(
                field in fields for field in self._fields.values() if type(field) is str
            )
            sample = fields if is_by_key else tuple(fields.values())
            changed = self._apply_random(sample, rng or globally_seeded(), checks=False)
            return list(changed.values() if is_by_key else changed)
        image, masks = together.image_and_masks(self, fields, blends=self._moves_data)
        if self._moves_data:
            together.check_one_size(self, fields, image)
        return [
            self._draw({"image": image, "mask": value}, same)["mask"]
            if name in masks
            else self._draw({"image": value}, same)["image"]
            for name, (value, same) in zip(fields, with_one_draw(fields, rng), strict=True)
        ]

    def _draw(self, values: Any, rng: np.random.Generator) -> Any:
        inputs, restore = tv_tensors.wrapped(values)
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
        if role == field == "image" and (not isinstance(sample, Mapping) or "data" in sample):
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
