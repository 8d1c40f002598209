"""Where each field's buffers lie in a saved file, which holds one record batch."""

import json
import math
from collections.abc import Iterator
from operator import add
from typing import Any, NamedTuple

from feedline.datasets.saved.manifest import SAVE_AGAIN, Entry
from feedline.datasets.saved.structure import Misfit, Structure, check, children, merged
from feedline.datasets.tables import arrow_ipc as ipc
from feedline.errors import AmbiguityError, UnreachableError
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


class Form(NamedTuple):
    """A file's buffers in Arrow's order, and the bitmaps of its fields that have only None."""

    stored: tuple[Buffer, ...]
    all_none: tuple[Buffer, ...]


class Layout(NamedTuple):
    form: Form
    # The stored buffers' offsets count from here.
    body: int
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    # JSON, which may be long.
    places: bytes


class NotAsSaved(UnreachableError, AmbiguityError):
    """The folder is at fault and no sample, so `on_error` leaves nothing out."""


def not_as_saved(path: str, problem: str) -> NotAsSaved:
    return NotAsSaved(f"{files.shown(path)} {problem}. {SAVE_AGAIN}")


def check_size(path: str, entry: Entry, size: int | None) -> None:
    if size is None:
        raise not_as_saved(path, "is missing from its saved folder")
    if size != entry.bytes:
        raise not_as_saved(path, f"has {size:,} bytes, and was saved with {entry.bytes:,}")


class Layouts:
    """Reads the layouts of a folder's files. A shuffled read opens a file for nearly each row."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self._forms: dict[str, Form] = {}

    def read(self, path: str, entry: Entry) -> Layout:
        """It checks that the file is the manifest's, and that each buffer lies within it."""
        head, body = files.read(path, 0, min(entry.bytes, _USUAL_HEAD_BYTES)), 0

        def read(size: int) -> bytes:
            nonlocal head, body
            if (missing := body + size - len(head)) > 0:
                head += files.read(path, len(head), missing + _USUAL_HEAD_BYTES)
            start, body = body, body + size
            return head[start:body]

        try:
            is_arrow = read(ipc.STREAM_START).startswith(ipc.MAGIC)
            if not (
                is_arrow and (schema := ipc.read_header(read)) and (batch := ipc.read_header(read))
            ):
                raise ValueError("it is no Arrow file with a record batch")
            metadata = ipc.decode_schema(schema.data).metadata
            description = json.loads(metadata[DESCRIPTION].decode())
            if int(description["checksum"], 16) == entry.checksum and batch.rows == entry.rows:
                form = self._form(description["structure"], description["flat"])
                offsets, sizes = ipc.buffers_of(batch)
                if len(offsets) != len(form.stored):
                    raise ValueError("its buffers are not those of its structure")
                is_within = body + max(map(add, offsets, sizes)) <= entry.bytes
                if not is_within or min(offsets + sizes) < 0 or math.gcd(body, *offsets) % 8:
                    raise ValueError("a buffer lies outside the file")
                return Layout(form, body, offsets, sizes, metadata[PLACES])
        except UnreachableError:
            raise
        except (ValueError, LookupError, TypeError, OSError, RuntimeError, Misfit) as error:
            raise not_as_saved(path, f"is damaged ({error!r})") from error
        raise not_as_saved(path, "is another file than the one that was saved under this name")

    def _form(self, own: Structure, is_flat: bool) -> Form:
        # As text, since the order of the fields counts.
        if (key := repr((own, is_flat))) not in self._forms:
            check(own)
            merged(self._structure, own)
            names = list(_buffers(own, (VALUE,)))[is_flat:]
            names += _buffers(ORIGIN_STRUCTURE, (ORIGINS,))
            self._forms[key] = Form(
                tuple(name for name in names if name[-1] != "none"),
                tuple((*name[:-1], "valid") for name in names if name[-1] == "none"),
            )
        return self._forms[key]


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
