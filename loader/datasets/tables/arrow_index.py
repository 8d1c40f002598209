"""Random access to Arrow's record batches, in files that are mapped into memory or in a table."""

import threading
from collections.abc import Callable
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any

import numpy as np

from feedline.columns.kinds import Array, joined, offsets_of
from feedline.datasets.file_sources import Recent, file_list
from feedline.datasets.tables import addresses, arrow_rows
from feedline.datasets.tables import arrow_ipc as ipc
from feedline.datasets.tables.arrow_ipc import Layout, Part, Span
from feedline.datasets.tables.arrow_schemas import CommonSchema
from feedline.errors import ArgumentError, DataError
from feedline.graph.random_keys import Indices
from feedline.ops.sources import FromFiles, InMemory, Stacked
from feedline.storage import files

# Gives a valid record batch by its number, and the addresses whose memory will outlive it.
_Open = Callable[[int], tuple[Any, range]]

# An open record batch takes a few kilobytes, and a file one of a process's 65,530 mappings.
_BATCHES_KEPT, _FILES_KEPT = 4096, 16_384
# Up to this many runs of adjacent rows are quicker to slice than to gather.
_FEW_RUNS = 32


class ArrowIndex(Stacked, FromFiles):
    """The rows of all files."""

    def __init__(self, layouts: list[Layout], common: CommonSchema) -> None:
        self._parts, self._common = [each.part for each in layouts], common
        self._file_list = file_list(part.path for part in self._parts)
        owned = [(n, batch) for n, each in enumerate(layouts) for batch in each.batches or ()]
        self._files = np.array([n for n, _ in owned], np.int64)
        self._spans = np.array([batch.span for _, batch in owned], np.int64)
        self._firsts = np.cumsum([0, *(batch.rows for _, batch in owned)])
        self._dictionaries = {n: b.dictionaries for n, (_, b) in enumerate(owned) if b.dictionaries}
        self._damage = {n: batch.damage for n, (_, batch) in enumerate(owned) if batch.damage}
        # The record batches of one schema and partition are a group, and are read together.
        numbers: dict[tuple[Any, ...], int] = {}
        pairs = zip(layouts, common.folders, strict=True)
        keys = [(id(layout.schema), *folder.items()) for layout, folder in pairs]
        groups = [numbers.setdefault(key, len(numbers)) for key in keys]
        self._groups = np.array(groups, np.int32)[self._files]
        self._opened = Recent(_Opened, 1)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _read_stacked(self, index: Indices) -> Any:
        if len((opened := self._opened.get()).files) > _FILES_KEPT:
            self._opened = Recent(_Opened, 1)
        batches = self._firsts.searchsorted(index, "right") - 1
        rows, groups = index - self._firsts[batches], self._groups[batches]
        # An error is shown only when its row is read alone.
        with arrow_rows.naming_damage(self._locate(index[0]), "Arrow"):
            for file in np.flatnonzero(np.bincount(self._files[batches])).tolist():
                files.check_mapped(self._parts[file].path)
            if groups.min() == groups.max():
                return self._read_group(opened, batches, rows)
            order = np.argsort(groups, kind="stable")
            places = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
            parts = [self._read_group(opened, batches[at], rows[at]) for at in places]
        return joined(parts, np.argsort(order))

    def _read_group(self, opened: "_Opened", batches: Indices, rows: Indices) -> Any:
        if (group := int(self._groups[batches[0]])) not in opened.groups:
            members = np.flatnonzero(self._groups == group)
            open_batch = partial(self._open, opened.files, members)
            kept = _BATCHES_KEPT * len(members) // len(self._groups) + 1
            opened.groups[group] = members, _RecordBatches(open_batch, len(members), kept)
        members, reader = opened.groups[group]
        is_whole = len(members) == len(self._groups)
        batch = reader.take(batches if is_whole else members.searchsorted(batches), rows)
        return self._common.columns(self._files[batches[0]], batch)

    def _open(
        self, mapped: "dict[int, _MappedFile]", members: Indices, member: int
    ) -> tuple[Any, range]:
        if (number := int(members[member])) in self._damage:
            raise DataError(self._damage[number])
        if (file := int(self._files[number])) not in mapped:
            mapped.setdefault(file, _MappedFile(self._parts[file], self._common.places[file]))
        span = Span(*self._spans[number].tolist())
        batch = mapped[file].batch(span, self._dictionaries.get(number, ()))
        if len(batch) != self._firsts[number + 1] - self._firsts[number]:
            raise arrow_rows.changed(self._parts[file].path)
        return batch, mapped[file].addresses

    def _file_and_row(self, index: int) -> tuple[str, int]:
        file = int(self._files[self._firsts.searchsorted(index, "right") - 1])
        first = self._firsts[self._files.searchsorted(file)]
        return files.shown(self._parts[file].path), int(index - first)


class _Opened:
    """A process's mappings. They are dropped all at once, with the addresses that lie in them."""

    def __init__(self) -> None:
        self.files: dict[int, _MappedFile] = {}
        self.groups: dict[int, tuple[Indices, _RecordBatches]] = {}


class _MappedFile:
    """These fields of a file. The mapping holds no file descriptor."""

    def __init__(self, part: Part, fields: list[int]) -> None:
        with files.retried(part.path, lambda: arrow_rows.arrow().memory_map(part.path)) as file:
            self._memory = file.read_buffer()
        if len(self._memory) != part.length:
            raise arrow_rows.changed(part.path)
        self.addresses = range(self._memory.address, self._memory.address + part.length)
        self._bytes = memoryview(self._memory).cast("B")
        self._message = part.schema_message(self._bytes[part.schema.offset : sum(part.schema)])
        self._schema, self._fields = ipc.decode_schema(self._message), fields
        self._read = arrow_rows.arrow("ipc").read_record_batch
        # A full check reads the whole batch for the sake of one row.
        self._checks_all = not all(_is_checked_when_joined(self._schema[n].type) for n in fields)

    def batch(self, span: Span, dictionaries: tuple[Span, ...]) -> Any:
        if dictionaries:
            messages = [self._bytes[at : at + size] for at, size in (*dictionaries, span)]
            batch = ipc.decode_batch(self._message, messages, self._fields)
        else:  # a twentieth of the cost
            batch = self._read(self._memory.slice(*span), self._schema).select(self._fields)
        batch.validate(full=self._checks_all)
        return batch


def _is_checked_when_joined(kind: Any) -> bool:
    """Whether pyarrow tests the offsets of this type as it concatenates arrays."""
    pa = arrow_rows.arrow()
    kind = getattr(kind, "storage_type", kind)
    if arrow_rows.is_list(kind) or pa.types.is_struct(kind):
        return all(_is_checked_when_joined(kind.field(n).type) for n in range(kind.num_fields))
    return _is_text(kind) or bool(pa.types.is_primitive(kind))


def _is_text(kind: Any) -> bool:
    pa = arrow_rows.arrow()
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


class TableRows(Stacked, InMemory):
    """The rows of a pyarrow table or record batch."""

    def __init__(self, data: Any) -> None:
        names = data.schema.names
        if not names or len(set(names)) < len(names):
            raise ArgumentError(
                "source: a table's rows are dicts, so it needs one or more columns with different "
                f"names, not {names}. Select or rename them."
            )
        data.validate()  # it may lie in a damaged file
        pa = arrow_rows.arrow()
        self._table = data if isinstance(data, pa.Table) else pa.Table.from_batches([data])
        batches = self._table.to_batches()
        self._firsts = offsets_of([len(batch) for batch in batches])
        self._columns = tuple(map(_Cells, self._table.columns, self._table.schema))
        everywhere = addresses.EVERYWHERE  # the table keeps all of its memory
        self._reader = _RecordBatches(lambda n: (batches[n], everywhere), len(batches))

    def __len__(self) -> int:
        return len(self._table)

    def _read_stacked(self, index: Indices) -> Any:
        batches = self._firsts.searchsorted(index, "right") - 1
        return arrow_rows.columns_of(self._reader.take(batches, index - self._firsts[batches]))

    def __reduce__(self) -> tuple[Any, ...]:
        # Workers share an array's memory. Pickling the table would send a slice's whole buffers.
        pa, table = arrow_rows.arrow(), self._table.replace_schema_metadata()
        _write(table, counter := pa.MockOutputStream())
        stream = np.empty(counter.size(), np.uint8)
        _write(table, pa.FixedSizeBufferWriter(pa.py_buffer(stream)))
        return _table_rows, (stream,)


class _Cells:
    """One column of a table, of which a state reads some values to tell other data."""

    is_in_memory = True

    def __init__(self, column: Any, field: Any) -> None:
        self._column, self._field = column, field

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, index: int) -> Any:
        try:
            (value,) = arrow_rows.column_of(self._column.slice(index, 1).chunk(0), self._field)
        except (ArithmeticError, ValueError):  # a bad sample
            return None
        return str(value) if isinstance(value, date | time | timedelta | Decimal) else value


def _write(table: Any, sink: Any) -> None:
    options = arrow_rows.arrow("ipc").IpcWriteOptions(allow_64bit=True)
    with arrow_rows.arrow("ipc").new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)


def _table_rows(stream: Array) -> TableRows:
    reader = arrow_rows.arrow("ipc").open_stream(arrow_rows.arrow().py_buffer(stream))
    return TableRows(reader.read_all())


class _RecordBatches:
    """Copies rows out of many record batches of one schema, and reads nothing but those rows.

    pyarrow's `take` would first join whole batches.
    """

    def __init__(self, open_batch: _Open, count: int, kept: int = _BATCHES_KEPT) -> None:
        self._open, self._is_noted = open_batch, np.zeros(count, bool)
        self._flat: dict[int, _FlatColumn] = {}
        self._struct = lru_cache(kept)(partial(_struct_of, open_batch))
        self._schema: Any = None
        self._lock = threading.Lock()

    def take(self, batches: Indices, rows: Indices) -> Any:
        """A record batch with each of `rows` from the batch whose number is beside it."""
        pa = arrow_rows.arrow()
        is_bound = np.ones(len(rows) + 1, bool)
        is_bound[1:-1] = (batches[1:] != batches[:-1]) | (rows[1:] != rows[:-1] + 1)
        (bounds,) = is_bound.nonzero()
        if len(bounds) <= _FEW_RUNS + 1:
            batch = pa.RecordBatch.from_struct_array(self._sliced(None, batches, rows, bounds))
        else:
            with self._lock:
                self._note(batches)
            columns = {n: column.take(batches, rows) for n, column in self._flat.items()}
            places = range(len(self._schema))
            if others := tuple(n for n in places if columns.get(n) is None):
                sliced = self._sliced(others, batches, rows, bounds)
                columns |= {n: sliced.field(place) for place, n in enumerate(others)}
            batch = pa.RecordBatch.from_arrays([columns[n] for n in places], schema=self._schema)
        batch.validate(full=True)
        return batch

    def _sliced(
        self, columns: tuple[int, ...] | None, batches: Indices, rows: Indices, bounds: Indices
    ) -> Any:
        """A struct of these columns, or of all. A run of adjacent rows lies between two bounds."""
        starts, lengths = bounds[:-1], bounds[1:] - bounds[:-1]
        runs = zip(batches[starts].tolist(), rows[starts].tolist(), lengths.tolist(), strict=True)
        slices = [self._struct(number, columns).slice(row, length) for number, row, length in runs]
        return arrow_rows.arrow().concat_arrays(slices)

    def _note(self, batches: Indices) -> None:
        """Looks up where the flat columns lie, once for each batch."""
        for number in np.unique(batches[~self._is_noted[batches]]).tolist():
            batch, lasting = self._open(number)
            if self._schema is None:
                kinds = enumerate(batch.schema.types)
                count = len(self._is_noted)
                self._flat = {n: _FlatColumn(kind, count) for n, kind in kinds if _is_flat(kind)}
                self._schema = batch.schema
            for place, column in self._flat.items():
                column.has_gaps |= not column.note(number, batch.column(place), lasting)
            self._is_noted[number] = True


def _struct_of(open_batch: _Open, number: int, columns: tuple[int, ...] | None) -> Any:
    batch, _ = open_batch(number)
    return (batch.select(columns) if columns else batch).to_struct_array()


def _is_flat(kind: Any) -> bool:
    """Numbers, times, booleans and text, and lists of numbers or times."""
    types = arrow_rows.arrow().types
    item = kind.value_type if arrow_rows.is_list(kind) else kind
    if not types.is_primitive(item) or types.is_null(item):
        return _is_text(kind)
    return _bits(kind) > 1 if arrow_rows.is_list(kind) else _bits(kind) <= 64


def _bits(kind: Any) -> int:
    """Of one number, or of one item of a list or text."""
    return 8 if _is_text(kind) else int(getattr(kind, "value_type", kind).bit_width)


class _FlatColumn:
    """A column that is gathered by the addresses of its buffers in each record batch.

    So one call reads from any number of batches and files. pyarrow has checked the buffers' sizes,
    and offsets are checked here before they are followed.
    """

    def __init__(self, kind: Any, batches: int) -> None:
        pa = arrow_rows.arrow()
        self._kind, self._is_list, self._bits = kind, arrow_rows.is_list(kind), _bits(kind)
        self._list_size: int | None = getattr(kind, "list_size", None)
        self._has_offsets = _is_text(kind) or (self._is_list and self._list_size is None)
        is_large = kind in (pa.large_string(), pa.large_binary()) or pa.types.is_large_list(kind)
        self._offset_bits = 64 if is_large else 32
        # For each batch, in units of what lies there: the address of its first row's bit in the
        # bitmap of valid rows, or 0 without nulls; of its first value; and of its first offset.
        self._valid, self._values, self._offsets = (np.zeros(batches, np.int64) for _ in range(3))
        self._counts = np.zeros(batches, np.int64)
        # A gap is a batch that must be sliced. Its values have the address 0.
        self._has_nulls = self.has_gaps = False

    def note(self, number: int, column: Any, lasting: range) -> bool:
        """False for a gap."""
        buffers, row = column.buffers(), column.offset
        values, first = buffers[-1], 0 if self._has_offsets else row
        if self._is_list:
            if (items := column.values).null_count:
                return False
            first = first * (self._list_size or 0) + items.offset
        if column.null_count:
            if not (valid := addresses.of_buffer(buffers[0], 1, lasting)):
                return False
            self._valid[number], self._has_nulls = valid + row, True
        if self._has_offsets:
            if not (offsets := addresses.of_buffer(buffers[1], self._offset_bits, lasting)):
                return False
            self._offsets[number] = offsets + row
            self._counts[number] = len(items) if self._is_list else len(values or b"")
        if address := addresses.of_buffer(values, self._bits, lasting):
            self._values[number] = address + first
        return bool(address)

    def take(self, batches: Indices, rows: Indices) -> Any:
        """None if one of the batches must be sliced."""
        pa, values = arrow_rows.arrow(), self._values.take(batches, mode="clip")
        if self.has_gaps and not values.all():
            return None
        buffers, children = [None], None
        if self._has_nulls:
            valid, is_valid = self._valid.take(batches), np.ones(len(rows), np.uint8)
            if (has_bitmap := valid > 0).any():
                is_valid[has_bitmap] = addresses.integers_at((valid + rows)[has_bitmap], 1)
            buffers = [arrow_rows.bitmap(is_valid)]
        if self._has_offsets:
            at = self._offsets.take(batches) + rows
            bounds = addresses.integers_at(np.array([at, at + 1]), self._offset_bits)
            starts, stops = bounds.astype(np.int64)
            if ((starts < 0) | (stops < starts) | (stops > self._counts.take(batches))).any():
                raise ValueError("a row's offsets lie outside its record batch")
            data = _runs(values + starts, stops - starts, self._bits // 8)
            offsets = offsets_of(stops - starts).astype(f"i{self._offset_bits // 8}")
            buffers.append(pa.py_buffer(offsets))
        elif (size := self._list_size) is not None:
            data = _runs(values + rows * size, np.full(len(rows), size), self._bits // 8)
        else:
            numbers = addresses.integers_at(values + rows, self._bits)
            data = arrow_rows.bitmap(numbers) if self._bits == 1 else pa.py_buffer(numbers)
        if self._is_list:
            count = len(data) * 8 // self._bits
            children = [pa.Array.from_buffers(self._kind.value_type, count, [None, data])]
        else:
            buffers.append(data)
        return pa.Array.from_buffers(self._kind, len(rows), buffers, children=children)


def _runs(starts: Array, lengths: Array, size: int) -> Any:
    """A buffer with so many items of `size` bytes from each address, which is in that unit."""
    arrow_rows.check_row_size(int(lengths.sum()) * size)
    return addresses.copied_runs(starts * size, lengths * size)
