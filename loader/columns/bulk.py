"""Built-in functions of one element that are quicker on many."""

from typing import Any


class BulkFunction:
    """`map` gives it whole tasks as columns, with no `batched=True`.

    It changes no input, draws nothing, and gives each row the result of a call on that row alone.
    """

    def __call__(self, element: Any) -> Any:
        raise NotImplementedError

    def apply_columns(self, columns: Any) -> Any:
        """The results as columns. After an exception, each element is tried alone."""
        raise NotImplementedError
