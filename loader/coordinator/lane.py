"""The coordinator's record of one lane: what is still to do, and what is on its way."""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from feedline.coordinator.cost import Cost
from feedline.protocol.messages import FatalCall, Frame, Request, WorkerExited

# What may be under way or waiting for the client. Every worker may have two parts, however large.
BUDGET_BYTES = 96 << 20
FEWEST_PARTS_A_WORKER, MOST_PARTS_A_WORKER = 2, 8
# Credit returns in order, so without these a worker that is a little ahead would stand idle.
SPARE_PARTS = 2
# The parts that the client needs next get credit even if later ones have used it all.
RESERVED_PARTS = 2
# Once may be chance, such as a kill from outside or a stalled disk.
FATAL_DEATHS, FATAL_TIMEOUTS = 3, 2


@dataclass(slots=True)
class Piece:
    """The outputs of a request from (`start`, `skip`) up to position `stop`."""

    start: int
    skip: int
    stop: int
    request: Request
    frames: Sequence[Frame]
    # The worker that holds the position's unfinished generator.
    holder: bytes | None = None


_order = attrgetter("start", "skip")


class Lane:
    def __init__(self, request: Request, cost: Cost) -> None:
        self.number = request.lane
        self.priority = request.priority
        self.cost = cost
        self.pending: list[Piece] = []
        self.fatal: list[FatalCall] = []
        self.is_closed = False
        self.charged_bytes = 0
        # The same stage's lane of the epoch before, whose parts count against this one's budget.
        self.follows: Lane | None = None
        self._prefetch = request.prefetch
        # The beginnings of the parts that are being made or wait for the client, in order.
        self._parts: list[tuple[int, int]] = []
        self._charges: dict[tuple[int, int], int] = {}
        # Of each part, and of the last one taken, which the client hands out one by one.
        self._positions: dict[tuple[int, int], int] = {}
        self._positions_ahead = self._positions_in_client = 0
        self._deaths: Counter[tuple[int, int]] = Counter()

    def add(self, piece: Piece) -> None:
        if piece.start < piece.stop:
            bisect.insort(self.pending, piece, key=_order)

    def task_size(self, workers: int) -> int:
        room = self._prefetch or int(BUDGET_BYTES / max(self.cost.bytes_each, 1))
        return max(min(self.cost.task_size, room // (FEWEST_PARTS_A_WORKER * workers)), 1)

    def has_credit(self, piece: Piece, workers: int) -> bool:
        earlier = bisect.bisect(self._parts, _order(piece))
        if self._prefetch:
            ahead = self._positions_ahead + self._positions_in_client
            return not earlier or ahead + self.task_size(workers) <= self._prefetch
        parts, size, reserved = len(self._parts), self.charged_bytes, RESERVED_PARTS
        if self.follows and not self.follows.is_closed:
            parts, size = parts + len(self.follows._parts), size + self.follows.charged_bytes
            reserved = 1
        if earlier < reserved or parts < FEWEST_PARTS_A_WORKER * workers + SPARE_PARTS:
            return True
        # Slots never shrink, so in time each is as large as the largest part.
        size = max(size, int(parts * self.cost.largest_bytes))
        return parts < MOST_PARTS_A_WORKER * workers and size < BUDGET_BYTES

    def cut(self, index: int, workers: int) -> Piece:
        """Take a task's worth from a pending piece, and charge the lane for it."""
        piece = self.pending[index]
        stop = piece.start + self.task_size(workers)
        # Frames would have to be sent again with each cut, so the client sizes those requests.
        if stop < piece.stop and not piece.frames:
            self.pending[index] = Piece(stop, 0, piece.stop, piece.request, ())
            piece.stop = stop
        else:
            del self.pending[index]
        bisect.insort(self._parts, _order(piece))
        self._positions[_order(piece)] = piece.stop - piece.start
        self._positions_ahead += piece.stop - piece.start
        self._charge(_order(piece), int(self.cost.bytes_each * (piece.stop - piece.start)))
        return piece

    def answered(self, piece: Piece, position: int, skip: int, size: int, worker: bytes) -> None:
        """Charge what the part really weighs, and queue what the worker left."""
        if _order(piece) in self._charges:
            self._charge(_order(piece), size)
        if skip:
            self.add(replace(piece, start=position, skip=skip, stop=position + 1, holder=worker))
            position += 1
        if position < piece.stop:
            self.add(replace(piece, start=position, skip=0, holder=None))

    def put_back(self, piece: Piece) -> None:
        if _order(piece) in self._charges:
            self._discharge(self._parts.index(_order(piece)))
        self.add(replace(piece, holder=None))

    def taken(self) -> None:
        """The client has taken the earliest part."""
        if self._parts:
            self._positions_in_client = self._positions[self._parts[0]] - 1
            self._discharge(0)

    def blame(self, death: WorkerExited) -> bool:
        """Count a death in a call. True if that call is only now known to be fatal."""
        call = death.site, death.key
        if any(known[:2] == call for known in self.fatal):
            return False
        self._deaths[call] += 1
        if self._deaths[call] < (FATAL_TIMEOUTS if death.was_stuck else FATAL_DEATHS):
            return False
        reason = f"its worker {death.reason}, {self._deaths.pop(call)} times"
        self.fatal.append((*call, reason, death.stack))
        return True

    def _charge(self, part: tuple[int, int], size: int) -> None:
        self.charged_bytes += size - self._charges.get(part, 0)
        self._charges[part] = size

    def _discharge(self, index: int) -> None:
        part = self._parts.pop(index)
        self.charged_bytes -= self._charges.pop(part, 0)
        self._positions_ahead -= self._positions.pop(part, 0)
