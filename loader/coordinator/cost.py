"""How many positions make a good task, from what earlier tasks cost."""

import math

from feedline.protocol.messages import STEP_PART_BYTES

# Long enough to make a task's messages cheap, short enough to share work evenly.
TASK_SECONDS = 0.02
# A task that reads many sources may be longer, so that their fixed costs stay a small part of it.
_SECONDS_A_SOURCE, _LONGEST_TASK_SECONDS = 0.001, 0.08
# So may a task of elements, whose messages also cost the sequencer, once that is so small a part
# of the stage's work so far that an uneven end doesn't matter.
_PART_OF_WORK = 0.02
LARGEST_TASK = 4096
_GROWTH = 4
_MEMORY, _MEMORY_OF_LARGEST = 0.7, 0.998


class Cost:
    """The time and bytes that a position of one stage takes, as a moving average over its tasks."""

    def __init__(self, sources: int = 1, has_elements: bool = False) -> None:
        wanted = min(sources * _SECONDS_A_SOURCE, _LONGEST_TASK_SECONDS)
        self._task_seconds = max(wanted, TASK_SECONDS)
        self._has_elements, self._worked = has_elements, 0.0
        self.task_size = 1
        self.seconds_each: float | None = None
        self.bytes_each = float(STEP_PART_BYTES)
        self.largest_bytes = 0.0
        self._positions = self._seconds = self._bytes = 0.0

    def record(self, positions: int, seconds: float, size: int) -> None:
        """`positions` is 0 for one part of a position that has many."""
        self._positions = self._positions * _MEMORY + max(positions, 1)
        self._seconds = self._seconds * _MEMORY + seconds
        self._bytes = self._bytes * _MEMORY + size
        self.largest_bytes = max(self.largest_bytes * _MEMORY_OF_LARGEST, size)
        self.seconds_each = self._seconds / self._positions
        self.bytes_each = self._bytes / self._positions
        if self._has_elements:
            self._worked += seconds
            wanted = min(self._worked * _PART_OF_WORK, _LONGEST_TASK_SECONDS)
            self._task_seconds = max(self._task_seconds, wanted)
        limit = min(
            LARGEST_TASK,
            # Rounded up, or steps of just over half that time would each pay for a task.
            math.ceil(self._task_seconds / max(self.seconds_each, 1e-9)),
            STEP_PART_BYTES / max(self.bytes_each, 1),
            self.task_size * _GROWTH if positions else 1,
        )
        self.task_size = max(int(limit), 1)
