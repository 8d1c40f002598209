"""Pipes as they were written for release 0.1.0, and after the changelog's upgrade steps.

With that release installed, running this file with a path stores the old ones' states there.
"""

import gzip
import json
import lzma
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import feedline as fl
from feedline import datasets

STORED = Path(__file__).parents[1] / "stored" / "format-2-upgrades.json.xz"


class Case(NamedTuple):
    """`old` and `new` make a pipe from the folder of `write_files`."""

    old: Any
    new: Any
    world_size: int = 1


def write_files(folder):
    for part in range(4):
        text = "".join(f"{part * 10 + n}\n" for n in range(10))
        (folder / f"{part}.txt.gz").write_bytes(gzip.compress(text.encode()))
    (folder / "gaps.txt").write_text("".join("\n" if n in (3, 17) else f"{n}\n" for n in range(30)))
    (folder / "full.txt").write_text("".join(f"line {n}\n" for n in range(30)))


def numbers(count=40):
    return fl.source(range(count))


def stream(count=40):
    return fl.source(lambda: range(count))


def files(folder):
    return datasets.TextLines(str(folder / "*.txt.gz"))


def lines(folder, name, **options):
    return datasets.TextLines(str(folder / f"{name}.txt"), **options)


def is_kept(n):
    return int(n) % 7 != 0


def has_text(pair):
    return bool(pair[0])


def jitter(n, rng):
    return int(n) * 100 + int(rng.integers(100))


def fixed(pipe):
    return pipe.shuffle(seed=3, reshuffle=False)


def split(source, then=lambda pipe: pipe.batch(3), cut=lambda pipe: pipe.skip(8)):
    return Case(
        lambda f: then(cut(source(f).shuffle(seed=3))),
        lambda f: then(cut(fixed(source(f))).shuffle()),
    )


def zipped(old, new, then=lambda pipe: pipe.batch(3)):
    return Case(lambda f: then(fl.Pipe.zip(*old(f))), lambda f: then(fl.Pipe.zip(*new(f))))


def blank_lines(then):
    return zipped(
        lambda f: (lines(f, "gaps"), lines(f, "full")),
        lambda f: (lines(f, "gaps", keep_blank=True), lines(f, "full")),
        then,
    )


def dealt(source, **options):
    return source.sharding_filter(**options).filter(is_kept)


def mixed(**inputs):
    return fl.mix(inputs, dict.fromkeys(inputs, 1), stop="never")


def views(pipe):
    return pipe, pipe


CASES = {
    "split": split(lambda f: numbers()),
    "split by select": split(lambda f: numbers(), cut=lambda pipe: pipe.select(range(8, 40))),
    "split of files": split(files),
    "split of a stream": split(lambda f: stream()),
    "split after a filter": split(lambda f: numbers().filter(is_kept)),
    "split, augmented": split(lambda f: numbers(), lambda pipe: pipe.random_map(jitter).batch(3)),
    "split, shuffled already": Case(
        lambda f: numbers().shuffle(seed=3).skip(8).shuffle().batch(3),
        lambda f: fixed(numbers()).skip(8).shuffle().batch(3),
    ),
    "split, with a later buffer": split(
        lambda f: numbers(), lambda pipe: pipe.filter(is_kept).shuffle(5).batch(3)
    ),
    "held-out part": Case(
        lambda f: numbers().shuffle(seed=3).take(30).batch(3),
        lambda f: fixed(numbers()).take(30).batch(3),
    ),
    "held-out files": Case(
        lambda f: files(f).shuffle(seed=3).take(30).batch(3),
        lambda f: fixed(files(f)).take(30).batch(3),
    ),
    "split beside a fixed order": Case(
        lambda f: numbers().shuffle(seed=3).skip(8).concat(fixed(numbers(9)).take(5)).batch(3),
        lambda f: fixed(numbers()).skip(8).shuffle().concat(fixed(numbers(9)).take(5)).batch(3),
    ),
    "buffer alone": Case(
        lambda f: numbers().filter(is_kept).shuffle(5).batch(3),
        lambda f: numbers().filter(is_kept).skip(0).shuffle(5).batch(3),
    ),
    "zip, take": zipped(
        lambda f: (numbers().shuffle(), numbers(30)),
        lambda f: (numbers().shuffle().take(30), numbers(30)),
    ),
    "zip of streams, take": zipped(
        lambda f: (stream(), stream(30)), lambda f: (stream().take(30), stream(30))
    ),
    "zip, a second take": zipped(
        lambda f: (numbers().shuffle(), numbers(50).take(30)),
        lambda f: (numbers().shuffle().take(30), numbers(50).take(30)),
    ),
    "zip, repeat": zipped(
        lambda f: (stream(10**6), numbers(30).shuffle()),
        lambda f: (stream(10**6).repeat(), numbers(30).shuffle()),
    ),
    "zip, fork": zipped(
        lambda f: views(numbers().shuffle().random_map(jitter)),
        lambda f: numbers().shuffle().random_map(jitter).fork(2),
    ),
    "zip, blank lines": blank_lines(lambda pipe: pipe.batch(3)),
    "zip, blank lines, shuffled": blank_lines(lambda pipe: pipe.shuffle().batch(3)),
    "zip, blank lines, filtered": Case(
        lambda f: lines(f, "gaps").zip(lines(f, "full")).batch(3),
        lambda f: lines(f, "gaps", keep_blank=True).zip(lines(f, "full")).filter(has_text).batch(3),
    ),
    "sharded, repeat and take": Case(
        lambda f: dealt(numbers().shuffle()).batch(2),
        lambda f: dealt(numbers().shuffle()).batch(2).repeat().take(9),
        2,
    ),
    "sharded, repeat before batch": Case(
        lambda f: dealt(numbers().shuffle()).batch(2).map(list),
        lambda f: dealt(numbers().shuffle()).repeat().batch(2).take(9).map(list),
        2,
    ),
    "sharded, with a take already": Case(
        lambda f: dealt(numbers().shuffle()).batch(2).take(9),
        lambda f: dealt(numbers().shuffle()).batch(2).repeat().take(9),
        2,
    ),
    "fixed shards, repeat and take": Case(
        lambda f: dealt(files(f), shards=4).batch(2),
        lambda f: dealt(files(f), shards=4).batch(2).repeat().take(9),
        2,
    ),
    "sharded no more": Case(
        lambda f: dealt(numbers().shuffle()).batch(2),
        lambda f: numbers().shuffle().filter(is_kept).batch(2),
        2,
    ),
    "fixed shards no more": Case(
        lambda f: dealt(files(f).shuffle(), shards=4).batch(2),
        lambda f: files(f).shuffle().filter(is_kept).batch(2),
        2,
    ),
    "split within a mix": Case(
        lambda f: mixed(a=numbers().shuffle(seed=3).skip(8), b=files(f)).batch(3).take(9),
        lambda f: mixed(a=fixed(numbers()).skip(8).shuffle(), b=files(f)).batch(3).take(9),
    ),
    "implied shuffle": Case(
        lambda f: numbers().batch(3), lambda f: numbers()._shuffled_by_default().batch(3)
    ),
    "implied shuffle of files": Case(
        lambda f: files(f).batch(3), lambda f: files(f)._shuffled_by_default().batch(3)
    ),
    "implied shuffle of a split": Case(
        lambda f: numbers().shuffle(seed=3).skip(8).batch(3),
        lambda f: fixed(numbers()).skip(8)._shuffled_by_default().batch(3),
    ),
    "lists by size": Case(
        lambda f: numbers().batch_by_size(float, 80),
        lambda f: numbers().batch_by_size(float, 80, buffer_size=1000),
    ),
}
# Pipes that are loaded with a change of their own, and so have no upgrade step.
CHANGED = {
    "take": Case(lambda f: numbers().filter(is_kept).shuffle(5).repeat().batch(3).take(8), None),
    "long take": Case(
        lambda f: numbers().filter(is_kept).shuffle(5).repeat().batch(3).take(14), None
    ),
    "buffer": Case(lambda f: numbers().filter(is_kept).shuffle(5).batch(3), None),
}


def plain(batch):
    return json.loads(json.dumps(batch))


def recorded(pipe, rank, world_size):
    """The batches of epoch 1, the state after each, and that after the epoch's end."""
    loader = fl.Loader(pipe, workers=0, rank=rank, world_size=world_size)
    loader.set_epoch(1)
    steps = [(plain(batch), loader.state_dict()) for batch in loader]
    return {
        "batches": [batch for batch, _ in steps],
        "states": [state for _, state in steps],
        "after": loader.state_dict(),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        write_files(folder := Path(name))
        runs = {
            name: [recorded(old(folder), rank, world_size) for rank in range(world_size)]
            for name, (old, _, world_size) in (CASES | CHANGED).items()
        }
    Path(sys.argv[1]).write_bytes(lzma.compress(json.dumps(runs).encode()))
