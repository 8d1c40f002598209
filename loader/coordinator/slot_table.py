"""Who may write or read each of a client's slots."""

from collections import defaultdict

from feedline.protocol.messages import NO_SLOT

# Beyond this, a worker's free slots go to whoever needs one.
_MOST_KEPT_A_WORKER = 2


class SlotTable:
    """Keeps track of a job's slots, so that no worker writes to one that is being read.

    A slot is free, with a worker, or with the client. It passes on only in that order.
    """

    def __init__(self) -> None:
        self.count = 0
        # Free slots, by the worker that last wrote to them. That one has them mapped already, and
        # maybe still in its CPU's cache.
        self._free: defaultdict[bytes, list[int]] = defaultdict(list)
        self._with_client: dict[int, bytes] = {}
        self._spare: list[int] = []
        self._writers: set[bytes] = set()

    def lend(self, worker: bytes) -> int:
        self._writers.add(worker)
        if free := self._free[worker] or self._spare:
            return free.pop()
        self.count += 1
        return self.count - 1

    def free(self, slot: int, worker: bytes) -> None:
        is_kept = worker in self._writers and len(self._free[worker]) < _MOST_KEPT_A_WORKER
        (self._free[worker] if is_kept else self._spare).append(slot)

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
        self._spare += self._free.pop(worker, [])
