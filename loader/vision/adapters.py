"""Other libraries' transforms, under Feedline's keyed draws."""

from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline.transforms.base import Fields, RandomTransform, with_one_draw
from feedline.vision import together
from feedline.vision.images import as_image


class Albumentations(RandomTransform):
    """Applies an Albumentations transform or `Compose` to the image, seeded for each sample."""

    _augments = True

    def __init__(self, transform: Any) -> None:
        if not callable(transform) or not hasattr(transform, "set_random_seed"):
            raise ArgumentError(
                "Albumentations needs a transform with set_random_seed, as in albumentations 2, "
                f"not a {type(transform).__name__}."
            )
        self._transform = transform
        self._moves_data = _is_spatial(transform)

    @property
    def builtin(self) -> bool:
        return False

    def _draw(self, image: Any, rng: np.random.Generator) -> Any:
        self._transform.set_random_seed(int(rng.integers(1 << 32)))
        return self._transform(image=as_image(image))["image"]

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        image, masks = together.image_and_masks(self, fields, blends=True)
        if self._moves_data:
            together.check_one_size(self, fields, image)
        return [
            self._draw_mask(value, image, same) if name in masks else self._draw(value, same)
            for name, (value, same) in zip(fields, with_one_draw(fields, rng), strict=True)
        ]

    def _draw_mask(self, mask: Any, image: Any, rng: np.random.Generator) -> Any:
        self._transform.set_random_seed(int(rng.integers(1 << 32)))
        return self._transform(image=as_image(image), mask=np.asarray(mask))["mask"]


def _is_spatial(transform: Any) -> bool:
    is_dual = any(kind.__name__ == "DualTransform" for kind in type(transform).__mro__)
    return is_dual or any(map(_is_spatial, getattr(transform, "transforms", ())))
