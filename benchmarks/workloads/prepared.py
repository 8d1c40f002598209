"""`photos` from a folder that `Encode` and `save` have prepared."""

from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.contenders import FEEDLINE, feedline_loader
from benchmarks.opencv_photos import OpenCVPhotos
from benchmarks.peers.sharded_photos import open_litdata, write_shards
from benchmarks.peers.spdl import open_spdl
from benchmarks.photo_recipe import LOOSE_TOLERANCE, cropped_photos, normalized
from benchmarks.workload import WORKERS, Contender, OpenLoader, Setup, Workload
from benchmarks.workloads.photos import BATCH_SIZE
from feedline import datasets, vision


def write_prepared(setup: Setup) -> None:
    """The peers get the saved JPEGs as files, and both kinds of JPEG in their own formats."""
    photos = datasets.ImageFolder(setup.photo_folder).map(vision.Decode()).map(vision.Encode())
    prepared = _prepared(setup)
    for number, (jpeg, label) in enumerate(photos.save(setup.format_folder / "saved")):
        path = prepared.photo_folder / f"class{label}" / f"{number:04}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg)
    write_shards(setup)
    write_shards(prepared)


def _prepared(setup: Setup) -> Setup:
    folder = setup.format_folder / "prepared"
    return replace(setup, photo_folder=folder / "classes", format_folder=folder)


def open_feedline(setup: Setup) -> OpenLoader:
    saved = datasets.Arrow(setup.format_folder / "saved")
    return feedline_loader(normalized(cropped_photos(setup, source=saved)), BATCH_SIZE)


def _on_prepared(open_peer: Any, setup: Setup) -> OpenLoader:
    return open_peer(_prepared(setup))


_PEERS = {
    f"SPDL, threads={WORKERS}": partial(open_spdl, OpenCVPhotos, BATCH_SIZE, threads=WORKERS),
    f"LitData, threads={WORKERS}": partial(open_litdata, BATCH_SIZE, "thread"),
}

PREPARED_PHOTOS = Workload(
    "photos-prepared",
    "photos, from JPEGs that Encode and save have prepared",
    feedline=Contender(FEEDLINE, open_feedline),
    peers=(
        *(Contender(f"{name}, originals", peer, 2.5) for name, peer in _PEERS.items()),
        *(
            Contender(f"{name}, prepared", partial(_on_prepared, peer), 1.5)
            for name, peer in _PEERS.items()
        ),
    ),
    write_files=write_prepared,
    pixel_tolerance=LOOSE_TOLERANCE,
)
