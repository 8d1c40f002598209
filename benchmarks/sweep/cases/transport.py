"""How samples and batches travel between processes, and through the drop-in and the iterators."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import feedline as fl
from benchmarks.sweep.case import Input, Work, case
from benchmarks.sweep.samples import BATCH_SIZE, batches, lists_of, samples, stacked


class Pair(NamedTuple):
    x: np.ndarray
    label: int


@dataclass
class Record:
    x: np.ndarray
    label: int
    name: str


def _collated(data: list[Any], collate: Callable[[list[Any]], Any] = stacked) -> Work:
    return Work(
        lambda: fl.source(data).batch(BATCH_SIZE).collate(),
        lambda: map(collate, lists_of(data)),
        drop_in=lambda: {"dataset": data, "batch_size": BATCH_SIZE},
    )


def _uncollated(count: int, make: Callable[[int], Any]) -> Work:
    """Lists of objects that a data set makes, since objects at hand cost nothing to list."""

    class Made:
        def __len__(self) -> int:
            return count

        def __getitem__(self, index: int) -> Any:
            return make(index)

    return Work(
        lambda: fl.source(Made()).batch(BATCH_SIZE),
        lambda: lists_of(map(make, range(count))),
        drop_in=lambda: {"dataset": Made(), "batch_size": BATCH_SIZE, "collate_fn": list},
    )


@case("send strings", small=4000, large=512)
def strings(given: Input) -> Work:
    words = 2000 if given.shape == "large" else 8
    return _uncollated(given.count, lambda n: f"wörd{n} " * words)


@case("send bytes", large=256)
def bytes_(given: Input) -> Work:
    return _uncollated(given.count, lambda n: n.to_bytes(4) * 25_000)


@case("send nested dicts and lists", small=1000)
def nested(given: Input) -> Work:
    def make(n: int) -> dict[str, Any]:
        turns = [{"role": "user", "text": f"turn {turn}"} for turn in range(1 + n % 3)]
        return {"id": n, "turns": turns, "about": {"tags": ["a", "b"], "score": n / 2}}

    return _uncollated(given.count, make)


@case("send dataclasses", small=1000)
def dataclasses_(given: Input) -> Work:
    return _uncollated(given.count, lambda n: Record(np.full(16, n, np.float32), n, f"name {n}"))


@case("send named tuples", small=2000)
def named_tuples(given: Input) -> Work:
    return _collated([Pair(sample["x"], sample["id"]) for sample in samples(given)])


@case("send stacked tensors", small=1000, large=128)
def stacked_tensors(given: Input) -> Work:
    import torch

    data = [(torch.from_numpy(sample["x"]), sample["id"]) for sample in samples(given)]
    return _collated(data, torch.utils.data.default_collate)


@case("send lists of tensors", small=512)
def listed_tensors(given: Input) -> Work:
    import torch

    def make(n: int) -> dict[str, Any]:
        return {"boxes": torch.ones(1 + n % 5, 4), "labels": torch.arange(1 + n % 5)}

    return _uncollated(given.count, make)


@case("send PIL images", large=128)
def images(given: Input) -> Work:
    from PIL import Image

    pixels = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    return _uncollated(given.count, lambda _: Image.fromarray(pixels))


@case("send tiny arrays", wide=128)
def tiny_arrays(given: Input) -> Work:
    return _uncollated(given.count, lambda n: [np.full(1 + k % 4, n) for k in range(30)])


@case("send sparse matrices", small=128)
def sparse(given: Input) -> Work:
    from scipy.sparse import csr_array

    matrix = csr_array(np.eye(100, dtype=np.float32))
    return _uncollated(given.count, lambda n: matrix * n)


@case("send batches of one", small=200)
def batches_of_one(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: fl.source(data).batch(1).collate(),
        lambda: batches(data, 1),
        drop_in=lambda: {"dataset": data},
    )


@case("send single samples", small=500)
def single_samples(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: fl.source(data),
        lambda: data,
        drop_in=lambda: {"dataset": data, "batch_size": None},
    )


@case("collate_fn and a sampler", small=2000)
def own_collate(given: Input) -> Work:
    data, rng = samples(given), np.random.default_rng(0)
    order = rng.permutation(given.count).tolist()
    return Work(
        lambda: fl.source(data).select(order).batch(BATCH_SIZE).collate(stacked),
        lambda: batches(data[index] for index in order),
        drop_in=lambda: {
            "dataset": data,
            "batch_size": BATCH_SIZE,
            "sampler": order,
            "collate_fn": stacked,
        },
    )


@case("IterableDataset", small=2048)
def iterable(given: Input) -> Work:
    from torch.utils.data import IterableDataset, get_worker_info

    data = samples(given)

    class Stream(IterableDataset):
        def __iter__(self) -> Iterator[dict[str, Any]]:
            worker = get_worker_info()
            return iter(data[worker.id :: worker.num_workers] if worker else data)

    return Work(
        lambda: fl.source(Stream()).batch(BATCH_SIZE).collate(),
        lambda: batches(Stream()),
        drop_in=lambda: {"dataset": Stream(), "batch_size": BATCH_SIZE},
    )


def _pipe_of(iterator: Any) -> fl.Pipe:
    """An iterator hides its pipe, which the sweep needs to run in its own loaders."""
    return fl.Pipe(iterator._loader._node)


@case("NDArrayIter", small=12800)
def array_iterator(given: Input) -> Work:
    from feedline.iterators import NDArrayIter

    x, y = np.ones((given.count, 16), np.float32), np.arange(given.count)

    def plain() -> Iterator[Any]:
        for rows in np.random.default_rng(0).permutation(given.count).reshape(-1, BATCH_SIZE):
            yield x[rows], y[rows]

    return Work(
        lambda: _pipe_of(NDArrayIter(x, y, BATCH_SIZE, shuffle=True)), plain, same_values=False
    )


@case("CSVIter", small=640)
def csv_iterator(given: Input) -> Work:
    from feedline.iterators import CSVIter

    path = given.folder / "data.csv"
    np.savetxt(path, np.random.default_rng(0).random((given.count, 16)), "%.4f", ",")

    def plain() -> Iterator[Any]:
        for rows in np.loadtxt(path, np.float32, delimiter=",").reshape(-1, BATCH_SIZE, 16):
            yield rows, np.zeros((BATCH_SIZE, 1), np.float32)

    return Work(lambda: _pipe_of(CSVIter(path, (16,), BATCH_SIZE)), plain)
