"""The errors and the warning that users meet."""

from typing import Any

from feedline.protocol.errors import FeedlineError as FeedlineError
from feedline.protocol.errors import FeedlineWarning as FeedlineWarning


class ArgumentError(FeedlineError, ValueError, TypeError):
    """An argument has the wrong type or value, or the pipe that it builds can't work.

    Examples:
        >>> fl.source([1]).batch(0)
        Traceback (most recent call last):
        feedline.errors.ArgumentError: batch: batch_size must be an integer of at least 1, not 0.
    """


class DataError(FeedlineError, ValueError):
    """A file is missing, damaged or not in the expected format.

    Examples:
        >>> datasets.TextLines("missing.txt")
        Traceback (most recent call last):
        feedline.errors.DataError: ...missing.txt...
    """


class UnreachableError(DataError):
    """A file can't be had at the moment, whatever is in it."""


class OutageError(UnreachableError):
    """A server failed every retry, which took seconds. Other requests probably would too."""


class StateError(FeedlineError, ValueError):
    """A saved state doesn't fit this loader.

    Examples:
        >>> state = fl.Loader(fl.source([1]), seed=1).state_dict()
        >>> fl.Loader(fl.source([1]), seed=2).load_state_dict(state)
        Traceback (most recent call last):
        feedline.errors.StateError: ... it was saved with seed 1, not 2. ...
    """


class BatchError(FeedlineError, ValueError):
    """Samples can't be made into one batch.

    Attributes:
        row: The odd sample's place in the batch, if it is known.

    Examples:
        >>> try:
        ...     batchify.Stack()([np.zeros(2), np.zeros(2), np.zeros(3)])
        ... except fl.BatchError as error:
        ...     print(error.row)
        2
    """

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class SampleError(FeedlineError):
    """A source or a function failed on a sample. The message has the worker's traceback.

    Attributes:
        index: The sample's index in its source.
        stage: The operation that failed.

    Examples:
        >>> try:
        ...     list(fl.source(["1", "x"]).map(int))
        ... except fl.SampleError as error:
        ...     print(error.stage, error.index)
        map(int) 1
    """

    def __init__(self, message: str, index: int | None = None, stage: str = "") -> None:
        super().__init__(message)
        self.index = index
        self.stage = stage
        self._origins: Any = None

    @property
    def origins(self) -> list[Any]:
        """The `Origin` of the sample, or of each of the samples in the element that failed."""
        return self._origins.value if self._origins else []


class AmbiguityError(ArgumentError):
    """The pipe is at fault and not the data, so `on_error` doesn't leave the sample out."""
