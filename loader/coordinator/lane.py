"""The coordinator's record of one lane: what is to do, in what tasks, and how far ahead."""

import bisect
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter

from feedline.protocol import messages
from feedline.protocol.messages import Frame, KnownCrash, Request, WorkerExited
from feedline.protocol.task_sizes import overlapping_size

# What may be under way or waiting for the client. Every worker may have two parts, however large.
BUDGET_BYTES = 96 << 20
FEWEST_PARTS_A_WORKER, MOST_PARTS_A_WORKER = 2, 8
# Credit returns in order, so without these a worker that is a little ahead would stand idle. The
# more workers there are, the further behind the slowest one is.
_FEWEST_SPARE_PARTS, _WORKERS_A_SPARE_PART = 2, 2
# Up to this many lanes of elements have a budget each: four stages, for two epochs.
_MOST_SEPARATE_LANES = 8
_SMALLEST_PART_BYTES = 64 << 10


@cache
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
        self.applies = False
        self.awaited_lane = -1
        self._last_taken: deque[int] = deque()
        self._times_taken: Counter[int] = Counter()

    def count_lanes(self, added: int) -> None:
        self.lanes += added
        self.applies = self.lanes > _MOST_SEPARATE_LANES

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
        return min(max(each, _SMALLEST_PART_BYTES), messages.ELEMENT_PART_BYTES)

    def is_spent(self, workers: int) -> bool:
        """As it may be if single elements are larger than `part_bytes`."""
        return self.bytes >= BUDGET_BYTES and self.parts >= fewest_parts(workers)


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
        self.bytes_each = float(messages.STEP_PART_BYTES)
        self.largest_bytes = 0.0
        self._positions = self._seconds = self._bytes = 0.0

    def record(self, positions: int, seconds: float, size: int) -> None:
        """`positions` is 0 for one part of a position that has many."""
        self._positions = self._positions * _MEMORY + max(positions, 1)
        self._seconds = self._seconds * _MEMORY + seconds
        self._bytes = self._bytes * _MEMORY + size
        self.largest_bytes = max(self.largest_bytes * _MEMORY_OF_LARGEST, size)
        self.seconds_each = self._seconds / self._positions
        self.bytes_each = max(self._bytes / self._positions, 1)
        if self._has_elements:
            self._worked += seconds
            wanted = min(self._worked * _PART_OF_WORK, _LONGEST_TASK_SECONDS)
            self._task_seconds = max(self._task_seconds, wanted)
        limit = min(
            LARGEST_TASK,
            # Rounded up, or steps of just over half that time would each pay for a task.
            math.ceil(self._task_seconds / max(self.seconds_each, 1e-9)),
            messages.STEP_PART_BYTES / self.bytes_each,
            self.task_size * _GROWTH if positions else 1,
        )
        self.task_size = max(int(limit), 1)


# So many of the parts that the client needs next may be made even if later ones have used up the
# credit.
RESERVED_PARTS = 2
# How often a call must kill or stall its worker before its sample is blamed. Once may be chance,
# such as a kill from outside or a stalled disk.
FATAL_DEATHS, FATAL_TIMEOUTS = 3, 2


@dataclass(slots=True)
class WorkRange:
    """The outputs of a request from (`start`, `skip`) up to position `stop`."""

    start: int
    skip: int
    stop: int
    request: Request
    frames: Sequence[Frame]
    # The worker that holds the position's unfinished generator.
    holder: bytes | None = None


_order = attrgetter("start", "skip")


@dataclass(slots=True)
class _Charge:
    """The credit that one part uses."""

    positions: int
    bytes: int = 0


class LaneState:
    """One lane's waiting work, and the limit on how far it may run ahead of the client.

    The limit is called credit. A part uses up some from the moment that its task is given to a
    worker until the client takes it.
    """

    def __init__(self, number: int, request: Request, cost: Cost, shared: SharedBudget) -> None:
        """`number` is the job's for the lane. `request` is its first, and has the client's."""
        self.number = number
        self.request = request
        self.priority = request.priority
        self.cost = cost
        self.pending: list[WorkRange] = []
        self.fatal: list[KnownCrash] = []
        self.is_closed = False
        self.charged_bytes = 0
        # The same stage's lane of the epoch before, whose parts count against this one's budget.
        self.follows: LaneState | None = None
        # Only the lanes before the split share a budget. Any other gets an unshared one, which has
        # no effect, since a budget applies only among many lanes.
        self._shared = shared if request.has_elements else SharedBudget()
        self._shared.count_lanes(1)
        self._part_bytes = (
            messages.ELEMENT_PART_BYTES if request.has_elements else messages.STEP_PART_BYTES
        )
        # The beginnings of the parts that are being made or wait for the client, in order.
        self._parts: list[tuple[int, int]] = []
        self._charges: dict[tuple[int, int], _Charge] = {}
        # The positions of the part that the client took last still count as prefetched, since the
        # client hands them out one by one.
        self._positions_ahead = self._positions_in_client = 0
        self._deaths: Counter[tuple[int, int]] = Counter()
        # With concurrent calls: twice what a worker last did of a task. What it leaves undone, as
        # before a long expansion, may have been read in vain.
        self._reach = request.fewest

    def add(self, work: WorkRange) -> None:
        if work.start < work.stop:
            bisect.insort(self.pending, work, key=_order)

    def close(self) -> None:
        while self._parts:
            self._discharge(-1)
        self._shared.count_lanes(-1)
        self.is_closed, self.follows = True, None

    def part_bytes(self, workers: int) -> int:
        return self._shared.part_bytes(workers) if self._shared.applies else self._part_bytes

    def task_size(self, workers: int) -> int:
        bytes_each = self.cost.bytes_each
        ahead = self.request.prefetch or int(BUDGET_BYTES / bytes_each)
        room = ahead // (FEWEST_PARTS_A_WORKER * workers)
        fitting = min(room, int(self.part_bytes(workers) / bytes_each))
        size = max(min(self.cost.task_size, fitting), 1)
        if (fewest := self.request.fewest) <= 1:
            return size
        # The calls in flight take their memory whatever the budget is. Only `prefetch` forbids it.
        most = min(max(fitting, 0 if self.request.prefetch else fewest), self._reach)
        return max(overlapping_size(fewest, most, self.cost.seconds_each), size)

    def requests_ahead(self, workers: int) -> int:
        """How many requests of `task_size` the client should keep in the lane."""
        enough = 2 * workers + 1
        shared = self._shared
        return min(shared.parts_for(self.number) + 1, enough) if shared.applies else enough

    def is_next(self, work: WorkRange) -> bool:
        """Whether the client needs this before any part that has credit."""
        return not self._parts or _order(work) < self._parts[0]

    def waits_for_others(self, work: WorkRange, workers: int) -> bool:
        """Whether other lanes' parts must be taken before this work can have credit."""
        shared = self._shared
        if not shared.applies or not shared.is_spent(workers):
            return False
        return shared.awaited_lane != self.number or not self.is_next(work)

    def has_credit(self, work: WorkRange, workers: int) -> bool:
        earlier = bisect.bisect(self._parts, _order(work))
        shared = self._shared
        if shared.applies and earlier and len(self._parts) >= shared.parts_for(self.number):
            return False
        if prefetch := self.request.prefetch:
            ahead = self._positions_ahead + self._positions_in_client
            return not earlier or ahead + self.task_size(workers) <= prefetch
        parts, size, reserved = len(self._parts), self.charged_bytes, RESERVED_PARTS
        if self.follows and not self.follows.is_closed:
            parts, size = parts + len(self.follows._parts), size + self.follows.charged_bytes
            reserved = 1
        if earlier < reserved or parts < fewest_parts(workers):
            return True
        # Slots never shrink, so in time each is as large as the largest part.
        size = max(size, int(parts * self.cost.largest_bytes))
        return parts < MOST_PARTS_A_WORKER * workers and size < BUDGET_BYTES

    def cut(self, index: int, workers: int, stop: int | None = None) -> WorkRange:
        """Cut one task off the front of `pending[index]`, and charge the lane for its part."""
        work = self.pending[index]
        # A request with frames is never cut, since each task would need all of them. The client
        # keeps such requests to the size of a task.
        stop = stop or (work.stop if work.frames else work.start + self.task_size(workers))
        if stop < work.stop:
            self.pending[index] = WorkRange(stop, 0, work.stop, work.request, work.frames)
            work.stop = stop
        else:
            del self.pending[index]
        part, positions = _order(work), work.stop - work.start
        bisect.insort(self._parts, part)
        self._shared.parts += 1
        charge = self._charges[part] = _Charge(positions)
        self._positions_ahead += positions
        self._weigh(charge, min(int(self.cost.bytes_each * positions), self.part_bytes(workers)))
        return work

    def answered(self, work: WorkRange, position: int, skip: int, size: int, worker: bytes) -> None:
        """Charge what the part really weighs, and queue what the worker left."""
        if charge := self._charges.get(_order(work)):
            self._weigh(charge, size)
        reach = 2 * max(position - work.start, 1)
        if position < work.stop or reach > self._reach:
            self._reach = reach
        if skip:
            self.add(replace(work, start=position, skip=skip, stop=position + 1, holder=worker))
            position += 1
        if position < work.stop:
            self.add(replace(work, start=position, skip=0, holder=None))

    def put_back(self, work: WorkRange) -> None:
        if _order(work) in self._charges:
            self._discharge(self._parts.index(_order(work)))
        self.add(replace(work, holder=None))

    def taken(self, workers: int) -> None:
        """The client has taken the earliest part."""
        if self.request.has_elements:
            self._shared.note_taken(self.number, workers)
        if self._parts:
            self._positions_in_client = self._discharge(0).positions - 1

    def blame(self, death: WorkerExited) -> bool:
        """Count a worker's death against the call that it was in.

        True if this death is the one that makes the call a known crash, or a suspect.
        """
        call = death.site, death.key
        if any(known[:2] == call for known in self.fatal):
            return False
        if death.site & messages.OVERLAPPED:
            # Any call in flight may be the culprit. Workers now make those calls one by one.
            self.fatal.append((*call, "", ""))
            return True
        self._deaths[call] += 1
        if self._deaths[call] < (FATAL_TIMEOUTS if death.was_stuck else FATAL_DEATHS):
            return False
        reason = f"its worker {death.reason}, {self._deaths.pop(call)} times"
        self.fatal.append((*call, reason, death.stack))
        return True

    def _weigh(self, charge: _Charge, size: int) -> None:
        added, charge.bytes = size - charge.bytes, size
        self.charged_bytes += added
        self._shared.bytes += added

    def _discharge(self, index: int) -> _Charge:
        # If a client asks for a position twice, its parts have only one charge between them.
        charge = self._charges.pop(self._parts.pop(index), None) or _Charge(0)
        self._weigh(charge, 0)
        self._shared.parts -= 1
        self._positions_ahead -= charge.positions
        return charge
