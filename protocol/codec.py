"""Samples to frames and back, with every type kept.

The first frame is a msgpack tree. In it a list is a tag followed by what the tag needs, and
anything else stands for itself. Arrays' bytes lie outside the tree, in the payload. Objects that
have no tag are pickled, so decode only what a trusted peer sent.
"""

import io
import math
import pickle
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise, repeat
from operator import attrgetter, countOf, itemgetter
from typing import Any

import cloudpickle
import msgpack
import numpy as np
from numpy.typing import NDArray

from feedline.protocol import tensors
from feedline.protocol.errors import ProtocolError
from feedline.protocol.messages import Frame
from feedline.protocol.payload import PayloadReader, PayloadWriter
from feedline.protocol.slots import SMALL_BYTES, Bytes, SlotWriter

(
    _PLAIN_LIST,
    _LIST,
    _TUPLE,
    _DICT,
    _ARRAY,
    _SCALAR,
    _TENSOR,
    _CLASS,
    _PICKLE,
    # Lists of like items travel by column, which costs far less than item by item.
    _TUPLES,
    _DICTS,
    _SCALARS,
    _VECTORS,
    _TRANSPOSED,
    _LISTS,
    # Long bytes lie in the payload, as arrays do, so they are copied less and can use a slot.
    _BYTES,
    # So does a list of long strings, end to end.
    _TEXTS,
) = range(17)

_PLAIN = frozenset({type(None), bool, float, str, bytes})
_SMALLEST_INT, _LARGEST_INT = -(1 << 63), (1 << 64) - 1
_NUMBERS = frozenset(np.dtype(code).type for code in "?bhilBHILefdFD")
_LONG_LIST = 4
# From this mean length on, copying strings costs more than a call for each.
_LONG_TEXT = 512
_UTF8 = "utf-8", "surrogatepass"
_dtype_of = attrgetter("dtype")
_is_contiguous = attrgetter("flags.c_contiguous")


class Codec:
    """Turns samples into frames for the wire, and back.

    `classes` are those that both sides have but can't import, in the same order on each.
    """

    def __init__(self, classes: Sequence[type] = (), in_one_process: bool = False) -> None:
        self.classes = list(classes)
        self._numbers = {id(kind): number for number, kind in enumerate(classes)}
        self._in_one_process = in_one_process
        # Nearly every message holds a named tuple, whose class is slow to pickle.
        self.pickled_class = lru_cache(cloudpickle.dumps)
        self.unpickled_class = lru_cache(pickle.loads)

    @classmethod
    def for_forks(cls) -> "Codec":
        """For processes that are about to be forked from this one, and so share its classes."""
        classes, waiting = dict[int, type](), [object]
        while waiting:
            fresh = [kind for kind in type.__subclasses__(waiting.pop()) if id(kind) not in classes]
            classes.update({id(kind): kind for kind in fresh})
            waiting += fresh
        return cls(list(classes.values()))

    def number_of(self, kind: type) -> int | None:
        if self._in_one_process and id(kind) not in self._numbers:
            self._numbers[id(kind)] = len(self.classes)
            self.classes.append(kind)
        return self._numbers.get(id(kind))

    def encode(self, value: Any, slot: SlotWriter | None = None) -> list[Frame]:
        encoder = _Encoder(self, slot)
        return encoder.frames(encoder.tree(value))

    def decode(
        self, frames: Sequence[Frame], slot: Bytes | None = None, writable: bool = True
    ) -> Any:
        try:
            tree, tuple_types = msgpack.unpackb(frames[0], unicode_errors="surrogatepass")
            payload = PayloadReader(frames[1:], slot, writable)
            return _Decoder(self, payload, tuple_types).value(tree)
        except Exception as error:
            raise ProtocolError(
                f"A sample can't be rebuilt in this process: {type(error).__name__}: {error}. "
                "Its class must be importable here, with the same libraries as in the workers."
            ) from error


class ListEncoder:
    """Encodes a list as it grows, so that making an item can't change those before it."""

    def __init__(self, codec: Codec, slot: SlotWriter | None) -> None:
        self._encoder = _Encoder(codec, slot)
        self._trees: list[Any] = []

    def __len__(self) -> int:
        return len(self._trees)

    def append(self, item: Any) -> None:
        self._trees.append(self._encoder.tree(item))

    def detach(self) -> None:
        """Call it after dropping an item, and before making the next."""
        self._encoder.payload.detach()

    def frames(self) -> list[Frame]:
        is_plain = list not in map(type, self._trees)
        tree = [_PLAIN_LIST, self._trees] if is_plain else [_LIST, *self._trees]
        return self._encoder.frames(tree)


def _axes_in_memory(array: NDArray[Any]) -> list[int] | None:
    """From the slowest to the fastest, or None if that is C's order."""
    if array.flags.c_contiguous or 0 in array.strides:
        return None
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    return None if axes == sorted(axes) else axes


def _is_tuple_type(kind: type) -> bool:
    """Whether its fields are all that an instance holds."""
    is_named = issubclass(kind, tuple) and hasattr(kind, "_make")
    return kind is tuple or (is_named and not kind.__dictoffset__)


def _is_plain_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcmMSU" and dtype.itemsize > 0 and dtype.metadata is None


class _Encoder:
    """Builds the msgpack tree of one message, and puts its arrays into the payload."""

    def __init__(self, codec: Codec, slot: SlotWriter | None) -> None:
        self.payload = PayloadWriter(slot)
        self.tuple_types: list[Any] = []
        self._codec = codec
        self._tuple_numbers: dict[type, int] = {tuple: 0}

    def frames(self, tree: Any) -> list[Frame]:
        packed = msgpack.packb((tree, self.tuple_types), unicode_errors="surrogatepass")
        return [packed, *self.payload.frames()]

    def tree(self, value: Any) -> Any:
        kind = type(value)
        if kind is bytes and len(value) >= SMALL_BYTES:
            return [_BYTES, *self.payload.put(np.frombuffer(value, np.uint8)), len(value)]
        if kind in _PLAIN or (kind is int and _SMALLEST_INT <= value <= _LARGEST_INT):
            return value
        if kind is list:
            return self._list(value)
        if kind is tuple:
            return [_TUPLE, 0, *map(self.tree, value)]
        if kind is dict:
            return [_DICT, self._list(list(value)), self._list(list(value.values()))]
        if _is_tuple_type(kind):
            return [_TUPLE, self._tuple_number(kind), *map(self.tree, value)]
        if kind in _NUMBERS:
            return [_SCALAR, value.dtype.str, value.tobytes()]
        return self._outside_pickle(value) or self._pickle(value)

    def _outside_pickle(self, value: Any) -> list[Any] | None:
        kind = type(value)
        if kind is np.ndarray:
            if _is_plain_dtype(value.dtype):
                return self._array(value)
            # Pickle would keep it read-only.
            return None if value.flags.writeable else self._pickle(value.copy("K"))
        if isinstance(value, type) and (number := self._codec.number_of(value)) is not None:
            return [_CLASS, number]
        torch = sys.modules.get("torch")
        if torch and kind is torch.Tensor and tensors.is_plain(value):
            data, layout = tensors.as_array(value)
            return [_TENSOR, self._array(data), *layout]
        return None

    def _array(self, array: NDArray[Any]) -> list[Any]:
        if axes := _axes_in_memory(array):
            return [_TRANSPOSED, self._array(array.transpose(axes)), np.argsort(axes).tolist()]
        return [_ARRAY, *self.payload.put(array), array.shape, array.dtype.str]

    def _pickle(self, value: Any) -> list[Any]:
        file = io.BytesIO()
        _Pickler(file, self._outside_pickle).dump(value)
        return [_PICKLE, file.getvalue()]

    def _tuple_number(self, kind: type) -> int:
        if kind not in self._tuple_numbers:
            self.tuple_types.append(self._outside_pickle(kind) or self._codec.pickled_class(kind))
            self._tuple_numbers[kind] = len(self.tuple_types)
        return self._tuple_numbers[kind]

    def _list(self, items: list[Any]) -> list[Any]:
        kinds = set(map(type, items))
        if kinds == {bytes} and max(map(len, items)) >= SMALL_BYTES:
            return [_LIST, *map(self.tree, items)]
        if kinds == {str} and sum(map(len, items)) >= max(_LONG_TEXT * len(items), SMALL_BYTES):
            encoded = [item.encode(*_UTF8) for item in items]
            joined = np.frombuffer(b"".join(encoded), np.uint8)
            return [_TEXTS, self._array(joined), list(map(len, encoded))]
        if kinds <= _PLAIN or (
            kinds == {int} and min(items) >= _SMALLEST_INT and max(items) <= _LARGEST_INT
        ):
            return [_PLAIN_LIST, items.copy()]
        columns = self._by_column(items) if len(kinds) == 1 and len(items) >= _LONG_LIST else None
        return columns or [_LIST, *map(self.tree, items)]

    def _by_column(self, items: list[Any]) -> list[Any] | None:
        first, kind = items[0], type(items[0])
        if kind in _NUMBERS:
            return [_SCALARS, self._array(np.array(items, kind))]
        if kind is np.ndarray:
            return self._vectors(items)
        if kind is list:
            return [_LISTS, self._list(list(chain.from_iterable(items))), list(map(len, items))]
        if kind is dict and set(map(type, first)) == {str} and len(set(map(tuple, items))) == 1:
            columns = zip(*map(dict.values, items), strict=True)
            return [_DICTS, list(first), *map(self._list, map(list, columns))]
        if _is_tuple_type(kind) and first and len(set(map(len, items))) == 1:
            rows = items if kind is tuple else list(map(tuple, items))  # it may index otherwise
            fields = [list(map(itemgetter(field), rows)) for field in range(len(first))]
            return [_TUPLES, self._tuple_number(kind), *map(self._list, fields)]
        return None

    def _vectors(self, arrays: list[NDArray[Any]]) -> list[Any] | None:
        """Mostly small arrays that differ only in length, joined into one."""
        dtype, inner = arrays[0].dtype, arrays[0].shape[1:]
        try:
            lengths = list(map(len, arrays))
        except TypeError:  # one has no axis
            return None
        if (rows := sum(lengths)) * math.prod(inner) * dtype.itemsize >= SMALL_BYTES * len(arrays):
            return None
        if not _is_plain_dtype(dtype) or countOf(map(_dtype_of, arrays), dtype) < len(arrays):
            return None
        if inner and not all(map(_is_contiguous, arrays)) and any(map(_axes_in_memory, arrays)):
            return None
        joined = self.payload.empty((rows, *inner), dtype)
        try:
            np.concatenate(arrays, out=joined)
        except ValueError:
            return None
        return [_VECTORS, self._array(joined), lengths]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the objects that have no tag. Those parts that `outside` encodes are left to it."""

    def __init__(self, file: io.BytesIO, outside: Callable[[Any], list[Any] | None]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._outside = outside

    def persistent_id(self, value: Any) -> list[Any] | None:
        return self._outside(value)

    def reducer_override(self, value: Any) -> Any:
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return tensors.reduced(value)
        if isinstance(value, np.ndarray) and getattr(value, "__dict__", None):
            return tensors.reduced_array(value)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """Reads what `_Pickler` wrote."""

    def __init__(self, data: bytes, outside: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._outside = outside

    def persistent_load(self, tree: Any) -> Any:
        return self._outside(tree)


class _Decoder:
    """Rebuilds the values of one message from its msgpack tree and its payload."""

    def __init__(self, codec: Codec, payload: PayloadReader, tuple_types: list[Any]) -> None:
        self._codec = codec
        self._payload = payload
        self._tuple_types: list[Any] = [tuple]
        for kind in tuple_types:
            self._tuple_types.append(
                codec.unpickled_class(kind) if type(kind) is bytes else self.value(kind)
            )

    def value(self, tree: Any) -> Any:
        return _BUILDERS[tree[0]](self, *tree[1:]) if type(tree) is list else tree

    def _items(self, tree: Any) -> list[Any]:
        # An empty array can claim any number of rows.
        if type(items := self.value(tree)) is not list:
            raise TypeError("a column is no list")
        return items

    def _tuple(self, number: int, *fields: Any) -> Any:
        return tuple.__new__(self._tuple_types[number], map(self.value, fields))

    def _dict(self, keys: Any, values: Any) -> dict[Any, Any]:
        return dict(zip(self._items(keys), self._items(values), strict=True))

    def _tuples(self, number: int, *columns: Any) -> list[Any]:
        rows = zip(*map(self._items, columns), strict=True)
        return list(map(tuple.__new__, repeat(self._tuple_types[number]), rows) if number else rows)

    def _dicts(self, keys: list[str], *columns: Any) -> list[dict[str, Any]]:
        rows = zip(*map(self._items, columns), strict=True)
        return list(map(dict, map(zip, repeat(keys), rows)))

    def _lists(self, items: Any, lengths: list[int]) -> list[list[Any]]:
        joined = self._items(items)
        return [joined[a:b] for a, b in pairwise(accumulate(lengths, initial=0))]

    def _texts(self, array: Any, lengths: list[int]) -> list[str]:
        joined = memoryview(self.value(array))
        return [str(joined[a:b], *_UTF8) for a, b in pairwise(accumulate(lengths, initial=0))]

    def _vectors(self, array: Any, lengths: list[int]) -> list[NDArray[Any]]:
        joined = self.value(array)
        if len(set(lengths)) == 1:
            return list(joined.reshape(len(lengths), lengths[0], *joined.shape[1:]))
        return [joined[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]


_BUILDERS: dict[int, Callable[..., Any]] = {
    _PLAIN_LIST: lambda decoder, items: items,
    _LIST: lambda decoder, *items: list(map(decoder.value, items)),
    _TUPLE: _Decoder._tuple,
    _DICT: _Decoder._dict,
    _ARRAY: lambda decoder, *place: decoder._payload.get(*place),
    _SCALAR: lambda decoder, dtype, data: np.frombuffer(data, dtype)[0],
    _TENSOR: lambda decoder, data, *layout: tensors.rebuilt(decoder.value(data), *layout),
    _CLASS: lambda decoder, number: decoder._codec.classes[number],
    _PICKLE: lambda decoder, data: _Unpickler(data, decoder.value).load(),
    _TUPLES: _Decoder._tuples,
    _DICTS: _Decoder._dicts,
    _SCALARS: lambda decoder, array: list(decoder.value(array).ravel()),
    _VECTORS: _Decoder._vectors,
    _TRANSPOSED: lambda decoder, array, axes: decoder.value(array).transpose(axes),
    _LISTS: _Decoder._lists,
    _BYTES: lambda decoder, *place: decoder._payload.get_bytes(*place),
    _TEXTS: _Decoder._texts,
}
