"""`Arrow`, and its reader for files that can't be mapped into memory."""

import glob
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from feedline.columns.kinds import Table
from feedline.datasets.blocks import BlockRows
from feedline.datasets.file_sources import Recent, checked_columns
from feedline.datasets.saved.layout import ORIGINS
from feedline.datasets.saved.manifest import MANIFEST, UNFINISHED, read_manifest, unfinished
from feedline.datasets.saved.source import SavedSource
from feedline.datasets.tables import arrow_ipc as ipc
from feedline.datasets.tables.arrow_index import ArrowIndex
from feedline.datasets.tables.arrow_ipc import Batch, Layout, Part, Span, next_header, survey
from feedline.datasets.tables.arrow_rows import naming_damage, rows_at_once
from feedline.datasets.tables.arrow_schemas import CommonSchema
from feedline.errors import DataError, UnreachableError
from feedline.graph.failure import BadRow
from feedline.ops.sources import Source
from feedline.pipes.pipe import Pipe
from feedline.storage import files

BLOCK_BYTES = 4 << 20
_SPANS_KEPT = 64
_URL_OF_FILES = re.compile(r"[*?{]|\.(arrows?|feather|ipc)$")


class Arrow(BlockRows):
    """A dict for each row of Arrow's IPC files or streams, and so of Feather 2.

    | Files | Reading |
    |---|---|
    | All local and uncompressed | Random access, through memory maps |
    | Compressed (Feather's default), or remote files | Streamed, in blocks of 4 MiB or one batch |
    | Remote streams, as `save_to_disk` writes | Streamed, with each file as one block |

    Args:
        paths: Files, or a folder with one split from Hugging Face's `save_to_disk`. Or a folder
            from `pipe.save`, which gives its elements as they were saved, with random access.
        columns: The columns to read, by default all.

    Examples:
        >>> import pyarrow.feather
        >>> table = pyarrow.table({"label": [0, 1], "ids": [[5, 6], [7]]})
        >>> pyarrow.feather.write_feather(table, "rows.arrow", compression="uncompressed")
        >>> datasets.Arrow("rows.arrow")[0]
        {'label': 0, 'ids': array([5, 6])}

    Notes:
        Hugging Face's features aren't decoded: a `ClassLabel` is an integer, and an `Image` is a
        dict of `bytes` and `path`. Nothing is unpickled. Partition folders are columns, as in
        `Parquet`.

        With random access, numbers, times, booleans, text and lists of numbers are gathered a
        column at a time, from any number of files. For that, a worker notes 8 to 32 bytes for each
        column of each record batch that it has read from. Other types, such as structs,
        dictionaries and nested lists, cost a few microseconds a row.

        A streamed record batch is held whole. It may have 2 GiB, packed or unpacked with its
        dictionaries, and a header or footer 64 MiB. Damage to a value spoils its row with random
        access, and otherwise its record batch. A damaged header spoils its record batch in the file
        format, and the rest of the file in the stream format. Either counts as one bad sample, in
        `len()` too.
    """

    def __init__(
        self,
        paths: files.Paths,
        columns: Sequence[str] | None = None,
        *,
        storage_options: files.StorageOptions = None,
    ) -> None:
        columns = checked_columns("Arrow", columns)
        listed = files.as_listed("Arrow", paths, storage_options)
        if saved := _saved_source(listed, columns):
            Pipe.__init__(self, saved)
            self._column_names = saved.column_names
            return
        matches = _matched(listed)
        layouts = files.each(partial(survey, {}), [path for path, _ in matches])
        schemas = [layout.schema for layout in layouts]
        _refuse_saved_files(layouts)
        damage = [batch.damage for x in layouts for batch in x.batches or () if batch.damage]
        common = CommonSchema("Arrow", matches, schemas, damage, columns)
        self._column_names = common.names
        reader = _Blocks([layout.part for layout in layouts], common)
        if all(layout.is_mappable for layout in layouts):
            super().__init__([], reader, Source(ArrowIndex(layouts, common), "Arrow"))
        else:
            blocks = [block for pair in enumerate(layouts) for block in _blocks(*pair)]
            super().__init__(blocks, reader)


def _may_be_folder(path: str) -> bool:
    return not _URL_OF_FILES.search(path) if files.is_url(path) else os.path.isdir(path)


def _saved_source(listed: list[str], columns: list[str] | None) -> SavedSource | None:
    folder = files.located("Arrow", listed[0]).rstrip("/") if len(listed) == 1 else ""
    if not _may_be_folder(folder):
        return None
    if manifest := read_manifest(folder):
        return SavedSource(folder, manifest, columns)
    if files.exists(f"{folder}/{UNFINISHED}"):
        raise unfinished(folder)
    # A copy that broke off has neither of those.
    if first := min(glob.iglob(f"{glob.escape(folder)}/*.arrow"), default=None):
        _refuse_saved_files([survey({}, first)])
    return None


def _refuse_saved_files(layouts: list[Layout]) -> None:
    """Without their manifest, nothing tells whether they are all of the data."""
    for layout in layouts:
        if layout.schema is not None and ORIGINS in layout.schema.names:
            folder = layout.part.path.rpartition("/")[0]
            if files.exists(f"{folder}/{MANIFEST}"):
                raise DataError(
                    f"{files.shown(folder)} was written by save, and is opened as a whole. Pass "
                    "only that folder, and join several such sources with concat or mix."
                )
            raise unfinished(folder)


def _matched(listed: list[str]) -> list[tuple[str, str]]:
    saved = files.each(_saved_files, [files.located("Arrow", path) for path in listed])
    pairs = zip(saved, listed, strict=True)
    return files.matched("Arrow", [path for names, given in pairs for path in names or [given]])


def _saved_files(path: str) -> list[str]:
    """The files of a folder from Hugging Face's `save_to_disk`, if it is one, in its own order."""
    folder = path.rstrip("/")
    if not _may_be_folder(folder):
        return []
    state, splits = f"{folder}/state.json", f"{folder}/dataset_dict.json"
    try:
        if files.exists(listing := state):
            names = [entry["filename"] for entry in json.loads(files.read(state))["_data_files"]]
            if not names or any("/" in name for name in names):
                raise ValueError("it must name files in its own folder")
            return [f"{folder}/{name}" for name in names]
        if not files.exists(listing := splits):
            return []
        names = json.loads(files.read(splits))["splits"]
        example = f"{files.shown(folder)}/{names[0]}"
    except UnreachableError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DataError(
            f"{files.shown(listing)} is not as save_to_disk writes it ({error!r}). Save the data "
            "set again, or name its files with a pattern such as 'data/*.arrow'."
        ) from error
    raise DataError(f"{files.shown(folder)} holds the splits {names}. Name one, as in {example}.")


class _Block(NamedTuple):
    """Adjacent record batches of a file. Without them, the whole file as a stream."""

    file: int
    batches: tuple[Batch, ...] | None
    # The rows before it. A remote file's footer doesn't count them.
    row: int | None = 0


def _blocks(number: int, layout: Layout) -> Iterator[_Block]:
    if layout.batches is None:
        yield _Block(number, None)
        return
    run: list[Batch] = []
    row: int | None = 0
    for batch in layout.batches:
        start, end = batch.span.offset, sum(batch.span)
        if run and not sum(run[-1].span) <= start <= end <= run[0].span.offset + BLOCK_BYTES:
            yield _Block(number, tuple(run), row)
            is_remote = files.is_url(layout.part.path)
            row = None if row is None or is_remote else row + sum(each.rows for each in run)
            run = []
        run.append(batch)
    if run:
        yield _Block(number, tuple(run), row)


def _read_span(part: Part, span: Span) -> bytes:
    ipc.within("a record batch", span.size, ipc.LARGEST_BATCH)
    if span.offset < 0 or sum(span) > part.length:
        raise ValueError("a record batch lies outside the file")
    return files.read(part.path, *span)


def _row_count(message: ipc.Bytes) -> int:
    """A record batch whose header is damaged counts as one row."""
    try:
        header = ipc.read_header(io.BytesIO(message).read)
    except ValueError:
        return 1
    return header.rows if header else 1


class _Blocks:
    """Reads the rows of a block, and holds one record batch at a time or `BLOCK_BYTES`."""

    def __init__(self, parts: list[Part], common: CommonSchema) -> None:
        self.__name__, self.has_only_numbers = "Arrow", common.has_only_numbers
        self._parts, self._common = parts, common
        # Schemas and dictionaries, which many blocks of a file need.
        self._shared = Recent(_read_span, _SPANS_KEPT)

    def __call__(self, block: _Block) -> Iterator[Table | BadRow]:
        if block.batches is None:
            return self._of_stream(block.file)
        return self._of_batches(block.file, block.batches)

    def start_of(self, block: _Block) -> tuple[str, int | None]:
        return self._parts[block.file].path, block.row

    def rows_in(self, block: _Block) -> int:
        part = self._parts[block.file]
        return sum(_row_count(_read_span(part, batch.span)) for batch in block.batches or ())

    def _of_batches(self, number: int, batches: tuple[Batch, ...]) -> Iterator[Table | BadRow]:
        part, start = self._parts[number], batches[0].span.offset
        with naming_damage(part.place(start), "Arrow"):
            data = memoryview(_read_span(part, Span(start, sum(batches[-1].span) - start)))
            for span, _, dictionaries, damage in batches:
                if damage:
                    yield BadRow(DataError(damage))
                    continue
                schema = part.schema_message(self._shared.get(part, part.schema))
                messages: list[ipc.Bytes] = [self._shared.get(part, at) for at in dictionaries]
                messages.append(data[span.offset - start :][: span.size])
                yield from self._rows(number, span.offset, schema, messages)

    def _of_stream(self, number: int) -> Iterator[Table | BadRow]:
        part, dictionaries = self._parts[number], ipc.Dictionaries[bytes]()
        with files.opened(part.path) as file:
            file.seek(part.schema.offset)
            schema = file.read(part.schema.size)
            while True:
                with naming_damage(part.place(offset := file.tell()), "Arrow"):
                    if not (header := next_header(part, file)):
                        return
                    size = ipc.within("a record batch", header.body_size, ipc.LARGEST_BATCH)
                    message = header.data + ipc.exactly(file.read, size)
                if header.kind == ipc.DICTIONARY:
                    dictionaries.add(header, message)
                else:
                    yield from self._rows(number, offset, schema, [*dictionaries.current, message])

    def _rows(
        self, number: int, offset: int, schema: bytes, messages: list[ipc.Bytes]
    ) -> Iterator[Table | BadRow]:
        place = f"{files.shown(self._parts[number].path)}, record batch at byte {offset:,}"
        try:
            with naming_damage(place, "Arrow"):
                batch = ipc.decode_batch(schema, messages, self._common.places[number])
                batch.validate(full=True)
        except DataError as error:
            yield BadRow(error, _row_count(messages[-1]))
            return
        step = rows_at_once(len(batch), batch.get_total_buffer_size(), batch.num_columns)
        for first in range(0, len(batch), step):
            yield from self._common.rows(number, batch.slice(first, step), place, first)
