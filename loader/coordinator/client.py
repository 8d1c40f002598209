"""The coordinator's record of one client of a job: its slots, and its groups of lanes."""

import heapq
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from feedline.coordinator.lane import Cost, LaneState, SharedBudget
from feedline.protocol.messages import NO_SLOT, OpenJob, PoolPart, Progress, Request
from feedline.protocol.totals import Totals

# Beyond this, a worker's free slots go to whoever needs one.
_MOST_KEPT_A_WORKER = 2
# Counted in the client's reports, which come once a second, so that a pause clears no slots.
_REPORTS_A_SWEEP, _MOST_A_SWEEP = 15, 1024
# The slots that a client of a shared pool usually needs: for its credit, the batches that it holds,
# and a few spare ones. They must stay below the 128 that it keeps mapped and pinned for its GPU.
_USUAL_A_WORKER, _USUAL_BESIDES, _MOST_USUAL = 3, 16, 96
_LANE_BITS = 40
_priority = attrgetter("priority")
_NOT_BEGUN = Progress(0, 0, Totals())


class SlotTable:
    """Keeps track of a job's slots, so that no worker writes to one that is being read.

    A slot is free, with a worker, or with the client. It passes on only in that order.
    """

    def __init__(self) -> None:
        self.count = 0
        # Free slots, by the worker that last wrote to them. That one has them mapped already, and
        # maybe still in its CPU's cache.
        self.kept: dict[bytes, list[int]] = {}
        self._with_client: dict[int, bytes] = {}
        # A heap, so that the slots which a burst has added fall out of use.
        self._spare: list[int] = []
        self._writers: set[bytes] = set()
        # Slots from this number on are lent only while all those below it are in use.
        self._usual = sys.maxsize
        # Spare slots that hold no memory, and those that haven't been lent since the last sweep.
        self._cleared: set[int] = set()
        self._unused: set[int] = set()
        self._reports = 0

    def lend(self, worker: bytes, share: int | None = None) -> int:
        """`share` is the client's part of the workers, if it has only a part."""
        self._writers.add(worker)
        self._usual = (
            min(_USUAL_A_WORKER * share + _USUAL_BESIDES, _MOST_USUAL) if share else sys.maxsize
        )
        lowest = self._spare[0] if self._spare else self.count
        if worker not in self.kept and lowest >= self._usual:
            worker = next(iter(self.kept), worker)
        if worker in self.kept:
            slot = self.kept[worker].pop()
            if not self.kept[worker]:
                del self.kept[worker]
            return slot
        if self._spare:
            self._cleared.discard(lowest)
            self._unused.discard(lowest)
            return heapq.heappop(self._spare)
        self.count += 1
        return self.count - 1

    def free(self, slot: int, worker: bytes) -> None:
        has_room = worker in self._writers and len(self.kept.get(worker, ())) < _MOST_KEPT_A_WORKER
        if has_room and slot < self._usual:
            self.kept.setdefault(worker, []).append(slot)
        else:
            heapq.heappush(self._spare, slot)

    def settle(self, slot: int, worker: bytes, is_for_client: bool) -> int:
        """The worker has answered. Returns the slot that the client is to read, or `NO_SLOT`."""
        if not is_for_client:
            self.free(slot, worker)
            return NO_SLOT
        self._with_client[slot] = worker
        return slot

    def release(self, slot: int) -> None:
        if slot in self._with_client:
            self.free(slot, self._with_client.pop(slot))

    def sweep(self) -> tuple[int, ...]:
        """Call it at each `Progress`. The client gets any slots that have long been spare."""
        self._reports += 1
        if self._reports % _REPORTS_A_SWEEP:
            return ()
        due = tuple(sorted(self._unused)[:_MOST_A_SWEEP])
        self._cleared.update(due)
        self._with_client.update(dict.fromkeys(due, b""))
        self._spare = sorted(set(self._spare).difference(due))
        self._unused = set(self._spare) - self._cleared
        return due

    def forget(self, worker: bytes) -> None:
        self._writers.discard(worker)
        for slot in self.kept.pop(worker, ()):
            self.free(slot, worker)


@dataclass(eq=False)
class ClientState:
    """A loader, or a sequencer: whoever has lanes, and an arena for their results."""

    peer: bytes
    number: int
    arena: str
    opening: OpenJob | None  # None for a sequencer
    heard_at: float
    slots: SlotTable = field(default_factory=SlotTable)
    groups: "dict[int, LaneGroup]" = field(default_factory=dict)
    progress: Progress = _NOT_BEGUN
    pool_part: PoolPart | None = None

    def lane_number(self, own_number: int) -> int:
        """Each client numbers its lanes from 0, and workers must tell them all apart."""
        return self.number << _LANE_BITS | own_number

    def report(self) -> dict[str, Any]:
        assert self.opening
        fields = "rank", "world_size", "host", "pid"
        epoch, step, totals = self.progress
        who = {name: getattr(self.opening, name) for name in fields}
        return {**who, "epoch": epoch, "step": step, **totals._asdict()}


class LaneGroup:
    """Lanes that share a budget and are served by priority.

    These are all of a loader's, or those from which a sequencer makes one epoch of one stream.
    """

    def __init__(self, client: ClientState) -> None:
        self.client = client
        self.is_loaders = client.opening is not None
        self.budget = SharedBudget()
        self.lanes: dict[int, LaneState] = {}
        # The lanes that may have both work to give out and credit for it.
        self.runnable: dict[int, LaneState] = {}
        # The lanes whose outputs other clients may ask for too.
        self.stream_lanes: dict[int, LaneState] = {}
        self._by_stage: defaultdict[int, dict[int, LaneState]] = defaultdict(dict)

    def open(self, number: int, request: Request, cost: Cost) -> LaneState:
        lane = self.lanes[number] = LaneState(number, request, cost, self.budget)
        siblings = self._by_stage[request.stage]
        earlier = [other for other in siblings.values() if other.priority < lane.priority]
        lane.follows = earlier[-1] if earlier else None
        siblings[number] = lane
        if request.stream:
            self.stream_lanes[number] = lane
        return lane

    def close(self, number: int) -> LaneState:
        lane = self.lanes.pop(number)
        lane.close()
        self.runnable.pop(number, None)
        self.stream_lanes.pop(number, None)
        del self._by_stage[lane.request.stage][number]
        return lane

    def work_with_credit(self, workers: int) -> Iterator[tuple[LaneState, int]]:
        """Lanes with the index of a pending range, the most urgent first. Take only one."""
        awaited = self.lanes.get(self.budget.awaited_lane)
        if awaited and awaited.pending and awaited.is_next(awaited.pending[0]):
            yield awaited, 0
        # Among few lanes, one's credit also depends on what the client takes from another.
        lanes = self.runnable if self.budget.applies else self.lanes
        for lane in sorted(lanes.values(), key=_priority):
            if not lane.pending or not lane.has_credit(lane.pending[0], workers):
                self.runnable.pop(lane.number, None)
                continue
            self.runnable[lane.number] = lane
            for index, work in enumerate(lane.pending):
                has_credit = index == 0 or lane.has_credit(work, workers)
                if not has_credit or lane.waits_for_others(work, workers):
                    break
                yield lane, index
