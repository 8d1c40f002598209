"""What copying batches asks of a GPU. Tests stand in for one through this."""

from contextlib import AbstractContextManager
from typing import Any, Protocol


class Event(Protocol):
    def query(self) -> bool:
        """Whether the copies that were started before it have finished."""


class Gpu(Protocol):
    device: Any

    def register(self, address: int, size: int) -> str | None:
        """Pin this memory. Returns the reason if it can't."""

    def unregister(self, address: int) -> None: ...

    def staged(self, tensor: Any) -> Any:
        """A copy in pinned memory, which needn't be kept once its own copy has been started."""

    def side_stream(self) -> AbstractContextManager[None]:
        """Within it, `start_copy` doesn't wait for the trainer's kernels."""

    def start_copy(self, tensor: Any) -> Any:
        """From pinned memory, the GPU reads the tensor at some later time."""

    def record_event(self) -> Event: ...

    def hand_over(self, copies: list[Any], event: Event) -> None:
        """Make the caller's stream wait for `event`, and keep the copies while it uses them."""

    def synchronize(self) -> None:
        """Wait for all copies."""
