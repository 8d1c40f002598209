"""An Arrow column as values that keep their shapes and number types.

A value depends on its own row alone, whichever rows are converted with it.
"""

import json
import re
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import extras
from feedline.columns.kinds import Objects, Ragged, Scalars, offsets_of

Array = NDArray[Any]

LARGEST_ROW = 1 << 30
# Roughly what a Python list, dict or array takes when it is empty.
_OBJECT_BYTES = 128
_HUGGING_FACE_ARRAY = re.compile(r"datasets\.features\.features\.Array\dDExtensionType")
_VARIABLE_TENSOR = "arrow.variable_shape_tensor"


@cache
def arrow(module: str = "") -> Any:
    return extras.require(f"pyarrow.{module}".rstrip("."), "tables")


def is_list(kind: Any) -> bool:
    pa = arrow()
    return isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))


def has_only_numbers(schema: bytes) -> bool:
    """Whether each column has numbers, or lists or tensors of them."""

    def is_numeric(kind: Any) -> bool:
        kind = kind.storage_type if isinstance(kind, arrow().FixedShapeTensorType) else kind
        return is_numeric(kind.value_type) if is_list(kind) else _is_number(kind)

    return all(map(is_numeric, arrow("ipc").read_schema(arrow().py_buffer(schema)).types))


def values_of(column: Any, field: Any) -> list[Any]:
    """A value for each row. The `field` names an extension type that pyarrow doesn't know."""
    pa = arrow()
    column = _decoded(column, field)
    kind = column.type
    if pa.types.is_floating(kind):
        return list(column.to_numpy(zero_copy_only=False))
    if _is_number(kind):
        filled = column.fill_null(pa.scalar(0).cast(kind)) if column.null_count else column
        numbers = filled.to_numpy(zero_copy_only=False)
        # Python's own types are quicker, and collate to these two dtypes.
        values = numbers.tolist() if numbers.dtype in (np.int64, np.bool_) else list(numbers)
    elif isinstance(kind, pa.FixedShapeTensorType):
        if (tensors := array_of(column, field)) is not None:
            return [tensors[row, ...] for row in range(len(tensors))]
        flats = values_of(column.storage, field)
        return [_tensor(flat, kind.shape, kind.permutation) for flat in flats]
    elif _extension(column, field)[0] == _VARIABLE_TENSOR:
        return _variable_tensors(column, field)
    elif pa.types.is_map(kind):
        entries, bounds = _flattened(column)
        pairs = list(zip(*_fields(entries), strict=True))
        values = [pairs[a:b] for a, b in pairwise(bounds)]
    elif _has_items(kind):
        values = _lists(column)
    elif pa.types.is_struct(kind) and 0 < kind.num_fields == len({each.name for each in kind}):
        names = [each.name for each in kind]
        values = [dict(zip(names, row, strict=True)) for row in zip(*_fields(column), strict=True)]
    elif pa.types.is_dictionary(kind):  # equal rows share one value, however long it is
        indices, dictionary = column.indices.to_pylist(), column.dictionary
        used = {index: dictionary[index].as_py() for index in set(indices) - {None}}
        return list(map(used.get, indices))
    else:
        return list(column.to_pylist())
    if column.null_count:
        for row in np.flatnonzero(_nulls(column)).tolist():
            values[row] = None
    return list(values)


def column_of(column: Any, field: Any) -> Any:
    """The same values as `values_of` gives, without an object for each where they are numbers."""
    pa = arrow()
    plain = _decoded(column, field)
    kind = plain.type
    is_tensor = isinstance(kind, pa.FixedShapeTensorType)
    if (_is_number(kind) or is_tensor) and (array := array_of(column, field)) is not None:
        if not is_tensor:
            return Scalars(array) if array.dtype in (np.int64, np.bool_) else array
        if array.ndim > 1:
            return array
    elif is_list(kind) and not pa.types.is_map(kind) and not plain.null_count:
        items = array_of(_items(plain), kind.value_field)
        lengths = _lengths(plain)
        # An empty list can't show the shape of its items.
        if items is not None and (items.ndim == 1 or lengths.all()):
            if pa.types.is_fixed_size_list(kind):
                return items.reshape(len(plain), kind.list_size, *items.shape[1:])
            return Ragged._of(items, offsets_of(lengths))
    return Objects(values_of(column, field))


def array_of(column: Any, field: Any) -> Array | None:
    """The column as one writable array, if its values are numbers or arrays of one shape."""
    pa = arrow()
    column = _decoded(column, field)
    kind = column.type
    if column.null_count and not pa.types.is_floating(kind):
        return None
    if _is_number(kind):
        return _writable(column)
    if isinstance(kind, pa.FixedShapeTensorType):
        order = kind.permutation and [0, *(axis + 1 for axis in kind.permutation)]
        return _tensor(array_of(column.storage, field), [len(column), *kind.shape], order)
    if not _has_items(kind) or pa.types.is_map(kind):
        return None
    flat, bounds = _flattened(column)
    width = bounds[1] if len(column) else getattr(kind, "list_size", 0)
    if (np.diff(bounds) != width).any() or (items := array_of(flat, kind.value_field)) is None:
        return None
    return items.reshape(len(column), width, *items.shape[1:])


def size_of(column: Any) -> int:
    """Roughly the bytes that its values will take. Nulls, runs and views take few in a file."""
    pa = arrow()
    column = getattr(column, "storage", column)
    kind, rows = column.type, len(column)
    if _is_number(kind):
        return int(rows * max(kind.bit_width // 8, 1))
    if _has_items(kind):
        if _is_view(kind) and (items := int(_lengths(column).sum())) > LARGEST_ROW // 8:
            return 8 * items  # flattening would copy them
        return rows * _OBJECT_BYTES + size_of(_items(column))
    if pa.types.is_struct(kind):
        fields = map(column.field, range(kind.num_fields))
        return int(rows * _OBJECT_BYTES * (1 + kind.num_fields // 2) + sum(map(size_of, fields)))
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        stored = column.dictionary if pa.types.is_dictionary(kind) else column.values
        is_copied = kind.value_type.num_fields and len(stored)
        return rows * (16 + (size_of(stored) // len(stored) if is_copied else 0))
    if rows and kind in (pa.string_view(), pa.binary_view()):
        # Each view has 16 bytes, and begins with its length.
        views = np.frombuffer(column.buffers()[1], np.int32, 4 * rows, 16 * column.offset)
        return 64 * rows + int(views[::4].sum(where=~_nulls(column)))
    return 16 * rows if pa.types.is_null(kind) or not rows else 64 * rows + int(column.nbytes)


def _is_number(kind: Any) -> bool:
    return kind.id in _number_ids()


@cache
def _number_ids() -> set[int]:
    dtypes = map(np.dtype, "?bhiqBHIQefd")
    return {arrow().from_numpy_dtype(dtype).id for dtype in dtypes}


def _is_view(kind: Any) -> bool:
    pa = arrow()
    return isinstance(kind, (pa.ListViewType, pa.LargeListViewType))


def _has_items(kind: Any) -> bool:
    return is_list(kind) or _is_view(kind) or isinstance(kind, arrow().MapType)


def _nulls(column: Any) -> Array:
    return np.asarray(column.is_null().to_numpy(zero_copy_only=False))


def _extension(column: Any, field: Any) -> tuple[str, bytes]:
    """Its name and parameters, whether or not the library that defines it has been imported."""
    kind = column.type
    if isinstance(kind, arrow().ExtensionType):
        return kind.extension_name, kind.__arrow_ext_serialize__()
    metadata = field.metadata or {}
    name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
    return getattr(kind, "extension_name", name), metadata.get(b"ARROW:extension:metadata", b"")


def _decoded(column: Any, field: Any) -> Any:
    """Without the types that are only another way to store numbers, lists and structs."""
    pa = arrow()
    if type(column.type) is pa.DataType:  # a plain number or text
        return column
    name, parameters = _extension(column, field)
    if isinstance(column, pa.ExtensionArray) and name != _VARIABLE_TENSOR:
        has_own_values = column.type.__arrow_ext_scalar_class__() is not pa.ExtensionScalar
        column = column if has_own_values else column.storage
    if name and _HUGGING_FACE_ARRAY.fullmatch(name):
        # It is stored as plain lists, in which an array of no rows doesn't show its other axes.
        kind = column.type
        while is_list(kind):
            kind = kind.value_type
        for size in reversed(json.loads(parameters)[0][1:]):
            kind = pa.list_(kind, size)
        return column.cast(pa.large_list(kind))
    if isinstance(column, pa.RunEndEncodedArray):
        rows = np.arange(column.offset, column.offset + len(column))
        runs = column.run_ends.to_numpy().searchsorted(rows, "right")
        column = pa.DictionaryArray.from_arrays(runs, column.values)
    while isinstance(column, pa.DictionaryArray):
        stored = column.type.value_type
        if not (_is_number(stored) or stored.num_fields or pa.types.is_dictionary(stored)):
            break
        column = column.dictionary_decode()
    return column


def _fields(structs: Any) -> list[list[Any]]:
    return [values_of(structs.field(n), field) for n, field in enumerate(structs.type)]


def _lists(column: Any) -> list[Any]:
    """Rectangles of numbers are arrays. Other lists stay lists, of their items' values."""
    flat, bounds = _flattened(column)
    field = column.type.value_field
    block = array_of(flat, field)
    empty = block if block is not None and block.ndim == 1 else array_of(flat.slice(0, 0), field)
    if block is not None and empty is not None:
        return [block[a:b] if a < b else empty[:0] for a, b in pairwise(bounds)]
    items = values_of(flat, field)
    rows = [items[a:b] for a, b in pairwise(bounds)]
    return rows if empty is None else [_stacked(row, empty) for row in rows]


def _stacked(items: list[Any], empty: Array) -> Any:
    shapes = {None if x is None or type(x) is list else getattr(x, "shape", ()) for x in items}
    if len(shapes) > 1 or None in shapes:
        return items
    return np.array(items, empty.dtype) if items else empty[:0]


def _variable_tensors(column: Any, field: Any) -> list[Any]:
    # pyarrow shows this type's parameters only in its name, or as metadata if it doesn't know it.
    described = f"{column.type} {_extension(column, field)[1].decode()}"
    found = re.search(r'permutation(?:=|"\s*:\s*)(\[.*?\])', described)
    order = json.loads(found[1]) if found else None
    structs = values_of(getattr(column, "storage", column), field.remove_metadata())
    return [row and _tensor(row["data"], row["shape"], order) for row in structs]


def _tensor(flat: Any, shape: Any, order: list[int] | None) -> Array | None:
    """`shape` is the stored one, and `order` has the stored axis for each of the tensor's."""
    if flat is None:
        return None
    tensor = np.reshape(flat, shape)
    return np.ascontiguousarray(tensor.transpose(order)) if order else tensor


def _writable(flat: Any) -> Array:
    """Without a copy if the numbers are all of a buffer that pyarrow has just made for them."""
    numbers: Array = flat.to_numpy(zero_copy_only=False)
    if numbers.flags.writeable:
        return numbers
    buffer = flat.buffers()[1]
    if len(flat) and buffer.is_mutable and buffer.size == numbers.nbytes and not flat.null_count:
        return np.frombuffer(buffer, numbers.dtype, len(flat), flat.offset * numbers.itemsize)
    return numbers.copy()


def _lengths(lists: Any) -> Array:
    if not len(lists):
        return np.zeros(0, np.int64)
    if arrow().types.is_fixed_size_list(lists.type):
        lengths = np.full(len(lists), lists.type.list_size)
    elif _is_view(lists.type):
        lengths = lists.sizes.to_numpy()
    else:
        lengths = np.diff(lists.offsets.to_numpy())
    return np.where(_nulls(lists), 0, lengths) if lists.null_count else lengths


def _items(lists: Any) -> Any:
    pa = arrow()
    if pa.types.is_map(lists.type):  # flatten refuses a map, and a cast aborts on some slices
        if not len(lists):
            return lists.values[:0]
        lists = pa.ListArray.from_arrays(
            lists.offsets.to_numpy(), lists.values, mask=lists.is_null()
        )
    return lists.flatten()


def _flattened(lists: Any) -> tuple[Any, list[int]]:
    """The items of the lists, and where each list begins and the last ends. A null has none."""
    return _items(lists), [0, *_lengths(lists).cumsum().tolist()]
