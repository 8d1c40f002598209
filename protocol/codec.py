"""Samples to frames and back, with every type kept.

The first frame is a msgpack tree. In it a list is a tag followed by what the tag needs, and
anything else stands for itself. Arrays' bytes lie outside the tree, in the payload. Objects that
have no tag are pickled, so decode only what a trusted peer sent.
"""

import copyreg
import dataclasses
import io
import math
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise, repeat
from operator import attrgetter, countOf, setitem
from typing import Any

import cloudpickle
import msgpack
import numpy as np
from numpy.typing import NDArray

from feedline.protocol import tensors
from feedline.protocol.errors import ProtocolError
from feedline.protocol.mapped_files import LARGE_BYTES, FileGone, Place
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
    # Dataclasses whose fields are single values travel by column too.
    _RECORDS,
    # A large array that is mapped from a file, on its way to a later stage of the job.
    _PLACE,
    # Small tensors that differ only in length, end to end.
    _TENSORS,
    # A dict whose keys are all strings.
    _FIELDS,
) = range(21)

PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_ONLY_STR = frozenset({str})
_NUMBERS = frozenset(np.dtype(code).type for code in "?bhilBHILefdFD")
# With any of these, a class may be pickled as more or less than its instances' `__dict__`.
_PICKLING_HOOKS = frozenset(
    {"__new__", "__slots__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}
    | {"__getnewargs__", "__getnewargs_ex__"}
)
_LONG_LIST = 4
# From this mean length on, copying strings costs more than a call for each.
_LONG_TEXT = 512
_dtype_of = attrgetter("dtype")
_is_contiguous = attrgetter("flags.c_contiguous")


class Codec:
    """Turns samples into frames for the wire, and back.

    `classes` are those that both sides have but can't import, in the same order on each.
    `on_one_machine` says that all of the job's processes see the same files.
    """

    def __init__(
        self,
        classes: Sequence[type] = (),
        in_one_process: bool = False,
        on_one_machine: bool = False,
    ) -> None:
        self.classes = list(classes)
        self._on_one_machine = on_one_machine
        # When the job began, in those of its processes that send and map places in files. Else 0.
        self.maps_files_since = 0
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
        return cls(list(classes.values()), on_one_machine=True)

    def enter_job_process(self) -> None:
        """The trainer never calls this, so no message makes it open a file."""
        self.maps_files_since = time.time_ns() if self._on_one_machine else 0

    def number_of(self, kind: type) -> int | None:
        if self._in_one_process and id(kind) not in self._numbers:
            self._numbers[id(kind)] = len(self.classes)
            self.classes.append(kind)
        return self._numbers.get(id(kind))

    def encode(
        self, value: Any, slot: SlotWriter | None = None, sends_places: bool = False
    ) -> list[Frame]:
        """`sends_places` is for values that the trainer won't look at, and at most passes on."""
        encoder = _Encoder(self, slot, sends_places)
        return encoder.frames(encoder.tree(value))

    def decode(
        self, frames: Sequence[Frame], slot: Bytes | None = None, writable: bool = True
    ) -> Any:
        try:
            tree, tuple_types = msgpack.unpackb(
                frames[0], ext_hook=_unpacked_long_int, unicode_errors="surrogatepass"
            )
            payload = PayloadReader(frames[1:], slot, writable)
            return _Decoder(self, payload, tuple_types).value(tree)
        except FileGone:
            raise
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


def _packed_long_int(number: int) -> msgpack.ExtType:
    """msgpack calls this for an integer beyond 64 bits, so none has to be checked beforehand."""
    return msgpack.ExtType(0, int.to_bytes(number, number.bit_length() // 8 + 1, signed=True))


def _unpacked_long_int(code: int, data: bytes) -> int:
    return int.from_bytes(data, signed=True)


def _bounds(lengths: list[int]) -> Iterator[tuple[int, int]]:
    """The start and the stop of each, where they lie end to end."""
    return pairwise(accumulate(lengths, initial=0))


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


def columns_of(rows: list[Any]) -> list[list[Any]]:
    """The fields of tuples of one length, or of dicts with the same names in order. Else nothing.

    All rows must be of one type.
    """
    kind = type(first := rows[0])
    if kind is dict and _ONLY_STR.issuperset(map(type, first)):
        is_alike = list(chain.from_iterable(rows)) == list(first) * len(rows)
    else:
        is_alike = _is_tuple_type(kind) and len(set(map(tuple.__len__, rows))) == 1
    if not is_alike:
        return []
    # Not with `zip`, whose iterator for each row would set off the garbage collector.
    fields = list(chain.from_iterable(map(dict.values if kind is dict else tuple.__iter__, rows)))
    width = len(fields) // len(rows)
    return [fields[number::width] for number in range(width)]


def _is_plain_dataclass(kind: type) -> bool:
    """Whether pickle would send the `__dict__` of an instance, and nothing else."""
    if not dataclasses.is_dataclass(kind) or kind in copyreg.dispatch_table:
        return False
    return all(_PICKLING_HOOKS.isdisjoint(vars(base)) for base in kind.__mro__[:-1])


def _is_plain_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcmMSU" and dtype.itemsize > 0 and dtype.metadata is None


class _Encoder:
    """Builds the msgpack tree of one message, and puts its arrays into the payload."""

    def __init__(self, codec: Codec, slot: SlotWriter | None, sends_places: bool = False) -> None:
        self.payload = PayloadWriter(slot)
        self._sends_places = sends_places and bool(codec.maps_files_since)
        self.tuple_types: list[Any] = []
        self._codec = codec
        self._tuple_numbers: dict[type, int] = {tuple: 0}

    def frames(self, tree: Any) -> list[Frame]:
        packed = msgpack.packb(
            (tree, self.tuple_types), default=_packed_long_int, unicode_errors="surrogatepass"
        )
        return [packed, *self.payload.frames()]

    def tree(self, value: Any) -> Any:
        kind = type(value)
        if kind is bytes and len(value) >= SMALL_BYTES:
            return [_BYTES, *self.payload.put(np.frombuffer(value, np.uint8)), len(value)]
        if kind in PLAIN_TYPES:
            return value
        if kind is list:
            return self._list(value)
        if kind is tuple:
            return [_TUPLE, 0, *map(self.tree, value)]
        if kind is dict:
            if _ONLY_STR.issuperset(map(type, value)):
                return [_FIELDS, list(value), self._list(list(value.values()))]
            return [_DICT, self._list(list(value)), self._list(list(value.values()))]
        if _is_tuple_type(kind):
            return [_TUPLE, self._tuple_number(kind), *map(self.tree, value)]
        if kind in _NUMBERS:
            return [_SCALAR, value.dtype.str, value.tobytes()]
        # Not within a pickle, whose objects may read their arrays as the trainer rebuilds them.
        if place := value if kind is Place else self._sends_places and self._place_of(value):
            return [_PLACE, *place.fields]
        return self._outside_pickle(value) or self._pickle(value)

    def _place_of(self, value: Any) -> Place | None:
        is_large = type(value) in (np.ndarray, np.memmap) and value.nbytes >= LARGE_BYTES
        if not is_large or not _is_plain_dtype(value.dtype):
            return None
        return Place.of(value, self._codec.maps_files_since)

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
        pickler = _Pickler(file := io.BytesIO(), self._outside_pickle)
        pickler.dump(value)
        return [_PICKLE, self.tree(file.getvalue()), *pickler.outside_trees]

    def _tuple_number(self, kind: type) -> int:
        if kind not in self._tuple_numbers:
            self.tuple_types.append(self._outside_pickle(kind) or self._codec.pickled_class(kind))
            self._tuple_numbers[kind] = len(self.tuple_types)
        return self._tuple_numbers[kind]

    def _list(self, items: list[Any]) -> list[Any]:
        kinds = set(map(type, items))
        if bytes in kinds:
            only_bytes = items if len(kinds) == 1 else [i for i in items if type(i) is bytes]
            if max(map(len, only_bytes)) >= SMALL_BYTES:
                return [_LIST, *map(self.tree, items)]
        if kinds == _ONLY_STR and sum(map(len, items)) >= max(_LONG_TEXT * len(items), SMALL_BYTES):
            return self._texts(items)
        if kinds <= PLAIN_TYPES:
            return [_PLAIN_LIST, items.copy()]
        columns = self._by_column(items) if len(kinds) == 1 and len(items) >= _LONG_LIST else None
        return columns or [_LIST, *map(self.tree, items)]

    def _texts(self, items: list[str]) -> list[Any]:
        try:  # Python holds such strings in this encoding, so they are only copied
            is_utf8, encoded = False, [item.encode("latin-1") for item in items]
        except UnicodeEncodeError:
            is_utf8, encoded = True, [item.encode("utf-8", "surrogatepass") for item in items]
        lengths = list(map(len, encoded))
        joined = self.payload.empty((sum(lengths),), np.dtype(np.uint8))
        memory = joined.data
        for (start, stop), text in zip(_bounds(lengths), encoded, strict=True):
            memory[start:stop] = text
        return [_TEXTS, self._array(joined), lengths, is_utf8]

    def _by_column(self, items: list[Any]) -> list[Any] | None:
        first, kind = items[0], type(items[0])
        if kind in _NUMBERS:
            return [_SCALARS, self._array(np.array(items, kind))]
        if kind is np.ndarray:
            return self._vectors(items)
        if kind is getattr(sys.modules.get("torch"), "Tensor", None):
            found = tensors.joined(items)
            return found and [_TENSORS, self._array(found[0]), found[1]]
        if kind is list:
            return [_LISTS, self._list(list(chain.from_iterable(items))), list(map(len, items))]
        if columns := columns_of(items):
            head = [_DICTS, list(first)] if kind is dict else [_TUPLES, self._tuple_number(kind)]
            return [*head, *map(self._list, columns)]
        return self._records(items) if _is_plain_dataclass(kind) else None

    def _records(self, items: list[Any]) -> list[Any] | None:
        """None if a field is a container or a shared array, since only pickle follows those."""
        states: list[Any] = list(map(vars, items))
        fields = list(chain.from_iterable(map(dict.values, states)))
        kinds = set(map(type, fields)) - PLAIN_TYPES - _NUMBERS
        if not kinds <= {np.ndarray, getattr(sys.modules.get("torch"), "Tensor", None)}:
            return None
        arrays = [id(field) for field in fields if type(field) in kinds] if kinds else []
        if len(set(arrays)) < len(arrays):
            return None
        return [_RECORDS, self.tree(type(items[0])), self._list(states)]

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


def _outside_value(number: int) -> Any:
    """In a pickle, this name stands for a look-up among the values that travel outside it."""
    raise ProtocolError("A sample's pickle was read without the rest of its message.")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the objects that have no tag. Those parts that `outside` encodes are left to it.

    It has no `persistent_id`, which pickle would call for every number and string too.
    """

    def __init__(self, file: io.BytesIO, outside: Callable[[Any], list[Any] | None]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._outside = outside
        self.outside_trees: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is _outside_value:
            return NotImplemented
        if tree := self._outside(value):
            self.outside_trees.append(tree)
            return _outside_value, (len(self.outside_trees) - 1,)
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return tensors.reduced(value)
        if isinstance(value, np.ndarray) and getattr(value, "__dict__", None):
            return tensors.reduced_array(value)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """Reads what `_Pickler` wrote."""

    def __init__(self, data: bytes, outside_values: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._outside_values = outside_values

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name == _outside_value.__name__:
            return self._outside_values.__getitem__
        return super().find_class(module, name)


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

    def _fields(self, keys: list[str], values: Any) -> dict[str, Any]:
        return dict(zip(keys, self._items(values), strict=True))

    def _tensors(self, array: Any, lengths: list[int]) -> list[Any]:
        import torch

        return list(map(torch.from_numpy, self._vectors(array, lengths)))

    def _tuples(self, number: int, *columns: Any) -> list[Any]:
        rows = zip(*map(self._items, columns), strict=True)
        return list(map(tuple.__new__, repeat(self._tuple_types[number]), rows) if number else rows)

    def _dicts(self, keys: list[str], *columns: Any) -> list[dict[str, Any]]:
        fields = list(map(self._items, columns))
        (count,) = set(map(len, fields))
        # Filling copies by column takes half the time of making each dict from pairs.
        dicts = list(map(dict.copy, repeat(dict.fromkeys(keys), count)))
        for key, column in zip(keys, fields, strict=True):
            deque(map(setitem, dicts, repeat(key), column), maxlen=0)
        return dicts

    def _records(self, class_tree: Any, states: Any) -> list[Any]:
        kind, records = self.value(class_tree), []
        for state in self._items(states):
            records.append(record := object.__new__(kind))
            vars(record).update(state)
        return records

    def _place(self, *fields: Any) -> Any:
        return Place(*fields).array() if self._codec.maps_files_since else Place(*fields)

    def _pickled(self, data: Any, *outside_trees: Any) -> Any:
        return _Unpickler(self.value(data), list(map(self.value, outside_trees))).load()

    def _lists(self, items: Any, lengths: list[int]) -> list[list[Any]]:
        joined = self._items(items)
        return [joined[a:b] for a, b in _bounds(lengths)]

    def _texts(self, array: Any, lengths: list[int], is_utf8: bool) -> list[str]:
        joined, encoding = memoryview(self.value(array)), "utf-8" if is_utf8 else "latin-1"
        return [str(joined[a:b], encoding, "surrogatepass") for a, b in _bounds(lengths)]

    def _vectors(self, array: Any, lengths: list[int]) -> list[NDArray[Any]]:
        joined = self.value(array)
        if len(set(lengths)) == 1:
            return list(joined.reshape(len(lengths), lengths[0], *joined.shape[1:]))
        return [joined[start:stop] for start, stop in _bounds(lengths)]


_BUILDERS: dict[int, Callable[..., Any]] = {
    _PLAIN_LIST: lambda decoder, items: items,
    _LIST: lambda decoder, *items: list(map(decoder.value, items)),
    _TUPLE: _Decoder._tuple,
    _DICT: _Decoder._dict,
    _ARRAY: lambda decoder, *place: decoder._payload.get(*place),
    _SCALAR: lambda decoder, dtype, data: np.frombuffer(data, dtype)[0],
    _TENSOR: lambda decoder, data, *layout: tensors.rebuilt(decoder.value(data), *layout),
    _CLASS: lambda decoder, number: decoder._codec.classes[number],
    _PICKLE: _Decoder._pickled,
    _TUPLES: _Decoder._tuples,
    _DICTS: _Decoder._dicts,
    _SCALARS: lambda decoder, array: list(decoder.value(array).ravel()),
    _VECTORS: _Decoder._vectors,
    _TRANSPOSED: lambda decoder, array, axes: decoder.value(array).transpose(axes),
    _LISTS: _Decoder._lists,
    _BYTES: lambda decoder, *place: decoder._payload.get_bytes(*place),
    _TEXTS: _Decoder._texts,
    _RECORDS: _Decoder._records,
    _PLACE: _Decoder._place,
    _TENSORS: _Decoder._tensors,
    _FIELDS: _Decoder._fields,
}
