"""Several transforms in a row, and plain functions and the default collate as transforms.

Most of torchvision's v2 transforms pass NumPy images through unchanged, so they are recognized.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline import arguments, batchify
from feedline.batchify import BatchifyFunction
from feedline.errors import ArgumentError
from feedline.transforms.base import BatchTransform, Fields, TensorTransform, Transform
from feedline.transforms.companions import ViewTuple, fields_in, is_pillow

V2 = "torchvision.transforms.v2"
_TAKE_ARRAYS = "ToImage", "ToPILImage", "ToTensor", "Lambda", "Identity"
_stack = batchify.Stack()
Step = Callable[[Any], Any]


def ignores_arrays(function: Any) -> bool:
    """Whether it is a v2 transform of torchvision that passes NumPy images through."""
    if not str(type(function).__module__).startswith(V2):
        return False
    if steps := getattr(function, "transforms", None):
        return ignores_arrays(steps[0])
    return type(function).__name__ not in _TAKE_ARRAYS


def has_only_array_images(inputs: tuple[Any, ...]) -> bool:
    values = [value for _, _, value in fields_in(inputs)]
    if any(is_pillow(v) or (hasattr(v, "requires_grad") and v.ndim > 2) for v in values):
        return False
    return any(isinstance(value, np.ndarray) and value.ndim > 1 for value in values)


class _FromFunction(BatchTransform):
    builtin = False

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.fn = arguments.function(f"{type(self).__name__}: fn", fn)

    def _call(self, value: Any) -> Any:
        # Only a call outside `map` gets here with such a function, since `map` wraps it.
        if ignores_arrays(self.fn) and has_only_array_images((value,)):
            raise ArgumentError(
                f"torchvision's {type(self.fn).__name__} does nothing to NumPy images. "
                "Wrap it: vision.Torchvision(transform)."
            )
        return self.fn(value)


class BatchLambda(_FromFunction):
    """Calls `fn` on each batch.

    Examples:
        >>> list(fl.source(range(4)).batch(2).map(transforms.BatchLambda(sum)))
        [1, 5]
    """

    def apply_batch(self, batch: Any) -> Any:
        return self._call(batch)


class Lambda(_FromFunction, Transform):
    """Calls `fn` on each sample, also after `batch`.

    Examples:
        >>> list(fl.source(range(4)).batch(2).map(transforms.Lambda(str)))
        [['0', '1'], ['2', '3']]
    """

    def apply(self, example: Any) -> Any:
        return self._call(example)


class TensorLambda(_FromFunction, TensorTransform):
    """Calls `fn` on each sample's data, and keeps its other fields.

    Examples:
        >>> list(fl.source([(-2, "cat")]).map(transforms.TensorLambda(abs)))
        [(2, 'cat')]
    """

    def __call__(self, tensor: Any, /) -> Any:
        return self._call(tensor)


class Stack(BatchTransform):
    """Stacks each field of a batch's samples on a new first axis, as `collate()` does.

    Examples:
        >>> list(fl.source([(1, 10), (2, 20)]).batch(2).map(transforms.Stack()))
        [(array([1, 2]), array([10, 20]))]
    """

    def apply_batch(self, batch: Any) -> Any:
        return _stack(batch)


class Compose(Transform):
    """Applies transforms in order: `pipe.map(Compose(a, b))` is `pipe.map(a).map(b)`.

    Examples:
        >>> steps = transforms.Compose(vision.CenterCrop(4), vision.ToTensor())
        >>> steps(np.zeros((8, 8, 3), np.uint8)).shape
        (3, 4, 4)

    Notes:
        The attribute `steps` holds the transforms, flattened. A plain function becomes a `Lambda`,
        and a batchify function a `BatchLambda`. Called directly, a `Compose` takes a batch if any
        step does, and otherwise one sample.
    """

    def __init__(self, *transforms: Step | Sequence[Step]) -> None:
        given: Sequence[Any] = transforms
        if len(transforms) == 1 and isinstance(transforms[0], list | tuple):
            given = transforms[0]
        self.steps = tuple(step for transform in given for step in _steps_of(transform))

    @property
    def builtin(self) -> bool:
        return super().builtin and all(step.builtin for step in self.steps)

    def apply(self, example: Any) -> Any:
        for step in self.steps:
            if not isinstance(step, Transform):
                raise ArgumentError(
                    f"{step!r} in {self!r} takes a batch, not one example. "
                    "Call apply_batch with a list of examples."
                )
            example = step.apply(example)
        return example

    def _apply_together(self, fields: Fields, rng: None) -> list[Any]:
        return applied_together(self.steps, fields, None)

    def apply_batch(self, batch: Any) -> Any:
        collated = False
        for step in self.steps:
            if isinstance(step, Transform):
                batch = step.apply(batch) if collated else step.apply_batch(batch)
            else:
                batch = step.apply_batch(batch)
                # Samples that are lists stack to a list of fields, which looks like an uncollated
                # batch.
                collated = isinstance(step, Stack) or not isinstance(batch, list)
        return batch

    def __call__(self, value: Any, /) -> Any:
        per_example = all(isinstance(step, Transform) for step in self.steps)
        return self.apply(value) if per_example else self.apply_batch(value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.steps))})"


def applied_together(steps: Sequence[Any], fields: Fields, rng: Any) -> list[Any]:
    """Each field after the steps. A step draws once for all fields, and anew for each view."""
    for step in steps:
        values = list(fields.values())
        if all(type(value) is ViewTuple for value in values):
            views = (dict(zip(fields, view, strict=True)) for view in zip(*values, strict=True))
            results = [applied_together([step], view, rng) for view in views]
            values = list(map(ViewTuple, zip(*results, strict=True)))
        elif hasattr(step, "_apply_together"):
            values = step._apply_together(fields, rng)
        else:
            values = list(map(Compose(step).apply, values))
        fields = dict(zip(fields, values, strict=True))
    return list(fields.values())


def _steps_of(transform: Any) -> tuple[BatchTransform, ...]:
    if isinstance(transform, Compose):
        return transform.steps
    if isinstance(transform, BatchTransform):
        return (transform,)
    if isinstance(transform, BatchifyFunction):
        return (BatchLambda(transform),)
    if isinstance(transform, type) and issubclass(transform, BatchTransform | BatchifyFunction):
        name = transform.__name__
        raise ArgumentError(f"Compose got the class {name}. Pass an instance: {name}(...).")
    return (Lambda(arguments.function("Compose: each step", transform)),)
