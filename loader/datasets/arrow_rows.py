"""Arrow tables as dicts that collate well."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from feedline import extras
from feedline.datasets import files
from feedline.errors import ArgumentError, DataError


def arrow(module: str = "") -> Any:
    return extras.require(f"pyarrow.{module}".rstrip("."), "tables")


def chosen(path: str, names: Sequence[str], columns: Sequence[str] | None) -> list[str]:
    if isinstance(columns, str) or (columns is not None and not len(columns)):
        raise ArgumentError(f"columns must be a list of one or more names, not {columns!r}.")
    if missing := [name for name in columns or () if name not in names]:
        raise DataError(f"{files.shown(path)} has {list(names)}, not {missing}. Check columns=.")
    return list(names if columns is None else columns)


def rows_of(table: Any) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(1024):
        names = batch.schema.names
        for values in zip(*map(_values, batch.columns), strict=True):
            yield dict(zip(names, values, strict=True))


def _values(column: Any) -> list[Any]:
    types, kind = arrow().types, column.type
    if types.is_floating(kind):
        return list(column.to_numpy(zero_copy_only=False))
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if not is_list or not (types.is_floating(kind.value_type) or types.is_integer(kind.value_type)):
        return list(column.to_pylist())
    flat, dtype = column.flatten(), arrow().array([], kind.value_type).to_numpy().dtype
    if not column.null_count and not flat.null_count:
        lengths = arrow("compute").list_value_length(column).to_pylist()
        numbers = flat.to_numpy()
        return [numbers[a:b].copy() for a, b in pairwise(accumulate(lengths, initial=0))]
    return [
        v if v is None or (dtype.kind != "f" and None in v) else np.array(v, dtype)
        for v in column.to_pylist()
    ]
