"""The calls to CUDA that a `Copier` needs."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from feedline import lazy


class Cuda:
    """One GPU, with a side stream on which copies run beside the training step's kernels."""

    def __init__(self, device: Any) -> None:
        self._torch = lazy.require("torch", "torch")
        self._stream = self._torch.cuda.Stream(device)
        self.device = self._stream.device

    def register(self, address: int, size: int) -> str | None:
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
        # Torch's allocator reuses the memory once the copies from it have finished.
        return self._torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        # On leaving, `stream` sets the device that was current, which makes a context there.
        with self._torch.cuda.device(self.device), self._torch.cuda.stream(self._stream):
            yield

    def start_copy(self, tensor: Any) -> Any:
        return tensor.to(self.device, non_blocking=True)

    def record_event(self) -> Any:
        return self._stream.record_event()

    def hand_over(self, copies: list[Any], event: Any) -> None:
        stream = self._torch.cuda.current_stream(self.device)
        stream.wait_event(event)
        for copy in copies:
            copy.record_stream(stream)

    def synchronize(self) -> None:
        self._stream.synchronize()
