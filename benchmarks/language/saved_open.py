"""Whether the start and the memory of a saved corpus depend on how many documents it has."""

import math
import os
import time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import feedline as fl
from benchmarks.isolation import in_bare_process
from benchmarks.language.gpt2 import EOS
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup, ratios
from benchmarks.ranks.corpus import BATCH_SIZE, ROW_LENGTH
from benchmarks.timing import family
from benchmarks.workload import WORKERS
from feedline import datasets
from feedline.datasets.saved.manifest import read_manifest, write_manifest

_SMALL, _LARGE = 10**6, 10**8
# A save's first files are small. This many documents reach one of the full size.
_WRITTEN = 80_000
_DOCUMENT_TOKENS, _STEPS = 500, 1000


def _write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 2 * _DOCUMENT_TOKENS, _WRITTEN)
    tokens = rng.integers(0, EOS, lengths.sum(), np.int32)
    fl.source(np.split(tokens, lengths.cumsum()[:-1])).save(folder, workers=0)


def _linked(written: Path, documents: int) -> Path:
    """At least so many documents, in files of the full size that take no room on the disk."""
    (folder := written.with_name(f"saved-{documents}")).mkdir()
    manifest = read_manifest(str(written))
    full = max(manifest.files, key=lambda entry: entry.bytes)
    entries = [full._replace(name=f"{n:06}.arrow") for n in range(math.ceil(documents / full.rows))]
    for entry in entries:
        os.link(written / full.name, folder / entry.name)
    write_manifest(str(folder), manifest._replace(files=entries))
    return folder


def _allocated_bytes() -> int:
    """Of all processes. Mapped files are left out, since the hard links share their pages."""
    lines = (
        line
        for process in family()
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
    )
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon:"))


def _run(folder: Path) -> tuple[float, float, float, float]:
    """Seconds to the length and to the first batch, and the pace and MB of some more batches."""
    began = time.perf_counter()
    len(documents := datasets.Arrow(folder))
    opened = time.perf_counter() - began
    rows = documents.shuffle().pack(ROW_LENGTH, eos=EOS)
    with fl.Loader(rows.batch(BATCH_SIZE).collate(), workers=WORKERS) as loader:
        next(batches := iter(loader))
        first = time.perf_counter() - began
        tokens = sum(batch["tokens"].size for batch in islice(batches, _STEPS))
        rate = tokens / (time.perf_counter() - began - first)
        return opened, first, rate / 1e6, _allocated_bytes() / 1e6


def _measure(setup: Setup) -> list[Figure]:
    in_bare_process(_write, written := setup.folder / "saved-open")
    runs = {}
    for documents in _SMALL, setup.scaled(_LARGE, 2 * _SMALL):
        folder = _linked(written, documents)
        name = f"{documents:,} documents in {len(list(folder.glob('*.arrow'))):,} files"
        runs[name] = partial(in_bare_process, _run, folder)
    figures, baseline = [], None
    for name, rounds in zip(runs, setup.in_turns(runs), strict=True):
        opened, first, rate, memory = zip(*rounds, strict=True)
        figures.append(Figure(f"{name}: seconds to open", opened, at_most=1))
        figures.append(Figure("  to the first batch, with the workers' start", first))
        figures.append(Figure("  million tokens a second after it", rate))
        figures.append(Figure("  allocated MB", memory))
        if baseline:
            # The margin is for the noise of prefetching.
            figures.append(Figure("  over that of the small folder", ratios(memory, baseline), 1.1))
        baseline = baseline or memory
    return figures


SAVED_OPEN = Benchmark(
    "saved-open", f"a saved folder, shuffle, pack, batch; memory after {_STEPS:,} steps", _measure
)
