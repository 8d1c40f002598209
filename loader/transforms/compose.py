"""Several transforms in a row."""

from collections.abc import Callable, Sequence
from typing import Any

from feedline import arguments
from feedline.batchify import BatchifyFunction
from feedline.errors import ArgumentError
from feedline.transforms.base import BatchTransform, Fields, TensorTransform, Transform
from feedline.transforms.lambdas import BatchLambda, Lambda
from feedline.transforms.stack import Stack

Step = Callable[[Any], Any]


class Compose(Transform):
    """Applies transforms in order: `pipe.map(Compose(a, b))` is `pipe.map(a).map(b)`.

    `steps` holds them, flattened, with a plain function as a `Lambda` and a batchify function as
    a `BatchLambda`. Called directly it takes a batch if any step does, and otherwise an example.
    """

    def __init__(self, *transforms: Step | Sequence[Step]) -> None:
        given: Sequence[Any] = transforms
        if len(transforms) == 1 and isinstance(transforms[0], list | tuple):
            given = transforms[0]
        self.steps: tuple[BatchTransform, ...] = tuple(
            step for transform in given for step in _steps_of(transform)
        )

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
        for step in self.steps:
            if isinstance(step, TensorTransform):
                values = step._apply_together(fields, None)
            else:
                values = list(map(Compose(step).apply, fields.values()))
            fields = dict(zip(fields, values, strict=True))
        return list(fields.values())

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
