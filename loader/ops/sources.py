"""Sources with random access: users' objects, and arrays and lists in memory."""

import contextlib
import marshal
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from feedline import arguments
from feedline.columns.deferred import Deferred
from feedline.columns.kinds import Objects, Ragged, leaves, map_columns, unstack
from feedline.columns.values import copier_for, is_tensor, safe_copy, weigh
from feedline.errors import ArgumentError
from feedline.graph.calls import WEIGHED_EVERY, call_each, call_whole
from feedline.graph.concurrency import MayOverlap
from feedline.graph.contexts import EpochContext, TaskContext, TooLarge
from feedline.graph.node import Node, OpKind
from feedline.graph.random_keys import Indices, position_keys
from feedline.graph.rows import Rows
from feedline.ops.growth import earlier_length
from feedline.protocol.codec import PLAIN_TYPES

_LONG_LIST = 10_000
# Large items are mostly pages that reading leaves alone, and may be one object many times over.
_LARGEST_ITEM = 1024


class CompactList:
    """For plain values, and tuples, lists and dicts of them. Each read gives a new object."""

    def __init__(self, items: Iterable[Any]) -> None:
        encoded = list(map(marshal.dumps, items))
        self._data = np.frombuffer(b"".join(encoded), np.uint8)
        self._starts = np.cumsum([0, *map(len, encoded)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        return marshal.loads(self._data[self._starts[index] : self._starts[index + 1]].data)

    def take(self, index: Indices) -> list[Any]:
        """The items at these positions, which are not negative."""
        data = self._data.data
        bounds = zip(self._starts[index].tolist(), self._starts[index + 1].tolist(), strict=True)
        return [marshal.loads(data[start:stop]) for start, stop in bounds]


def compacted(column: Any) -> Any:
    """A `CompactList` if `column` is a long list of small and flat items, or else itself."""
    if type(column) is not list or len(column) < _LONG_LIST:
        return column
    kinds = set(map(type, column))
    if kinds == {dict}:
        kinds = set(map(type, chain.from_iterable(chain(column, map(dict.values, column)))))
    elif kinds <= {tuple, list}:
        kinds = set(map(type, chain.from_iterable(column)))
    is_small = kinds <= PLAIN_TYPES and weigh(column) <= _LARGEST_ITEM * len(column)
    return CompactList(column) if is_small else column


class FileList(NamedTuple):
    """The files of built-in data, by which a state knows it."""

    paths: "Sequence[str] | CompactList"
    # One for each file, or none at all.
    sizes: Sequence[int | None] = ()
    # They bring its `storage_options` to the workers. No state knows of them.
    carriers: tuple[Any, ...] = ()
    # Of each file's content, where the format keeps them.
    checksums: Sequence[int] = ()


class FromFiles(ABC):
    """Built-in data that is read from files, and says where each sample lies."""

    _file_list: FileList | None = None
    # What messages call a row.
    _unit = "row"

    @abstractmethod
    def _file_and_row(self, index: int) -> tuple[str, int]: ...

    def _locate(self, index: int) -> str:
        path, row = self._file_and_row(index)
        return f"{path}, {self._unit} {row:,}"

    def _may_have_had(self, length: int) -> bool:
        return False

    def _as_it_was(self) -> "FromFiles | None":
        return None

    def _without_blank_lines(self) -> "FromFiles | None":
        return None

    def _read_ahead(self, indices: list[int]) -> None:
        """`__getitems__` will soon be given these."""
        return

    def _sample_files(self) -> Iterable[str]:
        """The full paths, where each sample is a file of its own."""
        return ()

    def _check_for_zip(self) -> None:
        """Raises if the samples don't line up with the lines of the files."""
        return


class Stacked(ABC):
    """Built-in data that reads many samples at once, as fresh or deferred columns."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _read_stacked(self, index: Indices) -> Any: ...

    def __getitem__(self, index: int) -> Any:
        return unstack(self._read_stacked(np.array([range(len(self))[index]])))[0]


class InMemory:
    """Built-in data whose samples are made of the rows of `_columns`."""

    _columns: Any


class _UserColumns(InMemory):
    """The user's columns of one length, alone or in tuples and dicts."""

    def __init__(self, columns: Any, length: int) -> None:
        self._columns = columns
        self._length = length

    def __len__(self) -> int:
        return self._length

    @property
    def are_in_memory(self) -> bool:
        """Whether an item costs no memory until it is copied, unlike a row of an HDF5 file."""
        kinds = list, range, CompactList, np.ndarray, Ragged
        return all(isinstance(each, kinds) or is_tensor(each) for each in leaves(self._columns))


class _Arrays(_UserColumns, Stacked):
    """Numeric arrays: in memory, `Ragged` or stored. Beside them may be arrays of text."""

    def _read_stacked(self, index: Indices) -> Any:
        def read(column: Any) -> Any:
            if isinstance(column, Ragged):
                return column[index]
            if not isinstance(column, np.ndarray):
                return _stored_rows(column, index)
            if column.dtype.hasobject:
                return Objects(safe_copy(column[index].tolist()))
            # In native byte order, as stacking the samples one by one would give.
            return Deferred(np.asarray(column), index, np.result_type(column.dtype))

        return map_columns(read, self._columns)

    def uncopied(self, index: Indices) -> list[Any]:
        """The same samples as views, wherever the user's arrays have the layout of a copy."""

        def plain(row: Any) -> Any:
            if not isinstance(row, np.ndarray):  # a number, or an item of an array of text
                return row
            return np.ascontiguousarray(row, np.result_type(row.dtype))

        def rows(column: Any) -> Objects:
            return Objects([plain(column[row]) for row in index.tolist()])

        return unstack(map_columns(rows, self._columns))


def _stored_rows(array: Any, index: Indices) -> Any:
    """One call to an array such as h5py's or Zarr's, which take only ascending rows."""
    wanted, places = np.unique(index, return_inverse=True)
    first, stop = int(wanted[0]), int(wanted[-1]) + 1
    # A slice is far quicker than a list of rows, so it may bring as many unwanted ones.
    if stop - first <= 2 * len(wanted):
        rows, places = array[first:stop], index - first
    else:
        rows = array[wanted]
    return Deferred(rows, places, np.result_type(rows.dtype))


class Sequences(_UserColumns):
    """Sequences whose items are copied out."""

    def __getitem__(self, index: int) -> Any:
        return map_columns(lambda column: safe_copy(column[index]), self._columns)

    def uncopied(self, index: Indices) -> list[Any]:
        """Samples that are made of the user's own objects."""
        rows = index.tolist()

        def items(column: Any) -> Objects:
            if type(column) is CompactList:
                return Objects(column.take(index))
            return Objects([column[row] for row in rows])

        return unstack(map_columns(items, self._columns))

    def __reduce__(self) -> tuple[Any, ...]:
        return Sequences, (map_columns(compacted, self._columns), self._length)


class Source(Node, MayOverlap):
    """The start of a pipe with random access: it reads samples from the data by index."""

    name = "source"
    kind = OpKind.SOURCE
    gives_origins = True
    # The one file that holds all of the data, as messages show it.
    path: str | None = None

    def __init__(self, data: Any, shown_as: str = "", concurrency: int | None = None) -> None:
        super().__init__()
        self._data, self._shown_as = data, shown_as or type(data).__name__
        self._length = self.index_limit = _length(data)
        # A subclass that overrides `__getitem__` is user code, whatever it inherits.
        reader = type(data).__getitem__
        self._is_stacked = reader is Stacked.__getitem__
        if not (self._is_stacked or reader is Sequences.__getitem__):
            self.user_code = (data,)
        self._set_concurrency(self.name, reader, concurrency)
        is_serial = self.concurrency == 1 and not self.is_async
        self._reads_many = is_serial and _has_current_getitems(type(data))
        if self._reads_many:
            arguments.refuse_async("source: __getitems__", data.__getitems__)
        self.files = data._file_list if isinstance(data, FromFiles) else None

    @property
    def columns(self) -> list[Any]:
        """The arrays and lists in memory that it reads, if it does."""
        return leaves(self._data._columns) if isinstance(self._data, InMemory) else []

    @property
    def can_lend(self) -> bool:
        """Whether its samples are objects in memory, which it copies only to protect them."""
        return type(self._data) is Sequences and self._data.are_in_memory

    @property
    def is_in_memory(self) -> bool:
        """Whether it reads the user's lists and arrays, and so has `uncopied`."""
        return type(self._data) in (Sequences, _Arrays) and self._data.are_in_memory

    def uncopied(self, index: Indices) -> list[Any]:
        items: list[Any] = self._data.uncopied(index)
        return items

    @property
    def label(self) -> str:
        return "source" if isinstance(self._data, _UserColumns) else f"source({self._shown_as})"

    def order_arguments(self) -> dict[str, Any]:
        return {"length": self._length}

    def may_have_had(self, length: int) -> bool:
        """Whether the same files had this smaller length for a state of format 1 or 2."""
        return isinstance(self._data, FromFiles) and self._data._may_have_had(length)

    def as_it_was(self) -> "Source":
        """The source with the samples that the releases of formats 1 and 2 saw in its files."""
        data = self._data._as_it_was() if isinstance(self._data, FromFiles) else None
        return self if data is None else Source(data, self._shown_as)

    def without_blank_lines(self) -> "Source | None":
        """For text that keeps its blank lines: the source that drops them."""
        data = self._data._without_blank_lines() if isinstance(self._data, FromFiles) else None
        return Source(data, self._shown_as) if data else None

    def size(self, epoch: EpochContext) -> int:
        return earlier_length(epoch, self) or self._length

    def read_ahead(self, context: TaskContext, index: Indices, pass_key: int) -> None:
        if self._reads_many and isinstance(self._data, FromFiles):
            self._data._read_ahead(index.tolist())

    def origin_at(self, index: int, detail: int) -> tuple[str | None, int]:
        data = self._data
        return data._file_and_row(index) if isinstance(data, FromFiles) else (self.path, index)

    def describe(self, index: int, detail: int) -> tuple[str, str]:
        if isinstance(self._data, FromFiles):
            where = self._data._locate(index)
        else:
            where = f"{self.path}, row {index:,}" if self.path else ""
        return f"sample {index} ({where})" if where else f"sample {index}", where

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        origins = context.epoch.graph.codes.of_source(self, index)
        data, rows = self._data, Rows(position_keys(index, pass_key), origins)
        is_lent = self is context.lender
        if self._is_stacked and not is_lent:
            columns = call_whole(context, self, lambda: data._read_stacked(index), rows.keys)
            if columns is not None:
                return rows.with_columns(columns)
        if self.can_lend or is_lent:
            values = call_whole(context, self, lambda: self._items(context, index), rows.keys)
            if values is not None:
                return rows.with_values(values)
        if self._reads_many:
            values = call_whole(context, self, lambda: self._many(context, index), rows.keys)
            if isinstance(values, list) and len(values) == len(index):
                return rows.with_values(values)
        return rows.with_values(call_each(context, self, data.__getitem__, rows, index.tolist()))

    def _items(self, context: TaskContext, index: Indices) -> list[Any]:
        items = self.uncopied(index)
        if self in context.epoch.shortcuts.uncopied or self is context.lender:
            return items
        # The limit is checked before the copies take their memory.
        if context.byte_limit < math.inf:
            some = items[WEIGHED_EVERY - 1 :: WEIGHED_EVERY]
            if WEIGHED_EVERY * sum(map(weigh, some)) > context.byte_limit:
                raise TooLarge
        return list(map(copier_for(items), items))

    def _many(self, context: TaskContext, index: Indices) -> Any:
        def read() -> Any:
            return self._data.__getitems__(index.tolist())

        # The user's code might catch the error that stops the reads, and give other samples.
        is_ours = is_built_in(self._data, "__getitems__")
        return context.weighing_reads(self, read) if is_ours else read()


def is_built_in(data: Any, method: str) -> bool:
    """Whether the method is Feedline's, and not a user's class's own."""
    return _is_ours(next(base for base in type(data).__mro__ if method in vars(base)))


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("feedline.")


def _has_current_getitems(cls: type) -> bool:
    """An inherited `__getitems__` would bypass a subclass's own `__getitem__`."""
    for base in cls.__mro__:
        is_bypassed = "__getitem__" in vars(base) and not _is_ours(base)
        if "__getitems__" in vars(base) or is_bypassed:
            return "__getitems__" in vars(base) and callable(base.__getitems__)  # type: ignore[attr-defined]
    return False


def has_random_access(data: Any) -> bool:
    cls = type(data)
    # torch's iterable data sets inherit a `__getitem__` that only raises.
    is_stream = any(base.__name__ == "IterableDataset" for base in cls.__mro__)
    has_length = hasattr(cls, "__len__") or _has_rows(data)
    return has_length and hasattr(cls, "__getitem__") and not is_stream


def _has_rows(data: Any) -> bool:
    shape = getattr(data, "shape", None)
    return isinstance(shape, tuple) and bool(shape) and isinstance(shape[0], int | np.integer)


def _length(data: Any) -> int:
    """Zarr's arrays have only a shape, and SciPy's sparse ones refuse `len`."""
    try:
        return len(data)
    except TypeError:
        if not _has_rows(data):
            raise
        return int(data.shape[0])


def _is_numeric(data: Any) -> bool:
    """Whether it is `Ragged`, or an array of numbers whose slices are NumPy's plain arrays."""
    if isinstance(data, Ragged):
        return True
    if isinstance(data, np.ndarray):
        # Other subclasses hold more than their numbers, such as a mask.
        return type(data) in (np.ndarray, np.memmap) and data.dtype.kind in "biufc"
    dtype = getattr(data, "dtype", None)
    if _has_rows(data) and isinstance(dtype, np.dtype) and dtype.kind in "biufc":
        with contextlib.suppress(Exception):  # it takes no slices, and is read row by row
            return type(none := data[0:0]) is np.ndarray and none.shape == (0, *data.shape[1:])
    return False


def _holds_plain_objects(data: Any) -> bool:
    is_flat = type(data) is np.ndarray and data.dtype == object and data.ndim == 1
    return is_flat and PLAIN_TYPES.issuperset(map(type, data))


def _are_columns(data: Any) -> bool:
    """Whether it is a column, or a tuple or dict of one or more."""
    if isinstance(data, dict | tuple):
        fields = data.values() if isinstance(data, dict) else data
        return bool(fields) and all(map(_are_columns, fields))
    has_axes = bool(getattr(data, "ndim", 0)) or _has_rows(data)
    return has_axes or isinstance(data, list | range | Ragged)


def source_node(data: Any, concurrency: int | None = None) -> Source:
    """The source over anything with `__getitem__`, and `__len__` or a shape."""
    if isinstance(data, str | bytes) or getattr(data, "ndim", None) == 0:
        raise ArgumentError(
            f"source: a {type(data).__name__} is one value, not a data set. Pass a list of "
            "samples, or read a file with a class from feedline.datasets."
        )
    if hasattr(data, "iloc") and data.ndim == 2:  # a data frame's [] selects columns
        data = {name: data[name] for name in data.columns}
    if isinstance(data, tuple) and not _are_columns(data):
        data = list(data)
    if isinstance(data, Mapping) and not _are_columns(data):
        raise ArgumentError(
            "source: a dict is read row by row, so its values must be arrays or lists. "
            "To iterate over its values, pass list(d.values())."
        )
    is_plain = type(data) is list or isinstance(data, tuple | dict | range | np.ndarray)
    if not (is_plain or is_tensor(data) or hasattr(data, "iloc") or _is_numeric(data)):
        return Source(data, concurrency=concurrency)

    data = map_columns(lambda each: each.to_numpy() if hasattr(each, "iloc") else each, data)
    columns = leaves(data)
    lengths = list(map(_length, columns))
    if len(set(lengths)) > 1:
        raise ArgumentError(
            f"source: the arrays are read row by row, but their lengths differ: {lengths}. "
            "Cut them to one length, or pass a list if each of them is a sample."
        )
    others = [column for column in columns if not _is_numeric(column)]
    # A data frame's text mustn't make Python objects of all its numbers.
    is_stacked = len(others) < len(columns) and all(map(_holds_plain_objects, others))
    return Source((_Arrays if is_stacked else Sequences)(data, lengths[0]))
