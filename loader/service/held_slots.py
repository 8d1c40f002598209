"""The client's side of shared memory. It holds a slot until the last array in it is freed."""

import os
import warnings
import weakref
from collections import deque

from feedline.errors import FeedlineWarning
from feedline.protocol.payload import aligned_copy
from feedline.protocol.slots import Arena, Bytes, address_of, make_private

# A user who holds more slots than this is collecting batches, so further ones are copied to
# ordinary memory.
_MOST_HELD = 16

# The views of slots that this process holds, of all its loaders.
_shared: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()


def _copy_before_fork() -> None:
    """Give each batch in a slot private memory, before the trainer forks.

    Otherwise the child would see the slot's next batch, and its writes would reach this process.
    """
    for view in _shared.valuerefs():
        if (memory := view()) is not None and _shared.pop(id(memory), None) is not None:
            make_private(memory)


os.register_at_fork(before=_copy_before_fork)


def view_holding(address: int) -> Bytes | None:
    """The part in a slot that this address lies in."""
    for view in _shared.valuerefs():
        if (memory := view()) is not None and 0 <= address - address_of(memory) < len(memory):
            return memory
    return None


class HeldSlots:
    """Reads results from a job's slots, and collects the slots that workers may use again."""

    def __init__(self) -> None:
        self._arena: Arena | None = None
        try:
            self._arena = Arena.create()
        except OSError as error:
            message = f"Shared memory can't be had ({error}), so batches travel over sockets."
            warnings.warn(message, FeedlineWarning, stacklevel=1)
        self.locator = self._arena.locator if self._arena else ""
        self._held = 0
        # Finalizers run on any thread and at any moment, so they only append here.
        self._freed: deque[int] = deque()

    def read(self, slot: int, size: int) -> Bytes:
        assert self._arena
        memory = self._arena.view(slot, size)
        _shared[id(memory)] = memory
        weakref.finalize(memory, self._freed.append, slot).atexit = False
        self._held += 1
        return memory if self._held - len(self._freed) <= _MOST_HELD else aligned_copy(memory)

    def discard(self, slot: int) -> None:
        self._held += 1
        self._freed.append(slot)

    def collect_freed(self) -> tuple[int, ...]:
        freed = tuple([self._freed.popleft() for _ in range(len(self._freed))])
        self._held -= len(freed)
        return freed
