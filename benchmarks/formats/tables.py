"""Wide tables like Criteo's click logs: their files, and Feedline on them.

Feedline's and Ray's workers import this module, so it must not import torch.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.formats.data import files_in
from benchmarks.workload import WORKERS, Batch, OpenLoader, Setup
from feedline import batchify, datasets

BATCH_SIZE, ROW_GROUP = 8192, 131_072
FILES, ROW_GROUPS_A_FILE = 8, 2
# Text is slower to read, so there is less of it.
CSV_FILES, ROWS_A_CSV = 16, ROW_GROUP // 4

FLOATS = [f"dense_{number}" for number in range(13)]
INTEGERS = [f"sparse_{number}" for number in range(26)]
SCALARS = ["label", *FLOATS, *INTEGERS]
LISTS = [f"history_{number}" for number in range(3)]
_LONGEST_LIST = 10


def _generated(seed: int, rows: int, lists: bool = False) -> Any:
    """The ids follow Zipf's law, among 4 to 10 million values, so columns compress unequally."""
    import pyarrow as pa

    rng = np.random.default_rng(seed)

    def ids(count: int, distinct: float) -> Any:
        return np.exp(rng.random(count) * np.log(distinct + 1)).astype(np.int64) - 1

    columns = {"label": (rng.random(rows) < 0.03).astype(np.int64)}
    for name in FLOATS:
        columns[name] = rng.lognormal(1, 1.5, rows).round(2).astype(np.float32)
    for name, distinct in zip(INTEGERS, np.geomspace(4, 1e7, len(INTEGERS)), strict=True):
        columns[name] = ids(rows, distinct)
    for name in LISTS if lists else ():
        offsets = np.append(0, rng.integers(0, _LONGEST_LIST + 1, rows).cumsum())
        columns[name] = pa.ListArray.from_arrays(offsets, ids(offsets[-1], 1e6))
    return pa.table(columns)


def write_parquet(folder: Path, photo_folder: Path, lists: bool = False) -> None:
    import pyarrow.parquet as pq

    for number in range(FILES):
        table = _generated(number, ROW_GROUPS_A_FILE * ROW_GROUP, lists)
        pq.write_table(table, folder / f"{number:02}.parquet", ROW_GROUP, compression="snappy")


def write_arrow(folder: Path, photo_folder: Path) -> None:
    import pyarrow as pa

    for number in range(FILES):
        table = _generated(number, ROW_GROUPS_A_FILE * ROW_GROUP)
        with pa.ipc.new_file(folder / f"{number:02}.arrow", table.schema) as writer:
            writer.write_table(table, ROW_GROUP)


def write_csv(folder: Path, photo_folder: Path) -> None:
    from pyarrow import csv

    for number in range(CSV_FILES):
        csv.write_csv(_generated(number, ROWS_A_CSV), folder / f"{number:02}.csv")


def is_kept(columns: Mapping[str, Any]) -> Any:
    """True for about three rows in four."""
    return np.asarray(columns[FLOATS[0]]) > 1


def logarithms(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.log1p(np.asarray(columns[name])) for name in FLOATS}


def _scaled(columns: dict[str, Any]) -> dict[str, Any]:
    return columns | logarithms(columns)


def scaled_table(table: Any) -> Any:
    """The map, for peers that hold Arrow tables."""
    import pyarrow as pa

    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | logarithms(table))


def prepared_table(table: Any, lists: bool, shuffle: bool) -> Any:
    """Filters and shuffles in one `take`, which copies the rows only once."""
    if not (lists or shuffle):
        return table
    rows = np.flatnonzero(is_kept(table)) if lists else np.arange(len(table))
    table = table.take(np.random.default_rng().permutation(rows) if shuffle else rows)
    return scaled_table(table) if lists else table


@dataclass
class Converted:
    """A loader whose batches go through `convert`."""

    loader: Iterable[Any]
    convert: Callable[[Any], Batch]

    def __iter__(self) -> Iterator[Batch]:
        return map(self.convert, self.loader)


def _fields(batch: dict[str, Any]) -> Batch:
    """What every loader hands over: the scalar columns, then each list's values and offsets."""
    lists = [batch[name] for name in LISTS if name in batch]
    parts = [part for each in lists for part in (each.values, each.offsets)]
    return [batch[name] for name in SCALARS] + parts


def as_matrices(batch: Batch) -> Batch:
    """For the check of the data, which needs a row for each sample, and is slow for each field."""
    floats_end, lists = 1 + len(FLOATS), batch[len(SCALARS) :]
    fields = [batch[0], np.array(batch[1:floats_end]).T]
    fields.append(np.array(batch[floats_end : len(SCALARS)]).T)
    for values, offsets in zip(lists[::2], lists[1::2], strict=True):
        lengths = np.diff(offsets).astype(np.int64)
        padded = np.zeros((len(lengths), _LONGEST_LIST), values.dtype)
        padded[np.arange(_LONGEST_LIST) < lengths[:, None]] = values
        fields += padded, lengths
    return fields


@contextmanager
def _opened(batches: fl.Pipe) -> Iterator[Converted]:
    with fl.Loader(batches, workers=WORKERS) as loader:
        yield Converted(loader, _fields)


def _rows(source: Callable[[list[str]], fl.Pipe], suffix: str, setup: Setup) -> fl.Pipe:
    rows = source(files_in(setup.format_folder, suffix))
    return rows.shuffle() if setup.shuffle else rows


def open_parquet(setup: Setup) -> OpenLoader:
    return _opened(_rows(datasets.Parquet, ".parquet", setup).batch(BATCH_SIZE).collate())


def open_lists(setup: Setup) -> OpenLoader:
    rows = _rows(datasets.Parquet, ".parquet", setup)
    rows = rows.filter(is_kept, batched=True).map(_scaled, batched=True)
    collate = batchify.Group(dict.fromkeys(LISTS, batchify.Jagged()), default=batchify.Stack())
    return _opened(rows.batch(BATCH_SIZE).collate(collate))


def open_arrow(setup: Setup) -> OpenLoader:
    return _opened(_rows(datasets.Arrow, ".arrow", setup).batch(BATCH_SIZE).collate())


def open_csv(setup: Setup) -> OpenLoader:
    return _opened(_rows(datasets.CSV, ".csv", setup).batch(BATCH_SIZE).collate())
