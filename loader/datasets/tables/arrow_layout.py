"""Where an Arrow file's schema and record batches lie, from its headers or its footer."""

from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from feedline.datasets.tables import arrow_ipc as ipc
from feedline.datasets.tables.arrow_ipc import Span
from feedline.datasets.tables.arrow_rows import naming_damage, unreadable
from feedline.datasets.tables.arrow_schemas import Schemas
from feedline.errors import DataError, UnreachableError
from feedline.storage import files

_USUAL_HEADER_BYTES = 64 << 10
_PADDING_BYTES = 64


class Part(NamedTuple):
    """A file of `length` bytes. `schema` is its footer if it has one, or else its first message."""

    path: str
    length: int
    schema: Span = Span(0, 0)
    has_footer: bool = False

    def place(self, offset: int) -> str:
        return f"{files.shown(self.path)}, byte {offset:,}"

    def schema_message(self, data: ipc.Bytes) -> bytes:
        """From the bytes at `schema`."""
        return ipc.schema_message(bytes(data)) if self.has_footer else bytes(data)


class Batch(NamedTuple):
    """A record batch. With `damage`, one bad sample that stands for rows that can't be counted."""

    span: Span
    rows: int
    dictionaries: tuple[Span, ...] = ()
    damage: str = ""


class Layout(NamedTuple):
    """Without `batches` it is a remote stream, in which finding each would take a request."""

    part: Part
    schema: Any
    batches: list[Batch] | None
    is_mappable: bool


def survey(schemas: Schemas, path: str) -> Layout:
    """A file that doesn't begin as Arrow has no schema, and one damaged batch."""
    path = files.pinned(path)
    part = Part(path, files.size_of(path))
    try:
        with naming_damage(files.shown(path), "Arrow"):
            part, data = _with_schema(part)
            schema = schemas.interned(ipc.decode_schema(message := part.schema_message(data)))
            is_little_endian = ipc.is_little_endian(message)
            footer = ipc.read_footer(data) if part.has_footer else None
    except UnreachableError:
        raise
    except DataError as error:
        return Layout(part, None, [Batch(Span(0, 0), 1, damage=str(error))], True)
    if files.is_url(path):
        batches = footer and [Batch(span, 0, footer[0]) for span in footer[1]]
        return Layout(part, schema, batches, False)
    with files.opened(path) as file:
        walk = _Walk(part, file)
        if footer:
            walk.by_footer(*footer)
        else:
            walk.by_headers()
    return Layout(part, schema, walk.batches, is_little_endian and not walk.is_compressed)


def _with_schema(part: Part) -> tuple[Part, bytes]:
    path, length = part.path, part.length
    head = files.read(path, 0, min(length, _USUAL_HEADER_BYTES))

    def read(offset: int, size: int) -> bytes:
        size = max(min(size, length - offset), 0)
        return (
            head[offset:][:size] if offset + size <= len(head) else files.read(path, offset, size)
        )

    start = ipc.STREAM_START if head.startswith(ipc.MAGIC) else 0
    if start and length > start + ipc.END_BYTES:
        tail = read(max(length - _USUAL_HEADER_BYTES, 0), _USUAL_HEADER_BYTES)
        if tail.endswith(ipc.MAGIC):
            size = int.from_bytes(tail[-ipc.END_BYTES :][:4], "little")
            ipc.within("the footer", size, min(ipc.LONGEST_HEADER, length - ipc.END_BYTES))
            span = Span(length - ipc.END_BYTES - size, size)
            is_in_tail = size + ipc.END_BYTES <= len(tail)
            footer = tail[-ipc.END_BYTES - size : -ipc.END_BYTES] if is_in_tail else read(*span)
            return Part(path, length, span, True), footer
    if head.startswith((b"FEA1", b"PAR1", b"{")):
        raise DataError(
            f"{files.shown(path)} is Feather 1, Parquet or JSON, not Arrow's IPC stream or file "
            "format. Leave it out of the paths, or write it with pyarrow.ipc."
        )
    header = ipc.read_header(_reader(read, start))
    if header is None or header.kind != ipc.SCHEMA:
        raise ValueError("it doesn't begin with a schema")
    return Part(path, length, Span(start, header.size)), header.data


def _reader(read: Callable[[int, int], bytes], offset: int) -> Callable[[int], bytes]:
    def read_next(size: int) -> bytes:
        nonlocal offset
        offset += size
        return read(offset - size, size)

    return read_next


def next_header(part: Part, file: BinaryIO) -> ipc.Header | None:
    """Of a stream's next dictionary or record batch, whose body lies within the file."""
    offset = file.tell()
    header = ipc.read_header(file.read)
    if header is None:
        if part.schema.offset and not part.has_footer:
            raise ValueError("the file is cut short before the end of its footer")
        if file.tell() - offset == 4 and file.read(1):
            raise ValueError("there are zeros in place of a header")
        if any(file.read(_PADDING_BYTES)):
            raise ValueError("there is more after the end of the stream")
    elif header.kind == ipc.SCHEMA:
        raise ValueError("there is a second schema")
    elif offset + header.size > part.length:
        raise ValueError("the file is cut short")
    return header


class _Walk:
    """Reads the headers of a local file, and none of the bodies."""

    def __init__(self, part: Part, file: BinaryIO) -> None:
        self._part, self._file = part, file
        self.batches: list[Batch] = []
        self.is_compressed = False

    def by_footer(self, dictionaries: tuple[Span, ...], batches: list[Span]) -> None:
        for span in batches:
            if header := self._header(span.offset, is_expected=True):
                whole = Span(span.offset, header.size)
                self.batches.append(Batch(whole, header.rows, dictionaries))

    def by_headers(self) -> None:
        offset, dictionaries = sum(self._part.schema), ipc.Dictionaries[Span]()
        while header := self._header(offset, is_expected=False):
            span = Span(offset, header.size)
            if header.kind == ipc.DICTIONARY:
                dictionaries.add(header, span)
            else:
                self.batches.append(Batch(span, header.rows, dictionaries.current))
            offset += header.size

    def _header(self, offset: int, is_expected: bool) -> ipc.Header | None:
        try:
            self._file.seek(min(max(offset, 0), self._part.length))
            header = next_header(self._part, self._file)
            if is_expected and (header is None or header.kind != ipc.RECORD_BATCH):
                raise ValueError("there is no record batch where the footer has one")
        except ValueError as error:
            damage = str(unreadable(self._part.place(offset), "Arrow", error))
            self.batches.append(Batch(Span(0, 0), 1, damage=damage))
            return None
        self.is_compressed |= header is not None and header.buffers is not None
        return header
