"""`Parquet`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from feedline.datasets import files
from feedline.datasets.arrow_rows import arrow, chosen, rows_of
from feedline.datasets.blocks import BlockRows
from feedline.errors import DataError


class Parquet(BlockRows):
    """A dict for each row, read a row group at a time."""

    def __init__(self, paths: files.Paths, columns: Sequence[str] | None = None) -> None:
        found = files.expand("Parquet", paths)
        footers, types = [], None
        for path in found:
            with _opened(path) as file:
                schema = file.schema_arrow
                footers.append(file.metadata)
            own = {name: schema.field(name).type for name in chosen(path, schema.names, columns)}
            types = types or own
            if differing := [name for name in types | own if types.get(name) != own.get(name)]:
                raise DataError(
                    f"{files.shown(path)} and {files.shown(found[0])} differ in the columns "
                    f"{differing}. Leave those out with columns=, or write them with one type."
                )
        groups = [(n, g) for n, footer in enumerate(footers) for g in range(footer.num_row_groups)]
        super().__init__(groups, _RowGroups(found, footers, list(types or ())))


class _RowGroups:
    def __init__(self, paths: list[str], footers: list[Any], columns: list[str]) -> None:
        self.__name__ = "Parquet"
        self._paths, self._footers, self._columns = paths, footers, columns

    def __call__(self, block: tuple[int, int]) -> Iterator[dict[str, Any]]:
        number, group = block
        with _opened(self._paths[number], self._footers[number]) as file:
            table = file.read_row_group(group, self._columns, use_threads=False)
        return rows_of(table.select(self._columns))


@contextmanager
def _opened(path: str, footer: Any = None) -> Iterator[Any]:
    parquet = arrow("parquet")
    with files.opened(path) as file:
        try:
            # Unbuffered, since reading ahead would fetch other row groups.
            raw = file.raw  # type: ignore[attr-defined]
            yield parquet.ParquetFile(raw, metadata=footer, pre_buffer=False)
        except (arrow().ArrowException, OSError) as error:
            raise DataError(f"{files.shown(path)} can't be read as Parquet: {error}") from error
