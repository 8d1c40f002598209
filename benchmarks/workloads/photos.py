"""ImageNet's usual training recipe."""

from dataclasses import replace
from functools import partial

from benchmarks.contenders import FEEDLINE, Over, feedline_loader
from benchmarks.opencv_photos import OpenCVPhotos
from benchmarks.peers import tf_data
from benchmarks.peers.sharded_photos import open_litdata, open_webdataset, write_shards
from benchmarks.photo_recipe import TOLERANCE, cropped_photos, normalized, torchvision_dataset
from benchmarks.workload import WORKERS, Contender, OpenLoader, Setup, Workload

BATCH_SIZE = 64


def open_feedline(setup: Setup, cached: bool = False) -> OpenLoader:
    return feedline_loader(normalized(cropped_photos(setup, cached)), BATCH_SIZE)


with_torchvision = Over(torchvision_dataset, BATCH_SIZE)
_with_opencv = Over(OpenCVPhotos, BATCH_SIZE)
_with_cache = Over(partial(OpenCVPhotos, cached=True), BATCH_SIZE)
_open_tf_data = partial(tf_data.open_photos, OpenCVPhotos, BATCH_SIZE)
_open_litdata = partial(open_litdata, BATCH_SIZE)

PHOTOS = Workload(
    "photos",
    "JPEG, random resized crop to 224, flip, normalize, batch 64",
    feedline=Contender(FEEDLINE, open_feedline),
    peers=(
        with_torchvision.torch(target=2, note=", torchvision"),
        _with_opencv.torch(target=1.5, note=", OpenCV"),
        _with_opencv.grain(1.5, threads=WORKERS),
        _with_opencv.spdl(1.5, threads=WORKERS),
        Contender("tf.data", _open_tf_data, 1.5),
        Contender(f"WebDataset, {WORKERS} workers", partial(open_webdataset, BATCH_SIZE), 1.5),
        Contender(f"LitData, processes={WORKERS}", partial(_open_litdata, "process"), 1.5),
        Contender(f"LitData, threads={WORKERS}", partial(_open_litdata, "thread"), 1.5),
    ),
    write_files=write_shards,
    pixel_tolerance=TOLERANCE,
)
CACHED_PHOTOS = Workload(
    "cached",
    "photos, from the second epoch, with decoded images cached where the loader can",
    feedline=Contender(FEEDLINE, partial(open_feedline, cached=True)),
    peers=(
        with_torchvision.torch(target=8, note=", torchvision"),
        _with_cache.grain(2, threads=WORKERS),
        _with_cache.spdl(2, threads=WORKERS),
        Contender("tf.data", partial(_open_tf_data, cached=True), 2),
    ),
    pixel_tolerance=TOLERANCE,
)
TRAINING = replace(
    PHOTOS,
    name="training",
    description="photos, with a training step of 80 ms after each batch",
    peers=tuple(replace(peer, target=None) for peer in PHOTOS.peers),
    step_seconds=0.08,
    columns=("Waited ms/batch", "Trainer µs/batch"),
)
