"""ImageNet's usual training recipe."""

import random
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
import torchvision
from torchvision import transforms as tv

import feedline as fl
from benchmarks.dataset_loaders import FEEDLINE, feedline_loader, torch_loader
from benchmarks.workload import WORKERS, Contender, OpenLoader, Setup, Workload
from feedline import datasets, transforms, vision

SIZE, BATCH_SIZE = 224, 64
MEAN, STDDEV = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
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


class OpenCVPhotos:
    """The same recipe as a user who cares about speed writes it."""

    def __init__(self, setup: Setup) -> None:
        self.files = torchvision.datasets.ImageFolder(setup.photo_folder).samples
        crop, self.flip = augmentation(setup)
        self.crop = tv.RandomResizedCrop(SIZE, **crop)
        self.scale = 1 / (255 * np.array(STDDEV, np.float32)[:, None, None])
        self.shift = (np.array(MEAN, np.float32) / np.array(STDDEV, np.float32))[:, None, None]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        cv2.setNumThreads(1)
        path, label = self.files[index]
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        planes = torch.from_numpy(image).permute(2, 0, 1)
        top, left, height, width = self.crop.get_params(planes, self.crop.scale, self.crop.ratio)
        method = cv2.INTER_AREA if max(height, width) > 1.5 * SIZE else cv2.INTER_LINEAR
        box = image[top : top + height, left : left + width]
        image = cv2.resize(box, (SIZE, SIZE), interpolation=method)
        if random.random() < self.flip:
            image = cv2.flip(image, 1)
        tensor = np.array(cv2.split(image), np.float32)
        tensor *= self.scale
        tensor -= self.shift
        return tensor, label


def open_torch(make_dataset: Any, setup: Setup) -> OpenLoader:
    return torch_loader(make_dataset(setup), WORKERS, batch_size=BATCH_SIZE, shuffle=setup.shuffle)


def _torchvision(target: float) -> Contender:
    name = f"torch, {WORKERS} workers, torchvision"
    return Contender(name, partial(open_torch, torchvision_dataset), target)


PHOTOS = Workload(
    "photos",
    "JPEG, random resized crop to 224, flip, normalize, batch 64",
    feedline=Contender(FEEDLINE, open_feedline),
    peers=(
        _torchvision(2.0),
        Contender(f"torch, {WORKERS} workers, OpenCV", partial(open_torch, OpenCVPhotos)),
    ),
    pixel_tolerance=TOLERANCE,
)
CACHED_PHOTOS = Workload(
    "cached",
    "photos, from the second epoch with a cache after Decode",
    feedline=Contender(FEEDLINE, partial(open_feedline, cached=True)),
    peers=(_torchvision(8.0),),
    pixel_tolerance=TOLERANCE,
)
