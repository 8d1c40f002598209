"""Where the messages of an Arrow file lie, and how large they are.

pyarrow decodes them. It can't tell where a remote file's record batches lie, nor a batch's rows,
compression or dictionary without its body, and it doesn't limit what a message makes it allocate.
Damage raises ValueError.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

from feedline.datasets.tables.arrow_rows import arrow, naming_damage, unreadable
from feedline.datasets.tables.arrow_schemas import interned
from feedline.errors import DataError, UnreachableError
from feedline.storage import files

T = TypeVar("T")
Bytes = bytes | memoryview

MAGIC = b"ARROW1"
# In the file format, a stream follows the padded magic, and the footer's length and magic end it.
STREAM_START, END_BYTES = 8, 10
LONGEST_HEADER = 64 << 20
LARGEST_BATCH = 2 << 30
MOST_ROWS = (1 << 31) - 1
_USUAL_HEADER_BYTES = 64 << 10
_PADDING_BYTES = 64

SCHEMA, DICTIONARY, RECORD_BATCH = 1, 2, 3
_CONTINUATION = b"\xff\xff\xff\xff"
_VERSION_5 = 4
# How Arrow 0.17 marked compression.
_EARLY_COMPRESSION = b"ARROW:experimental_compression"


class Span(NamedTuple):
    offset: int
    size: int


# Where a file's dictionaries lie, and its record batches.
Footer = tuple[tuple[Span, ...], list[Span]]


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
        try:
            if offset >= 0:
                number: int = struct.unpack_from(layout, self._data, offset)[0]
                return number
        except struct.error:
            pass
        raise ValueError("a header is damaged")

    def place_of(self, field: int) -> int:
        """0 if the field is left out."""
        offset = self._at("<H", self._fields + 4 + 2 * field) if field < self._count else 0
        return offset and self.start + offset

    def number(self, field: int, layout: str) -> int:
        return self._at(layout, place) if (place := self.place_of(field)) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self.place_of(field) or -1)

    def vector(self, field: int, item_size: int) -> bytes:
        if not (place := self.place_of(field)):
            return b""
        start = place + self._at("<I", place) + 4
        stop = start + self._at("<I", start - 4) * item_size
        if stop > len(self._data):
            raise ValueError("a header is damaged")
        return self._data[start:stop]

    def structs(self, field: int, layout: str) -> Iterable[tuple[Any, ...]]:
        return struct.iter_unpack(layout, self.vector(field, struct.calcsize(layout)))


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
    is_compressed = batch.place_of(3) or _EARLY_COMPRESSION in data
    buffers = list(map(Span._make, batch.structs(2, "<qq"))) if is_compressed else None
    return Header(prefix + data, kind, body_size, rows, buffers, dictionary, is_delta)


def buffers_of(header: Header) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offsets of a record batch's buffers within its body, and their sizes."""
    start = 8 if header.data.startswith(_CONTINUATION) else 4
    pairs = _Table(header.data[start:]).table(2).vector(2, 16)
    numbers = struct.unpack(f"<{len(pairs) // 8}q", pairs)
    return numbers[::2], numbers[1::2]


def _read_footer(footer: bytes) -> Footer:
    table = _Table(footer)
    dictionaries, batches = (
        [Span(offset, header + body) for offset, header, body in table.structs(field, "<qi4xq")]
        for field in (2, 3)
    )
    return tuple(dictionaries), batches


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


def _is_little_endian(schema: bytes) -> bool:
    start = 8 if schema.startswith(_CONTINUATION) else 4
    return not _Table(schema[start:]).table(2).number(0, "<h")


def decode_schema(message: bytes) -> Any:
    return arrow("ipc").open_stream(message).schema


def decode_batch(schema: bytes, messages: Iterable[Bytes], fields: list[int]) -> Any:
    """These fields of the last message, which its dictionaries precede. It isn't validated."""
    options = arrow("ipc").IpcReadOptions(use_threads=False, included_fields=fields)
    file = arrow().PythonFile(_Messages([schema, *_checked(messages)]), "r")
    for batch in arrow("ipc").open_stream(file, options=options):
        return batch
    raise ValueError("a record batch is missing")


class Part(NamedTuple):
    """A file of `length` bytes. `schema` is its footer if it has one, or else its first message."""

    path: str
    length: int
    schema: Span = Span(0, 0)
    has_footer: bool = False

    def place(self, offset: int) -> str:
        return f"{files.shown(self.path)}, byte {offset:,}"

    def schema_message(self, data: Bytes) -> bytes:
        """The first message of a stream, from the bytes at `schema`, so both formats decode alike.

        For a footer it is a table of 32 bytes that points into it, as FlatBuffers allow. The schema
        at the file's start wouldn't do, since Polars writes it without a message's prefix.
        """
        if not self.has_footer:
            return bytes(data)
        footer, fields = bytes(data), struct.pack("<5H2x", 10, 12, 8, 10, 4)
        table = struct.pack("<iIhB5x", 12, 12 + _Table(footer).table(1).start, _VERSION_5, SCHEMA)
        message = struct.pack("<I", 16) + fields + table + footer + bytes(-len(footer) % 8)
        return _CONTINUATION + struct.pack("<I", len(message)) + message


class Batch(NamedTuple):
    """A record batch. With `damage`, one bad sample that stands for rows that can't be counted."""

    span: Span = Span(0, 0)
    rows: int = 1
    dictionaries: tuple[Span, ...] = ()
    damage: str = ""


class Layout(NamedTuple):
    """Without `batches` it is a remote stream, in which finding each would take a request."""

    part: Part
    schema: Any
    batches: list[Batch] | None
    is_mappable: bool


def survey(schemas: dict[bytes, Any], path: str) -> Layout:
    """A file that doesn't begin as Arrow has no schema, and one damaged batch."""
    path = files.pinned(path)
    part = Part(path, files.size_of(path))
    try:
        with naming_damage(files.shown(path), "Arrow"):
            part, data = _with_schema(part)
            message = part.schema_message(data)
            schema = interned(schemas, decode_schema(message))
            is_native = _is_little_endian(message)
            footer = _read_footer(data) if part.has_footer else None
    except UnreachableError:
        raise
    except DataError as error:
        return Layout(part, None, [Batch(damage=str(error))], True)
    if files.is_url(path):
        batches = footer and [Batch(span, 0, footer[0]) for span in footer[1]]
        return Layout(part, schema, batches, False)
    with files.opened(path) as file:
        batches, is_compressed = _walk(part, file, footer)
    return Layout(part, schema, batches, is_native and not is_compressed)


def _with_schema(part: Part) -> tuple[Part, bytes]:
    path, length = part.path, part.length
    head = files.read(path, 0, min(length, _USUAL_HEADER_BYTES))
    start = STREAM_START if head.startswith(MAGIC) else 0
    if start and length > start + END_BYTES:
        tail = head if length == len(head) else files.read(path, length - len(head), len(head))
        if tail.endswith(MAGIC):
            size = int.from_bytes(tail[-END_BYTES:][:4], "little")
            within("the footer", size, min(LONGEST_HEADER, length - END_BYTES))
            span = Span(length - END_BYTES - size, size)
            is_in_tail = size + END_BYTES <= len(tail)
            footer = tail[-END_BYTES - size : -END_BYTES] if is_in_tail else files.read(path, *span)
            return Part(path, length, span, True), footer
    if head.startswith((b"FEA1", b"PAR1", b"{")):
        raise DataError(
            f"{files.shown(path)} is Feather 1, Parquet or JSON, not Arrow's IPC stream or file "
            "format. Leave it out of the paths, or write it with pyarrow.ipc."
        )
    offset = start

    def read_next(size: int) -> bytes:
        nonlocal offset
        first, offset = offset, min(offset + size, length)
        is_in_head = offset <= len(head)
        return head[first:offset] if is_in_head else files.read(path, first, offset - first)

    header = read_header(read_next)
    if header is None or header.kind != SCHEMA:
        raise ValueError("it doesn't begin with a schema")
    return Part(path, length, Span(start, header.size)), header.data


def next_header(part: Part, file: BinaryIO) -> Header | None:
    """Of a stream's next dictionary or record batch, whose body lies within the file."""
    offset = file.tell()
    header = read_header(file.read)
    if header is None:
        if part.schema.offset and not part.has_footer:
            raise ValueError("the file is cut short before the end of its footer")
        if file.tell() - offset == 4 and file.read(1):
            raise ValueError("there are zeros in place of a header")
        if any(file.read(_PADDING_BYTES)):
            raise ValueError("there is more after the end of the stream")
    elif header.kind == SCHEMA:
        raise ValueError("there is a second schema")
    elif offset + header.size > part.length:
        raise ValueError("the file is cut short")
    return header


def _walk(part: Part, file: BinaryIO, footer: Footer | None) -> tuple[list[Batch], bool]:
    """A local file's record batches, and whether it is compressed. Only headers are read."""
    batches, is_compressed = list[Batch](), False

    def header_at(offset: int) -> Header | None:
        nonlocal is_compressed
        try:
            file.seek(min(max(offset, 0), part.length))
            header = next_header(part, file)
            if footer and (header is None or header.kind != RECORD_BATCH):
                raise ValueError("there is no record batch where the footer has one")
        except ValueError as error:
            batches.append(Batch(damage=str(unreadable(part.place(offset), "Arrow", error))))
            return None
        is_compressed |= header is not None and header.buffers is not None
        return header

    if footer:
        for offset, _ in footer[1]:
            if header := header_at(offset):
                batches.append(Batch(Span(offset, header.size), header.rows, footer[0]))
    else:
        offset, dictionaries = sum(part.schema), Dictionaries[Span]()
        while header := header_at(offset):
            if header.kind == DICTIONARY:
                dictionaries.add(header, Span(offset, header.size))
            else:
                batches.append(Batch(Span(offset, header.size), header.rows, dictionaries.current))
            offset += header.size
    return batches, is_compressed
