"""WebDataset and LitData, which read the photographs from shards in their own formats.

Both hand over a batch's JPEGs undecoded, so that `OpenCVPhotos` writes each straight into the
batch.
"""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import shared_tensor, torch_loader
from benchmarks.formats.data import files_in, write_tars
from benchmarks.opencv_photos import OpenCVPhotos
from benchmarks.peers.epochs import Epochs
from benchmarks.workload import WORKERS, Setup

_PHOTOS_A_TAR, _SHUFFLE_BUFFER = 64, 1000
# LitData's workers run dry at the end of each of its epochs, which only short ones would feel.
_PASSES_AN_EPOCH = 64.0


def import_litdata() -> Any:
    # It would otherwise ask PyPI. Local folders make it contact nothing else.
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import litdata

    return litdata


def write_shards(setup: Setup) -> None:
    samples = [(Path(path).read_bytes(), label) for path, label in OpenCVPhotos(setup).files]
    records = ({"jpg": jpeg, "cls": label} for jpeg, label in samples)
    write_tars(setup.format_folder, records, _PHOTOS_A_TAR)
    # The writer behind `optimize`, with the chunk size that its guide advises.
    (folder := setup.format_folder / "litdata").mkdir()
    chunks = import_litdata().streaming.Cache(str(folder), chunk_bytes="64MB")
    for number, sample in enumerate(samples):
        chunks[number] = sample
    chunks.done()
    chunks.merge()


@contextlib.contextmanager
def open_webdataset(batch_size: int, setup: Setup) -> Iterator[Epochs]:
    from webdataset import WebDataset

    photos, tars = OpenCVPhotos(setup), files_in(setup.format_folder, ".tar")
    samples = WebDataset(tars, resampled=setup.shuffle, shardshuffle=False)
    samples = samples.shuffle(_SHUFFLE_BUFFER) if setup.shuffle else samples
    pairs = samples.to_tuple("jpg", "cls").map_tuple(None, int)
    batches = pairs.batched(batch_size, partial(photos.collate, empty=shared_tensor))
    with torch_loader(batches, WORKERS, batch_size=None) as loader:
        yield Epochs(partial(iter, loader), len(photos), batch_size)


@contextlib.contextmanager
def open_litdata(batch_size: int, backend: str, setup: Setup) -> Iterator[Epochs]:
    litdata, photos = import_litdata(), OpenCVPhotos(setup)
    samples = litdata.StreamingDataset(
        str(setup.format_folder / "litdata"),
        shuffle=setup.shuffle,
        batch_decode=1,  # its own choice for JPEGs, but it sees only bytes
        subsample=_PASSES_AN_EPOCH if setup.shuffle else 1.0,
    )
    # Batches that are made in shared memory cost a sixth less CPU than those that it copies there.
    collate = partial(photos.collate, empty=np.empty if backend == "thread" else shared_tensor)
    options = {
        "batch_size": batch_size,
        "collate_fn": collate,
        "backend": backend,
        "shm_coalesce": False,
    }
    with torch_loader(samples, WORKERS, litdata.StreamingDataLoader, **options) as loader:
        yield Epochs(lambda: chain.from_iterable(repeat(loader)), len(photos), batch_size)
