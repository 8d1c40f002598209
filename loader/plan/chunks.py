"""Bounding the memory of a task, whose size was chosen from elements that may have been smaller."""

import math
import sys
from collections.abc import Callable
from typing import TypeVar

from feedline.graph.calls import RedoTask
from feedline.graph.contexts import TaskContext, TooLarge

T = TypeVar("T")

# One operation may always produce this many bytes, even if the task's result must be smaller.
_LEAST_BYTE_LIMIT = 16 << 20


class ChunkSize:
    """How many of a stage's positions go through its operations together."""

    def __init__(self) -> None:
        self._most = sys.maxsize

    def fit(
        self, context: TaskContext, count: int, part_bytes: int, work: Callable[[int], T]
    ) -> tuple[T, int]:
        """Call `work(size)` with a size of up to `count`, and return its result and that size.

        If an operation produces too many bytes, `work` is called again with a smaller size.
        """
        limit = max(2 * part_bytes, _LEAST_BYTE_LIMIT)
        while True:
            size = min(count, self._most)
            context.byte_limit = limit if size > 1 else sys.maxsize
            context.result_bytes.clear()
            context.tolerated.clear()
            try:
                result = work(size)
            except RedoTask:
                continue
            except TooLarge:
                self._most = max(size // 4, 1)
                continue
            finally:
                context.byte_limit = math.inf
            if size == self._most and max(context.result_bytes.values(), default=0) < limit / 4:
                self._most *= 2
            return result, size
