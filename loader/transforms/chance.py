"""Transforms that are applied by chance: to an example, to a batch, or on the training device."""

import inspect
import math
import numbers
import reprlib
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline.transforms.base import (
    BatchTransform,
    Fields,
    RandomTransform,
    TensorTransform,
    Transform,
    globally_seeded,
)
from feedline.transforms.companions import ViewTuple
from feedline.transforms.compose import Compose, Lambda, Step, applied_together
from feedline.transforms.device_draws import drawn_from
from feedline.transforms.field_names import DATA_NAMES

Steps = tuple[BatchTransform, ...]
# One transform, or several in a row.
Entry = Step | Sequence[Step]


class Branching(RandomTransform):
    """Holds rows of steps, whose random ones take their draws in turn from its own generator."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        if not isinstance(entries, list | tuple) or not entries:
            raise ArgumentError(
                f"{type(self).__name__} needs a list of at least one transform, not "
                f"{reprlib.repr(entries)}."
            )
        self._branches = [Compose(entry).steps for entry in entries]
        self._steps = [step for branch in self._branches for step in branch]
        self._moves_data = any(getattr(step, "_moves_data", False) for step in self._steps)
        self._augments = any(getattr(step, "_augments", False) for step in self._steps)
        self._takes_batches = any(map(_takes_batches, self._steps))
        # After any other step, such as a function, the example may have other fields.
        self._leading: list[Any] = [
            step
            for branch in self._branches
            for step in takewhile(lambda step: isinstance(step, TensorTransform), branch)
        ]

    @property
    def builtin(self) -> bool:
        return super().builtin and all(step.builtin for step in self._steps)

    def _check_fields(self, fields: Fields) -> None:
        for step in self._leading:
            step._check_fields(fields)

    def _run(self, steps: Steps, value: Any, rng: np.random.Generator) -> Any:
        for step in steps:
            if self._takes_batches and isinstance(value, list) and not _takes_batches(step):
                value = [_applied(step, example, rng) for example in value]
            else:
                value = _applied(step, value, rng)
        return value


def _takes_batches(step: BatchTransform) -> bool:
    return not isinstance(step, Transform) or getattr(step, "_takes_batches", False)


def _applied(step: BatchTransform, value: Any, rng: np.random.Generator) -> Any:
    if draw := getattr(step, "_apply_random", None):  # `isinstance` is slow with abstract classes
        return draw(value, rng)
    return step.apply(value) if isinstance(step, Transform) else step.apply_batch(value)


class _ByChance(Branching):
    """Its steps are given the whole example, and find their fields as they do in `map`.

    Steps that aren't drawn check the example too, so that a refusal doesn't wait for a rare draw.
    """

    @abstractmethod
    def _chosen(self, rng: np.random.Generator) -> Steps: ...

    def _draw(self, data: Any, rng: np.random.Generator) -> Any:
        return self._run(self._chosen(rng), data, rng)

    def _apply_random(self, example: Any, rng: np.random.Generator) -> Any:
        if not self._takes_batches and type(example) is not np.ndarray:
            if _has_views(example):
                return super()._apply_random(example, rng)
            self._check_example(example)
        return self._draw(example, rng)

    def _check_example(self, example: Any) -> None:
        for step in self._leading:
            step._check_example(example)

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        self._check_fields(fields)
        rng = rng or globally_seeded()
        return applied_together(self._chosen(rng), fields, rng)

    def __call__(self, value: Any, /, generator: Any = None) -> Any:
        """With a torch generator it is an `on_device` function, as its members must then be."""
        if generator is None:
            return self.apply(value)
        for step in self._steps:  # all, so that the error doesn't wait for a rare draw
            self._check_takes_generator(step)
        for step in self._chosen(drawn_from(generator)):
            function: Any = step.fn if isinstance(step, Lambda) else step
            value = function(value, generator)
        return value

    def _check_takes_generator(self, step: BatchTransform) -> None:
        if isinstance(step, TensorTransform) and len(inspect.signature(step).parameters) < 2:
            raise ArgumentError(
                f"{type(self).__name__}: {step!r} is no on_device function, which takes a batch "
                "and a generator. Apply it with map."
            )


def _has_views(example: Any) -> bool:
    # Not by `data_key`, since the steps may be functions that take any sample.
    if isinstance(example, (tuple, list)):
        return type(example) is ViewTuple or (bool(example) and type(example[0]) is ViewTuple)
    return hasattr(example, "keys") and any(
        name in example and type(example[name]) is ViewTuple for name in DATA_NAMES
    )


class RandomApply(_ByChance):
    """With probability `p` applies all of `transforms` in order, and otherwise none.

    Examples:
        >>> jitter = transforms.RandomApply([vision.ColorJitter(0.4), vision.GaussianBlur(3)], 0.8)
        >>> jitter(np.zeros((8, 8, 3), np.uint8)).shape
        (8, 8, 3)

    Notes:
        To mix only some batches, use the `p` of `MixUp` or `CutMix` instead. A batch that
        `RandomApply` passes over keeps its labels as class numbers.
    """

    def __init__(self, transforms: Entry, p: float = 0.5) -> None:
        super().__init__([transforms])
        if not isinstance(p, numbers.Real) or not 0 <= float(p) <= 1:
            raise ArgumentError(
                f"RandomApply: p must be a number from 0 to 1, not {reprlib.repr(p)}. "
                "Give several transforms as one list."
            )
        self._p: float = float(p)

    def _chosen(self, rng: np.random.Generator) -> Steps:
        return self._branches[0] if rng.random() < self._p else ()


class RandomChoice(_ByChance):
    """Applies one of `transforms`, each of which may be a list. `p` has a weight for each.

    Examples:
        >>> mix = transforms.RandomChoice([vision.MixUp(0.8, 10), vision.CutMix(1, 10)], p=[1, 3])
        >>> pipe = fl.source([(np.zeros((8, 8, 3), np.uint8), 7)] * 4).batch(4).collate().map(mix)
        >>> [labels.shape for images, labels in pipe]
        [(4, 10)]
    """

    def __init__(self, transforms: Sequence[Entry], p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        weights: Any = [1] * len(transforms) if p is None else p
        is_list = isinstance(weights, list | tuple | np.ndarray) and len(weights) == len(transforms)
        are_numbers = is_list and all(isinstance(w, numbers.Real) for w in weights)
        if not are_numbers or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise ArgumentError(
                f"RandomChoice: p must be {len(transforms)} weights, one for each transform, that "
                f"are not negative and not all 0, not {reprlib.repr(p)}."
            )
        sums = list(accumulate(map(float, weights)))
        self._bounds = [each / sums[-1] for each in sums]

    def _chosen(self, rng: np.random.Generator) -> Steps:
        return self._branches[bisect_right(self._bounds, rng.random())]
