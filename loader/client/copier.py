"""The order of copies, events and slot releases on a batch's way to a GPU."""

import os
import sys
import threading
from collections import deque
from pathlib import PurePath
from typing import Any, NamedTuple

from feedline.client.gpu import Event, Gpu
from feedline.client.outputs import map_arrays, to_device
from feedline.client.pinned_slots import PinnedSlots
from feedline.protocol import tensors

# A smaller tensor is staged in a tenth of a millisecond, so pinning its slot wouldn't pay.
_SMALLEST_IN_PLACE = 1 << 20
_WITHOUT_ARRAYS = str, bytes, PurePath, type(None)


class Transfer(NamedTuple):
    """A batch whose `copies` may be read after `event`."""

    batch: Any
    copies: list[Any]
    event: Event


class Copier:
    """Copies large tensors straight from their slots, and others through pinned memory."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._slots = PinnedSlots(gpu)
        # Holding a batch until its copy has finished keeps its slot from being reused.
        self._under_way: deque[tuple[Event, Any]] = deque()
        self._owner = os.getpid()
        # `close` may come from another thread.
        self._lock = threading.RLock()

    def start(self, batch: Any) -> Transfer:
        """Begin to copy a batch of tensors. It doesn't wait for the GPU."""
        copies = []

        def copied(tensor: Any) -> Any:
            if type(tensor) is not sys.modules["torch"].Tensor or not tensors.is_dense(tensor):
                return self._left_on_host(tensor)
            copies.append(self._gpu.start_copy(self._pinned(tensor)))
            return copies[-1]

        with self._lock:
            while self._under_way and self._under_way[0][0].query():
                self._under_way.popleft()
            self._slots.unpin_unused()
            # The step that takes this batch may train, even if the present one only infers.
            with self._gpu.side_stream(), sys.modules["torch"].inference_mode(False):
                moved = map_arrays(copied, batch, self._left_on_host)
            event = self._gpu.record_event()
            self._under_way.append((event, batch))
        return Transfer(moved, copies, event)

    def finish(self, transfer: Transfer) -> Any:
        """The batch, for use on the caller's stream."""
        self._gpu.hand_over(transfer.copies, transfer.event)
        # The memory of sparse tensors, subclasses and objects can't be told of a second stream,
        # so they are moved on the caller's.
        if self._slots.is_closed:
            return to_device(transfer.batch, self._gpu.device)
        return transfer.batch

    def close(self) -> None:
        if os.getpid() == self._owner:  # a fork can't use CUDA
            with self._lock:
                self._slots.close()
                self._under_way.clear()

    def _pinned(self, tensor: Any) -> Any:
        is_in_place = tensor.nbytes >= _SMALLEST_IN_PLACE and self._slots.pin(tensor.data_ptr())
        return tensor if is_in_place else self._gpu.staged(tensor)

    def _left_on_host(self, value: Any) -> Any:
        # Its `to`, or the trainer, may copy its arrays without waiting. From a pinned slot, the GPU
        # could then read them after the slot has been reused.
        if not isinstance(value, _WITHOUT_ARRAYS):
            self._slots.close()
        return value
