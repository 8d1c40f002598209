"""A batch's way to a GPU: pinning its slot, and the order of copies, events and releases."""

import contextlib
import os
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from feedline import lazy
from feedline.client.device.arrays import map_arrays, to_device
from feedline.errors import FeedlineWarning
from feedline.protocol import tensors
from feedline.protocol.slots import Bytes, SlotMapping, address_of, mapping_of
from feedline.service.session import view_holding

_PIN_STEP = 2 << 20
# A smaller tensor is staged in a tenth of a millisecond, so pinning its slot wouldn't pay.
_SMALLEST_IN_PLACE = 1 << 20
_WITHOUT_ARRAYS = str, bytes, PurePath, type(None)
# A `torch.cuda.Event`, whose `query` tells whether the copies before it have finished.
Event = Any


class Cuda:
    """All calls to one GPU, whose side stream runs copies beside the training step's kernels."""

    def __init__(self, device: Any) -> None:
        self._torch = lazy.require("torch", "torch")
        self._stream = self._torch.cuda.Stream(device)
        self.device = self._stream.device

    def register(self, address: int, size: int) -> str | None:
        """Pin this memory. Returns the reason if it can't."""
        # A failure stays as its thread's last error, which torch raises after its next kernel and
        # offers no way to clear. So the call gets a thread of its own, and not an executor's, which
        # would refuse it once the main thread has ended.
        reasons: list[str | None] = ["the call to CUDA failed"]
        thread = threading.Thread(target=lambda: reasons.append(self._register(address, size)))
        thread.start()
        thread.join()
        return reasons[-1]

    def _register(self, address: int, size: int) -> str | None:
        self._torch.cuda.set_device(self.device)
        runtime = self._torch.cuda.cudart()
        code = runtime.cudaHostRegister(address, size, 0)
        return str(runtime.cudaGetErrorString(code)) if int(code) else None

    def unregister(self, address: int) -> None:
        with self._torch.cuda.device(self.device):
            self._torch.cuda.cudart().cudaHostUnregister(address)

    def staged(self, tensor: Any) -> Any:
        """A copy in pinned memory. It needn't be kept: torch reuses it only after it was read."""
        return self._torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        # On leaving, `stream` sets the device that was current, which makes a context there.
        with self._torch.cuda.device(self.device), self._torch.cuda.stream(self._stream):
            yield

    def start_copy(self, tensor: Any) -> Any:
        """From pinned memory, the GPU reads the tensor at some later time."""
        return tensor.to(self.device, non_blocking=True)

    def record_event(self) -> Event:
        return self._stream.record_event()

    def hand_over(self, copies: list[Any], event: Event) -> None:
        """Make the caller's stream wait for `event`, and keep the copies while it uses them."""
        stream = self._torch.cuda.current_stream(self.device)
        stream.wait_event(event)
        for copy in copies:
            copy.record_stream(stream)

    def synchronize(self) -> None:
        self._stream.synchronize()


class _Pinned(NamedTuple):
    size: int
    # Kept, since other memory at its address would be taken for the pinned pages.
    mapping: SlotMapping
    # The part that was last read from it.
    view: weakref.ref[Bytes]


class PinnedSlots:
    """Pins each slot once, and unpins it when no more batches will arrive in it."""

    def __init__(self, gpu: Cuda) -> None:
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


class Transfer(NamedTuple):
    """A batch whose `copies` may be read after `event`."""

    batch: Any
    copies: list[Any]
    event: Event


class Copier:
    """Copies large tensors straight from their slots, and others through pinned memory."""

    def __init__(self, gpu: Cuda) -> None:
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
