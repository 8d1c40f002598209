"""Pinning slots, so that a GPU can read batches where the workers wrote them."""

import warnings
import weakref
from typing import NamedTuple

from feedline.client.gpu import Gpu
from feedline.errors import FeedlineWarning
from feedline.protocol.slots import Bytes, SlotMapping, address_of, mapping_of
from feedline.service.held_slots import view_holding

_PIN_STEP = 2 << 20


class _Pinned(NamedTuple):
    size: int
    # Kept, since other memory at its address would be taken for the pinned pages.
    mapping: SlotMapping
    # The part that was last read from it.
    view: weakref.ref[Bytes]


class PinnedSlots:
    """Pins each slot once, and unpins it when no more batches will arrive in it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pinned: dict[int, _Pinned] = {}
        self.is_closed = False

    def pin(self, address: int) -> bool:
        """Pin the part that holds this address. False if it is in no slot, or can't be pinned."""
        if self.is_closed or (view := view_holding(address)) is None:
            return False
        start, mapping = address_of(view), mapping_of(view)
        size = self._pinned[start].size if start in self._pinned else 0
        if size < len(view):
            if size:  # no copy is reading it, or the slot wouldn't hold a new part
                self._unpin(start)
            # Pinning takes milliseconds, so a slot that grows gets room to spare.
            size = min(-(-max(len(view), size * 5 // 4) // _PIN_STEP) * _PIN_STEP, len(mapping))
            if reason := self._gpu.register(start, size):
                self.close()
                warnings.warn(
                    f"Shared memory can't be pinned ({reason}), so each batch is copied once more "
                    "on its way to the GPU. The batches are the same.",
                    FeedlineWarning,
                    stacklevel=1,
                )
                return False
        self._pinned[start] = _Pinned(size, mapping, weakref.ref(view))
        return True

    def unpin_unused(self) -> None:
        for start, (_, mapping, view) in list(self._pinned.items()):
            if not mapping.is_current and view() is None:
                self._unpin(start)

    def close(self) -> None:
        """Unpin everything, and pin no more."""
        self.is_closed = True
        if self._pinned:
            self._gpu.synchronize()
        for start in list(self._pinned):
            self._unpin(start)

    def _unpin(self, start: int) -> None:
        self._gpu.unregister(start)
        del self._pinned[start]
