"""One schema for a table's parts, which may each have their own, and columns in folder names."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from feedline.datasets.file_sources import chosen
from feedline.datasets.tables.arrow_rows import arrow, is_list
from feedline.errors import DataError
from feedline.storage import files

Partition = dict[str, str | None]

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,10}")


def partitions_of(matches: Sequence[tuple[str, str]]) -> list[Partition]:
    """For each file, the folders' values below the fixed part that all the patterns share."""
    fixed = [files.shown(folder).rstrip("/").split("/") for folder in {f for _, f in matches}]
    start = len("/".join(os.path.commonprefix(fixed))) + 1  # noqa: RUF071  # of names, not letters
    folders = [files.shown(path)[start:].rpartition("/")[0] for path, _ in matches]
    by_folder = {folder: _partition(folder) for folder in set(folders)}
    return [by_folder[folder] for folder in folders]


def _partition(folder: str) -> Partition:
    pairs = (name.partition("=") for name in folder.split("/"))
    return {
        unquote(key): None if value == _NULL else unquote(value)
        for key, sign, value in pairs
        if key and sign
    }


def partition_types(partitions: Sequence[Partition], stored: Sequence[str]) -> dict[str, Any]:
    """Of the folders' columns that no file has `stored` itself."""
    keys = dict.fromkeys(key for partition in partitions for key in partition)
    return {key: _partition_type(key, partitions) for key in keys if key not in stored}


def _partition_type(name: str, partitions: Sequence[Partition]) -> Any:
    """As in pyarrow: int32 if that holds every value, and else text."""
    texts = {partition.get(name) for partition in partitions}
    are_integers = all(
        text is None or (_INTEGER.fullmatch(text) and -(1 << 31) <= int(text) < 1 << 31)
        for text in texts
    )
    return arrow().int32() if are_integers else arrow().string()


class Schemas:
    """The distinct schemas of many files, which mostly have the same."""

    def __init__(self) -> None:
        self._by_bytes: dict[bytes, Any] = {}

    def interned(self, schema: Any) -> Any:
        """One object for all schemas that differ only in their metadata."""
        schema = schema.remove_metadata()
        schema.names  # noqa: B018  # raises now if one is no UTF-8
        return self._by_bytes.setdefault(schema.serialize().to_pybytes(), schema)


def distinct(parts: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Of paths with interned schemas, the first with each."""
    firsts: dict[int, tuple[str, Any]] = {}
    for path, schema in parts:
        firsts.setdefault(id(schema), (path, schema))
    return list(firsts.values())


def common_schema(
    parts: Sequence[tuple[str, Any]], partitions: Sequence[Partition], columns: list[str] | None
) -> tuple[list[str], bytes]:
    """The chosen columns, and a schema that holds their values in all the parts and folders.

    It is serialized, since some extension types can't be pickled and others would bring their
    whole library into each worker.
    """
    stored = list(dict.fromkeys(name for _, schema in parts for name in schema.names))
    others = partition_types(partitions, stored)
    names = list(dict.fromkeys(chosen(parts[0][0], [*stored, *others], columns)))
    fields = [(n, others[n]) if n in others else _common_field(n, parts) for n in names]
    return names, bytes(arrow().schema(fields).serialize())


def _common_field(name: str, parts: Sequence[tuple[str, Any]]) -> Any:
    metadata = []
    common, seen = None, list[tuple[str, Any]]()
    for path, schema in parts:
        places = schema.get_all_field_indices(name)
        if len(places) > 1:
            raise DataError(
                f"{files.shown(path)} has {len(places)} columns named {name!r}. Leave them out "
                "with columns=, or rename one."
            )
        if not places:
            continue
        own = schema.field(places[0]).type
        if not arrow().types.is_null(own):
            metadata.append(_extension_metadata(schema.field(places[0])))
        common = own if common is None else _merged(common, own)
        if common is None:
            other_path, other = next((p for p in seen if _merged(p[1], own) is None), seen[0])
            raise DataError(
                f"The column {name!r} is {other} in {files.shown(other_path)}, but {own} in "
                f"{files.shown(path)}. Leave it out with columns=, or write it with one type."
            )
        seen.append((path, own))
    agree = metadata and all(each == metadata[0] for each in metadata)
    return arrow().field(name, common, metadata=metadata[0] if agree else None)


def _extension_metadata(field: Any) -> dict[bytes, bytes]:
    return {k: v for k, v in (field.metadata or {}).items() if k.startswith(b"ARROW:extension:")}


def _merged(one: Any, other: Any) -> Any:
    """None if no type holds both."""
    if one == other:
        return one
    pa = arrow()
    schemas = [pa.schema([("", _decoded(kind))]) for kind in (one, other)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def _decoded(kind: Any) -> Any:
    """The type without dictionaries and views, which are only ways to store the same values."""
    pa = arrow()
    if pa.types.is_dictionary(kind):
        return _decoded(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _decoded(field.type)) for field in kind])
    if is_list(kind) and not pa.types.is_map(kind):
        return pa.large_list(_decoded(kind.value_type))
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


@lru_cache(64)
def _parsed(schema: bytes) -> tuple[Any, list[tuple[str, Any]]]:
    parsed = arrow("ipc").read_schema(arrow().py_buffer(schema))
    return parsed, list(zip(parsed.names, parsed.types, strict=True))


def conformed(batch: Any, schema: bytes, constants: Partition) -> Any:
    """The batch with this schema. A column that it lacks holds its constant, or else nulls."""
    parsed, types = _parsed(schema)
    if batch.schema.remove_metadata().equals(parsed, check_metadata=True):
        return batch
    pa, own, columns = arrow(), dict(zip(batch.schema.names, batch.columns, strict=True)), []
    for name, kind in types:
        if name in own:
            columns.append(own[name] if own[name].type == kind else own[name].cast(kind))
        elif (text := constants.get(name)) is not None:
            columns.append(pa.repeat(text, len(batch)).cast(kind))
        else:
            columns.append(pa.nulls(len(batch), kind))
    return pa.RecordBatch.from_arrays(columns, schema=parsed)
