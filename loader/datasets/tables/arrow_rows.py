"""Arrow's record batches as dicts that collate well."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any

from feedline.columns.kinds import Table
from feedline.datasets.tables.arrow_values import (
    LARGEST_ROW,
    array_of,
    arrow,
    column_of,
    size_of,
    values_of,
)
from feedline.errors import DataError, FeedlineError, FeedlineWarning
from feedline.graph.failure import BadRow
from feedline.storage import files

Row = dict[str, Any]

# How much is read at a time. Each column has a fixed cost, which a wide table must spread too.
_MOST_ROWS, _MOST_BYTES, _BYTES_A_COLUMN = 1 << 16, 1 << 20, 128 << 10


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


def rows_of(batch: Any) -> list[Row]:
    """Rows that are too large together raise too, and the caller then takes them one by one."""
    columns, schema = batch.columns, batch.schema
    check_row_size(sum(map(size_of, columns)))
    values = map(values_of, columns, schema)
    return list(map(dict, map(zip, repeat(schema.names), zip(*values, strict=True))))


def table_of(batch: Any) -> Table:
    """The columns of `rows_of(batch)`."""
    columns, schema = batch.columns, batch.schema
    check_row_size(sum(map(size_of, columns)))
    return Table(dict(zip(schema.names, map(column_of, columns, schema), strict=True)), len(batch))


def collated(batch: Any) -> Row | None:
    """What collate makes of `rows_of(batch)`, if each column makes one array."""
    arrays = {}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if size_of(column) > LARGEST_ROW or (array := array_of(column, field)) is None:
            return None
        arrays[field.name] = array
    return arrays


def good_rows(
    batch: Any, convert: Callable[[Any], Table], place: str, first: int, format_name: str
) -> Iterator[Table | BadRow]:
    """The rows, numbered from `first`. A value that Python can't hold spoils only its own row."""
    try:
        with naming_damage(f"{place}, row {first:,}", format_name):
            table = convert(batch)
    except DataError as error:
        if len(batch) == 1:
            yield BadRow(error)
            return
    else:
        yield table
        return
    half = len(batch) // 2
    yield from good_rows(batch.slice(0, half), convert, place, first, format_name)
    yield from good_rows(batch.slice(half), convert, place, first + half, format_name)
