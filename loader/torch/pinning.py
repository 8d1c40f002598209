"""`pin_memory=True`: copying batches to pinned memory beside the training step."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory


def can_pin() -> bool:
    # Unlike `is_available`, counting doesn't start CUDA, which workers may yet be forked before.
    return bool(torch.accelerator.device_count()) and not torch.backends.mps.is_available()


def pinned(batch: Any) -> Any:
    """Slots aren't pinned instead: only torch's allocator knows when the trainer's copy is done."""
    return pin_memory(batch)


class PinningThread:
    """Pins batches in the order in which they are started."""

    def __init__(self) -> None:
        device = torch.accelerator.current_device_index()
        self._thread = ThreadPoolExecutor(1, "feedline-pin-memory", _prepare, (device,))

    def start(self, batch: Any) -> Future[Any]:
        try:
            return self._thread.submit(pinned, batch)
        except RuntimeError:  # the main thread has ended, and another trains on
            (done := Future[Any]()).set_result(pinned(batch))
            return done

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _prepare(device: int) -> None:
    torch.set_num_threads(1)  # of this thread, whose copies would take the workers' cores
    # A trainer that never chose a device is on 0 too, where choosing it would make a context.
    # Left alone, torch pins through whichever GPU has one.
    if device:
        torch.accelerator.set_device_index(device)
