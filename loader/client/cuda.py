"""Copying batches to a GPU straight from their slots, beside the training step's kernels."""

from collections import deque
from typing import Any

from feedline import extras
from feedline.client.outputs import map_arrays
from feedline.protocol.slots import Bytes

_PIN_STEP = 2 << 20


class CudaCopier:
    def __init__(self, device: Any) -> None:
        self._torch = extras.require("torch", "torch")
        self._stream = self._torch.cuda.Stream(device)
        # Holding a batch until its copy has finished keeps its slot from being reused.
        self._under_way: deque[tuple[Any, Any]] = deque()
        # By address: the bytes that are pinned, and the mapping, which must outlive that.
        self._pinned: dict[int, tuple[int, Any]] = {}

    def pin(self, memory: Bytes) -> None:
        """Pin a slot, once. If that fails the copy is slower, but still right."""
        address, mapping = memory.ctypes.data, memory.base
        if self._pinned.get(address, (0,))[0] >= len(memory):
            return
        runtime, size = self._torch.cuda.cudart(), -(-len(memory) // _PIN_STEP) * _PIN_STEP
        with self._torch.cuda.device(self._stream.device):
            if self._pinned.pop(address, None):
                runtime.cudaHostUnregister(address)
            if int(runtime.cudaHostRegister(address, size, 0)) == 0:
                self._pinned[address] = size, mapping

    def __call__(self, batch: Any) -> Any:
        while self._under_way and self._under_way[0][0].query():
            self._under_way.popleft()
        cuda, device = self._torch.cuda, self._stream.device
        consumer = cuda.current_stream(device)

        def copied(tensor: Any) -> Any:
            copy = tensor.to(device, non_blocking=True)
            copy.record_stream(consumer)
            return copy

        with cuda.stream(self._stream):
            on_device = map_arrays(copied, batch)
        finished = self._stream.record_event()
        consumer.wait_event(finished)
        self._under_way.append((finished, batch))
        return on_device

    def close(self) -> None:
        self._stream.synchronize()
        self._under_way.clear()
        for address in self._pinned:
            self._torch.cuda.cudart().cudaHostUnregister(address)
        self._pinned.clear()
