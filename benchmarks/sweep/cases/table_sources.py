"""Sources of tables and of lines of text. In `many` shapes, a file has 50 rows."""

import csv
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.sweep.case import Input, Work, case
from benchmarks.sweep.cases.sources import as_arrays, columns, in_order, shuffled
from benchmarks.sweep.samples import BATCH_SIZE, batches, samples, stacked
from feedline import datasets

_ROWS_OF_SMALL_FILE = 50
_FEATURES = 100


def _parts(given: Input) -> Iterator[tuple[Path, slice]]:
    """Each file, and the rows that it is to hold."""
    size = _ROWS_OF_SMALL_FILE if given.shape == "many" else given.count
    for start in range(0, given.count, size):
        yield given.folder / f"{start:08}.data", slice(start, start + size)


def _written(given: Input, lines: list[str], header: str = "") -> str:
    for path, rows in _parts(given):
        path.write_text(header + "".join(f"{line}\n" for line in lines[rows]))
    return f"{given.folder}/*.data"


def _read(given: Input, parse: Callable[[Any], Any]) -> Iterator[Any]:
    for path in sorted(given.folder.glob("*.data")):
        with path.open() as file:
            yield from parse(file)


def _rows(given: Input) -> list[dict[str, Any]]:
    data = {name: column.tolist() for name, column in columns(given).items()}
    return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]


def _sentences(given: Input) -> list[str]:
    words = "lorem ipsum " * (400 if given.shape == "large" else 5)
    return [f"{words}{n}" for n in range(given.count)]


@case("Parquet", small=8000, wide=500, many=500)
def parquet(given: Input) -> Work:
    import pyarrow.parquet

    table = pyarrow.table(columns(given))
    for path, rows in _parts(given):
        pyarrow.parquet.write_table(table[rows], path)

    def plain() -> Iterator[Any]:
        for path in sorted(given.folder.glob("*.data")):
            file = pyarrow.parquet.ParquetFile(path)
            yield from map(as_arrays, file.iter_batches(BATCH_SIZE, use_threads=False))

    return Work(
        lambda: datasets.Parquet(f"{given.folder}/*.data").batch(BATCH_SIZE).collate(),
        plain,
        same_values=given.shape != "many",  # plain batches end with each file
    )


@case("Arrow", small=4000, wide=256, many=1000)
def arrow(given: Input) -> Work:
    import pyarrow

    table, mapped = pyarrow.table(columns(given)), []
    for path, rows in _parts(given):
        with pyarrow.ipc.new_file(path, table.schema) as writer:
            writer.write(table[rows])
        mapped.append(pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all())
    whole, pattern = pyarrow.concat_tables(mapped), f"{given.folder}/*.data"
    return shuffled(
        lambda: datasets.Arrow(pattern), given.count, lambda n: as_arrays(whole.take(n))
    )


@case("a saved folder", small=2000, large=64, wide=128)
def saved(given: Input) -> Work:
    data, folder = samples(given), given.folder / "saved"
    fl.source(data).save(folder, workers=0)
    mapped = {}
    for name, column in stacked(data).items():
        np.save(path := given.folder / f"{name}.npy", column)
        mapped[name] = np.load(path, "r")

    def read(rows: Any) -> Any:
        return {name: column[rows] for name, column in mapped.items()}

    return shuffled(lambda: datasets.Arrow(folder), given.count, read)


@case("TextLines", small=2000, large=500, many=1000)
def text_lines(given: Input) -> Work:
    pattern = _written(given, _sentences(given))
    return in_order(
        lambda: datasets.TextLines(pattern),
        lambda: batches(_read(given, lambda file: (line.rstrip("\n") for line in file))),
    )


@case("TextLines, shuffled", small=500)
def shuffled_lines(given: Input) -> Work:
    pattern = _written(given, lines := _sentences(given))
    offsets = np.cumsum([0, *(len(line) + 1 for line in lines)])

    def read(rows: Any) -> list[str]:
        with open(next(_parts(given))[0], "rb") as file:
            return [file.readline().decode()[:-1] for _ in map(file.seek, offsets[rows])]

    return shuffled(lambda: datasets.TextLines(pattern), given.count, read)


@case("JSONLines", small=1000, wide=128)
def json_lines(given: Input) -> Work:
    pattern = _written(given, list(map(json.dumps, _rows(given))))
    return in_order(
        lambda: datasets.JSONLines(pattern),
        lambda: batches(_read(given, lambda file: map(json.loads, file))),
    )


@case("CSV", small=2000, wide=256, many=500)
def delimited(given: Input) -> Work:
    rows = _rows(given)
    lines = [",".join(map(str, row.values())) for row in rows]
    pattern = _written(given, lines, ",".join(rows[0]) + "\n")

    def parse(file: Any) -> Iterator[Any]:
        return ({name: float(row[name]) for name in row} for row in csv.DictReader(file))

    return in_order(lambda: datasets.CSV(pattern), lambda: batches(_read(given, parse)))


@case("LibSVM", small=256, wide=64)
def libsvm(given: Input) -> Work:
    present = range(1, _FEATURES + 1, 1 if given.shape == "wide" else 10)
    features = " ".join(f"{index}:{index / 7:.4f}" for index in present)
    pattern = _written(given, [f"{n % 2} {features}" for n in range(given.count)])

    def parse(line: str) -> Any:
        label, *pairs = line.split()
        row = np.zeros(_FEATURES, np.float32)
        for pair in pairs:
            index, value = pair.split(":")
            row[int(index) - 1] = float(value)
        return row, float(label)

    return in_order(
        lambda: datasets.LibSVM(pattern, _FEATURES),
        lambda: batches(_read(given, lambda file: map(parse, file))),
    )
