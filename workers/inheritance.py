"""Shared memory and multiprocessing's objects, which a copy would cut off from the trainer.

A fresh interpreter that the trainer starts is handed their descriptors, as multiprocessing's
"spawn" does it. A running service can't be: it gets copies of arrays and tensors, and the other
objects are refused.
"""

import bisect
import contextlib
import mmap
import multiprocessing
import os
import sys
from collections.abc import Iterator
from functools import cache, cached_property
from multiprocessing import context, reduction, resource_tracker
from typing import Any, NamedTuple

import numpy as np

_DESCRIPTORS = "/proc/self/fd"
# The modules of locks, queues, values, pipes, proxies and blocks of memory.
_NAMES = "connection", "heap", "managers", "queues", "shared_memory", "sharedctypes", "synchronize"
_SHARING_MODULES = frozenset(f"multiprocessing.{name}" for name in _NAMES)
_TRACKER: Any = resource_tracker._resource_tracker


class _File(NamedTuple):
    """An open or named file. The inode shows whether its number or name has passed to another."""

    place: int | str
    inode: int

    @property
    def is_there(self) -> bool:
        with contextlib.suppress(OSError):
            return os.stat(self.place).st_ino == self.inode
        return False

    def checked(self) -> Any:
        if not self.is_there:
            raise OSError("The trainer has closed shared memory or a pipe that the workers use.")
        return self.place

    def path(self) -> str:
        place = self.checked()
        return place if isinstance(place, str) else f"{_DESCRIPTORS}/{place}"

    def detach(self) -> int:
        """How multiprocessing takes a descriptor."""
        return os.dup(self.checked())


class _Mapping(NamedTuple):
    """A range of this process's addresses that maps a file, as /proc/self/maps lists it."""

    start: int
    stop: int
    offset: int
    inode: int
    path: str

    @property
    def is_anonymous(self) -> bool:
        return self.path.startswith("/dev/zero")


class Inheritance:
    """Collects, while a job is pickled, the descriptors that its process must inherit."""

    def __init__(self, for_own_workers: bool) -> None:
        self.for_own_workers = for_own_workers
        # The modules that it may inherit from a template, in place of importing them.
        self.costly_imports: list[str] = []
        self._files: set[_File] = set()
        # While these live, their descriptors stay open.
        self._owners: list[object] = []

    @property
    def descriptors(self) -> list[int]:
        self.process_state()  # notes the resource tracker's
        return [f.place for f in self._files if isinstance(f.place, int) and f.is_there]

    def process_state(self) -> tuple[bytes, int | None] | None:
        """For `adopt`: multiprocessing's authentication key and resource tracker descriptor."""
        if not self.for_own_workers:
            return None
        if _TRACKER._fd is not None:
            self.duplicate_for_child(_TRACKER._fd)
        return bytes(multiprocessing.current_process().authkey), _TRACKER._fd

    @contextlib.contextmanager
    def spawning(self) -> Iterator[None]:
        """Multiprocessing lets its objects be pickled only while it seems to start a process."""
        before = context.get_spawning_popen()
        context.set_spawning_popen(self if self.for_own_workers else None)  # type: ignore[arg-type]
        try:
            yield
        finally:
            context.set_spawning_popen(before)

    # Multiprocessing calls these two.
    def duplicate_for_child(self, descriptor: int) -> _File:
        self._files.add(file := _File(descriptor, os.fstat(descriptor).st_ino))
        return file

    def DupFd(self, file: _File) -> _File:
        return file

    def reduce_object(self, value: Any) -> Any:
        """How to pickle it if it is one of multiprocessing's and needs help, or else None."""
        kind = type(value)
        if not _is_from_multiprocessing(kind):
            return None
        is_ctype = any(base.__module__ == "_ctypes" for base in kind.__mro__)
        if is_ctype and not hasattr(value, "_wrapper"):
            return None
        if not self.for_own_workers:
            raise TypeError(f"multiprocessing's {kind.__name__} can't be shared with a service")
        if getattr(getattr(value, "_semlock", None), "name", "") is None:
            raise TypeError(
                f"multiprocessing's {kind.__name__} was made for forks, unlike one from "
                'multiprocessing.get_context("spawn")'
            )
        self._owners.append(value)
        if is_ctype:
            return sys.modules["multiprocessing.sharedctypes"].reduce_ctype(value)
        managers = sys.modules.get("multiprocessing.managers")
        if managers and isinstance(value, managers.BaseProxy):
            # Each worker takes a reference when it is forked. The job process would never free one.
            rebuild, (*arguments, options) = value.__reduce__()
            return rebuild, (*arguments, options | {"incref": False})
        reducers = reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]
        return reducers[kind](value) if kind in reducers else None

    def reduce_array(self, array: Any) -> Any:
        """How to pickle an array or memoryview if it lies in shared memory, or else None."""
        if not self.for_own_workers:
            return None
        if isinstance(array, memoryview):
            reduced = self.reduce_array(np.asarray(array)) if self._mappings else None
            return reduced and (memoryview, (np.asarray(array),))
        if array.flags.owndata or not array.size or not self._mappings:
            return None
        mapping = self._mapping_at(array.ctypes.data)
        if not mapping or (mapping.is_anonymous and not _is_over_mmap(array)):
            return None
        place = self._place(array, array.ctypes.data, "an array", ".copy()")
        if type(array) is not np.ndarray:
            raise TypeError(f"a {type(array).__name__} in shared memory would arrive as a copy")
        return _array, (*place, array.shape, array.dtype, array.strides, array.flags.writeable)

    def is_shared(self, storage: Any) -> bool:
        """Whether a tensor's untyped storage lies in memory that the workers are to share."""
        # No refusal for a service: torch.multiprocessing.spawn moves all its arguments there.
        if not self.for_own_workers or not storage.nbytes():
            return False
        if not self._mappings and sys.platform != "linux":
            return bool(storage.is_shared())
        mapping = self._mapping_at(storage.data_ptr())
        return bool(mapping and not mapping.is_anonymous)  # as that of pinned memory is

    def holds_shared_memory(self, value: Any) -> bool:
        """Whether other processes may write to this array, tensor or other object."""
        if isinstance(value, np.ndarray):
            return self._mapping_at(value.ctypes.data) is not None
        is_tensor = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
        return bool(value.is_shared()) if is_tensor else _is_from_multiprocessing(type(value))

    def reduce_storage(self, storage: Any, dtype: Any) -> Any:
        place = self._place(storage, storage.data_ptr(), "a tensor", ".clone()")
        return _storage, (*place, storage.nbytes(), dtype)

    def _place(self, owner: object, address: int, what: str, copy: str) -> tuple[_File, int]:
        remedy = f" (give them its {copy} if it needn't be shared)"
        if mapping := self._mapping_at(address):
            file = _File(self._open_files.get(mapping.path, mapping.path), mapping.inode)
            if file.is_there:
                self._files.add(file)
                self._owners.append(owner)
                return file, mapping.offset + address - mapping.start
        raise TypeError(f"{what} lies in shared memory that only forks can reach{remedy}")

    def _mapping_at(self, address: int) -> _Mapping | None:
        after = bisect.bisect(self._mappings, address, key=lambda mapping: mapping.start)
        mapping = self._mappings[after - 1] if after else None
        return mapping if mapping and address < mapping.stop else None

    @cached_property
    def _mappings(self) -> list[_Mapping]:
        """Only its address tells where a view such as `torch.from_numpy(array)` lies."""
        mappings = []
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
            for line in (os.fsdecode(line) for line in lines if b" rw-s " in line):
                span, _, offset, _, inode, *name = line.rstrip("\n").split(maxsplit=5)
                if name and _is_shared_memory(name[0]):
                    start, stop = (int(end, 16) for end in span.split("-"))
                    mappings.append(_Mapping(start, stop, int(offset, 16), int(inode), name[0]))
        return mappings

    @cached_property
    def _open_files(self) -> dict[str, int]:
        files = {}
        for number in os.listdir(_DESCRIPTORS):
            with contextlib.suppress(OSError):  # such as the listing's own
                files[os.readlink(f"{_DESCRIPTORS}/{number}")] = int(number)
        return files


def adopt(state: tuple[bytes, int | None] | None) -> None:
    # A tracker of its own would remove the trainer's shared memory when the workers end.
    if state:
        multiprocessing.current_process().authkey, _TRACKER._fd = state


def _is_from_multiprocessing(kind: type) -> bool:
    return any(b.__module__ in _SHARING_MODULES or b.__module__ == "_ctypes" for b in kind.__mro__)


def _is_shared_memory(path: str) -> bool:
    """Unlike a mapped data file, or the slots that hold another loader's batches."""
    in_memory = path.startswith(("/dev/shm/", "/dev/zero", "/memfd:")) or "/pym-" in path
    return in_memory and not path.startswith("/memfd:feedline-")


def _is_over_mmap(array: Any) -> bool:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


@cache
def _mapped(file: _File) -> mmap.mmap:
    with open(file.path(), "r+b") as opened:
        return mmap.mmap(opened.fileno(), 0)


def _array(file: _File, offset: int, shape: Any, dtype: Any, strides: Any, writable: bool) -> Any:
    array: Any = np.ndarray(shape, dtype, _mapped(file), offset, strides)
    array.flags.writeable = writable
    return array


def _storage(file: _File, offset: int, size: int, dtype: Any) -> Any:
    import torch

    storage = torch.UntypedStorage.from_file(file.path(), True, offset + size)
    storage = storage[offset:] if offset else storage
    if dtype is None:
        return storage
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
