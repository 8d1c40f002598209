"""Sources of data in memory, of arrays on disk, and of the user's own chunks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.sweep.case import Input, Work, case
from benchmarks.sweep.samples import BATCH_SIZE, WIDE_FIELDS, batches, lists_of, samples, stacked
from feedline import datasets
from feedline.datasets.arrays.array_files import write_idx

Columns = dict[str, Any]
_WINDOW = 1024


def columns(given: Input) -> Columns:
    """Numbers: four columns, or 100 more if they are `wide`."""
    rng, count = np.random.default_rng(0), 3 + WIDE_FIELDS * (given.shape == "wide")
    numbers = {f"field{n}": rng.random(given.count).round(4) for n in range(count)}
    return {"id": np.arange(given.count), **numbers}


def shuffled_rows(count: int) -> Iterator[Any]:
    """The row numbers of each batch of a shuffled epoch."""
    order = np.random.default_rng(0).permutation(count)
    return (order[start : start + BATCH_SIZE] for start in range(0, count, BATCH_SIZE))


def in_order(source: Callable[[], fl.Pipe], plain: Callable[[], Any]) -> Work:
    return Work(lambda: source().batch(BATCH_SIZE).collate(), plain)


def shuffled(source: Callable[[], fl.Pipe], count: int, read: Callable[[Any], Any]) -> Work:
    """`read` is the plain code that makes a batch of these row numbers."""
    return Work(
        lambda: source().shuffle().batch(BATCH_SIZE).collate(),
        lambda: map(read, shuffled_rows(count)),
        same_values=False,
    )


def as_arrays(batch: Any) -> Columns:
    """The columns of a pyarrow table or record batch."""
    pairs = zip(batch.schema.names, batch.columns, strict=True)
    return {name: column.to_numpy() for name, column in pairs}


@case("source of an array", small=8000, large=128)
def array(given: Input) -> Work:
    data = stacked(samples(given))["x"]
    return shuffled(lambda: fl.source(data), given.count, data.__getitem__)


@case("source of a dict of arrays", small=8000, wide=1000)
def arrays(given: Input) -> Work:
    data = columns(given)
    return shuffled(lambda: fl.source(data), given.count, lambda at: _taken(data, at))


def _taken(data: Columns, rows: Any) -> Columns:
    return {name: column[rows] for name, column in data.items()}


@case("source of a pandas frame with text", small=2000, wide=256)
def frame(given: Input) -> Work:
    import pandas

    data = pandas.DataFrame(columns(given) | {"text": [f"row {n}" for n in range(given.count)]})
    held = {name: data[name].to_numpy() for name in data}

    def read(rows: Any) -> Columns:
        return _taken(held, rows) | {"text": [text.encode() for text in held["text"][rows]]}

    return shuffled(lambda: fl.source(data), given.count, read)


@case("source of a pyarrow table", small=4000, wide=256)
def table(given: Input) -> Work:
    import pyarrow

    data = pyarrow.table(columns(given))
    return shuffled(lambda: fl.source(data), given.count, lambda at: as_arrays(data.take(at)))


@case("source of a Ragged", small=2000)
def ragged(given: Input) -> Work:
    offsets = np.cumsum([0, *np.random.default_rng(0).integers(8, 64, given.count)])
    values = np.arange(offsets[-1], dtype=np.int32)

    def read(rows: Any) -> Any:
        padded = np.zeros((len(rows), (offsets[rows + 1] - offsets[rows]).max()), np.int32)
        for line, row in zip(padded, rows, strict=True):
            line[: offsets[row + 1] - offsets[row]] = values[offsets[row] : offsets[row + 1]]
        return padded

    def pipe() -> fl.Pipe:
        rows = fl.source(fl.Ragged(values, offsets)).shuffle()
        return rows.batch(BATCH_SIZE).collate(fl.batchify.Pad())

    return Work(pipe, lambda: map(read, shuffled_rows(given.count)), same_values=False)


@case("source of HDF5", small=1000)
def hdf5(given: Input) -> Work:
    import h5py

    with h5py.File(given.folder / "data.h5", "w") as file:
        file["x"] = stacked(samples(given))["x"]
    data = h5py.File(given.folder / "data.h5")["x"]
    return shuffled(lambda: fl.source(data), given.count, lambda rows: data[np.sort(rows)])


@case("source of a Hugging Face Dataset", small=500)
def hugging_face(given: Input) -> Work:
    import datasets as library

    data = library.Dataset.from_dict(columns(given))

    def read(rows: Any) -> Columns:
        return {name: np.array(values) for name, values in data[rows].items()}

    return shuffled(lambda: fl.source(data), given.count, read)


@case("HuggingFace", small=500)
def hugging_face_stream(given: Input) -> Work:
    import datasets as library

    data = library.Dataset.from_dict(columns(given)).to_iterable_dataset(num_shards=4)
    return in_order(lambda: datasets.HuggingFace(data), lambda: batches(data))


@case("Npy", small=8000, large=64)
def npy(given: Input) -> Work:
    np.save(path := given.folder / "data.npy", stacked(samples(given))["x"])
    return shuffled(lambda: datasets.Npy(path), given.count, np.load(path, "r").__getitem__)


@case("IDX", small=8000)
def idx(given: Input) -> Work:
    write_idx(path := given.folder / "data.idx", data := stacked(samples(given))["x"])
    return shuffled(lambda: datasets.IDX(path), given.count, data.__getitem__)


@case("MNIST", small=2000)
def mnist(given: Input) -> Work:
    images = np.random.default_rng(0).integers(0, 256, (given.count, 28, 28), np.uint8)
    write_idx(given.folder / "train-images-idx3-ubyte", images)
    write_idx(given.folder / "train-labels-idx1-ubyte", labels := images[:, 0, 0] % 10)

    def read(rows: Any) -> Any:
        return images[rows, None] * np.float32(1 / 255), labels[rows].astype(np.int64)

    return shuffled(lambda: datasets.MNIST(given.folder), given.count, read)


@case("Tokens", small=2000)
def tokens(given: Input) -> Work:
    np.arange(given.count * _WINDOW).astype(np.uint16).tofile(path := given.folder / "train.bin")
    data = np.memmap(path, np.uint16, "r")

    def read(rows: Any) -> Any:
        return np.stack([data[row * _WINDOW : (row + 1) * _WINDOW] for row in rows])

    return shuffled(lambda: datasets.Tokens(path, _WINDOW, dtype="uint16"), given.count, read)


class _Chunks(datasets.ChunkReader):
    def __init__(self, data: list[Any]) -> None:
        self.chunks = list(lists_of(data, 250))

    def read_chunk(self, index: int) -> list[Any]:
        return [dict(sample) for sample in self.chunks[index]]

    def chunk_count(self) -> int:
        return len(self.chunks)


@case("ChunkDataset", small=2000)
def chunks(given: Input) -> Work:
    reader, rng = _Chunks(samples(given)), np.random.default_rng(0)

    def examples() -> Iterator[Any]:
        for index in rng.permutation(reader.chunk_count()):
            rng.shuffle(chunk := reader.read_chunk(index))
            yield from chunk

    return Work(
        lambda: datasets.ChunkDataset(reader, BATCH_SIZE).collate(),
        lambda: batches(examples()),
        same_values=False,
    )
