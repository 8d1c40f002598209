"""Who may write or read each of a client's slots."""

import heapq
import sys

from feedline.protocol.messages import NO_SLOT

# Beyond this, a worker's free slots go to whoever needs one.
_MOST_KEPT_A_WORKER = 2
# What a client of a shared pool goes round in: its credit, the batches that it holds, and a few to
# keep. It must stay below the 128 slots that a client keeps mapped, and pinned for its GPU.
_USUAL_A_WORKER, _USUAL_BESIDES, _MOST_USUAL = 3, 16, 96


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
            return (self.kept[worker] if self.kept[worker][1:] else self.kept.pop(worker)).pop()
        if self._spare:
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

    def forget(self, worker: bytes) -> None:
        self._writers.discard(worker)
        for slot in self.kept.pop(worker, ()):
            self.free(slot, worker)
