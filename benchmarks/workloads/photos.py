"""ImageNet's usual training recipe."""

from dataclasses import replace
from functools import partial
from typing import Any

import torchvision
from torchvision import transforms as tv

import feedline as fl
from benchmarks.contenders import FEEDLINE, Over, feedline_loader
from benchmarks.opencv_photos import MEAN, SIZE, STDDEV, OpenCVPhotos
from benchmarks.peers import tf_data
from benchmarks.workload import WORKERS, Contender, OpenLoader, Setup, Workload
from feedline import datasets, transforms, vision

BATCH_SIZE = 64
# Two grey levels, after normalization.
TOLERANCE = 2 / 255 / min(STDDEV)


def augmentation(setup: Setup) -> tuple[dict[str, Any], float]:
    """The crop's options and the flip's probability. Both are fixed to check the data."""
    return ({}, 0.5) if setup.shuffle else ({"scale": (9, 9), "ratio": (1, 1)}, 1)


def cropped_photos(setup: Setup, cached: bool = False) -> fl.Pipe:
    crop, flip = augmentation(setup)
    pipe = datasets.ImageFolder(setup.photo_folder).map(vision.Decode())
    pipe = pipe.cache() if cached else pipe
    pipe = pipe.shuffle() if setup.shuffle else pipe
    return pipe.map(vision.RandomResizedCrop(SIZE, **crop)).map(vision.RandomHorizontalFlip(flip))


def open_feedline(setup: Setup, cached: bool = False) -> OpenLoader:
    pipe = cropped_photos(setup, cached).map(vision.ToTensor())
    return feedline_loader(pipe.map(transforms.Normalize(MEAN, STDDEV)), BATCH_SIZE)


def torchvision_dataset(setup: Setup) -> Any:
    crop, flip = augmentation(setup)
    steps = [tv.RandomResizedCrop(SIZE, **crop), tv.RandomHorizontalFlip(flip), tv.ToTensor()]
    recipe = tv.Compose([*steps, tv.Normalize(MEAN, STDDEV)])
    return torchvision.datasets.ImageFolder(setup.photo_folder, recipe)


with_torchvision = Over(torchvision_dataset, BATCH_SIZE)
_with_opencv = Over(OpenCVPhotos, BATCH_SIZE)
_with_cache = Over(partial(OpenCVPhotos, cached=True), BATCH_SIZE)
_open_tf_data = partial(tf_data.open_photos, OpenCVPhotos, BATCH_SIZE)

PHOTOS = Workload(
    "photos",
    "JPEG, random resized crop to 224, flip, normalize, batch 64",
    feedline=Contender(FEEDLINE, open_feedline),
    peers=(
        with_torchvision.torch(target=2, note=", torchvision"),
        _with_opencv.torch(target=1.15, note=", OpenCV"),
        _with_opencv.grain(1.15, threads=WORKERS),
        _with_opencv.spdl(1.15, threads=WORKERS),
        Contender("tf.data", _open_tf_data, 1.15),
    ),
    pixel_tolerance=TOLERANCE,
)
CACHED_PHOTOS = Workload(
    "cached",
    "photos, from the second epoch, with decoded images cached where the loader can",
    feedline=Contender(FEEDLINE, partial(open_feedline, cached=True)),
    peers=(
        with_torchvision.torch(target=8, note=", torchvision"),
        _with_cache.grain(threads=WORKERS),
        _with_cache.spdl(threads=WORKERS),
        Contender("tf.data", partial(_open_tf_data, cached=True)),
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
