"""Arrow's record batches as dicts that collate well."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise, repeat
from typing import Any

import numpy as np

from feedline import extras
from feedline.errors import DataError, FeedlineError, FeedlineWarning
from feedline.graph.failure import BadRow
from feedline.storage import files

Row = dict[str, Any]

# How much is turned into Python objects at a time.
_MOST_ROWS, _MOST_BYTES = 1024, 1 << 20


def arrow(module: str = "") -> Any:
    return extras.require(f"pyarrow.{module}".rstrip("."), "tables")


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


def report_damage(owner: str, damage: list[str], has_schema: bool) -> None:
    """Tells of it as the source is made, since the loader may not meet it for hours."""
    if not has_schema:
        raise DataError(damage[0])
    if damage:
        others = f" There are {len(damage):,} such samples." if len(damage) > 1 else ""
        warnings.warn(
            f"{owner}: {damage[0]} Until then it is a bad sample.{others}",
            FeedlineWarning,
            stacklevel=3,
        )


def rows_at_once(rows: int, size: int) -> int:
    """Of so many rows, which take `size` bytes."""
    return max(1, min(_MOST_ROWS, rows * _MOST_BYTES // max(size, 1)))


def rows_of(batch: Any) -> list[Row]:
    columns = map(_values, batch.columns)
    return list(map(dict, map(zip, repeat(batch.schema.names), zip(*columns, strict=True))))


def collated(batch: Any) -> Row | None:
    """What collate makes of `rows_of(batch)`, if it has only numbers and equally long lists."""
    arrays = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if column.null_count:
            return None
        if _is_number(column.type):
            numbers = _writable(column)
            if numbers.dtype == np.uint64:  # whose dtype in a batch depends on the values
                return None
            arrays[name] = numbers if numbers.dtype.kind == "f" else numbers.astype(np.int64)
        elif is_list(column.type) and _is_number(column.type.value_type):
            flat, bounds = _flattened(column)
            if flat.null_count or (np.diff(bounds) != bounds[1]).any():
                return None
            arrays[name] = _writable(flat).reshape(len(column), bounds[1])
        else:
            return None
    return arrays


def each_row(
    batch: Any, convert: Callable[[Any], list[Row]], place: str, first: int, format_name: str
) -> Iterator[Row | BadRow]:
    """The rows, numbered from `first`. A value that Python can't hold spoils only its own row."""
    try:
        with naming_damage(f"{place}, row {first:,}", format_name):
            rows = convert(batch)
    except DataError as error:
        if len(batch) == 1:
            yield BadRow(error)
            return
    else:
        yield from rows
        return
    for row in range(len(batch)):
        yield from each_row(batch.slice(row, 1), convert, place, first + row, format_name)


def is_list(kind: Any) -> bool:
    pa = arrow()
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: Any) -> bool:
    types = arrow().types
    return bool(types.is_floating(kind) or types.is_integer(kind))


def _values(column: Any) -> list[Any]:
    types, kind = arrow().types, column.type
    if types.is_floating(kind):
        return list(column.to_numpy(zero_copy_only=False))
    if is_list(kind) and _is_number(kind.value_type):
        return _vectors(column)
    return _plain(column)


def _vectors(column: Any) -> list[Any]:
    """Lists of numbers as arrays. Integers with a null among them stay a list."""
    if not column.null_count:
        flat, bounds = _flattened(column)
        if not flat.null_count:
            numbers = _writable(flat)
            return [numbers[a:b] for a, b in pairwise(bounds)]
    dtype = arrow().nulls(0, column.type.value_type).to_numpy().dtype
    return [
        v if v is None or (dtype.kind != "f" and None in v) else np.array(v, dtype)
        for v in column.to_pylist()
    ]


def _writable(flat: Any) -> Any:
    """Without a copy if the numbers are all of a buffer that pyarrow has just made for them."""
    numbers, buffer = flat.to_numpy(), flat.buffers()[1]
    if len(flat) and buffer.is_mutable and buffer.size == numbers.nbytes:
        return np.frombuffer(buffer, numbers.dtype)
    return numbers.copy()


def _plain(column: Any) -> list[Any]:
    """What `to_pylist` gives, sooner."""
    types, kind = arrow().types, column.type
    if not column.null_count:
        if types.is_integer(kind):
            return list(column.to_numpy().tolist())
        if is_list(kind) and not types.is_map(kind):
            flat, bounds = _flattened(column)
            items = _plain(flat)
            return [items[a:b] for a, b in pairwise(bounds)]
    values: list[Any] = column.to_pylist()
    return values


def _flattened(lists: Any) -> tuple[Any, list[int]]:
    """The items of lists of which none is null, and where each list begins and the last ends."""
    if arrow().types.is_fixed_size_list(lists.type):
        return lists.flatten(), (np.arange(len(lists) + 1) * lists.type.list_size).tolist()
    offsets = lists.offsets.to_numpy() if len(lists) else np.zeros(1, np.int64)
    return lists.flatten(), (offsets - offsets[0]).tolist()
