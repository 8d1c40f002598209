"""Operations that keep nothing between elements."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.sweep.case import Input, Work, case
from benchmarks.sweep.samples import BATCH_SIZE, batches, lists_of, samples, stacked

Sample = dict[str, Any]
_CONCURRENCY = 8


def _doubled(sample: Sample) -> Sample:
    return {**sample, "x": sample["x"] * 2}


def _keeps(sample: Sample) -> Any:
    return sample["id"] % 4 > 0


def _batched(pipe: fl.Pipe) -> fl.Pipe:
    return pipe.batch(BATCH_SIZE).collate()


@case("batch and collate", small=2000, large=128, wide=256)
def batch(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: _batched(fl.source(data)),
        lambda: batches(data),
        drop_in=lambda: {"dataset": data, "batch_size": BATCH_SIZE},
    )


@case("collate with a function", small=2000)
def collate_function(given: Input) -> Work:
    data = samples(given)
    return Work(lambda: fl.source(data).batch(BATCH_SIZE).collate(stacked), lambda: batches(data))


@case("map", small=1000, large=128, wide=256)
def map_(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: _batched(fl.source(data).map(_doubled)), lambda: batches(map(_doubled, data))
    )


@case("map without batch", small=500)
def map_alone(given: Input) -> Work:
    data = samples(given)
    return Work(lambda: fl.source(data).map(_doubled), lambda: map(_doubled, data))


@case("map of one field", small=1000, wide=256)
def map_field(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: _batched(fl.source(data).map(lambda x: x * 2, "x")),
        lambda: batches(map(_doubled, data)),
    )


@case("map with batched=True", small=1000, wide=256)
def map_batched(given: Input) -> Work:
    data = samples(given)

    def numbered(columns: Sample) -> Sample:
        return {**columns, "id": columns["id"] + 1}

    return Work(
        lambda: _batched(fl.source(data).map(numbered, batched=True)),
        lambda: map(numbered, batches(data)),
    )


@case("map with concurrency", small=256)
def map_concurrent(given: Input) -> Work:
    data = samples(given)

    def plain() -> Iterator[Any]:
        with ThreadPoolExecutor(_CONCURRENCY) as threads:
            yield from batches(threads.map(_doubled, data))

    return Work(lambda: _batched(fl.source(data).map(_doubled, concurrency=_CONCURRENCY)), plain)


@case("map with async def", small=256)
def map_async(given: Input) -> Work:
    data = samples(given)

    async def doubled(sample: Sample) -> Sample:
        return _doubled(sample)

    async def gathered(some: list[Sample]) -> Any:
        return stacked(await asyncio.gather(*map(doubled, some)))

    def plain() -> Iterator[Any]:
        with asyncio.Runner() as runner:
            yield from (runner.run(gathered(some)) for some in lists_of(data))

    return Work(lambda: _batched(fl.source(data).map(doubled, concurrency=BATCH_SIZE)), plain)


@case("map_each", small=1000)
def map_each(given: Input) -> Work:
    data = samples(given)
    # Directly after `batch`, it would become a `map` before it.
    return Work(
        lambda: fl.source(data).batch(BATCH_SIZE).map(list).map_each(_doubled).collate(),
        lambda: batches(map(_doubled, data)),
    )


@case("random_map", small=1000)
def random_map(given: Input) -> Work:
    data, shared = samples(given), np.random.default_rng(0)

    def scaled(sample: Sample, rng: np.random.Generator) -> Sample:
        return {**sample, "x": sample["x"] * rng.random()}

    return Work(
        lambda: _batched(fl.source(data).random_map(scaled)),
        lambda: batches(scaled(sample, shared) for sample in data),
        same_values=False,
    )


@case("cache", small=500, large=128, wide=128)
def cache(given: Input) -> Work:
    data = samples(given)
    kept = list(map(_doubled, data))
    return Work(lambda: _batched(fl.source(data).map(_doubled).cache()), lambda: batches(kept))


@case("filter", small=2000, large=128, wide=256)
def filter_(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: _batched(fl.source(data).filter(_keeps)), lambda: batches(filter(_keeps, data))
    )


@case("filter and then map", small=1000, large=128)
def filter_and_map(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: _batched(fl.source(data).filter(_keeps).map(_doubled)),
        lambda: batches(map(_doubled, filter(_keeps, data))),
    )


@case("filter with batched=True", small=1000)
def filter_batched(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: _batched(fl.source(data).filter(_keeps, batched=True)),
        lambda: batches(filter(_keeps, data)),
    )


@case("flat_map", small=500, large=128)
def flat_map(given: Input) -> Work:
    data = samples(given)

    def both(sample: Sample) -> list[Sample]:
        return [sample, _doubled(sample)]

    return Work(
        lambda: _batched(fl.source(data).flat_map(both)),
        lambda: batches(chain.from_iterable(map(both, data))),
    )


@case("unbatch", small=1000)
def unbatch(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: _batched(fl.source(data).batch(10).unbatch()),
        lambda: batches(chain.from_iterable(lists_of(data, 10))),
    )


@case("fork", small=1000)
def fork(given: Input) -> Work:
    data = samples(given)

    def pipe() -> fl.Pipe:
        first, second = fl.source(data).fork(2)
        return _batched(first.zip(second.map(_doubled)))

    return Work(pipe, lambda: batches((sample, _doubled(sample)) for sample in data))


@case("demux", small=1000)
def demux(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: _batched(fl.source(data).demux(2, _keeps)[1]), lambda: batches(filter(_keeps, data))
    )


@case("window", small=256)
def window(given: Input) -> Work:
    data, size = samples(given), 8
    starts = range(given.count - size + 1)
    return Work(
        lambda: _batched(fl.source(data).window(size).collate()),
        lambda: batches(stacked(data[start : start + size]) for start in starts),
    )


@case("window of an array", small=1000)
def window_of_array(given: Input) -> Work:
    series, size = stacked(samples(given))["x"], 32
    starts = range(given.count - size + 1)
    return Work(
        lambda: _batched(fl.source(series).window(size).collate()),
        lambda: batches(series[start : start + size] for start in starts),
    )


@case("window of a stream", small=256)
def window_of_stream(given: Input) -> Work:
    data, size = samples(given), 8

    def plain() -> Iterator[Any]:
        kept = list(filter(_keeps, data))
        return batches(stacked(kept[n : n + size]) for n in range(len(kept) - size + 1))

    return Work(lambda: _batched(fl.source(data).filter(_keeps).window(size).collate()), plain)


@case("skip, repeat and take", small=2000)
def slices(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: _batched(fl.source(data).skip(100).repeat().take(given.count)),
        lambda: batches(islice(chain(data[100:], data[100:]), given.count)),
    )


@case("skip, repeat and take of a stream", small=2000)
def slices_of_stream(given: Input) -> Work:
    data = samples(given)

    def plain() -> Iterator[Any]:
        passes = (islice(filter(_keeps, data), 100, None) for _ in range(2))
        return batches(islice(chain.from_iterable(passes), given.count * 3 // 4))

    return Work(
        lambda: _batched(
            fl.source(data).filter(_keeps).skip(100).repeat().take(given.count * 3 // 4)
        ),
        plain,
    )


@case("select", small=2000)
def select(given: Input) -> Work:
    data, chosen = samples(given), np.random.default_rng(0).permutation(given.count).tolist()
    return Work(
        lambda: _batched(fl.source(data).select(chosen)), lambda: batches(data[n] for n in chosen)
    )


@case("random_split", small=2000)
def random_split(given: Input) -> Work:
    data = samples(given)

    def plain() -> Iterator[Any]:
        order = np.random.default_rng(0).permutation(given.count)
        return batches(data[n] for n in order[: given.count * 9 // 10].tolist())

    return Work(
        lambda: _batched(fl.source(data).random_split([0.9, 0.1])[0]), plain, same_values=False
    )
