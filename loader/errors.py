"""The errors and the warning that users meet."""

from typing import Any

from feedline.protocol.errors import FeedlineError as FeedlineError
from feedline.protocol.errors import FeedlineWarning as FeedlineWarning


class ArgumentError(FeedlineError, ValueError, TypeError):
    """An argument has the wrong type or value, or the pipe that it builds can't work."""


class DataError(FeedlineError, ValueError):
    """A file is missing, damaged or not in the expected format."""


class UnreachableError(DataError):
    """A file can't be had at the moment, whatever is in it."""


class OutageError(UnreachableError):
    """A server failed every retry, which took seconds. Other requests probably would too."""


class StateError(FeedlineError, ValueError):
    """A saved state doesn't fit this loader."""


class BatchError(FeedlineError, ValueError):
    """Samples can't be made into one batch; `row` is the place in it of the odd one."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class SampleError(FeedlineError):
    """The operation `stage` failed on the sample with the source index `index`."""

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
