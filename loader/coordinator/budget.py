"""How much a job may make ahead of its client."""

from collections import Counter, deque

from feedline.protocol.messages import ELEMENT_PART_BYTES

# What may be under way or waiting for the client. Every worker may have two parts, however large.
BUDGET_BYTES = 96 << 20
FEWEST_PARTS_A_WORKER, MOST_PARTS_A_WORKER = 2, 8
# Credit returns in order, so without these a worker that is a little ahead would stand idle. The
# more workers there are, the further behind the slowest one is.
_FEWEST_SPARE_PARTS, _WORKERS_A_SPARE_PART = 2, 2
# Up to this many lanes of elements have a budget each: four stages, for two epochs.
_MOST_SEPARATE_LANES = 8
_SMALLEST_PART_BYTES = 64 << 10


def fewest_parts(workers: int) -> int:
    spare = max(workers // _WORKERS_A_SPARE_PART, _FEWEST_SPARE_PARTS)
    return FEWEST_PARTS_A_WORKER * workers + spare


class SharedBudget:
    """One budget for all of a job's lanes of elements, which applies once there are many.

    Each lane may then keep one part ready, or as many as the client has lately taken from it. So a
    source with most of a mix's weight gets most of the workers, and a rare one costs one part.
    """

    def __init__(self) -> None:
        # Totals over those lanes, which keep them current.
        self.lanes = self.parts = self.bytes = 0
        self.awaited_lane = -1
        self._last_taken: deque[int] = deque()
        self._times_taken: Counter[int] = Counter()

    @property
    def applies(self) -> bool:
        return self.lanes > _MOST_SEPARATE_LANES

    def note_taken(self, lane: int, workers: int) -> None:
        if lane == self.awaited_lane:  # or every lane in turn would keep a part past the budget
            self.awaited_lane = -1
        self._last_taken.append(lane)
        self._times_taken[lane] += 1
        while len(self._last_taken) > 2 * fewest_parts(workers):
            self._times_taken[oldest := self._last_taken.popleft()] -= 1
            if not self._times_taken[oldest]:
                del self._times_taken[oldest]

    def parts_for(self, lane: int) -> int:
        return max(self._times_taken[lane], 1)

    def part_bytes(self, workers: int) -> int:
        """So that the budget holds all the parts that `parts_for` allows."""
        each = BUDGET_BYTES // (self.lanes + 2 * fewest_parts(workers))
        return min(max(each, _SMALLEST_PART_BYTES), ELEMENT_PART_BYTES)

    def is_spent(self, workers: int) -> bool:
        """As it may be if single elements are larger than `part_bytes`."""
        return self.bytes >= BUDGET_BYTES and self.parts >= fewest_parts(workers)
