"""Shared memory between a client and the workers on its host.

The client makes one sparse file in memory for each job, the arena. A slot is a region of it at a
fixed offset, so it grows with what is written there and its number is all that a message needs.
The coordinator decides who may write which slot.
"""

import contextlib
import math
import mmap
import os
import secrets
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.protocol import system

ALIGNMENT = 64
# Smaller arrays travel in the message, so that keeping a batch's labels doesn't hold its slot.
SMALL_BYTES = 16 << 10
_SLOT_STRIDE = 1 << 38
_ARENA_BYTES = 1 << 60
_SMALLEST_MAPPING = 64 << 20
# Each mapping holds a descriptor, of which a process often has only 1,024.
_MOST_MAPPINGS = 128

Bytes = NDArray[np.uint8]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _mapping_length(size: int) -> int:
    return max(_SMALLEST_MAPPING, 1 << (size - 1).bit_length())


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class Arena:
    """One process's view of a job's slots."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.locator = f"{name}:{os.getpid()}:{descriptor}"
        self._descriptor = descriptor
        self._mappings: dict[int, mmap.mmap] = {}
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def create(cls) -> "Arena":
        """A new arena. Raises OSError where shared memory can't be had."""
        name = f"feedline-{secrets.token_hex(8)}"
        arena = cls(name, system.anonymous_file(name))
        # As a worker will.
        os.close(system.open_anonymous_file(name, os.getpid(), arena._descriptor))
        os.ftruncate(arena._descriptor, _ARENA_BYTES)
        return arena

    @classmethod
    def attach(cls, locator: str) -> "Arena | None":
        """The arena with this `locator`, or None if it is out of this process's reach."""
        if os.environ.get("FEEDLINE_SHARED_MEMORY") == "0":
            return None
        try:
            name, pid, descriptor = locator.split(":")
            return cls(name, system.open_anonymous_file(name, int(pid), int(descriptor)))
        except (OSError, ValueError):
            return None

    def view(self, slot: int, size: int) -> Bytes:
        """A new array over the start of a slot. It lives as long as any array made from it."""
        # Mappings are kept because filling a fresh one costs over ten times the CPU.
        mapping = self._mappings.pop(slot, None)
        if mapping is None or len(mapping) < size:
            mapping = mmap.mmap(self._descriptor, _mapping_length(size), offset=slot * _SLOT_STRIDE)
        self._mappings[slot] = mapping
        if len(self._mappings) > _MOST_MAPPINGS:
            del self._mappings[next(iter(self._mappings))]
        return np.frombuffer(mapping, np.uint8, size)


class SlotWriter:
    """Lays arrays out in one slot, one after another."""

    def __init__(self, arena: Arena, slot: int) -> None:
        self.size = 0
        self._arena = arena
        self._slot = slot
        self._memory: Bytes = np.empty(0, np.uint8)
        # By address, each mapping that arrays were made in as the slot grew.
        self._mapped: dict[int, Bytes] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        offset = self.size
        self.size = aligned(offset + math.prod(shape) * dtype.itemsize)
        if self.size > len(self._memory):
            self._memory = self._arena.view(self._slot, _mapping_length(self.size))
            self._mapped[_address(self._memory)] = self._memory
        return np.ndarray(shape, dtype, self._memory, offset)

    def place(self, array: NDArray[Any]) -> int:
        """The array's offset in the slot. It is copied there unless it lies there."""
        # By address, since an array that has been through a tensor no longer knows its base.
        address = _address(array)
        for start, memory in self._mapped.items():
            if 0 <= address - start < min(len(memory), self.size) and array.flags.c_contiguous:
                return address - start
        offset = self.size
        self.empty(array.shape, array.dtype)[...] = array
        return offset


_writer: ContextVar[SlotWriter | None] = ContextVar("slot_writer", default=None)


@contextlib.contextmanager
def writing_to(writer: SlotWriter | None) -> Iterator[None]:
    """Make `empty` allocate in this writer's slot."""
    token = _writer.set(writer)
    try:
        yield
    finally:
        _writer.reset(token)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Like `numpy.empty`, but in shared memory when the result is about to leave a worker."""
    writer, dtype = _writer.get(), np.dtype(dtype)
    if writer is None or dtype.hasobject or math.prod(shape) * dtype.itemsize < SMALL_BYTES:
        return np.empty(shape, dtype)
    return writer.empty(shape, dtype)
