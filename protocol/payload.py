"""Where a message's arrays go: a shared slot, frames of their own, or one frame of small ones."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import slots, tensors
from feedline.protocol.messages import Frame
from feedline.protocol.slots import ALIGNMENT, SMALL_BYTES, Bytes, SlotWriter, aligned

# The areas that an array may lie in. Higher numbers are the frames that follow the heap.
_SLOT, _HEAP = 0, 1


def aligned_empty(size: int) -> Bytes:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % ALIGNMENT
    return memory[start : start + size]


def aligned_copy(buffer: Any) -> Bytes:
    source = np.frombuffer(buffer, np.uint8)
    copy = aligned_empty(len(source))
    copy[:] = source
    return copy


def join(pieces: Sequence[Frame], memory: Bytes) -> Bytes:
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces], out=memory)


def detached(frames: Sequence[Frame], slot: SlotWriter | None) -> list[Frame]:
    """The frames, made safe from user code that has kept one of their arrays and may change it.

    The slot is made safe too. Only arrays that something still refers to are copied, so first drop
    every reference to the value that was encoded.
    """
    if slot:
        slot.detach()
        return list(frames)
    views = Counter(id(frame.base) for frame in frames if isinstance(frame, np.ndarray))
    return [
        frame.copy() if isinstance(frame, np.ndarray) and _is_shared(frame, views) else frame
        for frame in frames
    ]


def _references_to_base(array: NDArray[Any]) -> int:
    return sys.getrefcount(array.base)


# The reference count that a lone view gives its base differs between Python versions.
_OWN_REFERENCES = _references_to_base(np.empty(1)[:]) - 1


def _is_shared(frame: NDArray[Any], views: Counter[int]) -> bool:
    """NumPy makes the first array over some memory the `base` of all its views."""
    others = _references_to_base(frame) - _OWN_REFERENCES - views[id(frame.base)]
    first = frame.base
    if first is None:
        return False
    if isinstance(first.base, tensors.Memory):
        return first.base.is_shared()
    return others > 0 if first.flags.owndata else first.flags.writeable


class PayloadWriter:
    """Places the arrays of one message: in a slot, in frames of their own, or in the heap.

    The heap is the one frame that holds all the small arrays.
    """

    def __init__(self, slot: SlotWriter | None) -> None:
        self._slot = slot
        self._heap = bytearray()
        self._large: list[Frame] = []
        self._detached = 0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """An array that `put` needn't copy."""
        with slots.writing_to(self._slot):
            return slots.empty(shape, dtype)

    def put(self, array: NDArray[Any]) -> tuple[int, int]:
        """The area and the offset at which the array's bytes will be found."""
        if array.nbytes < SMALL_BYTES:
            offset = aligned(len(self._heap))
            self._heap += bytes(offset - len(self._heap))
            self._heap += array.tobytes()
            return _HEAP, offset
        if self._slot:
            return _SLOT, self._slot.place(array)
        self._large.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return _HEAP + len(self._large), 0

    def detach(self) -> None:
        """See `detached`."""
        if self._slot:
            self._slot.detach()
        elif self._detached < len(self._large):
            self._large[self._detached :] = detached(self._large[self._detached :], None)
            self._detached = len(self._large)

    def frames(self) -> list[Frame]:
        return [self._heap, *self._large]


class PayloadReader:
    """Finds the arrays of one message where `PayloadWriter` put them."""

    def __init__(self, frames: Sequence[Frame], slot: Bytes | None, writable: bool) -> None:
        self._writable = writable
        heap, *large = frames
        heap_copy = aligned_copy(heap) if len(heap) else np.empty(0, np.uint8)
        self._areas = [slot, heap_copy, *[np.frombuffer(frame, np.uint8) for frame in large]]

    def get_bytes(self, area: int, offset: int, size: int) -> bytes:
        if (memory := self._areas[area]) is None or not 0 <= offset <= offset + size <= len(memory):
            raise ValueError("some bytes lie outside the message")
        return memory[offset : offset + size].tobytes()

    def get(self, area: int, offset: int, shape: Sequence[int], dtype: str) -> NDArray[Any]:
        memory, kind = self._areas[area], np.dtype(dtype)
        if memory is None or kind.hasobject or not kind.itemsize or min(shape, default=0) < 0:
            raise ValueError("an array lies outside the message")
        array: NDArray[Any] = np.ndarray(shape, kind, memory, offset)
        # ZeroMQ doesn't promise either of these for its frames.
        is_usable = array.flags.aligned and (array.flags.writeable or not self._writable)
        return array if is_usable else array.copy()
