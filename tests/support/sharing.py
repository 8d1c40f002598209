"""Helpers for tests of loaders that share a job."""

import contextlib
import json
from collections import Counter
from itertools import zip_longest

import numpy as np
from support import frozen

import feedline as fl
from feedline.cli.status import fetch_all
from feedline.protocol import addresses


def noted(log):
    """A map function that writes each of its inputs to `log`, in whatever process."""

    def note(n):
        with open(log, "a") as file:
            file.write(f"{n}\n")
        return n

    return note


def calls(log):
    return Counter(map(int, log.read_text().split()))


def documents(count=300, note=int):
    """Streamed, with a filter and a buffer before the split, and only collation after it."""
    tokens = fl.source(range(count)).shuffle().map(note).filter(lambda n: n % 7 > 0)
    return tokens.map(lambda n: np.full(2000, n)).shuffle(buffer_size=20)


def with_noise(batches):
    return batches.collate().random_map(lambda batch, rng: batch + rng.random())


PIPES = {
    "collated by the sequencer": lambda: documents().batch(4).collate(),
    "with maps after the split": lambda: with_noise(documents().map(np.negative).batch(4)),
    "with random access": lambda: with_noise(
        fl.source(range(250)).shuffle().map(lambda n: np.full(2000, n)).batch(4)
    ),
}


def history(loader):
    """Each batch of an epoch, with what `info` and `state_dict` say after it."""
    for batch in loader:
        yield (
            frozen(batch),
            (frozen(loader.info), loader.info.origins),
            json.dumps(loader.state_dict()),
        )


def in_turn(loaders):
    """Each loader's history of one epoch, read a step at a time as ranks do."""
    steps = list(zip_longest(*map(history, loaders)))
    return [[step[n] for step in steps if step[n]] for n in range(len(loaders))]


def ranks(world_size, **options):
    return [{"rank": rank, "world_size": world_size, **options} for rank in range(world_size)]


@contextlib.contextmanager
def clients(pipe, each, **common):
    """A loader for each of these sets of options."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(fl.Loader(pipe, **common, **options)) for options in each]


def unshared(pipe, each, epochs=1):
    with clients(pipe, each, workers=0) as loaders:
        return [in_turn(loaders) for _ in range(epochs)]


def report(address="local", key=None):
    return fetch_all(addresses.resolve(address, key))


def job_named(name, address="local", key=None):
    (job,) = [job for job in report(address, key)["jobs"] if job["name"] == name]
    return job


def files_in(folder):
    return [path for path in folder.rglob("*") if not path.is_dir()]
