"""Operations that order, combine, group or pack elements, and sources that are only iterable."""

import heapq
import random
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.sweep.case import Input, Work, case
from benchmarks.sweep.samples import BATCH_SIZE, batches, lists_of, samples, stacked
from feedline.batchify import Pad

_BUFFER, _ROW, _ROWS_A_BATCH, _BUDGET = 1000, 1024, 8, 4096


def _batched(pipe: fl.Pipe) -> fl.Pipe:
    return pipe.batch(BATCH_SIZE).collate()


def _stream(data: list[Any]) -> fl.Pipe:
    return fl.source(lambda: iter(data))


def _source(given: Input, data: list[Any]) -> fl.Pipe:
    return _stream(data) if given.shape.endswith("streams") else fl.source(data)


def _parts(given: Input, data: list[Any]) -> list[list[Any]]:
    count = 50 if given.shape.startswith("many") else 2
    return [data[number::count] for number in range(count)]


def _documents(given: Input) -> list[np.ndarray]:
    lengths = np.random.default_rng(0).integers(10, 250, given.count)
    return [np.arange(length, dtype=np.int32) for length in lengths]


def _in_turn(parts: Iterable[Iterable[Any]]) -> Iterator[Any]:
    return chain.from_iterable(zip(*parts, strict=True))


def _groups(
    elements: Iterable[Any], key: Callable[[Any], Any], size: int, buffer_size: int | None = None
) -> Iterator[list[Any]]:
    groups, held = defaultdict(list), 0
    for element in elements:
        groups[name := key(element)].append(element)
        held += 1
        if len(groups[name]) < size:
            if held != buffer_size:
                continue
            name = max(groups, key=lambda name: len(groups[name]))
        held -= len(groups[name])
        yield groups.pop(name)
    yield from groups.values()


def _padded(documents: list[np.ndarray]) -> np.ndarray:
    batch = np.zeros((len(documents), max(map(len, documents))), np.int32)
    for row, document in zip(batch, documents, strict=True):
        row[: len(document)] = document
    return batch


def _best_fit(documents: list[np.ndarray], length: int) -> Iterator[list[np.ndarray]]:
    for buffer in lists_of(documents, _BUFFER):
        buffer.sort(key=len)
        while buffer:
            row, room = [], length
            while count := bisect(buffer, room, key=len):
                row.append(buffer.pop(count - 1))
                room -= len(row[-1])
            yield row


def _packed(pieces: list[np.ndarray]) -> dict[str, np.ndarray]:
    row = {name: np.zeros(_ROW, np.int32) for name in ("tokens", "segment_ids", "positions")}
    start = 0
    for number, piece in enumerate(pieces, 1):
        span = slice(start, start := start + len(piece))
        row["tokens"][span], row["segment_ids"][span] = piece, number
        row["positions"][span] = np.arange(len(piece))
    return row


@case("generator source", small=1000, large=64, wide=128)
def generator(given: Input) -> Work:
    data = samples(given)

    def generate() -> Iterator[Any]:
        yield from data

    return Work(lambda: _batched(fl.source(generate)), lambda: batches(generate()))


@case("shuffle by index", small=2000)
def shuffle(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: _batched(fl.source(data).shuffle()),
        lambda: batches(data[index] for index in np.random.permutation(len(data))),
        drop_in=lambda: {"dataset": data, "batch_size": BATCH_SIZE, "shuffle": True},
        same_values=False,
    )


@case("shuffle in a buffer", small=2000, large=128, wide=256)
def shuffle_buffer(given: Input) -> Work:
    data, size = samples(given), given.count // 4

    def shuffled() -> Iterator[Any]:
        buffer = data[:size]
        for sample in data[size:]:
            yield buffer[index := random.randrange(size)]
            buffer[index] = sample
        random.shuffle(buffer)
        yield from buffer

    return Work(
        lambda: _batched(_stream(data).shuffle(size)),
        lambda: batches(shuffled()),
        same_values=False,
    )


@case("sample by weight", replacing=2000, distinct=2000)
def sample(given: Input) -> Work:
    data, count, replaces = samples(given), given.count, given.shape == "replacing"
    weights = np.linspace(1, 2, count)

    def drawn() -> Iterator[Any]:
        chosen = np.random.default_rng().choice(count, count, replaces, weights / weights.sum())
        return (data[index] for index in chosen)

    return Work(
        lambda: _batched(fl.source(data).sample(count, weights, replaces)),
        lambda: batches(drawn()),
        same_values=False,
    )


@case("concat", many=2000, streams=1000)
def concat(given: Input) -> Work:
    parts = _parts(given, samples(given))
    return Work(
        lambda: _batched(fl.Pipe.concat(*(_source(given, part) for part in parts))),
        lambda: batches(chain(*parts)),
    )


@case("zip", indexed=1000, streams=1000)
def zip_(given: Input) -> Work:
    data, labels = samples(given), list(range(given.count))
    return Work(
        lambda: _batched(_source(given, data).zip(_source(given, labels))),
        lambda: batches(zip(data, labels, strict=True)),
    )


@case("mux", indexed=2000, streams=1000, many_streams=1000)
def mux(given: Input) -> Work:
    parts = _parts(given, samples(given))
    return Work(
        lambda: _batched(fl.Pipe.mux(*(_source(given, part) for part in parts))),
        lambda: batches(_in_turn(parts)),
    )


@case("zip or mux of columns", zip=20_000, mux=20_000)
def columns(given: Input) -> Work:
    parts = np.random.default_rng(0).random((2, given.count))

    def pipe() -> fl.Pipe:
        first, second = (fl.source(part).filter(np.isfinite, batched=True) for part in parts)
        both = first.zip(second) if given.shape == "zip" else first.mux(second)
        return both.batch(_ROW).collate()

    def plain() -> Iterator[Any]:
        pairs = np.stack([part[np.isfinite(part)] for part in parts], axis=1)
        rows = pairs if given.shape == "zip" else pairs.ravel()
        for start in range(0, len(rows), _ROW):
            batch = rows[start : start + _ROW].T.copy()
            yield tuple(batch) if given.shape == "zip" else batch

    return Work(pipe, plain)


@case("interleave", long=2000, short=400)
def interleave(given: Input) -> Work:
    parts = list(lists_of(samples(given), 500 if given.shape == "long" else 10))
    return Work(
        lambda: _batched(fl.source(range(len(parts))).interleave(parts.__getitem__, 4)),
        lambda: batches(chain.from_iterable(map(_in_turn, lists_of(parts, 4)))),
    )


@case("mix by count", indexed=2000, many=1000, streams=1000, many_streams=1000)
def mix(given: Input) -> Work:
    parts = _parts(given, samples(given))
    weights = [1] * len(parts)

    def mixed() -> Iterator[Any]:
        inputs = list(map(iter, parts))
        try:
            while True:
                yield next(random.choices(inputs, weights)[0])
        except StopIteration:
            # Draws end early where a schedule doesn't, and both must give the same amount.
            yield from chain(*inputs)

    return Work(
        lambda: _batched(fl.mix([_source(given, part) for part in parts], weights)),
        lambda: batches(mixed()),
        same_values=False,
    )


@case("mix by size", few=1000, many=2000)
def mix_by_size(given: Input) -> Work:
    parts = {f"part{n}": part for n, part in enumerate(_parts(given, _documents(given)))}

    def pipe() -> fl.Pipe:
        inputs = {name: fl.source(part) for name, part in parts.items()}
        mixed = fl.mix(inputs, dict.fromkeys(parts, 1), "never", size=len).take(given.count)
        return mixed.batch(BATCH_SIZE).collate(Pad())

    def mixed() -> Iterator[np.ndarray]:
        behind = [(0, name, 0) for name in sorted(parts)]
        for _ in range(given.count):
            total, name, index = behind[0]
            yield (document := parts[name][index % len(parts[name])])
            heapq.heapreplace(behind, (total + len(document), name, index + 1))

    return Work(pipe, lambda: map(_padded, lists_of(mixed())), same_values=False)


@case("groupby", small=1000, large=128, wide=256)
def groupby(given: Input) -> Work:
    data = samples(given)

    def key(sample: dict[str, int]) -> int:
        return sample["id"] % 4

    return Work(
        lambda: fl.source(data).groupby(key, group_size=32).collate(),
        lambda: map(stacked, _groups(data, key, 32)),
    )


@case("groupby with a full buffer", small=1000)
def groupby_many_keys(given: Input) -> Work:
    data, size = samples(given), given.count // 10
    keys = np.random.default_rng(0).integers(size, size=given.count).tolist()

    def key(sample: dict[str, int]) -> int:
        return keys[sample["id"]]

    return Work(
        lambda: fl.source(data).groupby(key, buffer_size=size).collate(),
        lambda: map(stacked, _groups(data, key, given.count, size)),
    )


@case("group_by_window", small=1024)
def group_by_window(given: Input) -> Work:
    data = samples(given)

    def key(sample: dict[str, int]) -> int:
        return sample["id"] % 4

    return Work(
        lambda: _batched(fl.source(data).group_by_window(key, lambda _, window: window, 32)),
        lambda: batches(chain.from_iterable(_groups(data, key, 32))),
    )


@case("group_by_reducer", serial=2000, merging=2000)
def group_by_reducer(given: Input) -> Work:
    data = samples(given)
    merge = np.add if given.shape == "merging" else None
    reducer = fl.Reducer(lambda _: 0, lambda total, sample: total + sample["x"], np.sum, merge)

    def key(sample: dict[str, int]) -> int:
        return sample["id"] % 10

    def totals() -> Iterator[Any]:
        states = Counter[int]()
        for sample in data:
            states[key(sample)] += sample["x"]
        return (np.sum(states[name]) for name in sorted(states))

    return Work(
        lambda: _batched(fl.source(data).group_by_reducer(key, reducer)),
        lambda: batches(totals()),
        tolerance=0.01,
    )


@case("bucket_by_length", documents=2000)
def bucket_by_length(given: Input) -> Work:
    data, bounds = _documents(given), [50, 100, 150, 200]
    return Work(
        lambda: fl.source(data).bucket_by_length(len, bounds, [32] * 5).collate(Pad()),
        lambda: map(_padded, _groups(data, lambda document: bisect(bounds, len(document)), 32)),
        same_values=False,
    )


@case("batch_by_size", documents=2000)
def batch_by_size(given: Input) -> Work:
    data = _documents(given)

    def lists() -> Iterator[list[np.ndarray]]:
        for buffer in lists_of(data, _BUFFER):
            buffer.sort(key=len, reverse=True)
            found, start = [], 0
            while start < len(buffer):
                found.append(buffer[start : (start := start + _BUDGET // len(buffer[start]))])
            random.shuffle(found)
            yield from found

    return Work(
        lambda: fl.source(data).batch_by_size(len, _BUDGET).collate(Pad()),
        lambda: map(_padded, lists()),
        same_values=False,
    )


@case("pack", documents=2000)
def pack(given: Input) -> Work:
    data = _documents(given)

    def rows() -> Iterator[list[np.ndarray]]:
        row, room = [], _ROW
        for document in data:
            while len(document) >= room:
                yield [*row, document[:room]]
                row, room, document = [], _ROW, document[room:]
            if len(document):
                row.append(document)
                room -= len(document)
        yield row

    return Work(
        lambda: fl.source(data).pack(_ROW).batch(_ROWS_A_BATCH).collate(),
        lambda: batches(map(_packed, rows()), _ROWS_A_BATCH),
    )


@case("pack whole documents", documents=2000)
def pack_whole(given: Input) -> Work:
    data = _documents(given)
    return Work(
        lambda: fl.source(data).pack(_ROW, split=False).batch(_ROWS_A_BATCH).collate(),
        lambda: batches(map(_packed, _best_fit(data, _ROW)), _ROWS_A_BATCH),
        same_values=False,
    )


@case("pack_samples", documents=2000)
def pack_samples(given: Input) -> Work:
    data = _documents(given)
    return Work(
        lambda: fl.source(data).pack_samples(len, _BUDGET).collate(np.concatenate),
        lambda: map(np.concatenate, _best_fit(data, _BUDGET)),
        same_values=False,
    )


# The sweep has one rank, so these two show what the operation costs where it has nothing to deal.


@case("batch with balance", indexed=2000)
def balance(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: fl.source(data).batch(BATCH_SIZE, balance=itemgetter("id")).collate(),
        lambda: batches(data),
    )


@case("sharding_filter", streams=1024)
def sharding_filter(given: Input) -> Work:
    data = samples(given)
    return Work(lambda: _batched(_stream(data).sharding_filter()), lambda: batches(data))
