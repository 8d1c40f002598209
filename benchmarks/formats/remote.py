"""Tars on a slow server, with the disk cache, beside the same tars on the local disk."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import feedline as fl
from benchmarks.agreement import Disagreement
from benchmarks.formats.data import PHOTOS_A_TAR, files_in, write_photo_tars
from benchmarks.formats.pipes import photo_batches
from benchmarks.isolation import in_fresh_process
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup, ratios
from benchmarks.ranks.file_server import FileServer, serving
from benchmarks.workload import WORKERS

TARS, DELAY_SECONDS = 16, 0.05


class _Epoch(NamedTuple):
    samples_a_second: float
    first_batch_seconds: float
    downloaded: int = 0


def _timed(tars: list[str], cache_dir: str | None, epoch: int) -> _Epoch:
    """From the making of the source to the last batch."""
    start, labels, times = time.perf_counter(), [], []
    with fl.Loader(photo_batches(tars, True), workers=WORKERS, cache_dir=cache_dir) as loader:
        loader.set_epoch(epoch)
        for _, batch in loader:
            labels += batch.tolist()
            times.append(time.perf_counter() - start)
    if not np.array_equal(np.sort(labels), np.arange(TARS * PHOTOS_A_TAR)):
        raise Disagreement(f"remote: an epoch of {tars[0]} and the rest loses or repeats samples.")
    return _Epoch(len(labels) / times[-1], times[0])


def _remote_epochs(server: FileServer) -> list[_Epoch]:
    """Each has its own processes, so that only the disk can carry anything over."""
    epochs = []
    with tempfile.TemporaryDirectory(prefix="feedline-cache-") as cache_dir:
        for number in range(2):
            before = server.sent().total()
            epoch = in_fresh_process(_timed, server.urls(0), cache_dir, number)
            epochs.append(epoch._replace(downloaded=server.sent().total() - before))
    return epochs


def _measure(setup: Setup) -> list[Figure]:
    write_photo_tars(TARS, setup.folder, setup.photo_folder)
    tars = files_in(setup.folder, ".tar")
    contents = {path.name: path.read_bytes() for path in map(Path, tars)}
    with serving(contents, DELAY_SECONDS) as server:
        local, remote = setup.in_turns(
            {
                "local": partial(in_fresh_process, _timed, tars, None, 0),
                "remote": partial(_remote_epochs, server),
            }
        )
    first, second = zip(*remote, strict=True)
    size = sum(map(len, contents.values()))
    at_hand, cold, warm = ([e.samples_a_second for e in each] for each in (local, first, second))
    return [
        Figure("Samples/s, local", at_hand),
        Figure("Samples/s, first remote epoch", cold),
        Figure("  over the local speed", ratios(cold, at_hand), at_least=0.8),
        Figure("Samples/s, second remote epoch", warm),
        Figure("  over the local speed", ratios(warm, at_hand), at_least=0.9),
        Figure("Seconds to the first batch, local", [e.first_batch_seconds for e in local]),
        Figure("Seconds to the first batch, remote", [e.first_batch_seconds for e in first]),
        Figure(
            f"Download over the {size / 1e6:.0f} MB of tars, first epoch",
            [epoch.downloaded / size for epoch in first],
        ),
        Figure("Bytes downloaded, second epoch", [e.downloaded for e in second], at_most=0),
    ]


REMOTE = Benchmark(
    "remote",
    f"{TARS} tars of JPEGs over HTTP, {DELAY_SECONDS * 1e3:.0f} ms a request, with cache_dir",
    _measure,
)
