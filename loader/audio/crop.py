"""Cutting a piece out of a sound."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import arguments
from feedline.errors import DataError
from feedline.transforms.base import Fields, RandomTransform
from feedline.transforms.companions import Path, field_at, fields_in, shape_of


class RandomCrop(RandomTransform):
    """Takes so many samples in a row, from a random place. A shorter sound is a bad sample.

    Examples:
        >>> audio.RandomCrop(8000)(np.zeros(16_000, np.float32)).shape
        (8000,)

    Notes:
        It refuses to leave behind another array that is as long as the sound. In `map`,
        `input_col=[0, 1]` crops both at one place, and `input_col=0` or `["key"]` only one.
    """

    _moves_data = True

    def __init__(self, samples: int) -> None:
        self._samples = arguments.integer("RandomCrop: samples", samples, 1)

    def _check_others(self, sample: Any, changed: Sequence[Path]) -> None:
        sound = shape_of(field_at(sample, changed[0]))
        for path, name, value in fields_in(sample) if sound else ():
            if path not in changed and sound[0] in shape_of(value):
                raise self._leaving(sample, changed, name, "which is as long as the sound")

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        lengths = {name: np.shape(value)[:1] for name, value in fields.items()}
        if len(set(lengths.values())) > 1:
            shapes = {name: np.shape(value) for name, value in fields.items()}
            raise DataError(
                f"one crop needs sounds of one length on their first axis, and met the shapes "
                f"{shapes}. Cut them to one length with a map."
            )
        return super()._apply_together(fields, rng)

    def _draw(self, data: Any, rng: np.random.Generator) -> NDArray[Any]:
        sound = np.asarray(data)
        if sound.ndim not in (1, 2):
            found = f"the shape {sound.shape}" if sound.ndim else f"a {type(data).__name__}"
            raise TypeError(
                f"it needs an array of (samples,) or (samples, channels), not {found}. Put "
                "audio.Decode(rate) before it, or name the field with input_col."
            )
        if len(sound) < self._samples:
            layout = f", as its shape {sound.shape} is (samples, channels)" * (sound.ndim - 1)
            raise DataError(
                f"the sound is too short for a crop of {self._samples:,} samples: it has "
                f"{len(sound):,}{layout}. Pad it with a map, or filter it out."
            )
        start = rng.integers(len(sound) - self._samples + 1)
        # A view would keep the whole sound in memory.
        return sound[start : start + self._samples].copy()
