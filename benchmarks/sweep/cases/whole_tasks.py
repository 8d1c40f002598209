"""Whole tasks that no benchmark has, each as a user would first write it."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.sweep.case import Input, Work, case
from benchmarks.sweep.samples import BATCH_SIZE, batches, lists_of
from feedline import batchify

Sample = dict[str, Any]

_VOLUME_SIDE, _PATCH_SIDE, _PATCHES_A_VOLUME, _PATCHES_A_BATCH = 128, 32, 8, 4
_WINDOW, _ROWS_A_SERIES = 48, 100
_DOCUMENTS_A_QUERY, _NEGATIVES = 50, 3
_EMBEDDING = 384


def _joined_graphs(graphs: list[Sample]) -> Sample:
    sizes = [len(graph["x"]) for graph in graphs]
    starts = np.cumsum([0, *sizes[:-1]])
    edges = [graph["edge_index"] + start for graph, start in zip(graphs, starts, strict=True)]
    return {
        "x": np.concatenate([graph["x"] for graph in graphs]),
        "edge_index": np.concatenate(edges, axis=1),
        "graph": np.repeat(np.arange(len(graphs)), sizes),
    }


@case("task: graphs", molecules=512)
def graphs(given: Input) -> Work:
    rng = np.random.default_rng(0)
    molecules = [
        {"x": rng.random((atoms, 9), np.float32), "edge_index": rng.integers(0, atoms, (2, 40))}
        for atoms in rng.integers(10, 40, given.count)
    ]
    return Work(
        lambda: fl.source(molecules).batch(BATCH_SIZE).collate(_joined_graphs),
        lambda: map(_joined_graphs, lists_of(molecules)),
    )


def _patch(volume: Sample, rng: np.random.Generator) -> Sample:
    corner = rng.integers(0, _VOLUME_SIDE - _PATCH_SIDE, 3)
    box = tuple(slice(start, start + _PATCH_SIDE) for start in corner)
    return {name: array[box] for name, array in volume.items()}


@case("task: patches of volumes", paths=16, memmaps=8)
def patches(given: Input) -> Work:
    """The source has the files' paths, or their open memory maps."""
    rng = np.random.default_rng(0)
    image = rng.random((_VOLUME_SIDE,) * 3, np.float32)
    files = {name: given.folder / f"{name}.npy" for name in ("image", "mask")}
    np.save(files["image"], image)
    np.save(files["mask"], image > 0.5)
    for path in files.values():  # as old as real data: a file that was just written is copied
        os.utime(path, (0, 0))

    def load(paths: Sample) -> Sample:
        return {name: np.load(path, mmap_mode="r") for name, path in paths.items()}

    def several(volume: Sample, rng: np.random.Generator) -> list[Sample]:
        return [_patch(volume, rng) for _ in range(_PATCHES_A_VOLUME)]

    is_open = given.shape == "memmaps"
    volumes = [load(files) if is_open else files for _ in range(given.count // _PATCHES_A_VOLUME)]

    def pipe() -> fl.Pipe:
        opened = fl.source(volumes) if is_open else fl.source(volumes).map(load)
        return opened.random_map(several).unbatch().batch(_PATCHES_A_BATCH).collate()

    def plain() -> Iterator[Any]:
        opened = volumes if is_open else map(load, volumes)
        return batches((each for one in opened for each in several(one, rng)), _PATCHES_A_BATCH)

    return Work(pipe, plain, same_values=False)


@case("task: windows of a series", array=256)
def array_windows(given: Input) -> Work:
    series = np.random.default_rng(0).random((given.count + _WINDOW - 1, 8), np.float32)
    return Work(
        lambda: fl.source(series).window(_WINDOW).batch(BATCH_SIZE).collate(),
        lambda: batches(series[start : start + _WINDOW] for start in range(given.count)),
    )


@case("task: windows by series", parquet=200)
def table_windows(given: Input) -> Work:
    import pyarrow as pa
    import pyarrow.parquet as pq

    path, rows = given.folder / "series.parquet", np.arange(given.count)
    pq.write_table(pa.table({"series": rows // _ROWS_A_SERIES, "value": rows / 2}), path)

    def pipe() -> fl.Pipe:
        windows = fl.datasets.Parquet(path).window(_WINDOW, within=lambda row: row["series"])
        return windows.collate().batch(BATCH_SIZE).collate()

    def plain() -> Iterator[Sample]:
        table = pq.read_table(path)
        columns = {name: table[name].to_numpy() for name in table.column_names}
        starts = np.flatnonzero(
            columns["series"][: 1 - _WINDOW] == columns["series"][_WINDOW - 1 :]
        )
        for some in lists_of(starts):
            members = np.add.outer(some, np.arange(_WINDOW))
            yield {name: column[members] for name, column in columns.items()}

    return Work(pipe, plain)


def _padded(rows: list[list[int]]) -> np.ndarray:
    batch = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for padded, row in zip(batch, rows, strict=True):
        padded[: len(row)] = row
    return batch


@case("task: retrieval pairs", corpus=128)
def retrieval(given: Input) -> Work:
    """A text's bytes stand for its tokens, so that no tokenizer hides the loader's cost."""
    documents = given.count * _DOCUMENTS_A_QUERY
    corpus = {f"doc{n}": "word " * (10 + n % 20) for n in range(documents)}
    chosen = np.random.default_rng(0).integers(0, documents, (given.count, 1 + _NEGATIVES))
    queries = [
        {"query": "why " * (2 + best % 5), "best": f"doc{best}", "hard": [f"doc{n}" for n in hard]}
        for best, *hard in chosen.tolist()
    ]

    def tokens(query: Sample) -> Sample:
        return {
            "query": list(query["query"].encode()),
            "best": list(corpus[query["best"]].encode()),
            "hard": [list(corpus[name].encode()) for name in query["hard"]],
        }

    def plain() -> Iterator[Sample]:
        for batch in lists_of(map(tokens, queries)):
            hard = _padded([row for sample in batch for row in sample["hard"]])
            yield {
                "query": _padded([sample["query"] for sample in batch]),
                "best": _padded([sample["best"] for sample in batch]),
                "hard": hard.reshape(len(batch), _NEGATIVES, -1),
            }

    pad_each = batchify.Group(default=batchify.Pad())
    return Work(lambda: fl.source(queries).map(tokens).batch(BATCH_SIZE).collate(pad_each), plain)


@case("task: inference", texts=256)
def inference(given: Input) -> Work:
    """A model takes whole batches, and its results become rows again, as `save` would keep them."""
    texts = [{"id": f"doc{n}", "text": "word " * (n % 20)} for n in range(given.count)]
    weights = np.random.default_rng(0).random((2, _EMBEDDING, _EMBEDDING), np.float32)

    def embed(batch: list[Sample]) -> list[Sample]:
        vectors = np.tanh(weights[0, [len(sample["text"]) for sample in batch]] @ weights[1] / 100)
        return [{"id": each["id"], "vector": row} for each, row in zip(batch, vectors, strict=True)]

    return Work(
        lambda: fl.source(texts).batch(BATCH_SIZE).map(embed).unbatch().batch(BATCH_SIZE).collate(),
        lambda: batches(itertools.chain.from_iterable(map(embed, lists_of(texts)))),
    )
