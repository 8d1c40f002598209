"""The pipes and loaders whose states and batches are in `stored/`.

Add cases, and change one only by an upgrade step of the changelog.

They use only the public interface. A state has a bookmark only after 32 elements, so most pipes
give a few hundred.
"""

import contextlib
import random
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import feedline as fl
from feedline import batchify, datasets, iterators, transforms, vision


def drawn(value, rng):
    return [value, int(rng.integers(10**6))]


def drawn_globally(value):
    return [value, random.getrandbits(20), int(np.random.randint(10**6))]


def with_epoch(value):
    return [value, fl.context().epoch]


def is_kept(n):
    return n % 5 > 0


def always(value):
    return True


def some(n):
    return [10 * n + k for k in range(n % 4)]


def many(n):
    yield from range(100 * n, 100 * n + 3 + n % 7 * 9)


def document(n):
    return np.arange(n, n + n % 9, dtype=np.int32)


def tokens(row):
    return row["tokens"]


def first_token(row):
    return int(row["tokens"][0])


def remainder(n):
    return n % 7


def window(key, values):
    return [[key, *values[:2]], [key, *values[2:]]]


def fragile(n):
    if n % 23 == 7:
        raise ValueError("a bad sample")
    return n


def fragile_outputs(n):
    return map(fragile, range(4 * n, 4 * n + 4))


class HeldGenerator:
    def __init__(self):
        self.generator = random.Random()

    def __call__(self, n):
        return [n, self.generator.getrandbits(20)]


class Squares(fl.Dataset):
    def __len__(self):
        return 90

    def __getitem__(self, index):
        return index * index

    def __getitems__(self, indices):
        return [int(index) ** 2 for index in indices]


class Chunks(datasets.ChunkReader):
    def chunk_count(self):
        return 14

    def read_chunk(self, index):
        return range(100 * index, 100 * index + index % 5 * 7)


class Totals:
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        total = 0
        for n in self.source:
            total += n + random.getrandbits(4)
            yield total


class Sums:
    def __init__(self, source, other):
        self.source, self.other = source, other

    def __iter__(self):
        return map(sum, zip(self.source, self.other, strict=False))


class Some:
    kind = "element"

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (output for n in self.source for output in some(n))


class Negated:
    kind = "one-to-one"

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (-n for n in self.source)


@contextlib.contextmanager
def own_operations():
    """Other tests list the operations of `Pipe`, so these must not stay."""
    classes = {
        "pinned_totals": Totals,
        "pinned_sums": Sums,
        "pinned_some": Some,
        "pinned_negated": Negated,
    }
    for name, cls in classes.items():
        fl.functional_datapipe(name)(cls)
    try:
        yield
    finally:
        for name in classes:
            delattr(fl.Pipe, name)
            del fl.Pipe.functions[name]


def numbers(count=101, first=0):
    return fl.source(range(first, first + count)).shuffle()


def streamed(count=211, first=0):
    return numbers(count, first).filter(is_kept)


def fixed(count=101):
    """For `skip` and `select`. It was `numbers` before they were refused there."""
    return fl.source(range(count)).shuffle(reshuffle=False)


def forked(pipe):
    left, right = pipe.fork(2)
    return left.zip(right.map(str))


def demuxed(pipe):
    return pipe.demux(2, lambda n: None if n % 11 == 0 else n % 2, drop_none=True)


def total(merge=None):
    return fl.Reducer(lambda key: 0, lambda state, n: state + n, str, merge)


def pictures():
    return fl.source((np.arange(60 * 108) % 251).astype(np.uint8).reshape(60, 6, 6, 3))


def examples():
    return numbers().map(lambda n: fl.Example(np.full((2, 2), n, np.float32), n % 3))


def table():
    rows = fl.source([(i, i % 3) for i in range(70)])
    return rows.to_dataframes_pipe(14, columns=["i", "j"])


def traced():
    frames = table()
    frames["k"] = 2 * frames.i + frames.j
    return frames[frames.k % 5 > 0]


# With random access a state is a few counters.
INDEXED = {
    "source": lambda: fl.source(range(101)).batch(8),
    "arrays": lambda: fl.source((np.arange(90), np.eye(90, 3))).shuffle().batch(8).collate(),
    "columns": lambda: fl.source({"a": np.arange(90), "b": list("abc" * 30)}).batch(8).collate(),
    "Dataset": lambda: Squares().shuffle().batch(8),
    "no batch": lambda: numbers(25).random_map(drawn),
    "shuffle, own seed": lambda: fl.source(range(90)).shuffle(seed=5).batch(8),
    "shuffle, once": lambda: fl.source(range(90)).shuffle(seed=5, reshuffle=False).batch(8),
    "shuffle of batches": lambda: fl.source(range(90)).batch(3).shuffle().batch(4),
    "map of columns": lambda: numbers().zip(numbers()).map(max, [0, 1], -1).map(str, 0).batch(8),
    "random_map": lambda: numbers().random_map(drawn).random_map(drawn).batch(8).random_map(drawn),
    "global draws": lambda: numbers().map(drawn_globally).batch(8).map(drawn_globally),
    "held generator": lambda: numbers().map(HeldGenerator()).batch(8),
    "context": lambda: numbers().map(with_epoch).batch(8),
    "cache": lambda: fl.source(range(90)).map(str).cache().shuffle().random_map(drawn).batch(8),
    "fork": lambda: forked(numbers().random_map(drawn)).batch(8),
    "last=drop": lambda: numbers().batch(8, drop_last=True),
    "last=pad": lambda: numbers().batch(8, last="pad"),
    "last=rollover": lambda: numbers().batch(8, last="rollover"),
    "inner tails": lambda: numbers().batch(3, last="pad").batch(3, last="rollover").batch(2),
    "wrapper_class": lambda: numbers().batch(8, wrapper_class=tuple),
    "filler": lambda: numbers(97).batch(8),
    "concat": lambda: numbers(40).concat(numbers(50, 1000), numbers(7, 2000)).batch(8),
    "zip": lambda: numbers().take(90).zip(numbers(90, 1000)).batch(8),
    "mux": lambda: numbers(40).mux(numbers(50, 1000)).batch(8),
    "mux, longest": lambda: numbers(30).mux(numbers(60, 1000), longest=True).batch(8),
    "mix": lambda: fl.mix([numbers(), numbers(30, 1000)], [2, 1]).batch(8),
    "mix, all": lambda: fl.mix([numbers(50), numbers(9, 1000)], [0.6, 0.4], "all").batch(8),
    "mix, never": lambda: fl.mix([numbers(), numbers(9, 1000)], [3, 1], "never").batch(8),
    "wide mix": lambda: fl.mix([numbers(9, 100 * n) for n in range(12)], range(1, 13)).batch(8),
    "take, skip, repeat": lambda: fixed().skip(9).take(40).repeat(3).batch(8),
    "counted steps": lambda: numbers().batch(8).skip(2).repeat(3).take(20).map(with_epoch),
    "repeated repeats": lambda: numbers(30).batch(8).repeat(2).skip(1).repeat(2),
    "endless": lambda: numbers(30).random_map(drawn).repeat().batch(8),
    "select": lambda: fixed().select([n * n % 101 for n in range(70)]).batch(8),
    "sample": lambda: numbers().sample(80).batch(8),
    "sample, weights": lambda: numbers().sample(80, range(101)).batch(8),
    "sample, no replacement": lambda: numbers().sample(80, replacement=False).batch(8),
    "sample, weights, no replacement": lambda: numbers().sample(80, range(101), False).batch(8),
    "sharding_filter": lambda: numbers().sharding_filter().shuffle().random_map(drawn).batch(8),
    "sharding_filter, counted": lambda: numbers().sharding_filter().batch(8).repeat().take(15),
    "decode": lambda: numbers().map(lambda n: {"cls": b"%d" % n, "json": b"[1]"}).decode().batch(8),
    "custom one-to-one": lambda: numbers().pinned_negated().batch(8),
    "batchify": lambda: (
        numbers()
        .map(lambda n: (document(n), n, str(n)))
        .batch(8)
        .collate(batchify.Group(batchify.Pad(-1), batchify.Stack(), batchify.AsList()))
    ),
    "transforms": lambda: (
        examples().map(transforms.Normalize(1, 2)).batch(8).map(transforms.Stack())
    ),
    "augmented": lambda: (
        pictures()
        .cache()
        .shuffle()
        .map(vision.RandomCrop(3))
        .map(vision.RandomHorizontalFlip())
        .batch(8)
        .collate()
    ),
}

# Each operation once without random access.
STREAMED = {
    "filter": lambda: streamed().batch(8),
    "filter, no batch": lambda: streamed(90).random_map(drawn),
    "filter of a column": lambda: numbers(200).zip(numbers(200)).filter(is_kept, 1).batch(8),
    "flat_map": lambda: numbers().flat_map(some).random_map(drawn).batch(8),
    "flat_map, long": lambda: numbers(7).flat_map(many).batch(8),
    "flat_map, no batch": lambda: numbers(50).flat_map(some).map(str),
    "flat_map twice": lambda: numbers(6).flat_map(many).map(abs).flat_map(some).batch(16),
    "draws around a filter": lambda: (
        numbers(150).map(drawn_globally).filter(lambda v: v[1] % 4 > 0).map(drawn_globally).batch(8)
    ),
    "iterable": lambda: fl.source(counted).batch(8),
    "iterable, mapped": lambda: fl.source(counted).random_map(drawn).filter(always).batch(8),
    "unbatch": lambda: numbers(150).batch(7).unbatch().batch(8),
    "unbatch, all": lambda: streamed().batch(3).batch(4).unbatch(-1).batch(8),
    "demux": lambda: demuxed(numbers(300))[1].batch(8),
    "demux, joined": lambda: fl.Pipe.mux(*demuxed(streamed()), longest=True).batch(8),
    "fork": lambda: forked(streamed().shuffle(9)).batch(8),
    "cache": lambda: fl.source(range(200)).map(abs).cache().filter(is_kept).shuffle(9).batch(8),
    "shuffle": lambda: streamed().shuffle(12).random_map(drawn).batch(8),
    "shuffle, all held": lambda: streamed(130).shuffle(1000).batch(8),
    "shuffle, once": lambda: streamed().shuffle(50, seed=5, reshuffle=False).batch(8),
    "shuffle, unbatched": lambda: numbers(150).batch(4).shuffle(9, unbatch_level=1).batch(8),
    "shuffle, endless": lambda: numbers(30).repeat().shuffle(9).batch(8),
    "last=drop": lambda: streamed().batch(9, last="drop"),
    "last=pad": lambda: streamed().batch(9, last="pad").collate(),
    "inner tails": lambda: streamed(400).batch(3, last="pad").batch(2, last="drop").batch(4),
    "concat": lambda: streamed(70).concat(numbers(50, 1000), streamed(70, 2000)).batch(8),
    "zip": lambda: streamed().take(150).zip(numbers(150, 1000), fl.source(counted)).batch(8),
    "mux": lambda: streamed(70).mux(numbers(60, 1000), streamed(80, 2000)).batch(7),
    "mux, longest": lambda: streamed(20).mux(numbers(90), streamed(60), longest=True).batch(7),
    "mix": lambda: fl.mix([streamed(), numbers(50, 1000)], [2, 1]).batch(8),
    "mix, all": lambda: fl.mix([streamed(120), streamed(20, 1000)], [0.6, 0.4], "all").batch(8),
    "mix, never": lambda: fl.mix([streamed(40), streamed(9, 1000)], [3, 1], "never").batch(8),
    "wide mix": lambda: fl.mix([streamed(30, 100 * n) for n in range(8)], range(1, 9)).batch(8),
    "take, skip, repeat": lambda: fixed(211).filter(is_kept).skip(9).take(55).repeat(3).batch(8),
    "counted steps": lambda: streamed(120).shuffle(9).batch(8).skip(2).repeat(3).take(25),
    "endless": lambda: streamed(60).random_map(drawn).repeat().batch(8),
    "sharding_filter before": lambda: numbers(230).sharding_filter().filter(is_kept).batch(8),
    "sharding_filter after": lambda: streamed().sharding_filter().shuffle(9).batch(8),
    "groupby": lambda: numbers(230).groupby(remainder, group_size=3).batch(4),
    "groupby, full buffer": lambda: (
        streamed(400)
        .groupby(
            lambda n: n % 11,
            keep_key=True,
            buffer_size=12,
            group_size=4,
            guaranteed_group_size=3,
            drop_remaining=True,
        )
        .batch(4)
    ),
    "groupby, at the end": lambda: numbers(150).groupby(lambda n: str(n % 70)).batch(4),
    "group_by_window": lambda: streamed().group_by_window(remainder, window, 4).batch(4),
    "group_by_window, sizes": lambda: (
        numbers(200).group_by_window(remainder, window, window_size_func=lambda k: k + 1).batch(8)
    ),
    "bucket_by_length": lambda: (
        numbers(200).map(document).bucket_by_length(len, [3, 6], [4, 3, 2]).collate(batchify.Pad())
    ),
    "bucket_by_length, dropped": lambda: (
        streamed(300).map(some).bucket_by_length(len, [2], [4, 3], drop_remainder=True).batch(4)
    ),
    "group_by_reducer": lambda: streamed().group_by_reducer(lambda n: n % 97, total()).batch(8),
    "group_by_reducer, merged": lambda: (
        numbers(1100).group_by_reducer(lambda n: n % 70, total(int.__add__)).batch(8)
    ),
    "pack": lambda: numbers(150).map(document).pack(7).batch(4).collate(),
    "pack, long documents": lambda: numbers(12).map(many).map(list).pack(4, eos=-1).batch(4),
    "interleave": lambda: numbers(7).interleave(many, 3).batch(8),
    "interleave, blocks": lambda: streamed(120).interleave(some, 4, 2).random_map(drawn).batch(8),
    "custom sequence": lambda: streamed().pinned_totals().batch(8),
    "custom sequence of two": lambda: streamed().pinned_sums(numbers(150, 1000)).batch(8),
    "custom element": lambda: numbers().pinned_some().pinned_negated().batch(8),
    "ChunkDataset": lambda: datasets.ChunkDataset(Chunks(), 8, cross_chunk_shuffle_count=3),
    "ChunkDataset, policy": lambda: datasets.ChunkDataset(
        Chunks(), 8, shuffle_examples=False, preprocessing_policy=reversed, drop_last=True
    ),
}

# What one operation makes, for another to hold. All give integers.
MADE = {
    "shuffle": lambda: streamed(130).shuffle(7),
    "batch": lambda: streamed(250).batch(2).map(sum),
    "padded batch": lambda: streamed(252).batch(2, last="pad").map(sum),
    "zip": lambda: streamed(130).zip(numbers(110).take(104)).map(sum),
    "concat": lambda: streamed(60).concat(numbers(55)),
    "mux": lambda: streamed(50).mux(numbers(65), longest=True),
    "mix": lambda: fl.mix([streamed(90), streamed(15, 1000)], [2, 1], "all"),
    "repeat": lambda: fixed(60).filter(is_kept).skip(3).take(35).repeat(3),
    "flat_map": lambda: streamed(90).shuffle(5).flat_map(some),
    "iterable": lambda: fl.source(counted).take(110),
    "groupby": lambda: numbers(220).groupby(remainder, group_size=2).map(sum),
    "window": lambda: numbers(160).group_by_window(remainder, window, 3).map(sum),
    "bucket": lambda: numbers(250).bucket_by_length(remainder, [3], [2, 3]).map(sum),
    "reducer": lambda: numbers(150).group_by_reducer(lambda n: n % 101, total()).map(int),
    "pack": lambda: numbers(100).map(document).pack(4, eos=0).map(first_token),
    "interleave": lambda: numbers(70).interleave(some, 3, 2),
    "custom sequence": lambda: streamed(130).pinned_totals(),
    "draws": lambda: (
        streamed(130).shuffle(5).random_map(drawn).map(sum).map(drawn_globally).map(sum)
    ),
}
HOLDERS = {
    "shuffle": lambda pipe: pipe.shuffle(9).batch(8),
    "pack": lambda pipe: pipe.map(document).pack(5).batch(8),
    "interleave": lambda pipe: pipe.interleave(some, 3).batch(12),
    "groupby": lambda pipe: pipe.groupby(remainder, group_size=2).batch(4),
}
NESTED = {
    f"{holder} of {maker}": lambda hold=hold, make=make: hold(make())
    for holder, hold in HOLDERS.items()
    for maker, make in MADE.items()
    if holder == "shuffle" or maker in ("shuffle", "flat_map", "window", "pack", "interleave")
} | {
    "three shuffles": lambda: streamed().shuffle(5).shuffle(40).map(str).shuffle(7).batch(8),
    "shuffled batches": lambda: streamed(300).shuffle(7).batch(3).shuffle(6).unbatch().batch(12),
    "packed twice": lambda: (
        numbers(150).map(document).shuffle(5).pack(9).shuffle(4).map(tokens).pack(5).batch(8)
    ),
    "language model": lambda: (
        fl.mix([MADE["interleave"]().shuffle(6), MADE["flat_map"]()], [2, 1], "never")
        .map(document)
        .pack(8, eos=0)
        .shuffle(10)
        .batch(8)
        .collate()
        .take(16)
    ),
    "six deep": lambda: (
        MADE["pack"]()
        .interleave(some, 2)
        .shuffle(5)
        .group_by_window(remainder, window, 3)
        .bucket_by_length(len, [3], [2, 1])
        .shuffle(4)
        .batch(4)
    ),
    "buffers side by side": lambda: (
        MADE["groupby"]().zip(MADE["pack"]()).mux(MADE["shuffle"]()).shuffle(6).batch(12)
    ),
    "repeated buffers": lambda: streamed(40).shuffle(6).repeat(2).shuffle(6).repeat(3).batch(8),
    "custom of buffers": lambda: (
        MADE["shuffle"]().pinned_totals().shuffle(5).pinned_totals().batch(8)
    ),
    "sharded buffers": lambda: streamed().shuffle(6).sharding_filter().batch(2).shuffle(5).batch(2),
    "forty maps": lambda: chained(streamed(130), lambda pipe: pipe.map(abs)).shuffle(5).batch(8),
    "forty concats": lambda: chained(streamed(5), lambda pipe: pipe.concat(numbers(2))).batch(8),
}


def corpus(count, first=0):
    return numbers(count, first).map(document)


def labelled(n):
    return {"input_ids": document(n), "labels": document(n) + 1}


def packed_as_stored(rows):
    """The stored batches have no `use_cache`, and labels on their filler."""
    batch = batchify.Packed()(list(map(dict, rows)))
    return {key: value for key, value in batch.items() if key != "use_cache"}


def named(weights, stop="never", size=None, make=numbers):
    inputs = {name: make(40 + 9 * n, 1000 * n) for n, name in enumerate(("web", "code", "math"))}
    return fl.mix({name: inputs[name] for name in weights}, weights, stop, size)


def pretraining(weights, shards=None):
    mixed = named(weights, size=len, make=corpus)
    mixed = mixed.sharding_filter(shards=shards) if shards else mixed
    return mixed.pack(6, eos=0).batch(2).collate().take(30)


TWO, THREE = {"web": 2, "code": 1}, {"web": 1, "code": 1, "math": 2}
MIXES = {
    "first": lambda: named(TWO, "first").batch(4),
    "all": lambda: named(THREE, "all", make=streamed).batch(8),
    "never": lambda: named(TWO).batch(8).take(20),
    "never, streamed": lambda: named(TWO, make=streamed).shuffle(9).batch(8).take(20),
    "by size": lambda: pretraining(TWO),
    "by size, shards": lambda: pretraining(TWO, 6),
    "schedule": lambda: (
        fl.mix({"a": numbers(), "b": streamed()}, [(0, {"a": 1}), (50, {"a": 1, "b": 3})], "never")
        .batch(8)
        .take(20)
    ),
}
REMIXES = {
    "indexed": lambda weights: named(weights).batch(8).take(20),
    "by size": pretraining,
    "shards": lambda weights: pretraining(weights, 6),
}

SHARDS = {
    "indexed": lambda: numbers(144).sharding_filter(shards=6).random_map(drawn).batch(4),
    "uneven": lambda: numbers().sharding_filter(shards=6).batch(4),
    "streamed": lambda: streamed(400).shuffle(9).sharding_filter(shards=6).batch(4),
    "counted": lambda: streamed().repeat().sharding_filter(shards=6).batch(4).skip(1).take(25),
    "shuffled later": lambda: fl.source(range(144)).sharding_filter(shards=6).shuffle().batch(4),
}

LISTS = {
    "batch_by_size": lambda: corpus(300).batch_by_size(len, 24, buffer_size=50),
    "batch_by_size, unpadded": lambda: streamed().batch_by_size(remainder, 30, padded=False),
    "batch_by_size, own buffer": lambda: numbers(2600).batch_by_size(remainder, 240),
    "map_each": lambda: streamed().batch_by_size(remainder, 40, buffer_size=60).map_each(str),
    "map_each, take": lambda: (
        numbers().bucket_by_length(remainder, [3], [2, 3]).map_each(str).take(20)
    ),
    "map_each, shuffle": lambda: streamed().batch(3).map_each(drawn_globally).shuffle(9),
    "pack, padded": lambda: corpus(150).pack(7, eos=1, last="pad").batch(4).collate(),
    "pack, fields": lambda: numbers(150).map(labelled).pack(7, eos=1).batch(4).collate(),
    "pack, repeated": lambda: corpus(30).pack(7).repeat(4).batch(4),
    "pack, whole documents": lambda: corpus(200).pack(9, split=False, buffer_size=40).batch(4),
    "Packed": lambda: corpus(150).pack(7, eos=1).batch(4).collate(packed_as_stored),
}


def twice(pipe):
    return pipe.zip(pipe)


def ordered(count=211, first=0):
    return fl.source(range(first, first + count))


def hub_stream():
    import datasets as hub  # its import takes seconds

    return hub.Dataset.from_dict({"n": range(90)}).to_iterable_dataset(num_shards=6)


# Written in a way that the plan rewrites, or that needs a step of the changelog.
WRITTEN = {
    "filter, shuffle": lambda: ordered().filter(is_kept).random_map(drawn).shuffle(20).batch(8),
    "repeat, shuffle": lambda: ordered(50).repeat().shuffle(20).batch(8).take(20),
    "flat_map, shuffle": lambda: ordered(99).flat_map(some).shuffle(20).batch(8),
    "mix, shuffle": lambda: named(TWO, make=ordered).shuffle(20).batch(8).take(20),
    "pack, shuffle": lambda: ordered(150).map(document).pack(7).shuffle(9).batch(4),
    "sharding_filter, shuffle": lambda: ordered(96).sharding_filter().shuffle().batch(4),
    "mix, sharding_filter": lambda: named(TWO).sharding_filter().batch(4).take(20),
    "split": lambda: ordered().shuffle(seed=42, reshuffle=False).skip(50).shuffle().batch(8),
    "views": lambda: twice(numbers().random_map(drawn)).batch(8),
    "views, streamed": lambda: twice(streamed().map(drawn_globally)).batch(8),
    "hub stream": lambda: fl.source(hub_stream()).batch(4),
    "hub stream, shuffled": lambda: fl.source(hub_stream().shuffle(0, buffer_size=9)).batch(4),
}


def training_part(pipe, key=None):
    return pipe.random_split([0.8, 0.2], 3, key)[0]


SPLITS = {
    "indexed": lambda: training_part(ordered(120)).shuffle().batch(8),
    "held out": lambda: ordered(300).random_split([0.8, 0.2])[1].batch(8),
    "streamed": lambda: training_part(ordered().filter(is_kept)).shuffle(9).batch(8),
    "by number": lambda: training_part(ordered(), lambda n: n // 3).shuffle(9).batch(8),
    "by text": lambda: training_part(ordered(), str).batch(8),
}


def ragged(count=150):
    rows = list(map(document, range(count)))
    return fl.source(fl.Ragged(np.concatenate(rows), np.cumsum([0, *map(len, rows)])))


def long_rows():
    return ragged().filter(lambda rows: rows.lengths > 2, batched=True)


def negated():
    return streamed().map(np.negative, batched=True)


def arrow_table():
    return fl.source(pa.table({"n": range(150), "ids": list(map(some, range(150)))}))


def jagged(rows):
    batch = batchify.Jagged()(rows)
    return batch.values, batch.offsets


def stored_folder():
    saved = datasets.Arrow(Path(__file__).parents[1] / "stored/saved-1")
    return saved.map(lambda row: row["ids"])


async def awaited(n):
    return -n


COLUMNS = {
    "Ragged": lambda: ragged().shuffle().batch(8).collate(jagged),
    "table": lambda: arrow_table().shuffle().batch(8),
    "map": lambda: negated().shuffle(9).batch(8),
    "filter": lambda: numbers(211).filter(is_kept, batched=True).shuffle(9).batch(8),
    "filter, pack": lambda: long_rows().shuffle(9).pack(7).batch(4),
    "saved": lambda: stored_folder().shuffle().repeat(15).pack(5, eos=0).batch(4),
}
WINDOWS = {
    "indexed": lambda: ordered(99).window(3).shuffle().batch(8),
    "within": lambda: ordered(99).window(4, 2, within=lambda n: n // 7, pad=True).batch(4),
    "streamed": lambda: ordered().filter(is_kept).window(3, 2).shuffle(9).batch(8),
}
CONCURRENT = {
    "threads": lambda: numbers().random_map(drawn, concurrency=4).batch(8),
    "coroutine": lambda: streamed().map(awaited).shuffle(9).batch(8),
}
DEALT = {
    "pack_samples": lambda: streamed(400).pack_samples(remainder, 12, buffer_size=30).batch(4),
    "balance": lambda: numbers().batch(8, balance=remainder),
    "balance, streamed": lambda: streamed().shuffle(9).batch(8, balance=remainder),
}


def augmented(transform):
    return pictures().shuffle().map(transform).batch(8).collate()


# Only transforms that move or replace pixels, since rounding is no promise.
AUGMENTED = {
    "views": lambda: augmented(vision.Views([vision.RandomCrop(3), vision.RandomCrop(2)])),
    "by chance": lambda: augmented(transforms.RandomApply(vision.RandomVerticalFlip(), 0.7)),
    "choice": lambda: augmented(
        transforms.RandomChoice([vision.RandomSolarize(128), vision.RandomErasing(0.9)])
    ),
}

FRAMES = {
    "traced": lambda: traced().batch(8).collate({"k": lambda k: k.to_numpy("float32")}),
    "rows": lambda: table().dataframes_as_tuples().shuffle(9).batch(8),
    "shuffle": lambda: table().shuffle().dataframes_as_tuples().batch(8),
    "shuffle, buffer": lambda: table().dataframes_shuffle(9).dataframes_as_tuples().batch(8),
    "filter": lambda: (
        table().dataframes_filter(lambda row: row.j > 0).dataframes_as_tuples().batch(4)
    ),
    "per row": lambda: table().dataframes_per_row().dataframes_concat(9).as_datapipe(),
    "groupby": lambda: (
        table()
        .groupby(lambda row: int(row.j.iloc[0]), group_size=2)
        .map(lambda rows: [int(row.i.iloc[0]) for row in rows])
        .batch(2)
    ),
    "trace_as_dataframe": lambda: (
        table().as_datapipe().shuffle().trace_as_dataframe().concat(table()).as_datapipe()
    ),
}

BAD_SAMPLES = {
    "indexed": lambda: numbers().map(fragile).batch(8),
    "no batch": lambda: numbers(40).map(fragile),
    "own share": lambda: streamed().shuffle(9).map(fragile).batch(8),
    "before a buffer": lambda: numbers(200).map(fragile).filter(is_kept).shuffle(9).batch(8),
    "between buffers": lambda: streamed().shuffle(5).map(fragile).shuffle(9).batch(8),
    "flat_map": lambda: numbers(45).flat_map(fragile_outputs).shuffle(9).batch(8),
    "interleave": lambda: numbers(45).interleave(fragile_outputs, 3).batch(8),
}


def counted():
    yield from range(150)


def chained(pipe, operation):
    for _ in range(40):
        pipe = operation(pipe)
    return pipe


def as_bytes(example):
    """How a division rounds is no promise."""
    return np.rint(example.data * 255).astype(np.uint8), example.target


def glob(folder, pattern):
    return str(folder / pattern)


# They read what `pinned_files.write` makes.
FILE_SOURCES = {
    "MNIST": lambda folder: datasets.MNIST(folder).map(as_bytes),
    "IDX": lambda folder: datasets.IDX(folder / "train-images-idx3-ubyte"),
    "Npy": lambda folder: datasets.Npy(folder / "rows.npy"),
    "ImageFolder": lambda folder: datasets.ImageFolder(folder / "images"),
    "ImageList": lambda folder: datasets.ImageList(folder / "images.lst"),
    "RecordIO": lambda folder: datasets.RecordIO(glob(folder, "bytes-*.rec")),
    "ImageRecord": lambda folder: datasets.ImageRecord(glob(folder, "bytes-*.rec")),
    "TarShards": lambda folder: datasets.TarShards(glob(folder, "part-{0..5}.tar")),
    "TarShards, gzip": lambda folder: datasets.TarShards(glob(folder, "part-*.tar.gz")),
    "TarShards, URL": lambda folder: datasets.TarShards(f"file://{folder}/part-{{0..5}}.tar"),
    "Parquet": lambda folder: datasets.Parquet(glob(folder, "*.parquet")),
    "CSV": lambda folder: datasets.CSV(glob(folder, "part-*.csv")),
    "CSV, gzip": lambda folder: datasets.CSV(glob(folder, "part-*.csv.gz"), ["n"]),
    "CSV, several blocks": lambda folder: datasets.CSV(folder / "long.csv", ["n"]),
    "JSONLines": lambda folder: datasets.JSONLines(glob(folder, "part-*.jsonl")),
    "JSONLines, gzip": lambda folder: datasets.JSONLines(glob(folder, "part-*.jsonl.gz")),
    "TextLines": lambda folder: datasets.TextLines(glob(folder, "part-*.txt")),
    "TextLines, gzip": lambda folder: datasets.TextLines(glob(folder, "part-*.txt.gz")),
    "TextLines, URL": lambda folder: datasets.TextLines(f"file://{folder}/part-*.txt"),
    "TextLines, UTF-16": lambda folder: datasets.TextLines(folder / "wide.txt", encoding="utf-16"),
    "LibSVM": lambda folder: datasets.LibSVM(glob(folder, "part-*.svm"), 6),
    "LibSVM, gzip": lambda folder: datasets.LibSVM(glob(folder, "part-*.svm.gz"), 6),
    "Arrow": lambda folder: datasets.Arrow(glob(folder, "*.arrow")),
    "JSONLines, unscanned": lambda folder: datasets.JSONLines(
        glob(folder, "part-*.jsonl"), scan=False
    ),
    "MDS": lambda folder: datasets.MDS(folder / "written/mds/plain"),
    "MDS, gzip": lambda folder: datasets.MDS(folder / "written/mds/gz"),
    "TFRecord": lambda folder: datasets.TFRecord(folder / "written/sequences.tfrecord"),
    "TFRecord, indexed": lambda folder: datasets.TFRecord(folder / "written/examples.tfrecord"),
    "Tokens": lambda folder: datasets.Tokens(folder / "written/megatron/sentences"),
    "Tokens, windows": lambda folder: datasets.Tokens(folder / "part-5.tokens", 2, dtype="uint16"),
    "Tokens, several files": lambda folder: datasets.Tokens(
        glob(folder, "*.tokens"), 4, dtype="uint16"
    ),
    "ImageFolder, .jfif": lambda folder: datasets.ImageFolder(folder / "more-images"),
    "HuggingFace": lambda folder: datasets.HuggingFace(hub_stream()),
}
BLOCK_USES = {
    "buffer by bytes": lambda source: source.shuffle().batch(12),
    "random_split": lambda source: training_part(source).shuffle(20).batch(12),
    "open_blocks": lambda source: source.shuffle(20, open_blocks=2).batch(12),
    "map, shuffle": lambda source: source.map(str).shuffle(20).batch(12),
    "sharding_filter": lambda source: (
        source.shuffle(20).sharding_filter().repeat().batch(4).take(20)
    ),
    "shards": lambda source: (
        source.shuffle(20).sharding_filter(shards=6).repeat().batch(4).take(20)
    ),
}
FILE_USES = {
    "in order": lambda source: source.batch(12),
    "shuffled": lambda source: source.shuffle(20).batch(12),
    "held": lambda source: source.shuffle(20).filter(always).shuffle(7).batch(12),
}

ITERATORS = {
    "DataIter": lambda folder, **options: iterators.DataIter(streamed().batch(8), **options),
    "NDArrayIter": lambda folder, **options: iterators.NDArrayIter(
        np.arange(50), np.arange(50) % 3, 8, True, **options
    ),
    "NDArrayIter, roll_over": lambda folder, **options: iterators.NDArrayIter(
        np.arange(50), None, 8, True, "roll_over", **options
    ),
    "MNISTIter": lambda folder, **options: iterators.MNISTIter(
        folder / "train-images-idx3-ubyte",
        folder / "train-labels-idx1-ubyte",
        8,
        silent=True,
        **options,
    ),
    "CSVIter": lambda folder, **options: iterators.CSVIter(folder / "plain.csv", [2], 8, **options),
    "LibSVMIter": lambda folder, **options: iterators.LibSVMIter(
        folder / "part-0.svm", [7], 4, **options
    ),
    "ImageRecordIter": lambda folder, **options: iterators.ImageRecordIter(
        folder / "png.rec", [3, 4, 4], 8, shuffle=True, rand_crop=True, rand_mirror=True, **options
    ),
}


class IteratorAsLoader:
    info, errors = None, ()

    def __init__(self, iterator):
        self.state_dict, self.load_state_dict = iterator.state_dict, iterator.load_state_dict
        self.close, self._iterator = iterator.close, iterator

    def __iter__(self):
        while self._iterator.next():
            batch = self._iterator.value()
            yield [batch.data, batch.index, batch.num_batch_padd]
        self._iterator.before_first()


def of_pipe(build, **fixed):
    return lambda folder, **options: fl.Loader(build(), **fixed, **options)


def of_files(source, use, **fixed):
    return lambda folder, **options: fl.Loader(use(source(folder)), **fixed, **options)


def of_remix(build):
    """A loader whose weights changed after the first steps of epoch 0."""

    def make(folder, **options):
        with fl.Loader(build(TWO), **options) as before:
            before.skip(4)
        loader = fl.Loader(build(THREE), **options)
        loader.load_state_dict(before.state_dict(), remix=True)
        return loader

    return make


def of_iterator(build):
    return lambda folder, **options: IteratorAsLoader(build(folder, **options))


# Each makes a loader from the folder of files and the arguments of `Loader`.
LOADERS = {
    **{f"indexed/{name}": of_pipe(build) for name, build in INDEXED.items()},
    **{f"streamed/{name}": of_pipe(build) for name, build in STREAMED.items()},
    **{f"nested/{name}": of_pipe(build) for name, build in NESTED.items()},
    **{f"mixes/{name}": of_pipe(build) for name, build in MIXES.items()},
    **{f"remixed/{name}": of_remix(build) for name, build in REMIXES.items()},
    **{f"shards/{name}": of_pipe(build) for name, build in SHARDS.items()},
    **{f"lists/{name}": of_pipe(build) for name, build in LISTS.items()},
    **{f"written/{name}": of_pipe(build) for name, build in WRITTEN.items()},
    **{f"splits/{name}": of_pipe(build) for name, build in SPLITS.items()},
    **{f"columns/{name}": of_pipe(build) for name, build in COLUMNS.items()},
    **{f"windows/{name}": of_pipe(build) for name, build in WINDOWS.items()},
    **{f"concurrent/{name}": of_pipe(build) for name, build in CONCURRENT.items()},
    **{f"dealt/{name}": of_pipe(build) for name, build in DEALT.items()},
    **{f"augmented/{name}": of_pipe(build) for name, build in AUGMENTED.items()},
    "read_files": of_files(
        lambda folder: datasets.Files(glob(folder, "images/*/*.png")),
        lambda files: files.shuffle().map(lambda file: file[1]).batch(8),
    ),
    **{f"blocks/{how}": of_files(FILE_SOURCES["Parquet"], use) for how, use in BLOCK_USES.items()},
    **{
        f"files/{name}, small batches": of_files(source, lambda rows: rows.shuffle(5).batch(2))
        for name, source in FILE_SOURCES.items()
        if name.startswith(("MDS", "TFRecord", "Tokens"))
    },
    "skip/zip": of_pipe(
        lambda: streamed().map(fragile).filter(always).zip(streamed()).batch(8), on_error="skip"
    ),
    **{f"frames/{name}": of_pipe(build) for name, build in FRAMES.items()},
    **{
        f"{policy}/{name}": of_pipe(build, on_error=policy)
        for policy in ("skip", "replace")
        for name, build in BAD_SAMPLES.items()
    },
    **{
        f"files/{name}, {how}": of_files(source, use)
        for name, source in FILE_SOURCES.items()
        for how, use in FILE_USES.items()
    },
    **{
        f"skip/bad lines, {how}": of_files(
            lambda folder: datasets.LibSVM(glob(folder, "bad-*.svm.gz"), 6), use, on_error="skip"
        )
        for how, use in FILE_USES.items()
    },
    **{f"iterators/{name}": of_iterator(build) for name, build in ITERATORS.items()},
}

# Their steps can't be counted ahead.
for name in (
    *("streamed/sharding_filter before", "streamed/sharding_filter after"),
    *("nested/sharded buffers", "shards/streamed"),
):
    LOADERS[name] = partial(LOADERS[name], equal_steps=False)

# Loaders that differ from the one that saved the state, with what `load_state_dict` then needs.
CHANGED = {
    "indexed/source": (of_pipe(lambda: fl.source(range(101)).batch(5)), {}),
    "indexed/context": (of_pipe(lambda: numbers(120).map(with_epoch).batch(8)), {"strict": False}),
    "streamed/filter": (of_pipe(lambda: streamed().shuffle(9).batch(8)), {"strict": False}),
    "streamed/shuffle": (of_pipe(lambda: streamed().shuffle(12).random_map(drawn).batch(5)), {}),
    "nested/shuffle of pack": (of_pipe(lambda: MADE["pack"]().shuffle(9).batch(3)), {}),
    "columns/filter, pack": (
        of_pipe(lambda: long_rows().shuffle(9).pack(5).batch(4)),
        {"remix": True},
    ),
    "columns/map": (
        of_pipe(lambda: negated().filter(lambda n: n % 3 > 0).shuffle(9).batch(8)),
        {"remix": True},
    ),
    "mixes/never": (of_pipe(lambda: named(THREE).batch(8).take(20)), {"remix": True}),
    "mixes/by size": (of_pipe(lambda: pretraining(THREE)), {"remix": True}),
    "mixes/by size, shards": (of_pipe(lambda: pretraining(THREE, 6)), {"remix": True}),
}

# Their sources have rows now that the releases of 0.1.0 left out.
REGAINED = {
    name for name in LOADERS if name.startswith(("files/Tokens, several", "files/ImageFolder, ."))
}
# On one rank, their streams today differ from those stored by the releases of 0.1.0.
CORRECTED = {
    # A shuffle has moved, or has been fixed for a split.
    *("blocks/map, shuffle", "frames/rows", "frames/shuffle, buffer", "indexed/select"),
    *("indexed/take, skip, repeat", "nested/shuffle of repeat", "shards/shuffled later"),
    *("streamed/cache", "streamed/take, skip, repeat", "written/filter, shuffle"),
    *("written/flat_map, shuffle", "written/mix, shuffle", "written/pack, shuffle"),
    *("written/repeat, shuffle", "written/split"),
    # `pack` keeps its last row.
    *(f"nested/pack of {n}" for n in ("flat_map", "interleave", "pack", "shuffle", "window")),
    *("lists/Packed", "lists/pack, fields", "lists/pack, repeated", "nested/packed twice"),
    *("streamed/pack", "streamed/pack, long documents"),
    # Replacements are marked, and a bad sample takes its tuple along.
    *("replace/indexed", "replace/no batch", "replace/own share", "skip/zip"),
    *("lists/batch_by_size, own buffer", "shards/uneven"),
    *("written/hub stream", "written/hub stream, shuffled"),
    *("written/views", "written/views, streamed"),
}
