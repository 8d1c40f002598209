"""Memory that processes share: the slots in which results travel, and a cache's store.

Each client makes one sparse file in memory, its arena, for the workers on its host. A slot is a
region of it at a fixed offset, so it grows with what is written there and its number is all that a
message needs. The coordinator decides who may write which slot.
"""

import ctypes
import fcntl
import math
import mmap
import os
import secrets
import struct
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cache, cached_property
from itertools import accumulate, count
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.protocol import pieces, system
from feedline.protocol.errors import FeedlineError
from feedline.protocol.messages import Frame
from feedline.protocol.pieces import LONGEST_FRAME, SLOT_STRIDE, check_size

ALIGNMENT = 64
# Smaller arrays travel in the message, so that keeping a batch's labels doesn't hold its slot.
SMALL_BYTES = 16 << 10
_ARENA_BYTES = 1 << 60
_SMALLEST_MAPPING = 64 << 20
# Each mapping holds a descriptor, of which a process often has only 1,024.
_MOST_MAPPINGS, _MOST_MAPPINGS_OF_ALL_CLIENTS = 128, 512
# Linux's, which Python doesn't name.
_MAP_FIXED, MADV_POPULATE_WRITE = 0x10, 23

# A store's file is sparse: two words of state, a word for each record's offset, then the records.
_USED, _FULL_AT, _FIRST_OFFSET = 0, 1, 2
# The bytes of that file that stand for two locks. The kernel frees one if its holder dies.
_RESERVING, _WRITING = 0, 1
_WORD = struct.Struct("Q")
_LARGEST_TABLE_BYTES = _WORD.size << 32

Bytes = NDArray[np.uint8]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _mapping_length(size: int) -> int:
    return max(_SMALLEST_MAPPING, 1 << (size - 1).bit_length())


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class _ArenaFile:
    """An arena's descriptor, which stays open for as long as any of its mappings lives."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False


class SlotMapping(mmap.mmap):
    """One slot, mapped into this process."""

    # It may outlive its arena, and still be made private.
    file: _ArenaFile
    arena: "weakref.ref[Arena]"
    offset: int
    is_private = False

    @property
    def is_current(self) -> bool:
        """Whether the slot's next part will be read through this mapping."""
        arena, slot = self.arena(), self.offset // SLOT_STRIDE
        return arena is not None and arena._mappings.get(slot) is self and not self.is_private


def mapping_of(view: Bytes) -> SlotMapping:
    mapping: Any = view
    while not isinstance(mapping, SlotMapping):
        mapping = mapping.obj if isinstance(mapping, memoryview) else mapping.base
    return mapping


@cache
def _mmap_of_libc() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
    return function


def map_over(memory: Bytes, protection: int, flags: int, descriptor: int, offset: int) -> None:
    """Put a mapping of a file in the place of mapped memory, at the same address."""
    address, flags = address_of(memory), flags | _MAP_FIXED
    if _mmap_of_libc()(address, len(memory), protection, flags, descriptor, offset) != address:
        raise OSError(number := ctypes.get_errno(), f"mmap failed: {os.strerror(number)}")


def make_private(memory: Bytes) -> None:
    """Turn an `Arena.view` into a copy at the same address, which no other process can touch."""
    mapping = mapping_of(memory)
    mapping.is_private = True
    # The kernel does the copying, so that no write of another thread is lost meanwhile.
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    map_over(memory, protection, mmap.MAP_PRIVATE, mapping.file.descriptor, mapping.offset)
    # Until a page is written to, it still shows what others write to the file.
    try:
        mapping.madvise(MADV_POPULATE_WRITE, 0, len(memory))
    except OSError:  # before Linux 5.14
        memory[:: mmap.PAGESIZE] |= 0


class Arena:
    """One process's view of a job's slots."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.locator = f"{name}:{os.getpid()}:{descriptor}"
        # Whether user code in this process has kept an array that lay in a slot.
        self.was_kept = False
        self._file = _ArenaFile(descriptor)
        self._mappings: dict[int, SlotMapping] = {}

    @classmethod
    def create(cls) -> "Arena":
        """A new arena. Raises OSError where shared memory can't be had."""
        name = f"feedline-{secrets.token_hex(8)}"
        arena = cls(name, system.anonymous_file(name))
        # As a worker will.
        os.close(system.open_anonymous_file(name, os.getpid(), arena._file.descriptor))
        os.ftruncate(arena._file.descriptor, _ARENA_BYTES)
        return arena

    @classmethod
    def attach(cls, locator: str) -> "Arena | None":
        """The arena with this `locator`, or None if it is out of this process's reach."""
        opened = pieces.open_arena(locator)
        return cls(*opened) if opened else None

    def view(self, slot: int, size: int) -> Bytes:
        """A new array over the start of a slot. It lives as long as any array made from it."""
        # Mappings are kept because filling a fresh one costs over ten times the CPU.
        mapping = self._mappings.pop(slot, None)
        if mapping is None or mapping.is_private or len(mapping) < size:
            offset = slot * SLOT_STRIDE
            mapping = SlotMapping(self._file.descriptor, _mapping_length(size), offset=offset)
            mapping.file, mapping.arena, mapping.offset = self._file, weakref.ref(self), offset
        self._mappings[slot] = mapping
        if len(self._mappings) > _MOST_MAPPINGS:
            del self._mappings[next(iter(self._mappings))]
        return np.frombuffer(mapping, np.uint8, size)

    def clear(self, slot: int) -> None:
        """Free the memory of a slot that nobody is using."""
        # Its next part needs another mapping, since a GPU would read the pinned pages of this one.
        self._mappings.pop(slot, None)
        system.free_pages(self._file.descriptor, slot * SLOT_STRIDE, SLOT_STRIDE)


class SlotWriter:
    """Lays arrays out in one slot, one after another."""

    def __init__(self, arena: Arena, slot: int) -> None:
        self.size = 0
        self._arena = arena
        self._slot = slot
        self._memory: Bytes = np.empty(0, np.uint8)
        # By address, each mapping that arrays were made in as the slot grew.
        self._mapped: dict[int, Bytes] = {}

    @property
    def lends(self) -> bool:
        """Whether results are allocated in the slot.

        Not once user code has kept such an array: copying into the slot then costs less than moving
        the kept arrays out of it after each task.
        """
        return not self._arena.was_kept

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        offset = self.size
        self.size = aligned(offset + math.prod(shape) * dtype.itemsize)
        if self.size > len(self._memory):
            self._memory = self._arena.view(self._slot, _mapping_length(self.size))
            self._mapped[address_of(self._memory)] = self._memory
        return np.ndarray(shape, dtype, self._memory, offset)

    def place(self, array: NDArray[Any]) -> int:
        """The array's offset in the slot. It is copied there unless it lies there."""
        # By address, since an array that has been through a tensor no longer knows its base.
        address = address_of(array)
        for start, memory in self._mapped.items():
            if 0 <= address - start < min(len(memory), self.size) and array.flags.c_contiguous:
                return address - start
        offset = self.size
        self.empty(array.shape, array.dtype)[...] = array
        return offset

    def detach(self) -> None:
        """Leave the arrays that still live with a copy, and the slot as it is now."""
        if not self._mapped:
            return
        views = list(map(weakref.ref, self._mapped.values()))
        self._memory, self._mapped = np.empty(0, np.uint8), {}
        for view in views:
            if (memory := view()) is not None:
                self._arena.was_kept = True
                make_private(memory[: self.size])

    def pieces(self) -> list[Frame]:
        """What must be sent for the client to have the slot's contents. Ask once, at the end."""
        return []


class _StandInWriter(SlotWriter):
    """Writes to a slot of this process's own arena, in place of a client's that it can't reach."""

    def __init__(self, arena: Arena, being_sent: "weakref.WeakValueDictionary[int, Bytes]") -> None:
        super().__init__(arena, next(slot for slot in count() if slot not in being_sent))
        self._being_sent = being_sent
        self._largest = 0

    def place(self, array: NDArray[Any]) -> int:
        # An error raised here would be blamed on a sample, so `pieces` refuses the array.
        self._largest = max(self._largest, array.nbytes)
        return super().place(array) if array.nbytes <= LONGEST_FRAME else 0

    def pieces(self) -> list[Frame]:
        check_size(self._largest)
        if not self.size:
            return []
        # ZeroMQ holds each piece, and so this view, until it has sent it.
        contents = self._being_sent[self._slot] = self._arena.view(self._slot, self.size)
        return pieces.cut(contents)


class ClientArenas:
    """The arenas of the clients that this process has made results for."""

    def __init__(self) -> None:
        self._arenas: dict[str, Arena | None] = {}
        self._being_sent: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()

    @cached_property
    def _own(self) -> Arena | None:
        try:
            return Arena.create()
        except OSError:
            return None

    def writer(self, locator: str, slot: int) -> SlotWriter | None:
        """None if this process can have no slots at all."""
        arena = self._arenas.pop(locator) if locator in self._arenas else Arena.attach(locator)
        self._arenas[locator] = arena
        if arena and len(self._arenas) > 1:
            self._limit_mappings()
        if arena:
            return SlotWriter(arena, slot)
        return _StandInWriter(self._own, self._being_sent) if self._own else None

    def forget(self, locator: str) -> None:
        self._arenas.pop(locator, None)

    def _limit_mappings(self) -> None:
        attached = {locator: arena for locator, arena in self._arenas.items() if arena}
        descriptors = sum(1 + len(arena._mappings) for arena in attached.values())
        if descriptors > _MOST_MAPPINGS_OF_ALL_CLIENTS:
            del self._arenas[next(iter(attached))]


_writer: ContextVar[SlotWriter | None] = ContextVar("slot_writer", default=None)


class writing_to:
    """Makes `empty` allocate in this writer's slot. It is a class, as those cost less to enter."""

    def __init__(self, writer: SlotWriter | None) -> None:
        self._writer = writer

    def __enter__(self) -> None:
        self._token = _writer.set(self._writer)

    def __exit__(self, *exception: object) -> None:
        _writer.reset(self._token)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Like `numpy.empty`, but in shared memory when the result is about to leave a worker."""
    writer, dtype = _writer.get(), np.dtype(dtype)
    is_small = math.prod(shape) * dtype.itemsize < SMALL_BYTES
    if is_small or dtype.hasobject or writer is None or not writer.lends:
        return np.empty(shape, dtype)
    return writer.empty(shape, dtype)


class Store:
    """Numbered records in memory that a process shares with its forks. Records never change.

    It holds up to `max_bytes`, or this rank's part of half of the memory that is free. Under a
    limit on the process it is smaller, and may have no place for high numbers. A pickled one
    arrives empty.
    """

    # Set in the process of a job that has each of its ranks' room. It says how many they are now.
    count_ranks: ClassVar[Callable[[], int] | None] = None

    def __init__(self, max_bytes: int | None) -> None:
        self._max_bytes = max_bytes
        self._descriptor = system.anonymous_file("feedline-cache")
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        if max_bytes is None:
            max_bytes = system.free_memory() // 2 // system.local_ranks()
        most = system.mappable_bytes()
        self._room_each, ranks = max_bytes, system.local_ranks() if Store.count_ranks else 1
        self._most_room = min(max_bytes * ranks, most - most // 8)
        table_bytes = min(most - self._most_room, _LARGEST_TABLE_BYTES)
        self._start = max(table_bytes - table_bytes % ALIGNMENT, ALIGNMENT)
        self._most_records = self._start // _WORD.size - _FIRST_OFFSET
        try:
            os.ftruncate(self._descriptor, self._start + self._most_room)
            self._mapping = mmap.mmap(self._descriptor, 0)
        except OSError as error:
            raise FeedlineError(
                f"cache can't set aside {self._start + self._most_room:,} bytes of shared memory "
                f"({error.strerror}). Pass a smaller max_bytes, raise `ulimit -v` and `ulimit -f`, "
                "or leave the cache out."
            ) from None
        self._memory = memoryview(self._mapping)
        self._words = self._memory[: self._start].cast("Q")

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._max_bytes,)

    @property
    def _room(self) -> int:
        ranks = Store.count_ranks() if Store.count_ranks else 1
        return min(self._room_each * ranks, self._most_room)

    @property
    def fill(self) -> tuple[int, int]:
        """The bytes that it holds, and those that it may."""
        return self._words[_USED], self._room

    def get(self, number: int) -> list[Frame] | None:
        """The record's frames, read-only."""
        offset = self._words[_FIRST_OFFSET + number] if number < self._most_records else 0
        if not offset:
            return None
        (count,) = _WORD.unpack_from(self._memory, offset)
        frames: list[Frame] = []
        start = offset + aligned(_WORD.size * (count + 1))
        for size in struct.unpack_from(f"{count}Q", self._memory, offset + _WORD.size):
            frames.append(self._memory[start : start + size].toreadonly())
            start += aligned(size)
        return frames

    def put(self, number: int, make_frames: Callable[[], list[Frame]]) -> None:
        """Keep a record if there is room."""
        words = self._words
        is_full = words[_FULL_AT] and words[_FULL_AT] >= self._room
        if is_full or number >= self._most_records or words[_FIRST_OFFSET + number]:
            return
        frames = make_frames()
        sizes = list(map(len, frames))
        *starts, size = _starts(sizes)
        if (offset := self._reserve(size)) is None:
            return
        header = struct.pack(f"{len(sizes) + 1}Q", len(sizes), *sizes)
        self._write(offset, size, zip([0, *starts], [header, *frames], strict=True))
        # Last, so that a worker killed on the way leaves no half record.
        words[_FIRST_OFFSET + number] = offset

    def _write(self, offset: int, size: int, pieces: Iterable[tuple[int, Frame]]) -> None:
        """`pwrite` costs half as much as the mapping's fresh pages, but only one runs at a time."""
        if not self._try_lock(_WRITING) and self._populated(offset, size):
            for start, piece in pieces:
                self._memory[offset + start : offset + start + len(piece)] = piece
            return
        try:
            for start, piece in pieces:
                while len(piece):
                    written = os.pwrite(self._descriptor, piece, offset + start)
                    start, piece = start + written, memoryview(piece)[written:]
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _WRITING)

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError:
            return False
        return True

    def _populated(self, offset: int, size: int) -> bool:
        """False before Linux 5.14, and on a full disk, where touching the pages would be fatal."""
        start = offset - offset % mmap.PAGESIZE
        try:
            self._mapping.madvise(MADV_POPULATE_WRITE, start, offset + size - start)
        except OSError:
            return False
        return True

    def _reserve(self, size: int) -> int | None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, _RESERVING)
        try:
            used, room = self._words[_USED], self._room
            if used + size > room:
                self._words[_FULL_AT] = room if size < room // 100 else 0
                return None
            self._words[_USED] = used + size
            return self._start + used
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _RESERVING)


def _starts(sizes: Any) -> list[int]:
    """Where each frame of a record begins, and where the record ends."""
    return list(accumulate(map(aligned, sizes), initial=aligned(_WORD.size * (len(sizes) + 1))))
