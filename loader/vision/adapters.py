"""Other libraries' transforms, under Feedline's keyed draws."""

from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline.transforms.base import RandomTransform
from feedline.vision.images import as_image


class Albumentations(RandomTransform):
    """Applies an Albumentations transform or `Compose` to the image, seeded for each sample."""

    def __init__(self, transform: Any) -> None:
        if not callable(transform) or not hasattr(transform, "set_random_seed"):
            raise ArgumentError(
                "Albumentations needs a transform with set_random_seed, as in albumentations 2, "
                f"not a {type(transform).__name__}."
            )
        self._transform = transform

    @property
    def builtin(self) -> bool:
        return False

    def _draw(self, image: Any, rng: np.random.Generator) -> Any:
        self._transform.set_random_seed(int(rng.integers(1 << 32)))
        return self._transform(image=as_image(image))["image"]
