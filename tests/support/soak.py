"""Real processes under random kills and stops: `make soak ARGS="--seconds 600"`."""

import asyncio
import contextlib
import logging
import os
import random
import re
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import click
import numpy as np
import psutil
import soak_save
from sharing import clients, history, ranks

import feedline as fl

WORKERS = 3
FAULTS = {
    ("kill", "worker"): 60,
    ("kill", "workers at once"): 8,
    ("kill", "coordinator"): 8,
    ("kill", "job process"): 4,
    ("kill", "pool"): 4,
    ("pause", "worker"): 8,
    ("pause", "coordinator"): 5,
    ("stop", "worker"): 2,
    ("stop", "coordinator"): 1,
}
# How much the second half's peak may exceed the first half's. Peaks, because each replaced process
# begins small.
GROWTH = {"trainer's MB": 1.1, "MB": 1.15, "descriptors": 1.15, "threads": 1.1}
# Threads for concurrent calls start when they are needed, and end when they are idle.
GROWTH_WITH_OVERLAP = GROWTH | {"threads": 1.5}


async def is_kept(number):
    await asyncio.sleep(0)
    return number % 7 > 0


def pipe(overlap=False):
    """Long tasks, a sequence operation, draws, and batches in shared memory."""
    shards = fl.source(range(12)).shuffle().flat_map(lambda n: range(200 * n, 200 * n + 200))
    numbers = shards.filter(is_kept if overlap else lambda n: n % 7 > 0).shuffle(buffer_size=100)
    images = numbers.random_map(
        lambda n, rng: (rng.random((64, 64), np.float32), n), concurrency=32 if overlap else None
    )
    return images.map(lambda pair: (*pair, random.random())).batch(16).collate()


def role_of(process):
    """The job process forks the workers and the sequencer, which count as workers here."""
    name = process.cmdline()[-2]
    return "worker" if process.parent().cmdline() == process.cmdline() else name


def processes(role):
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, IndexError, OSError, AttributeError):
            if role_of(child) == role.removesuffix("s at once"):
                found.append(child)
    return found


def strike(rng, done):
    (action, role), *_ = rng.choices(list(FAULTS), FAULTS.values())
    victims = processes(role)
    for victim in (
        victims if role == "workers at once" else rng.sample(victims, min(len(victims), 1))
    ):
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(signal.SIGKILL if action == "kill" else signal.SIGSTOP)
            done[action, role] += 1
            if action == "pause":
                time.sleep(rng.random())
                victim.resume()


def megabytes(process, fields):
    """Without libraries, whose share depends on what else the machine runs."""
    sizes = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return sum(map(int, re.findall(rf"(?:{fields}): +(\d+) kB", sizes))) * 1024 / 1e6


def reading(is_shared):
    """None while a process is being replaced."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    with contextlib.suppress(psutil.Error, OSError):
        # The trainer, coordinator, job process and sequencer, and a shared job's pool.
        if len(family) == 4 + is_shared + WORKERS:
            return {
                "trainer's MB": megabytes(family[0], "Anonymous"),
                "MB": sum(megabytes(process, "Pss_Anon|Pss_Shmem") for process in family),
                "descriptors": sum(process.num_fds() for process in family),
                "threads": sum(process.num_threads() for process in family),
            }
    return None


def report(readings, limits):
    """Print the peak of each quarter, and return the names of what grew."""
    grown = []
    for name, limit in limits.items():
        values = [each[name] for each in readings]
        quarters = [max(part) for part in np.array_split(values, 4)]
        click.echo(f"{name:12}" + "".join(f"{value:8.0f}" for value in quarters))
        if max(quarters[2:]) > limit * max(quarters[:2]):
            grown.append(name)
    return grown


@click.command(context_settings={"show_default": True})
@click.option("--seconds", default=600.0)
@click.option("--gap", default=1.5, help="The mean seconds between faults.")
@click.option("--seed", default=0)
@click.option("--share", is_flag=True, help="Read with three clients of one shared job.")
@click.option("--overlap", is_flag=True, help="Make calls concurrently, in threads and async.")
@click.option("--save", is_flag=True, help="Kill saves, and compare their files.")
def main(seconds, gap, seed, share, overlap, save):
    """Compare the stream with that of workers=0, and watch memory, descriptors and threads."""
    logging.getLogger("feedline").setLevel(logging.ERROR)
    if save:
        soak_save.soak(seconds, random.Random(seed))
        return
    rng, done, readings, over = random.Random(seed), Counter(), [], threading.Event()

    def make_trouble():
        while not over.wait(rng.uniform(0, 2 * gap)):
            readings.extend(filter(None, [reading(share)]))
            strike(rng, done)

    trouble, batches = threading.Thread(target=make_trouble), 0
    # Two ranks, and a twin of the first.
    each = [*ranks(2), ranks(2)[0]] if share else [{}]
    name, deadline = f"soak {os.getpid()}" if share else None, time.monotonic() + seconds
    with (
        clients(pipe(), each, workers=0, seed=seed) as references,
        clients(pipe(overlap), each, workers=WORKERS, seed=seed, share=name) as loaders,
    ):
        trouble.start()
        try:
            while time.monotonic() < deadline or len(readings) < 4:
                for step in zip(*map(history, loaders + references), strict=True):
                    if step[: len(each)] != step[len(each) :]:
                        raise click.ClickException(f"The streams differ at {references[0].info}.")
                    batches += len(each)
        finally:
            over.set()
            trouble.join()
    epochs = loaders[0].info.epoch + 1
    click.echo(f"{batches:,} batches in {epochs:,} epochs equal those of workers=0.")
    for (action, role), number in sorted(done.items()):
        click.echo(f"{number:6} x {action} {role}")
    click.echo("Peaks over all processes, by quarter:")
    if grown := report(readings, GROWTH_WITH_OVERLAP if overlap else GROWTH):
        raise click.ClickException(f"These grew: {', '.join(grown)}.")
    if left := psutil.Process().children(recursive=True):
        raise click.ClickException(f"These were left behind: {left}.")


if __name__ == "__main__":
    main()
