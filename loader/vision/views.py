"""Several views of one image, for self-supervised training."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline.transforms.base import Fields, globally_seeded
from feedline.transforms.chance import Branching, Entry, Steps
from feedline.transforms.companions import ViewTuple
from feedline.transforms.compose import applied_together


class Views(Branching):
    """Replaces the image by a tuple of views, one for each transform, `Compose` or list given.

    Each view has its own draws, also in later transforms. Put `ToTensor` and `Normalize` after
    `Views`, where they write straight into the batch.

    Examples:
        >>> large, small = vision.RandomResizedCrop(16), vision.RandomResizedCrop(8)
        >>> pipe = fl.source([(np.zeros((40, 60, 3), np.uint8), 7)] * 4)
        >>> pipe = pipe.map(vision.Views([large, small])).map(vision.ToTensor())
        >>> ((views, labels),) = pipe.batch(4).collate()
        >>> [view.shape for view in views]
        [(4, 3, 16, 16), (4, 3, 8, 8)]

    Notes:
        With `input_col=["image", "mask"]` each field becomes a tuple, and a view's mask moves with
        its image. Otherwise `Views` refuses the samples that its entries would.

        A function in an entry gets a copy of the image. A later function gets the whole tuple. If
        it builds a new tuple, later transforms no longer know that as views with their own draws.
    """

    def __init__(self, transforms: Sequence[Entry]) -> None:
        super().__init__(transforms)
        if self._takes_batches:
            raise ArgumentError(
                f"{self!r} holds a transform of whole batches. Map that after batch and collate."
            )
        self._are_builtin = [all(step.builtin for step in steps) for steps in self._branches]

    def _draw(self, image: Any, rng: np.random.Generator) -> ViewTuple:
        views = (self._run(steps, own, rng) for steps, own in self._with_inputs(image))
        return _separate(views, image)

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        rng = rng or globally_seeded()
        views = [applied_together(steps, own, rng) for steps, own in self._with_inputs(fields)]
        return list(map(_separate, zip(*views, strict=True), fields.values()))

    def _with_inputs(self, value: Any) -> list[tuple[Steps, Any]]:
        """A user's function may work in place, which the other views must not see."""
        pairs = zip(self._branches, self._are_builtin, strict=True)
        return [(steps, value if builtin else copy.deepcopy(value)) for steps, builtin in pairs]


def _separate(views: Iterable[Any], image: Any) -> ViewTuple:
    """Views that no step changed are one array, which a later function may change in place."""
    if not isinstance(image, np.ndarray):
        return ViewTuple(views)
    return ViewTuple(
        view.copy() if isinstance(view, np.ndarray) and np.may_share_memory(view, image) else view
        for view in views
    )
