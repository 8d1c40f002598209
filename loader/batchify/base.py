"""The interface of batchify functions, and their error for a sample that doesn't fit."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from feedline.columns.kinds import unstack
from feedline.errors import BatchError

# How messages refer to a sample, before any field of it is named.
WHOLE_SAMPLE = "sample"


class BatchifyFunction(ABC):
    """Makes one batch out of a list of samples.

    Subclass it and write `__call__` for a function that has settings. `collate` and `Group` also
    take any plain function of a list.

    Examples:
        >>> class Total(batchify.BatchifyFunction):
        ...     def __call__(self, samples):
        ...         return sum(samples)
        >>> list(fl.source([1, 2, 3, 4]).batch(2).collate(Total()))
        [3, 7]
    """

    @abstractmethod
    def __call__(self, samples: Sequence[Any]) -> Any: ...

    @property
    def builtin(self) -> bool:
        """Whether a call runs none of the user's code. False for a user's subclass."""
        return type(self).__module__.startswith("feedline.batchify.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class FieldBatchify(BatchifyFunction):
    """A batchify function whose errors name the nested field that it was given."""

    def __call__(self, samples: Sequence[Any]) -> Any:
        if type(samples) is not list:
            is_sequence = isinstance(samples, Sequence) and not isinstance(samples, str | bytes)
            if not is_sequence and not getattr(samples, "ndim", 0):
                raise BatchError(
                    f"{self!r} takes a list of samples, not one {type(samples).__name__}. "
                    "Put .batch(n) before it."
                )
            samples = list(samples)
        if not samples:
            raise BatchError(f"{self!r} got an empty batch. Filter out empty batches before it.")
        return self.combine(samples, WHOLE_SAMPLE)

    @abstractmethod
    def combine(self, values: Sequence[Any], field: str) -> Any:
        """Batch the values, at least one, of the `field` written like `sample['image'][0]`."""

    def combine_column(self, column: Any, field: str) -> Any:
        """What `combine` makes of the rows of a column, or of a tuple or dict of columns.

        Override it where that needs no Python object for each row. After an exception the loader
        calls `combine`, whose error is the one that users see.
        """
        return self.combine(unstack(column), field)


_PAD_OR_LIST = (
    "Pad the field with batchify.Pad or keep it as a list with batchify.AsList; "
    "batchify.Group gives each field its own function."
)


def mismatch(
    field: str, traits: Sequence[Hashable], descriptions: Sequence[str], remedy: str = _PAD_OR_LIST
) -> BatchError:
    """The error for rows whose `traits` differ. A description reads like "has shape (3,)"."""
    # By majority, since the first sample is as likely as any to be the odd one.
    usual = traits.index(Counter(traits).most_common(1)[0][0])
    odd = next(row for row, trait in enumerate(traits) if trait != traits[usual])
    return BatchError(
        f"{field} {descriptions[odd]} in row {odd} of the batch, "
        f"but {descriptions[usual]} in row {usual}. {remedy}",
        row=odd,
    )
