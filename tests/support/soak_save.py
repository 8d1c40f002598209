"""Saves under random kills of the writer and its processes, for `soak.py --save`."""

import contextlib
import hashlib
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
import numpy as np
import psutil

import feedline as fl
from feedline.saving import writing

_KILLS_A_SAVE = 6


def document(number, rng):
    time.sleep(0.0005)
    return {"number": number, "ids": rng.integers(0, 128_256, number % 300, np.int32)}


def save(folder, workers):
    """A long task, a filter, a sequence operation and draws, in many small files."""
    writing.LARGEST_FILE = 20_000
    shards = fl.source(range(8)).flat_map(lambda n: range(250 * n, 250 * n + 250))
    numbers = shards.filter(lambda n: n % 7 > 0).skip(0).shuffle(buffer_size=100)
    numbers.random_map(document).save(folder, workers=workers)


def digests(folder):
    files = sorted(Path(folder).glob("*.arrow"))
    return [(file.name, hashlib.sha256(file.read_bytes()).digest()) for file in files]


def writer_of(folder, workers):
    return psutil.Popen([sys.executable, __file__, folder, str(workers)], stdin=subprocess.DEVNULL)


def wait_for_change(folder, writer):
    before = set(Path(folder).glob("*"))
    while writer.poll() is None and set(Path(folder).glob("*")) == before:
        time.sleep(0.002)


def save_under_kills(folder, expected, rng, done):
    """Two writers compete for the folder, as ranks do."""
    writers = [writer_of(folder, 2), writer_of(folder, 1)]
    try:
        for _ in range(_KILLS_A_SAVE):
            wait_for_change(folder, writers[0])
            time.sleep(rng.uniform(0, 0.05))
            if not (running := [each for each in writers if each.poll() is None]):
                break
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                writer = max(running, key=lambda each: len(each.children()))
                if done["writer"] and rng.random() < 0.5:
                    rng.choice(writer.children(recursive=True)).kill()
                    done["worker or its service"] += 1
                    continue
                writer.kill()
                writer.wait()
                done["writer"] += 1
                writers[writers.index(writer)] = writer_of(folder, rng.randint(0, 2))
            with contextlib.suppress(fl.FeedlineError):
                fl.datasets.Arrow(folder)
                if digests(folder) != expected:
                    raise click.ClickException("A folder that isn't whole has opened.")
        if any(each.wait() for each in writers):
            raise click.ClickException("A save that wasn't killed has failed.")
    finally:
        for writer in writers:
            if writer.poll() is None:
                writer.kill()
    if digests(folder) != expected:
        raise click.ClickException("The files differ from those of a save without kills.")


def soak(seconds, rng):
    done, saves, deadline = Counter(), 0, time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        writer_of(folder, 0).wait()
        expected = digests(folder)
    if len(expected) < _KILLS_A_SAVE:
        raise click.ClickException(f"The save made only {len(expected)} files.")
    while not saves or time.monotonic() < deadline:
        with tempfile.TemporaryDirectory() as folder:
            save_under_kills(folder, expected, rng, done)
        saves += 1
    click.echo(f"{saves:,} saves of {len(expected)} files equal one without kills.")
    for role, number in sorted(done.items()):
        click.echo(f"{number:6} x kill {role}")


if __name__ == "__main__":
    save(sys.argv[1], int(sys.argv[2]))
