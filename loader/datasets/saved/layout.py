"""Where each field's buffers lie in a saved file, which holds one record batch."""

import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.datasets.saved.manifest import SAVE_AGAIN, Entry
from feedline.datasets.saved.structure import Misfit, Structure, check, children, merged
from feedline.datasets.tables import arrow_ipc as ipc
from feedline.datasets.tables.arrow_ipc import Span
from feedline.errors import UnreachableError
from feedline.storage import files

# The names of columns, and the keys of the schema's metadata.
VALUE, ORIGINS = "value", "__origins__"
DESCRIPTION, PLACES = b"feedline.saved", b"feedline.places"

ORIGIN_STRUCTURE: Structure = {
    "type": "list",
    "item": {
        "type": "dict",
        "fields": {"place": {"type": "number", "dtype": "int32"}, "row": {"type": "int"}},
    },
}
# The column, the keys that lead to a field, and last "valid", "offsets" or "values".
Buffer = tuple[Any, ...]
# The size of the bitmap of a field that has only None in this file.
ALL_NONE = -1
_USUAL_HEAD_BYTES = 16 << 10


class Layout(NamedTuple):
    buffers: dict[Buffer, Span]
    # JSON, which may be long.
    places: bytes


def not_as_saved(path: str, problem: str) -> UnreachableError:
    """It isn't one sample's fault, so `on_error` leaves nothing out."""
    return UnreachableError(f"{files.shown(path)} {problem}. {SAVE_AGAIN}")


def check_size(path: str, entry: Entry, size: int | None) -> None:
    if size is None:
        raise not_as_saved(path, "is missing from its saved folder")
    if size != entry.bytes:
        raise not_as_saved(path, f"has {size:,} bytes, and was saved with {entry.bytes:,}")


def read_layout(path: str, entry: Entry, structure: Structure) -> Layout:
    """It checks that the file is the manifest's, and that each buffer lies within it."""
    head = io.BytesIO(files.read(path, 0, min(entry.bytes, _USUAL_HEAD_BYTES)))

    def read(size: int) -> bytes:
        if (missing := (start := head.tell()) + size - head.getbuffer().nbytes) > 0:
            head.write(files.read(path, head.seek(0, io.SEEK_END), missing + _USUAL_HEAD_BYTES))
            head.seek(start)
        return head.read(size)

    try:
        is_arrow = read(ipc.STREAM_START).startswith(ipc.MAGIC)
        if not (
            is_arrow and (schema := ipc.read_header(read)) and (batch := ipc.read_header(read))
        ):
            raise ValueError("it is no Arrow file with a record batch")
        metadata = ipc.decode_schema(schema.data).metadata
        description = json.loads(metadata[DESCRIPTION])
        if description["checksum"] == entry.checksum and batch.rows == entry.rows:
            check(own := description["structure"])
            merged(structure, own)
            names = list(_buffers(own, (VALUE,)))[description["flat"] :]
            names += _buffers(ORIGIN_STRUCTURE, (ORIGINS,))
            spans = [Span(head.tell() + at, size) for at, size in ipc.buffers_of(batch)]
            return Layout(_placed(names, spans, entry.bytes), metadata[PLACES])
    except UnreachableError:
        raise
    except (ValueError, LookupError, TypeError, OSError, RuntimeError, Misfit) as error:
        raise not_as_saved(path, f"is damaged ({error!r})") from error
    raise not_as_saved(path, "is another file than the one that was saved under this name")


def _placed(names: list[Buffer], spans: list[Span], length: int) -> dict[Buffer, Span]:
    if any(min(span) < 0 or span.offset % 8 or sum(span) > length for span in spans):
        raise ValueError("a buffer lies outside the file")
    placed = dict(zip((name for name in names if name[-1] != "none"), spans, strict=True))
    return placed | {(*n[:-1], "valid"): Span(0, ALL_NONE) for n in names if n[-1] == "none"}


def _buffers(structure: Structure, field: Buffer) -> Iterator[Buffer]:
    """In Arrow's order. "none" marks a field that has no buffer."""
    kind = structure["type"]
    if kind == "none":
        yield (*field, "none")
        return
    yield (*field, "valid")
    if "fields" in structure:
        for key, child in children(structure):
            yield from _buffers(child, (*field, key))
    elif kind == "list":
        yield (*field, "offsets")
        yield from _buffers(structure["item"], (*field, None))
    elif kind in ("str", "bytes"):
        yield from ((*field, "offsets"), (*field, "values"))
    elif structure.get("ndim") == 1:
        yield from ((*field, "offsets"), (*field, None, "valid"), (*field, "values"))
    elif "ndim" in structure:
        for part in ("data", "shape"):
            yield from _buffers({"type": "array", "ndim": 1}, (*field, part))
    else:
        if structure.get("dtype", "").startswith("complex"):
            yield (*field, None, "valid")
        yield (*field, "values")
