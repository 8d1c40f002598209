"""One schema for a table's parts, which may each have their own, and columns in folder names."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from feedline.columns.kinds import Table
from feedline.datasets.file_sources import chosen
from feedline.datasets.tables import arrow_rows
from feedline.datasets.tables.arrow_rows import arrow, columns_of, is_numeric
from feedline.errors import DataError, FeedlineWarning
from feedline.graph.failure import BadRow
from feedline.storage import files

Partition = dict[str, str | None]

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,10}")


def interned(known: dict[bytes, Any], schema: Any) -> Any:
    """One object for all schemas that differ only in their metadata. Most files have the same."""
    schema = schema.remove_metadata()
    schema.names  # noqa: B018  # raises now if one is no UTF-8
    return known.setdefault(schema.serialize().to_pybytes(), schema)


class CommonSchema:
    """The chosen columns, with types that hold their values in all of a source's files and folders.

    `schemas` has the `interned` one of each of the `matches`, or None if it can't be read.
    """

    def __init__(
        self,
        format_name: str,
        matches: Sequence[tuple[str, str]],
        schemas: Sequence[Any],
        damage: list[str],
        columns: list[str] | None,
    ) -> None:
        first_with: dict[int, tuple[str, Any]] = {}
        for (path, _), schema in zip(matches, schemas, strict=True):
            if schema is not None:
                first_with.setdefault(id(schema), (path, schema))
        if not (parts := list(first_with.values())):
            raise DataError(damage[0])
        if damage:  # told now, since the loader may not meet it for hours
            others = f" There are {len(damage):,} such samples." if len(damage) > 1 else ""
            message = f"{format_name}: {damage[0]} Until then it is a bad sample.{others}"
            warnings.warn(message, FeedlineWarning, stacklevel=3)

        self._format_name, self.folders = format_name, _partitions_of(matches)
        stored = dict.fromkeys(name for _, schema in parts for name in schema.names)
        offered = stored | dict.fromkeys(key for folder in self.folders for key in folder)
        self.names = list(dict.fromkeys(chosen(parts[0][0], list(offered), columns)))
        # For each file, where it has these columns. Files with one schema share the list.
        wanted = set(self.names)
        places = {id(s): [n for n, name in enumerate(s.names) if name in wanted] for _, s in parts}
        self.places = [places.get(id(schema), []) for schema in schemas]
        fields = [
            _common_field(name, parts) if name in stored else _folder_field(name, self.folders)
            for name in self.names
        ]
        # Some extension types can't be pickled, and others would bring their whole library into
        # each worker.
        self._serialized = bytes(arrow().schema(fields).serialize())
        self.has_only_numbers = all(is_numeric(kind) for _, kind in _parsed(self._serialized)[1])

    def columns(self, file: int, batch: Any) -> dict[str, Any]:
        """Of a record batch of this file. One that it lacks holds its folder's value, or nulls."""
        schema, types = _parsed(self._serialized)
        if batch.schema.remove_metadata().equals(schema, check_metadata=True):
            return columns_of(batch)
        pa, own, columns = arrow(), dict(zip(batch.schema.names, batch.columns, strict=True)), []
        for name, kind in types:
            if name in own:
                columns.append(own[name] if own[name].type == kind else own[name].cast(kind))
            elif (text := self.folders[file].get(name)) is not None:
                columns.append(pa.repeat(text, len(batch)).cast(kind))
            else:
                columns.append(pa.nulls(len(batch), kind))
        return columns_of(pa.RecordBatch.from_arrays(columns, schema=schema))

    def rows(self, file: int, batch: Any, place: str, first: int) -> Iterator[Table | BadRow]:
        """They are numbered from `first`. A value that Python can't hold spoils only its row."""
        try:
            with arrow_rows.naming_damage(f"{place}, row {first:,}", self._format_name):
                columns = self.columns(file, batch)
        except DataError as error:
            if len(batch) == 1:
                yield BadRow(error)
                return
        else:
            yield Table(columns, len(batch))
            return
        half = len(batch) // 2
        yield from self.rows(file, batch.slice(0, half), place, first)
        yield from self.rows(file, batch.slice(half), place, first + half)


def _partitions_of(matches: Sequence[tuple[str, str]]) -> list[Partition]:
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


def _folder_field(name: str, partitions: Sequence[Partition]) -> Any:
    """As in pyarrow: int32 if that holds every value, and else text."""
    texts = {text for partition in partitions if (text := partition.get(name)) is not None}
    are_integers = all(_INTEGER.fullmatch(t) and -(1 << 31) <= int(t) < 1 << 31 for t in texts)
    return arrow().field(name, "int32" if are_integers else "string")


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
        field = schema.field(places[0])
        own = field.type
        if not arrow().types.is_null(own):
            entries = (field.metadata or {}).items()
            metadata.append({k: v for k, v in entries if k.startswith(b"ARROW:extension:")})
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
    if arrow_rows.is_list(kind) and not pa.types.is_map(kind):
        return pa.large_list(_decoded(kind.value_type))
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


@lru_cache(64)
def _parsed(schema: bytes) -> tuple[Any, list[tuple[str, Any]]]:
    parsed = arrow("ipc").read_schema(arrow().py_buffer(schema))
    return parsed, list(zip(parsed.names, parsed.types, strict=True))
