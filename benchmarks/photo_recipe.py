"""ImageNet's usual training recipe in Feedline and in torchvision, which is imported on demand."""

from typing import Any

import feedline as fl
from benchmarks.opencv_photos import MEAN, SIZE, STDDEV
from benchmarks.workload import Setup
from feedline import datasets, transforms, vision

# Two grey levels, after normalization.
TOLERANCE = 2 / 255 / min(STDDEV)
# Where a peer shrinks images without antialiasing, or reads JPEGs that were encoded again.
LOOSE_TOLERANCE = 2 * TOLERANCE


def augmentation(setup: Setup) -> tuple[dict[str, Any], float]:
    """The crop's options and the flip's probability. Both are fixed to check the data."""
    return ({}, 0.5) if setup.shuffle else ({"scale": (9, 9), "ratio": (1, 1)}, 1)


def cropped_photos(setup: Setup, cached: bool = False, source: fl.Pipe | None = None) -> fl.Pipe:
    crop, flip = augmentation(setup)
    source = datasets.ImageFolder(setup.photo_folder) if source is None else source
    pipe = source.map(vision.Decode())
    pipe = pipe.cache() if cached else pipe
    pipe = pipe.shuffle() if setup.shuffle else pipe
    return pipe.map(vision.RandomResizedCrop(SIZE, **crop)).map(vision.RandomHorizontalFlip(flip))


def normalized(photos: fl.Pipe) -> fl.Pipe:
    return photos.map(vision.ToTensor()).map(transforms.Normalize(MEAN, STDDEV))


def torchvision_dataset(setup: Setup) -> Any:
    from torchvision import transforms as tv
    from torchvision.datasets import ImageFolder

    crop, flip = augmentation(setup)
    steps = [tv.RandomResizedCrop(SIZE, **crop), tv.RandomHorizontalFlip(flip), tv.ToTensor()]
    return ImageFolder(setup.photo_folder, tv.Compose([*steps, tv.Normalize(MEAN, STDDEV)]))
