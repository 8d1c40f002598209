"""The three kinds of transform: of a batch, of an example, and of an example's data."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batchify.containers import rebuild
from feedline.batchify.deferred import Unfinished
from feedline.errors import ArgumentError
from feedline.transforms.unchanged import warn_of_annotations


class BatchTransform(ABC):
    """Turns a batch into anything. Subclasses define `apply_batch`."""

    # Whether its results are far larger than its inputs.
    _bulky = False

    @abstractmethod
    def apply_batch(self, batch: Any) -> Any: ...

    def __call__(self, batch: Any, /) -> Any:
        return self.apply_batch(batch)

    @property
    def builtin(self) -> bool:
        """Whether applying it runs none of the user's code. False for a user's subclass."""
        return type(self).__module__.startswith("feedline.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Transform(BatchTransform):
    """Changes one example at a time. Subclasses define `apply`."""

    @abstractmethod
    def apply(self, example: Any) -> Any: ...

    def apply_batch(self, batch: Sequence[Any]) -> Any:
        return [self.apply(example) for example in batch]

    def _apply_for(self, reader: Any, example: Any) -> Any:
        """`apply`, where the result goes to the built-in transform `reader` and nowhere else."""
        return self.apply(example)

    def _apply_stacked(self, columns: Any) -> Any | None:
        """Transform a whole stacked batch at once, or return None to have `apply` used instead.

        `columns` has the structure of one sample, and each leaf is a numeric array, maybe
        deferred, with a leading batch axis. It must not be changed. The result must equal, bit for
        bit, the stacked results of `apply` on each row.
        """
        return None

    def __call__(self, example: Any, /) -> Any:
        return self.apply(example)


class TensorTransform(Transform):
    """Changes only an example's data. Subclasses define `__call__`, from array to array.

    The data is the first field of a tuple or list (`data` of an `Example`), the key "data" of a
    mapping, or the example itself if that is an array or tensor.
    """

    # Whether it leaves the data that it is given unchanged, and returns no view of it.
    _only_reads = False
    # Whether a mask or boxes that fit an image no longer fit its result.
    _moves_pixels = False
    # Whether it is a variant that `_deferring` made.
    _is_deferred = False
    # If it decodes files: the extensions, which spaces separate, that it handles in `Pipe.decode`.
    _extensions = ""

    @abstractmethod
    def __call__(self, tensor: Any, /) -> Any: ...

    def apply(self, example: Any) -> Any:
        return self._with_data_changed(example, self)

    def _deferring(self) -> "TensorTransform | None":
        """A variant that leaves its arithmetic for `Stack` to do in one pass, if there is one.

        Only `Normalize` and `Stack` can take its results.
        """
        return None

    def _with_data_changed(self, example: Any, change: Callable[[Any], Any]) -> Any:
        key = self._data_key(example)
        if key is None:
            return change(example)
        if self._moves_pixels:
            warn_of_annotations(self, example, example[key])
        fields = dict(enumerate(example) if key == 0 else example)
        fields[key] = change(example[key])
        return rebuild(example, fields)

    def _data_key(self, example: Any) -> int | str | None:
        """Where the example holds its data; None if it is the data."""
        if isinstance(example, (tuple, list)) and example:  # a union would be built each time
            return 0
        if hasattr(type(example), "__array__") or isinstance(example, Unfinished):
            return None
        if isinstance(example, numbers.Number | bytes):
            return None
        if isinstance(example, Mapping):
            if "data" in example:
                return "data"
            found = f'a mapping with the keys {list(example)} and no "data"'
        elif hasattr(example, "__array_interface__"):  # Pillow's images have only this.
            return None
        else:
            found = f"a sample of type {type(example).__name__}"
        raise ArgumentError(
            f"{self!r} can't find the data in {found}. "
            "Name the field to change: .map(fn, input_col=...)."
        )


class RandomTransform(TensorTransform):
    """Changes an example's data with draws that `map` keys by its position. Define `_draw`.

    Called directly, it takes its seed from NumPy's global generator. A pipe seeds that for each
    call of a user's function, so the draws repeat there too.
    """

    # Whether it is given each batch whole, instead of each example in it.
    _takes_batches = False
    # Whether it has a `_draw_for_stack`, and whether that takes the results of another's.
    _can_defer = _takes_deferred = False

    @abstractmethod
    def _draw(self, data: Any, rng: np.random.Generator) -> Any: ...

    def _apply_random(self, example: Any, rng: np.random.Generator) -> Any:
        return self._with_data_changed(example, lambda data: self._draw(data, rng))

    def _draw_for_stack(self, data: Any, rng: np.random.Generator) -> Any:
        """`_draw`, where the result may be a view of the data, or be left for `Stack` to make."""
        return self._draw(data, rng)

    def _apply_for_stack(self, example: Any, rng: np.random.Generator) -> Any:
        return self._with_data_changed(example, lambda data: self._draw_for_stack(data, rng))

    def apply(self, example: Any) -> Any:
        return self._apply_random(example, _globally_seeded())

    def __call__(self, data: Any, /) -> Any:
        return self._draw(data, _globally_seeded())


def _globally_seeded() -> np.random.Generator:
    return np.random.default_rng(np.random.randint(1 << 62))
