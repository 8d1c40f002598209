"""DINO's ten views of each photograph."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from benchmarks.contenders import FEEDLINE, Over, feedline_loader
from benchmarks.opencv_photos import MEAN, STDDEV, OpenCVPhotos
from benchmarks.peers.albumentations import crop_and_flip, import_albumentations
from benchmarks.peers.torch_batches import open_torch_batches
from benchmarks.photo_recipe import LOOSE_TOLERANCE, augmentation, normalized
from benchmarks.workload import WORKERS, Batch, Contender, Setup, Workload
from feedline import datasets, transforms, vision

BATCH_SIZE = 16
JITTER, KERNEL = (0.4, 0.4, 0.2, 0.1), 9


class View(NamedTuple):
    """Its crop, and the probability of each later step."""

    size: int
    scale: tuple[float, float]
    blur: float
    solarize: float = 0
    jitter: float = 0.8
    grayscale: float = 0.2
    sigma: tuple[float, float] = (0.1, 2)


def views(setup: Setup) -> list[View]:
    """To check the data, each is blurred alike and keeps its colours."""
    ten = [View(224, (0.4, 1), 1), View(224, (0.4, 1), 0.1, 0.2), *[View(96, (0.05, 0.4), 0.5)] * 8]
    return ten if setup.shuffle else [View(v.size, v.scale, 1, 0, 0, 0, (1.5, 1.5)) for v in ten]


def _view_steps(setup: Setup, view: View, images: Any, general: Any, blur: Any) -> Any:
    """Feedline and torchvision have the same names and arguments."""
    crop, flip = augmentation(setup)
    return [
        images.RandomResizedCrop(view.size, **{"scale": view.scale} | crop),
        images.RandomHorizontalFlip(flip),
        general.RandomApply([images.ColorJitter(*JITTER)], view.jitter),
        images.RandomGrayscale(view.grayscale),
        general.RandomApply([blur], view.blur),
        images.RandomSolarize(128, view.solarize),
    ]


@dataclass
class _Flattened:
    loader: Iterable[Any]

    def __iter__(self) -> Iterator[Batch]:
        return ((*images, labels) for images, labels in self.loader)


@contextlib.contextmanager
def open_feedline(setup: Setup) -> Iterator[Iterable[Batch]]:
    each = [
        transforms.Compose(
            _view_steps(setup, view, vision, transforms, vision.GaussianBlur(KERNEL, view.sigma))
        )
        for view in views(setup)
    ]
    pipe = datasets.ImageFolder(setup.photo_folder)
    pipe = (pipe.shuffle() if setup.shuffle else pipe).map(vision.Decode()).map(vision.Views(each))
    with feedline_loader(normalized(pipe), BATCH_SIZE) as loader:
        yield _Flattened(loader)


def _pillow_blur(sigma: tuple[float, float], image: Any) -> Any:
    """As DINO's own code does. It is faster than torchvision's blur."""
    return image.filter(ImageFilter.GaussianBlur(random.uniform(*sigma)))


class _Views(OpenCVPhotos):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._views = views(setup)

    def read_many(self, indices: Any, empty: Any = np.empty) -> Any:
        shapes = ((len(indices), 3, view.size, view.size) for view in self._views)
        batches = [empty(shape, np.dtype(np.float32)) for shape in shapes]
        for index, *rows in zip(indices, *map(np.asarray, batches), strict=True):
            self._write_views(self.files[index][0], rows)
        return *batches, np.array([self.files[index][1] for index in indices])

    def _write_views(self, path: str, rows: list[Any]) -> None:
        raise NotImplementedError


class TorchvisionViews(_Views):
    def __init__(self, setup: Setup) -> None:
        from torchvision import transforms as tv

        super().__init__(setup)
        last = tv.ToTensor(), tv.Normalize(MEAN, STDDEV, inplace=True)
        self._transforms = [
            tv.Compose(
                [*_view_steps(setup, view, tv, tv, partial(_pillow_blur, view.sigma)), *last]
            )
            for view in self._views
        ]

    def _write_views(self, path: str, rows: list[Any]) -> None:
        image = Image.open(path).convert("RGB")
        for transform, row in zip(self._transforms, rows, strict=True):
            row[...] = transform(image).numpy()


class AlbumentationsViews(_Views):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        a = import_albumentations()
        self._transforms = [
            a.Compose(
                [
                    *crop_and_flip(setup, view.size, view.scale),
                    a.ColorJitter(*JITTER, p=view.jitter),
                    a.ToGray(p=view.grayscale),
                    a.GaussianBlur((KERNEL, KERNEL), view.sigma, p=view.blur),
                    a.Solarize((0.5, 0.5), p=view.solarize),
                ]
            )
            for view in self._views
        ]

    def _write_views(self, path: str, rows: list[Any]) -> None:
        image = self._decoded(path)
        for transform, row in zip(self._transforms, rows, strict=True):
            self._write(transform(image=image)["image"], row)


DINO = Workload(
    "dino",
    "JPEG, 2 views of 224 and 8 of 96, with jitter, grey, blur and solarize, batch 16",
    feedline=Contender(FEEDLINE, open_feedline),
    peers=(
        Contender(
            f"torch, {WORKERS} workers, torchvision",
            partial(open_torch_batches, TorchvisionViews, BATCH_SIZE),
            4,
        ),
        Contender(
            f"torch, {WORKERS} workers, Albumentations",
            partial(open_torch_batches, AlbumentationsViews, BATCH_SIZE),
            1.3,
        ),
        Over(AlbumentationsViews, BATCH_SIZE).spdl(1.3, ", Albumentations", threads=WORKERS),
    ),
    pixel_tolerance=LOOSE_TOLERANCE,
)
