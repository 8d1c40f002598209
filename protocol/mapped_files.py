"""Arrays that are mapped from files, and can be sent as their place there and not as contents."""

import mmap
import os
import weakref
from typing import Any

import numpy as np

from feedline.protocol.errors import ProtocolError
from feedline.protocol.slots import address_of, map_over

# A smaller array is copied sooner than its file is checked and mapped again.
LARGE_BYTES = 1 << 20

_mappings: "weakref.WeakValueDictionary[tuple[Any, ...], Any]" = weakref.WeakValueDictionary()


class FileGone(ProtocolError):
    """The file of a place has been deleted or changed."""


def _whole_mapping(array: Any) -> Any:
    """The `numpy.memmap` that the array is a view of, or None."""
    whole = array
    while hasattr(whole.base, "base"):  # an array, or what `as_strided` puts between two
        whole = whole.base
    return whole if isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) else None


def mapped_file(array: Any) -> tuple[str, int] | None:
    """The file that holds the array's bytes, and its offset there."""
    whole = _whole_mapping(array)
    if whole is None or whole.mode == "c" or not array.size:
        return None
    if not os.path.isfile(path := whole.filename or ""):
        return None
    return os.fspath(path), whole.offset + address_of(array) - address_of(whole)


def map_array(
    path: str, offset: int, shape: Any, dtype: Any, strides: Any, version: Any = None
) -> Any:
    """A read-only array at a place that `mapped_file` gave. The file must have any `version`."""
    return np.ndarray(shape, dtype, _map_file(path, version), offset, strides)


def _version_of(status: os.stat_result) -> list[int]:
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns]


def _map_file(path: str, wanted_version: list[int] | None) -> Any:
    """All of a file. Unlike NumPy's mappings it holds no descriptor, so a buffer may hold many."""
    with open(path, "rb", buffering=0) as file:
        version = _version_of(status := os.fstat(file.fileno()))
        if wanted_version not in (None, version):
            raise OSError(0, "It has changed")
        if (whole := _mappings.get(key := (path, *version))) is None:
            mapping = mmap.mmap(-1, status.st_size, mmap.MAP_PRIVATE, mmap.PROT_READ)
            whole = np.ndarray.__new__(np.memmap, len(mapping), np.uint8, mapping)
            map_over(whole, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            vars(whole).update(_mmap=mapping, filename=path, offset=0, mode="r")
            _mappings[key] = whole
    return whole


def _is_mapping_of(mapping: mmap.mmap, path: str) -> bool:
    """False once the file has been deleted, moved or replaced, and where Linux doesn't tell."""
    start = address_of(np.frombuffer(mapping, np.uint8))
    stop = start + len(mapping) + -len(mapping) % mmap.PAGESIZE
    try:
        return os.readlink(f"/proc/self/map_files/{start:x}-{stop:x}") == os.path.realpath(path)
    except OSError:
        return False


class Place:
    """Where an array lies in one version of a file. It stands for the array in the trainer."""

    def __init__(self, *fields: Any) -> None:
        # Whether it is a `numpy.memmap`, and then the arguments of `map_array`.
        self.fields = fields

    @classmethod
    def of(cls, array: Any, unchanged_since: int) -> "Place | None":
        """None if the contents must be sent.

        They must be for a file that was written since that time in nanoseconds, as it may be a
        temporary one, which is gone before the array is used.
        """
        if array.flags.writeable or not (found := mapped_file(array)):
            return None
        whole = _whole_mapping(array)
        try:
            status = os.stat(found[0])
        except OSError:
            return None
        if whole.mode != "r" or max(status.st_ctime_ns, status.st_mtime_ns) >= unchanged_since:
            return None
        if not _is_mapping_of(whole.base, found[0]):
            return None
        layout = array.shape, array.dtype.str, array.strides
        return cls(type(array) is np.memmap, *found, *layout, _version_of(status))

    def array(self) -> Any:
        is_memmap, path, *rest = self.fields
        try:
            array = map_array(path, *rest)
        except OSError as error:
            raise FileGone(
                f"{path} was mapped into memory by one of the pipe's operations, and can't be "
                f"mapped again for a later one: {error.strerror}. Leave the file as it is while "
                "the loader runs, or return a copy, made with numpy.array()."
            ) from error
        if not is_memmap:
            return array
        view = array.view(np.memmap)
        vars(view).update(vars(array.base))
        return view
