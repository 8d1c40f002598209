"""`Parquet`."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

from feedline.columns.kinds import Table
from feedline.datasets.blocks import BlockRows
from feedline.datasets.file_sources import Recent, checked_columns, varint
from feedline.datasets.tables import arrow_rows
from feedline.datasets.tables.arrow_schemas import CommonSchema, interned
from feedline.errors import DataError, UnreachableError
from feedline.graph.failure import BadRow
from feedline.storage import files
from feedline.storage.remote import Pieces, RangesFile, all_fit

LONGEST_FOOTER = 1 << 30
# A file ends with the footer's length and four letters.
_END_BYTES = 8
_USUAL_FOOTER_BYTES = 64 << 10
_FOOTER_BYTES_KEPT = 8 << 20
# With a buffer, pyarrow reads a column page by page instead of whole.
_COLUMN_BUFFER_BYTES = 64 << 10
# A page is unpacked whole, and one of each column is held at a time.
LARGEST_PAGES = 2 << 30


class Parquet(BlockRows):
    """A dict for each row of Parquet files. It is streamed, with row groups as blocks.

    Args:
        paths: A folder stands for all files below it, except names that begin with `_` or `.`. End
            a remote folder's URL with `/`.
        columns: The columns to read, by default all.

    Examples:
        >>> import pyarrow.parquet
        >>> table = pyarrow.table({"label": [0, 1], "text": ["a", "b"]})
        >>> pyarrow.parquet.write_table(table, "rows.parquet")
        >>> list(datasets.Parquet("*.parquet").batch(2).collate())
        [{'label': array([0, 1]), 'text': ['a', 'b']}]

    Notes:
        **Length.** `len()` comes from the footers, also after maps, `shuffle` and `batch`. A loader
        has it with `on_error="raise"`, where no row is left out. There is none with
        `sharding_filter(shards=n)`.

        **Partitions.** Folders such as `kind=a/` are columns, if they lie below the fixed part that
        all patterns share. So `data/**/*.parquet` gives `kind`, and `data/kind=a/*.parquet`
        doesn't. As in pyarrow, they are integers if every value is one, and text otherwise. A
        file's own column comes before its folder's.

        **Memory.** A row group is decoded about 1 MiB of rows at a time, so a worker holds a page
        and the dictionary of each column, not the group. For large values such as images, write
        small pages (`write_batch_size=32` in pyarrow). A footer may have 1 GiB, and the columns'
        first pages 2 GiB together, unpacked. A row group whose footer shows an average row of over
        1 GiB is refused; one such row among many is unpacked first.

        **Requests.** Only the chosen columns of a remote file are fetched, adjacent ones together,
        about 16 MiB at a time. Small row groups share requests of 1 MiB when they are read in
        order, or when all the files fit in 32 such requests. Only the disk cache reads ahead.
        Without it, a worker waits for each request.
    """

    def __init__(
        self,
        paths: files.Paths,
        columns: Sequence[str] | None = None,
        *,
        storage_options: files.StorageOptions = None,
    ) -> None:
        columns = checked_columns("Parquet", columns)
        matches = _matched(files.as_listed("Parquet", paths, storage_options))
        surveys = files.each(partial(_survey, {}), [path for path, _ in matches])
        parts, sizes, schemas = zip(*surveys, strict=True)
        damage = [part.damage for part in parts if part.damage]
        common = CommonSchema("Parquet", matches, schemas, damage, columns)
        groups = [(n, group) for n, rows in enumerate(sizes) for group in range(len(rows))]
        super().__init__(groups, _RowGroups(parts, sizes, common))
        self._column_names = common.names


def _matched(listed: list[str]) -> list[tuple[str, str]]:
    """As in pyarrow, a folder stands for the files below it, but for such as Spark's `_SUCCESS`."""
    texts = [files.located("Parquet", path) for path in listed]
    folders = {text.rstrip("/") for text in texts if text.endswith("/") or os.path.isdir(text)}
    if not folders:
        return files.matched("Parquet", listed)
    patterns = [f"{x.rstrip('/')}/**/[!_]*" if x.rstrip("/") in folders else x for x in texts]
    matches = files.matched("Parquet", patterns)
    visible = [(p, at) for p, at in matches if at not in folders or "/_" not in p[len(at) :]]
    # Where every file is in a folder such as `_year=2024`, those are the data.
    return visible or matches


class _Part(NamedTuple):
    """A file, and what it takes to find its footer again and to know it for the same."""

    path: str
    length: int
    footer_length: int = 0
    checksum: int = 0
    damage: str = ""


def _survey(schemas: dict[bytes, Any], path: str) -> tuple[_Part, list[int], Any]:
    """The file, the rows of each block, and its schema. Without a footer it is one bad sample."""
    length = files.size_of(path := files.pinned(path))
    start = max(length - _USUAL_FOOTER_BYTES, 0)
    tail = files.read(path, start, length - start)
    try:
        with arrow_rows.naming_damage(files.shown(path), "Parquet"):
            file = _parsed(footer := _footer(path, length, tail))
            part = _Part(path, length, len(footer), zlib.crc32(footer))
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            return part, [group.num_rows for group in groups], interned(schemas, file.schema_arrow)
    except UnreachableError:
        raise
    except DataError as error:
        return _Part(path, length, damage=str(error)), [1], None


def _footer(path: str, length: int, tail: bytes) -> bytes:
    size = int.from_bytes(tail[-_END_BYTES:-4], "little") + _END_BYTES
    if not tail.endswith((b"PAR1", b"PARE")) or size > length:
        raise ValueError("it doesn't end with a footer, so it is cut short or no Parquet file")
    if size > LONGEST_FOOTER:
        raise ValueError(f"its footer has {size:,} bytes, and the limit is {LONGEST_FOOTER:,}")
    if size > len(tail):
        return files.read(path, length - size, size - len(tail)) + tail
    return tail[-size:]


def _parsed(footer: bytes) -> Any:
    file = arrow_rows.arrow().BufferReader(b"PAR1" + footer)
    return arrow_rows.arrow("parquet").ParquetFile(file)


def _metadata(pieces: Pieces, part: _Part) -> Any:
    start = part.length - part.footer_length
    if files.is_url(part.path):
        footer = pieces.read(part.path, part.length, start, part.length)
    else:
        footer = files.read(part.path, start, part.footer_length)
    if zlib.crc32(footer) != part.checksum:
        raise arrow_rows.changed(part.path)
    return _parsed(footer).metadata


def _column_chunks(footer: Any, group: int, columns: list[str]) -> list[Any]:
    """Call it only once a reader has opened them. It raises if one is damaged, and this aborts."""
    names, prefixes = set(columns), tuple(f"{name}." for name in columns)
    paths = [footer.schema.column(n).path for n in range(footer.num_columns)]
    wanted = [n for n, path in enumerate(paths) if path in names or path.startswith(prefixes)]
    return list(map(footer.row_group(group).column, wanted))


def _extents(chunks: list[Any]) -> list[tuple[int, int]]:
    starts = (min(x.data_page_offset, x.dictionary_page_offset or 1 << 62) for x in chunks)
    return [(at, at + x.total_compressed_size) for at, x in zip(starts, chunks, strict=True)]


def _decoded_size(chunks: list[Any], value_bytes: int) -> int:
    # Repeated values take next to no room in the file.
    return sum(max(x.total_uncompressed_size, value_bytes * x.num_values) for x in chunks)


def _check_sizes(path: str, chunks: list[Any], rows: int) -> None:
    # pyarrow holds two levels of two bytes beside each value of four or more.
    arrow_rows.check_row_size(_decoded_size(chunks, 8) // max(rows, 1))
    if sum(chunk.total_uncompressed_size for chunk in chunks) > LARGEST_PAGES:
        starts = {at for x in chunks for at in (x.dictionary_page_offset, x.data_page_offset) if at}
        if (size := sum(_page_size(path, start) for start in starts)) > LARGEST_PAGES:
            raise ValueError(
                f"its columns' first pages unpack to {size:,} bytes, and the limit is "
                f"{LARGEST_PAGES:,}. Choose fewer with columns=, or write smaller pages"
            )


def _page_size(path: str, start: int) -> int:
    """Thrift writes a tag, the page's kind, a tag, and twice the size in groups of seven bits."""
    return varint(files.read(path, start + 3, 5), 0, 5)[0] // 2


class _CheckedFirst:
    """A file that calls `check` when pyarrow has opened the columns but has unpacked nothing."""

    def __init__(self, file: Any, check: Callable[[], None]) -> None:
        self._file, self._check = file, cache(check)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int = -1) -> Any:
        self._check()
        return self._file.read(size)


class _RowGroups:
    """Workers read the footers for themselves, since those of all files may take gigabytes."""

    def __init__(
        self, parts: Sequence[_Part], sizes: Sequence[list[int]], common: CommonSchema
    ) -> None:
        self.__name__, self.has_only_numbers = "Parquet", common.has_only_numbers
        self._parts, self._common = parts, common
        self._firsts = [list(accumulate(rows, initial=0)) for rows in sizes]
        self.rows = sum(map(sum, sizes))
        self._pieces = Pieces(all_fit(part.length for part in parts))
        kept = _FOOTER_BYTES_KEPT * len(parts) // sum(part.footer_length for part in parts)
        self._footers = Recent(partial(_metadata, self._pieces), min(max(kept, 4), 1024))

    def start_of(self, block: tuple[int, int]) -> tuple[str, int]:
        number, group = block
        return self._parts[number].path, self._firsts[number][group]

    def __call__(self, block: tuple[int, int]) -> Iterator[Table | BadRow]:
        number, group = block
        part, first = self._parts[number], 0
        place = f"{files.shown(part.path)}, row group {group}"
        if part.damage:
            yield BadRow(DataError(part.damage))
            return
        for batch in self._batches(part, group, place):
            yield from self._common.rows(number, batch, place, first)
            first += len(batch)

    def _batches(self, part: _Part, number: int, place: str) -> Iterator[Any]:
        with arrow_rows.naming_damage(place, "Parquet"):
            footer, names = self._footers.get(part), self._common.names
            chunks = cache(partial(_column_chunks, footer, number, names))
            rows, count = footer.row_group(number).num_rows, 0
            with (
                RangesFile(self._pieces, part.path, part.length, lambda: _extents(chunks()))
                if files.is_url(part.path)
                else files.opened(part.path)
            ) as file:
                reader = arrow_rows.arrow("parquet").ParquetFile(
                    _CheckedFirst(file, lambda: _check_sizes(part.path, chunks(), rows)),
                    metadata=footer,
                    pre_buffer=False,
                    buffer_size=_COLUMN_BUFFER_BYTES,
                    page_checksum_verification=True,
                )
                for batch in reader.iter_batches(1, [number], names, use_threads=False):
                    if not count:
                        # The footer counts a repeated value once, so the first row has a say too.
                        alike = rows * sum(map(arrow_rows.size_of, batch.columns)) // 16
                        size = max(_decoded_size(chunks(), 4), alike)
                        step = arrow_rows.rows_at_once(rows, size, len(names))
                        reader.reader.set_batch_size(step)
                    count += len(batch)
                    yield batch
            if count != rows:
                raise ValueError(f"it has {count:,} rows where the footer says {rows:,}")
