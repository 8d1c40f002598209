"""Copies of mapped arrays that take no memory or time until they are written to.

Such a copy is a fresh copy-on-write mapping of the file. While nothing has written to it, it still
equals the file, so it can be copied in the same way again, or be sent as its place.
"""

import functools
import mmap
import os
import time
from typing import Any

import numpy as np

from feedline.protocol import mapped_files
from feedline.protocol.mapped_files import LARGE_BYTES
from feedline.protocol.slots import address_of, map_over

_WRITABLE = mmap.PROT_READ | mmap.PROT_WRITE
# With Linux's MAP_NORESERVE, since the file may be larger than the memory.
_PRIVATE = mmap.MAP_PRIVATE | 0x4000
# A file's times come from a clock that is up to a tick behind.
CLOCK_TICK_SECONDS = 0.02
# Bits of an entry of /proc/self/pagemap.
_PRESENT_OR_SWAPPED, _OF_FILE = np.uint64(3 << 62), np.uint64(1 << 61)

# When the job began, in its own processes. A file that changed later may be a scratch file, whose
# next contents would show through a mapping.
_began: float | None = None


class _PrivateMapping(mmap.mmap):
    # A read-only mapping of the whole file, and what turns an address in here into an offset there.
    whole: Any
    shift: int


def begin_job() -> None:
    """Allow lazy copies. The trainer never does, since its batches must outlast their files."""
    global _began
    _began = time.time()


def lazy_copy(array: Any) -> Any:
    """A writable copy of a large array that a read-only file holds in one piece. Else None."""
    if _began is None or array.base is None or array.nbytes < LARGE_BYTES or not array.flags.forc:
        return None
    shared = as_in_file(array)
    if shared.flags.writeable or not (found := mapped_files.mapped_file(shared)):
        return None
    try:
        copy = _mapped_privately(shared, *found, _began)
    except OSError:
        return None
    return copy.view(type(array)) if copy is not None else None


def _mapped_privately(array: Any, path: str, offset: int, began: float) -> Any:
    given = mapped_files.whole_mapping(array)
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        # `cp -p` and `tar` give a file that they have just written an old `st_mtime`.
        is_settled = max(status.st_ctime, status.st_mtime) < began - CLOCK_TICK_SECONDS
        if given.mode != "r" or not is_settled or not mapped_files.is_mapping_of(given.base, path):
            return None
        # Unlike a mapping that Python makes of a file, this one holds no descriptor.
        inset = offset % mmap.PAGESIZE
        mapping = _PrivateMapping(-1, inset + array.nbytes, _PRIVATE)
        memory = np.frombuffer(mapping, np.uint8)
        map_over(memory, _WRITABLE, _PRIVATE, file.fileno(), offset - inset)
    mapping.whole = mapped_files.map_file(path, mapped_files.version_of(status))
    mapping.shift = offset - inset - address_of(memory)
    return np.ndarray(array.shape, array.dtype, mapping, inset, array.strides)


def as_in_file(array: Any) -> Any:
    """For a `lazy_copy` that nothing has written to, a read-only equal. Else the array itself."""
    mapping = array.base
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    if type(mapping) is not _PrivateMapping or not _sees_writes() or _is_written(mapping):
        return array
    offset = address_of(array) + mapping.shift
    shared = np.ndarray(array.shape, array.dtype, mapping.whole, offset, array.strides)
    return shared.view(type(array))


def _is_written(mapping: mmap.mmap) -> bool:
    """Whether any page is this process's own and no longer the file's, or Linux doesn't tell."""
    first = address_of(np.frombuffer(mapping, np.uint8)) // mmap.PAGESIZE
    count = -(-len(mapping) // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            pages = np.frombuffer(os.pread(file.fileno(), 8 * count, 8 * first), np.uint64)
    except OSError:
        return True
    is_own = (pages & _PRESENT_OR_SWAPPED != 0) & (pages & _OF_FILE == 0)
    return len(pages) < count or bool(is_own.any())


@functools.cache
def _sees_writes() -> bool:
    """A sandbox may give a page map that is blank."""
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        page[0] = 1
        return _is_written(page)
