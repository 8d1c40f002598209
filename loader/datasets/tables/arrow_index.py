"""Random access to local, uncompressed Arrow files, which are mapped into memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.datasets.file_sources import Recent, file_list
from feedline.datasets.tables import arrow_ipc as ipc
from feedline.datasets.tables.arrow_ipc import Span
from feedline.datasets.tables.arrow_layout import Layout, Part
from feedline.datasets.tables.arrow_rows import Row, changed, collated, naming_damage, rows_of
from feedline.datasets.tables.arrow_schemas import Partition, conformed
from feedline.datasets.tables.arrow_values import arrow, is_list
from feedline.errors import DataError
from feedline.ops.sources import Collatable, FromFiles
from feedline.storage import files

# Each takes a few kilobytes of objects, and may hold one of a process's 65,530 mappings.
_BATCHES_KEPT, _FILES_KEPT = 4096, 16_384


class ArrowIndex(Collatable, FromFiles):
    """The rows of all files. `fields` are the places of the wanted columns in each file."""

    def __init__(
        self,
        layouts: Sequence[Layout],
        fields: list[list[int]],
        folders: list[Partition],
        common: bytes,
    ) -> None:
        self._parts, self._fields, self._common = [each.part for each in layouts], fields, common
        self._folders = folders
        self._file_list = file_list(part.path for part in self._parts)
        owned = [(n, batch) for n, each in enumerate(layouts) for batch in each.batches or ()]
        self._places = np.array([(n, *batch.span) for n, batch in owned], np.int64).reshape(-1, 3)
        self._firsts = np.cumsum([0, *(batch.rows for _, batch in owned)])
        self._dictionaries = {n: b.dictionaries for n, (_, b) in enumerate(owned) if b.dictionaries}
        self._damage = {n: batch.damage for n, (_, batch) in enumerate(owned) if batch.damage}
        # Only rows of one schema and partition can be joined, so each such pair has a number.
        numbers: dict[tuple[Any, ...], int] = {}
        pairs = [
            (id(x.schema), *folder.items()) for x, folder in zip(layouts, folders, strict=True)
        ]
        schemas = [numbers.setdefault(pair, len(numbers)) for pair in pairs]
        self._schemas = np.array(schemas, np.int32)[self._places[:, 0]]
        self._has_one_schema = len(numbers) == 1
        self._mapped = Recent(self._file, _FILES_KEPT)
        self._batches = Recent(self._batch, _BATCHES_KEPT)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> Row:
        with naming_damage(self._locate(index), "Arrow"):
            return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Row]:
        index = np.array(indices, np.int64)
        if self._has_one_schema:
            return rows_of(self._joined(index))
        schemas = self._schemas[self._firsts.searchsorted(index, "right") - 1]
        result: list[Any] = [None] * len(index)
        for schema in np.unique(schemas):
            (places,) = np.nonzero(schemas == schema)
            alike = rows_of(self._joined(index[places]))
            for place, row in zip(places.tolist(), alike, strict=True):
                result[place] = row
        return result

    def _read_collated(self, index: NDArray[np.int64]) -> dict[str, Any] | None:
        may_fit = self._has_one_schema and collated(self._joined(index[:1]))
        return collated(self._joined(index)) if may_fit else None

    def _joined(self, index: NDArray[np.int64]) -> Any:
        """Copies rows of one schema into a record batch, each run of adjacent ones at once."""
        batches = self._firsts.searchsorted(index, "right") - 1
        rows = index - self._firsts[batches]
        for file in set(self._places[batches, 0].tolist()):
            files.check_mapped(self._parts[file].path)
        pa, batch_of = arrow(), self._batches.get
        is_bound = np.ones(len(rows) + 1, bool)
        is_bound[1:-1] = (batches[1:] != batches[:-1]) | (rows[1:] != rows[:-1] + 1)
        (bounds,) = is_bound.nonzero()
        starts, lengths = bounds[:-1], bounds[1:] - bounds[:-1]
        runs = zip(batches[starts].tolist(), rows[starts].tolist(), lengths.tolist(), strict=True)
        joined = pa.concat_arrays([batch_of(n).slice(row, length) for n, row, length in runs])
        joined.validate(full=True)
        folder = self._folders[self._places[batches[0], 0]]
        return conformed(pa.RecordBatch.from_struct_array(joined), self._common, folder)

    def _batch(self, number: int) -> Any:
        if number in self._damage:
            raise DataError(self._damage[number])
        file, offset, size = self._places[number].tolist()
        return self._mapped.get(file).batch(offset, size, self._dictionaries.get(number, ()))

    def _file(self, number: int) -> "_MappedFile":
        return _MappedFile(self._parts[number], self._fields[number])

    def _file_and_row(self, index: int) -> tuple[str, int]:
        number = int(self._firsts.searchsorted(index, "right")) - 1
        file = int(self._places[number, 0])
        first = self._firsts[self._places[:, 0].searchsorted(file)]
        return files.shown(self._parts[file].path), int(index - first)

    def _locate(self, index: int) -> str:
        return "{}, row {:,}".format(*self._file_and_row(index))


class _MappedFile:
    """These fields of a file. The mapping holds no file descriptor."""

    def __init__(self, part: Part, fields: list[int]) -> None:
        with files.retried(part.path, lambda: arrow().memory_map(part.path)) as file:
            self._memory = file.read_buffer()
        if len(self._memory) != part.length:
            raise changed(part.path)
        self._message = part.schema_message(self._bytes(*part.schema))
        self._schema, self._fields = ipc.decode_schema(self._message), fields
        self._read = arrow("ipc").read_record_batch
        # A full check reads the whole batch for the sake of one row.
        self._checks_all = not all(_is_checked_when_joined(self._schema[n].type) for n in fields)

    def batch(self, offset: int, size: int, dictionaries: tuple[Span, ...]) -> Any:
        """As a struct array."""
        if dictionaries:
            messages = [self._bytes(*span) for span in (*dictionaries, (offset, size))]
            batch = ipc.decode_batch(self._message, messages, self._fields)
        else:  # a twentieth of the cost, which a shuffle of many batches pays for each row
            batch = self._read(self._memory.slice(offset, size), self._schema).select(self._fields)
        batch.validate(full=self._checks_all)
        return batch.to_struct_array()

    def _bytes(self, offset: int, size: int) -> memoryview:
        return memoryview(self._memory).cast("B")[offset : offset + size]


def _is_checked_when_joined(kind: Any) -> bool:
    """Whether pyarrow tests the offsets of this type as it concatenates arrays."""
    pa = arrow()
    kind = getattr(kind, "storage_type", kind)
    if is_list(kind) or pa.types.is_struct(kind):
        return all(_is_checked_when_joined(kind.field(n).type) for n in range(kind.num_fields))
    texts = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
    return kind in texts or bool(pa.types.is_primitive(kind))
