"""The framing of Arrow's IPC stream and file formats.

pyarrow decodes the messages. They are found and measured here, since it neither tells where they
lie nor limits what they make it allocate. Damage raises ValueError.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from feedline.datasets.tables.arrow_values import arrow

T = TypeVar("T")
Bytes = bytes | memoryview

MAGIC = b"ARROW1"
# In the file format, a stream follows the padded magic, and the footer's length and magic end it.
STREAM_START, END_BYTES = 8, 10
LONGEST_HEADER = 64 << 20
LARGEST_BATCH = 2 << 30
MOST_ROWS = (1 << 31) - 1

SCHEMA, DICTIONARY, RECORD_BATCH = 1, 2, 3
_CONTINUATION = b"\xff\xff\xff\xff"
_VERSION_5 = 4
# How Arrow 0.17 marked compression.
_EARLY_COMPRESSION = b"ARROW:experimental_compression"


class Span(NamedTuple):
    offset: int
    size: int


class Header(NamedTuple):
    """The start of a message, which a body of `body_size` bytes follows."""

    data: bytes
    kind: int
    body_size: int
    rows: int = 0
    # Of a compressed body.
    buffers: list[Span] | None = None
    dictionary: int = 0
    is_delta: bool = False

    @property
    def size(self) -> int:
        return len(self.data) + self.body_size


class _Table:
    """A table of a FlatBuffer, whose fields go by their numbers in Arrow's schema files."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self.start = pointer + self._at("<I", pointer)
        self._fields = self.start - self._at("<i", self.start)
        self._count = self._at("<H", self._fields) // 2 - 2

    def _at(self, layout: str, offset: int) -> int:
        if not 0 <= offset <= len(self._data) - struct.calcsize(layout):
            raise ValueError("a header is damaged")
        return int(struct.unpack_from(layout, self._data, offset)[0])

    def _place(self, field: int) -> int:
        offset = self._at("<H", self._fields + 4 + 2 * field) if field < self._count else 0
        return offset and self.start + offset

    def has(self, field: int) -> bool:
        return bool(self._place(field))

    def number(self, field: int, layout: str) -> int:
        return self._at(layout, place) if (place := self._place(field)) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._place(field) or -1)

    def structs(self, field: int, layout: str) -> Iterable[tuple[Any, ...]]:
        if not (place := self._place(field)):
            return ()
        start = place + self._at("<I", place) + 4
        stop = start + self._at("<I", start - 4) * struct.calcsize(layout)
        if stop > len(self._data):
            raise ValueError("a header is damaged")
        return struct.iter_unpack(layout, self._data[start:stop])


def exactly(read: Callable[[int], Bytes], size: int) -> Bytes:
    if len(data := read(size)) < size:
        raise ValueError("the file is cut short")
    return data


def within(what: str, size: int, limit: int) -> int:
    if not 0 <= size <= limit:
        raise ValueError(f"{what} claims {size:,} bytes, and the limit is {limit:,}")
    return size


def read_header(read: Callable[[int], Bytes]) -> Header | None:
    """None at the end of the stream."""
    if not (prefix := bytes(read(1))):
        return None
    prefix += exactly(read, 3)
    if prefix == _CONTINUATION:  # which Arrow before 0.15 didn't write
        prefix += exactly(read, 4)
    if not (size := int.from_bytes(prefix[-4:], "little")):
        return None
    data = bytes(exactly(read, within("a header", size, LONGEST_HEADER)))
    message = _Table(data)
    kind, body_size = message.number(1, "<B"), message.number(3, "<q")
    if kind not in (SCHEMA, DICTIONARY, RECORD_BATCH) or body_size < 0:
        raise ValueError("a header is damaged")
    if kind == SCHEMA:
        return Header(prefix + data, kind, body_size)
    batch, dictionary, is_delta = message.table(2), 0, False
    if kind == DICTIONARY:
        dictionary, is_delta = batch.number(0, "<q"), bool(batch.number(2, "<B"))
        batch = batch.table(1)
    rows = batch.number(0, "<q")
    if not 0 <= rows <= MOST_ROWS:
        raise ValueError(f"a record batch claims {rows:,} rows, and the limit is {MOST_ROWS:,}")
    if next(iter(batch.structs(1, "<qq")), (None,))[0] != rows:
        raise ValueError("a record batch and its first column differ in length")
    is_compressed = batch.has(3) or _EARLY_COMPRESSION in data
    buffers = list(map(Span._make, batch.structs(2, "<qq"))) if is_compressed else None
    return Header(prefix + data, kind, body_size, rows, buffers, dictionary, is_delta)


def read_footer(footer: bytes) -> tuple[tuple[Span, ...], list[Span]]:
    """Where the dictionaries lie, and the record batches."""
    table = _Table(footer)
    dictionaries, batches = (
        [Span(offset, header + body) for offset, header, body in table.structs(field, "<qi4xq")]
        for field in (2, 3)
    )
    return tuple(dictionaries), batches


def schema_message(footer: bytes) -> bytes:
    """The footer's schema as the first message of a stream, so that both formats decode alike.

    It is a table of 32 bytes that points into the footer, as FlatBuffers allow.
    """
    fields = struct.pack("<5H2x", 10, 12, 8, 10, 4)
    table = struct.pack("<iIhB5x", 12, 12 + _Table(footer).table(1).start, _VERSION_5, SCHEMA)
    data = struct.pack("<I", 16) + fields + table + footer + bytes(-len(footer) % 8)
    return _CONTINUATION + struct.pack("<I", len(data)) + data


class Dictionaries(Generic[T]):
    """The dictionary messages that a stream's next record batch needs, as `current`."""

    def __init__(self) -> None:
        self._messages: list[tuple[int, T]] = []
        self.current: tuple[T, ...] = ()

    def add(self, header: Header, message: T) -> None:
        if not header.is_delta:
            self._messages = [pair for pair in self._messages if pair[0] != header.dictionary]
        self._messages.append((header.dictionary, message))
        self.current = tuple(message for _, message in self._messages)


class _Messages:
    """Messages as a file for pyarrow, which copies none of their bodies."""

    closed = False

    def __init__(self, messages: Iterable[Bytes]) -> None:
        self._messages, self._rest = iter(messages), memoryview(b"")

    def read(self, size: int) -> memoryview:
        if size and not self._rest:
            self._rest = memoryview(next(self._messages, b""))
        data, self._rest = self._rest[:size], self._rest[size:]
        return data

    def close(self) -> None:
        self.closed = True


def _checked(messages: Iterable[Bytes]) -> Iterator[Bytes]:
    """Each message alone, if it is whole and they don't unpack to more than the limit together."""
    total = 0
    for message in messages:
        header = read_header(_Messages([message]).read)
        if header is None or header.size > len(message):
            raise ValueError("a message is cut short")
        body = memoryview(message)[len(header.data) :]
        # Each compressed buffer begins with its full size, or with -1 if it is stored as it is.
        sizes = [body[offset : offset + 8] for offset, size in header.buffers or () if size]
        total += sum(max(int.from_bytes(size, "little", signed=True), 0) for size in sizes)
        within("a record batch", total, LARGEST_BATCH)
        yield memoryview(message)[: header.size]


def is_little_endian(schema: bytes) -> bool:
    start = 8 if schema.startswith(_CONTINUATION) else 4
    return not _Table(schema[start:]).table(2).number(0, "<h")


def decode_schema(message: bytes) -> Any:
    return arrow("ipc").open_stream(message).schema


def decode_batch(schema: bytes, messages: Iterable[Bytes], fields: list[int]) -> Any:
    """These fields of the last message, which its dictionaries precede. It isn't validated."""
    ipc = arrow("ipc")
    options = ipc.IpcReadOptions(use_threads=False, included_fields=fields)
    file = arrow().PythonFile(_Messages([schema, *_checked(messages)]), "r")
    for batch in ipc.open_stream(file, options=options):
        return batch
    raise ValueError("a record batch is missing")
