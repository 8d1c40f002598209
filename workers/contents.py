"""Checksums that tell whether data has been changed in place."""

import array
import contextlib
import io
import math
import mmap
import pathlib
import pickle
import sys
import time
import types
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np

from feedline.protocol.codec import columns_of
from feedline.workers import reach
from feedline.workers.own_code import is_own

_SPOTS = 1024
_PIECE_BYTES = 4 << 20
_PIECE_ITEMS, _PIECES_TO_JUDGE_BY = 2048, 4
# An array that would take too long at this speed isn't even begun.
_BYTES_A_SECOND = 4 << 30
# Less than this isn't worth an import.
_FAST_CRC_BYTES = 4096
_COLUMN_DEPTH = 4
_NEED_NO_CALL = reach.SCALARS | {list}
_dtype_of, _shape_of, _size_of = attrgetter("dtype"), attrgetter("shape"), attrgetter("size")
_DEFINITIONS = type, types.FunctionType, types.ModuleType, types.CodeType
_VIEWS = np.ndarray, memoryview
_FLAT = set, bytearray, memoryview, array.array


def as_array(value: Any) -> "np.ndarray[Any, Any] | None":
    """An array or tensor as a plain array over the same memory, if there is such a thing."""
    if issubclass(type(value), np.ndarray):
        return np.asarray(value)
    with contextlib.suppress(TypeError, RuntimeError):  # such as one that is sparse or on a GPU
        tensor = value.detach()
        if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy lacks most of these
            torch = sys.modules["torch"]
            tensor = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
        return np.asarray(tensor.numpy())
    return None


def is_from_file(data: "np.ndarray[Any, Any]") -> bool:
    """Whether it is mapped from a file, so that reading all of it may take long."""
    owner: Any = data
    while isinstance(owner, _VIEWS) and not isinstance(owner, np.memmap):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, np.memmap):
        return owner.filename is not None
    return isinstance(owner, mmap.mmap) and not data.flags.writeable


def _shared_state(value: Any) -> Any:
    """What one of multiprocessing's objects holds at the moment, or else None."""
    names = {kind.__name__ for kind in type(value).__mro__}
    with contextlib.suppress(Exception):  # it has been closed, or its manager has
        if "_CData" in names:
            return bytes(value)
        if "SynchronizedBase" in names:
            return bytes(value.get_obj())
        if names & {"SharedMemory", "ShareableList"}:
            return np.frombuffer(getattr(value, "shm", value).buf, np.uint8)
        if names & {"DictProxy", "ListProxy", "NamespaceProxy", "ValueProxy", "ArrayProxy"}:
            return value._getvalue()
        if names & {"Event", "EventProxy"}:
            return value.is_set()
    return None


def has_contents(value: Any) -> bool:
    """Whether it can change in ways that `reach.parts_of` doesn't show."""
    kind = type(value)
    if reach.is_array(kind) or reach.is_table(kind) or issubclass(kind, _FLAT):
        return True
    is_shared = reach.is_machinery(kind) or any(k.__name__ == "_CData" for k in kind.__mro__)
    return reach.is_long(value) or (is_shared and _shared_state(value) is not None)


@cache
def _fastest_crc() -> Callable[[int, Any], int]:
    """Processors have an instruction for CRC-32C, which makes it four times as fast as zlib's."""
    with warnings.catch_warnings(action="ignore"):  # it warns where it lacks its compiled part
        import google_crc32c

    if google_crc32c.implementation == "c":
        return google_crc32c.extend  # type: ignore[no-any-return]
    return lambda total, data: zlib.crc32(data, total)


def _crc(total: int, data: Any) -> int:
    """Of bytes, or of a flat array of them."""
    return zlib.crc32(data, total) if len(data) < _FAST_CRC_BYTES else _fastest_crc()(total, data)


def _is_its_dict(kind: type) -> bool:
    return kind.__bases__ == (object,) and "__dict__" in vars(kind) and is_own(kind)


def _by_column(items: Any, depth: int = _COLUMN_DEPTH) -> Any:
    """What alike items hold, in a form that pickle goes through with no call for each item."""
    kind = type(first := items[0])
    fields = first.values() if kind is dict else first if kind is tuple else [first]
    if not depth or _NEED_NO_CALL.issuperset(map(type, fields)):
        return items
    # Pickle goes only once through what several items share.
    if len(set(map(type, items))) > 1 or len(set(map(id, items))) < len(items):
        return items
    if kind is np.ndarray:
        return _joined(items)
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        with contextlib.suppress(TypeError, RuntimeError):  # those that need `as_array`
            return _joined(list(map(kind.numpy, items)))
    elif issubclass(kind, np.number):
        return {"numbers": id(kind), "bytes": b"".join(items)}
    elif columns := columns_of(items):
        names = list(first) if kind is dict else id(kind)
        return {"names": names, "fields": [_by_column(column, depth - 1) for column in columns]}
    return items


def _joined(arrays: Any) -> Any:
    """Small arrays of one dtype as a checksum. Others stay as they are."""
    dtypes, shapes = set(map(_dtype_of, arrays)), list(map(_shape_of, arrays))
    if len(dtypes) > 1 or (dtype := dtypes.pop()).hasobject or max(map(_size_of, arrays)) > _SPOTS:
        return arrays
    total = _crc(0, b"".join(map(np.ndarray.tobytes, arrays)))
    shapes = shapes[:1] if shapes.count(shapes[0]) == len(shapes) else shapes
    return {"dtype": dtype.str, "count": len(arrays), "shapes": shapes, "crc": total}


class _Checksum(pickle.Pickler):
    """Goes through data at pickle's speed. Code and handles count by their identity."""

    def __init__(self, deadline: float, only_spots: bool) -> None:
        super().__init__(file := io.BytesIO(), 5)
        self._file, self._deadline, self._only_spots = file, deadline, only_spots

    def of(self, value: Any) -> int:
        total, began = 0, time.thread_time()
        for number, piece in enumerate(self._pieces(value), 1):
            self.dump(piece)
            total = _crc(total, self._file.getvalue())
            self._file.seek(0)
            self._file.truncate()
            self.clear_memo()
            if number == _PIECES_TO_JUDGE_BY:
                seconds_each = (time.thread_time() - began) / number / _PIECE_ITEMS
                self._check_time(seconds_each * len(value) / 2)
        return total

    def _pieces(self, value: Any) -> Iterator[Any]:
        if not reach.is_long(value):
            yield value
        elif self._only_spots:
            yield len(value), reach.spread(value)
        else:
            columns = (dict.keys(value), dict.values(value)) if isinstance(value, dict) else [value]
            for items in columns:
                rest = iter(items)
                while piece := list(islice(rest, _PIECE_ITEMS)):
                    self._check_time()
                    are_dicts = all(map(_is_its_dict, set(map(type, piece))))
                    yield _by_column(list(map(vars, piece)) if are_dicts else piece)

    def _check_time(self, seconds_needed: float = 0) -> None:
        if self._deadline < math.inf and time.thread_time() + seconds_needed > self._deadline:
            raise TimeoutError

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            if value.size > _SPOTS or value.dtype.hasobject:
                return object, (), self._array(value)
            return object, (), (value.dtype.str, value.shape, _crc(0, value.tobytes()))
        # Long lists often have one of these in each item, and their own pickles are slow.
        if issubclass(type(value), np.number):
            return object, (), (value.dtype.char, value.tobytes())
        if type(value) is pathlib.PosixPath:
            return object, (), str(value)
        # As a state, since that may lead back to the object.
        state = NotImplemented if value is object else self._state(value)
        return state if state is NotImplemented else (object, (), state)

    def _state(self, value: Any) -> Any:
        kind = type(value)
        if reach.is_array(kind):
            data = as_array(value)
            return (id(value), version(value)) if data is None else self._array(data)
        if issubclass(kind, _DEFINITIONS) or reach.is_generator(value):
            return id(value)
        if kind is memoryview:
            return self._array(np.asarray(value))
        self._check_time()
        if reach.is_table(kind):
            return self._table(value)
        if (shared := _shared_state(value)) is not None:
            return [shared]
        is_open = not issubclass(kind, (*reach.CONTAINERS, *_FLAT))
        if is_open and len(parts := reach.parts_of(value)) > 1:
            return parts
        with contextlib.suppress(Exception):
            if not reach.is_machinery(kind):
                return NotImplemented if isinstance(value.__reduce_ex__(5), tuple) else id(value)
        return id(value)

    def _table(self, table: Any) -> Any:
        rows = table.iloc[:: len(table) // _SPOTS + 1] if self._only_spots else table
        columns = list(rows.items()) if rows.ndim == 2 else [(rows.name, rows)]
        named = [(None, rows.index), *columns]
        return len(table), [(name, column.to_numpy()) for name, column in named]

    def _array(self, data: "np.ndarray[Any, Any]") -> Any:
        form, is_mapped = (data.dtype.str, data.shape), is_from_file(data)
        if is_mapped and not data.flags.writeable:
            return form, data.ctypes.data
        if (self._only_spots or is_mapped) and data.size > _SPOTS:
            data = data.flat[:: data.size // _SPOTS | 1]
        if data.dtype.hasobject:
            return form, data.tolist()
        self._check_time(data.nbytes / _BYTES_A_SECOND)
        data, total = data.T if data.flags.f_contiguous else data, 0
        if data.nbytes <= _PIECE_BYTES or not data.ndim:
            return form, _crc(0, data.ravel().view(np.uint8))
        rows = max(_PIECE_BYTES * len(data) // data.nbytes, 1)
        for start in range(0, len(data), rows):
            self._check_time()
            total = _crc(total, data[start : start + rows].ravel().view(np.uint8))
        return form, total


def checksum(value: Any, seconds: float = math.inf, only_spots: bool = False) -> int | None:
    """None if it would take longer than `seconds`, or if the value can't be gone through."""
    try:
        return _Checksum(time.thread_time() + seconds, only_spots).of(value)
    except Exception:
        return None


def version(value: Any) -> int | None:
    """torch counts the changes that are made to a tensor in place."""
    is_tensor = reach.is_array(type(value)) and not isinstance(value, np.ndarray)
    return value._version if is_tensor and not value.is_inference() else None


class Contents:
    """What an array or a long container holds now. Taking it in may use up to `seconds`."""

    def __init__(self, value: Any, seconds: float) -> None:
        self._value = value
        self._version = version(value)
        self._spots = checksum(value, 1, only_spots=True)
        began = time.thread_time()
        self._whole = checksum(value, seconds)
        self.seconds = time.thread_time() - began

    def has_changed(self, in_full: bool = True) -> bool:
        """Without `in_full`, evenly spaced items stand for the whole."""
        was_written = version(self._value) != self._version
        if self._whole is not None and (in_full or was_written):
            return checksum(self._value) != self._whole
        return was_written or checksum(self._value, 1, only_spots=True) != self._spots
