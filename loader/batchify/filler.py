"""Telling a batchify function which of its samples only fill up a step."""

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

# The batch's length, its count of filler, and those samples if the function may move them.
_current: ContextVar[tuple[int, int, list[Any]]] = ContextVar("filler", default=(0, 0, []))


def call_with_filler(
    function: Callable[[Any], Any], batch: list[Any], count: int, keeps_order: bool
) -> Any:
    """`function(batch)`, where the last `count` samples are filler."""
    token = _current.set((len(batch), count, [] if keeps_order else batch[-count:]))
    try:
        return function(batch)
    finally:
        _current.reset(token)


def filler_in(samples: Sequence[Any]) -> int:
    """How many of the last samples are filler. None are, in a list that the user has rearranged."""
    length, count, filler = _current.get()
    is_same = len(samples) == length and all(map(operator.is_, samples[-count:], filler))
    return count if is_same else 0
