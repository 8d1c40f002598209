"""Arrow's record batches as columns whose values keep their shapes and number types.

A value depends on its own row alone, whichever rows are converted with it.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from feedline import lazy
from feedline.columns.kinds import Array, Objects, Ragged, Scalars, as_array, offsets_of, unstack
from feedline.errors import DataError, FeedlineError
from feedline.storage import files

LARGEST_ROW = 1 << 30
# Roughly what a Python list, dict or array takes when it is empty.
_OBJECT_BYTES = 128
_HUGGING_FACE_ARRAY = re.compile(r"datasets\.features\.features\.Array\dDExtensionType")
_VARIABLE_TENSOR = "arrow.variable_shape_tensor"
_PYTHON_DTYPES = {np.dtype(np.int64), np.dtype(np.bool_)}
# How much is read at a time. Each column has a fixed cost, which a wide table must spread too.
_MOST_ROWS, _MOST_BYTES, _BYTES_A_COLUMN = 1 << 16, 1 << 20, 128 << 10


@cache
def arrow(module: str = "") -> Any:
    return lazy.require(f"pyarrow.{module}".rstrip("."), "tables")


def bitmap(bits: Array) -> Any:
    return arrow().py_buffer(np.packbits(bits, bitorder="little"))


def is_list(kind: Any) -> bool:
    pa = arrow()
    return isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))


@contextmanager
def naming_damage(place: str, format_name: str) -> Iterator[None]:
    """Turns what is raised for bad bytes into a `DataError` that says where they are."""
    # Now, since a generator that is within this may be closed when nothing can be imported.
    arrow_error = arrow().ArrowException
    try:
        yield
    except FeedlineError:
        raise
    except (arrow_error, OSError, ValueError, ArithmeticError, LookupError) as error:
        raise unreadable(place, format_name, error) from error


def unreadable(place: str, format_name: str, error: Exception) -> DataError:
    reason = str(error).strip().rstrip(".")
    return DataError(f"{place} can't be read as {format_name}: {reason}. Get or write it again.")


def changed(path: str) -> DataError:
    return DataError(f"{files.shown(path)} has changed. Make the data set again.")


def rows_at_once(rows: int, size: int, columns: int) -> int:
    """Of so many rows, which take `size` bytes."""
    most_bytes = max(_MOST_BYTES, min(columns, 128) * _BYTES_A_COLUMN)
    return max(1, min(_MOST_ROWS, rows * most_bytes // max(size, 1)))


def check_row_size(size: int) -> None:
    if size > LARGEST_ROW:
        raise ValueError(
            f"a row unpacks to about {size:,} bytes, and the limit is {LARGEST_ROW:,}. Leave its "
            "largest column out with columns=, or split the row"
        )


def columns_of(batch: Any) -> dict[str, Any]:
    """Rows that are too large together raise too, and the caller then takes fewer at a time."""
    columns, schema = batch.columns, batch.schema
    check_row_size(sum(map(size_of, columns)))
    return dict(zip(schema.names, map(column_of, columns, schema), strict=True))


def column_of(column: Any, field: Any) -> Any:
    """The `field` names an extension type that pyarrow doesn't know."""
    if column.type.id in _dtypes() and not column.null_count:
        return _numbers(column)
    pa = arrow()
    column = _decoded(column, field)
    kind = column.type
    if pa.types.is_floating(kind):
        return _numbers(column)  # a null is NaN
    if kind.id in _dtypes():
        result: Any = _numbers(column.fill_null(pa.scalar(0).cast(kind)))
    elif isinstance(kind, pa.FixedShapeTensorType):
        return _fixed_tensors(column, field)
    elif _extension(column, field)[0] == _VARIABLE_TENSOR:
        return _variable_tensors(column, field)
    elif pa.types.is_map(kind):
        pairs = list(zip(*_fields(_items(column)), strict=True))
        result = Objects(_split(pairs, _lengths(column)))
    elif _has_items(kind):
        result = _lists(column)
    elif pa.types.is_struct(kind) and 0 < kind.num_fields == len({each.name for each in kind}):
        names = [each.name for each in kind]
        result = Objects(unstack(dict(zip(names, _fields(column), strict=True))))
    elif pa.types.is_dictionary(kind):  # equal rows share one value, however long it is
        indices, dictionary = column.indices.to_pylist(), column.dictionary
        used = {index: dictionary[index].as_py() for index in set(indices) - {None}}
        return Objects(list(map(used.get, indices)))
    else:
        return Objects(column.to_pylist())
    if not column.null_count:
        return result
    values = list(result)
    for row in np.flatnonzero(_nulls(column)).tolist():
        values[row] = None
    return Objects(values)


def is_numeric(kind: Any) -> bool:
    """Whether the type is that of numbers, or of lists or tensors of them."""
    kind = kind.storage_type if isinstance(kind, arrow().FixedShapeTensorType) else kind
    return is_numeric(kind.value_type) if is_list(kind) else kind.id in _dtypes()


def size_of(column: Any) -> int:
    """Roughly the bytes that its values will take. Nulls, runs and views take few in a file."""
    kind, rows = column.type, len(column)
    if (dtype := _dtypes().get(kind.id)) is not None:
        return rows * dtype.itemsize
    pa = arrow()
    if isinstance(column, pa.ExtensionArray):
        return size_of(column.storage)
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


@cache
def _dtypes() -> dict[int, np.dtype[Any]]:
    """By the id of each of Arrow's number types."""
    names = "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"
    return {arrow().from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, names)}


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
        if not (stored.id in _dtypes() or stored.num_fields or pa.types.is_dictionary(stored)):
            break
        column = column.dictionary_decode()
    return column


def _numbers(column: Any) -> Array | Scalars:
    """Writable. They aren't copied if they fill a buffer that pyarrow has just made for them."""
    dtype, buffer = _dtypes()[column.type.id], column.buffers()[1]
    if dtype.kind == "b" or column.null_count or not len(column):
        numbers = np.array(column.to_numpy(zero_copy_only=False))
    else:
        numbers = np.frombuffer(buffer, dtype, len(column), column.offset * dtype.itemsize)
        if not buffer.is_mutable or buffer.size != numbers.nbytes:
            numbers = numbers.copy()
    # Python's own types are quicker, and collate to these two dtypes.
    return Scalars(numbers) if dtype in _PYTHON_DTYPES else numbers


def _fields(structs: Any) -> list[Any]:
    return [column_of(structs.field(n), field) for n, field in enumerate(structs.type)]


def _lists(column: Any) -> Any:
    """Rectangles of numbers are arrays. Other lists stay lists, of their items' values."""
    kind, flat, lengths = column.type, _items(column), _lengths(column)
    items = column_of(flat, kind.value_field)
    # An empty list can't show the shape of its items, so it has the shape that their type gives.
    block = empty = _rectangle(items)
    if len(flat) and (block is None or (block.ndim > 1 and not lengths.all())):
        empty = _rectangle(column_of(flat.slice(0, 0), kind.value_field))
    if block is None or empty is None or block.shape[1:] != empty.shape[1:]:
        rows = _split(list(items), lengths)
        return Objects(rows if empty is None else [_stacked(row, empty) for row in rows])
    if arrow().types.is_fixed_size_list(kind) and not column.null_count:
        return block.reshape(len(column), kind.list_size, *block.shape[1:])
    return Ragged._of(block, offsets_of(lengths))


def _rectangle(column: Any) -> Array | None:
    if isinstance(column, Ragged) and not len(column):
        return column.values.reshape(0, 0, *column.values.shape[1:])
    return as_array(column)


def _split(items: list[Any], lengths: Array) -> list[list[Any]]:
    return [items[start:stop] for start, stop in pairwise(offsets_of(lengths).tolist())]


def _stacked(items: list[Any], empty: Array) -> Any:
    shapes = {None if x is None or type(x) is list else getattr(x, "shape", ()) for x in items}
    if len(shapes) > 1 or None in shapes:
        return items
    return np.array(items, empty.dtype) if items else empty[:0]


def _fixed_tensors(column: Any, field: Any) -> Any:
    kind, flats = column.type, column_of(column.storage, field)
    # In an array of tensors without axes, each would be a number.
    if isinstance(flats, np.ndarray) and (kind.shape or not len(flats)):
        order = kind.permutation and [0, *(axis + 1 for axis in kind.permutation)]
        return _tensor(flats, [len(column), *kind.shape], order)
    return Objects([_tensor(flat, kind.shape, kind.permutation) for flat in flats])


def _variable_tensors(column: Any, field: Any) -> Objects:
    # pyarrow shows this type's parameters only in its name, or as metadata if it doesn't know it.
    described = f"{column.type} {_extension(column, field)[1].decode()}"
    found = re.search(r'permutation(?:=|"\s*:\s*)(\[.*?\])', described)
    order = json.loads(found[1]) if found else None
    structs = column_of(getattr(column, "storage", column), field.remove_metadata())
    return Objects([row and _tensor(row["data"], row["shape"], order) for row in structs])


def _tensor(flat: Any, shape: Any, order: list[int] | None) -> Array | None:
    """`shape` is the stored one, and `order` has the stored axis for each of the tensor's."""
    if flat is None:
        return None
    tensor = np.reshape(flat, shape)
    return np.ascontiguousarray(tensor.transpose(order)) if order else tensor


def _lengths(lists: Any) -> Array:
    """A null has no items."""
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
        offsets = lists.offsets.to_numpy()
        lists = pa.ListArray.from_arrays(offsets, lists.values, mask=lists.is_null())
    return lists.flatten()
