"""timm's training recipe: crop, flip, RandAugment, erasing, and MixUp or CutMix."""

import contextlib
import math
import multiprocessing
import random
from functools import partial
from typing import Any

import cv2
import numpy as np

import feedline as fl
from benchmarks.contenders import FEEDLINE, Over
from benchmarks.opencv_photos import MEAN, SIZE, STDDEV, OpenCVPhotos
from benchmarks.peers.albumentations import crop_and_flip, import_albumentations, rand_augment
from benchmarks.peers.torch_batches import open_torch_batches
from benchmarks.photo_recipe import LOOSE_TOLERANCE, augmentation, cropped_photos, normalized
from benchmarks.workload import WORKERS, Contender, OpenLoader, Setup, Workload
from feedline import transforms, vision

BATCH_SIZE, CLASSES = 64, 1000
# DeiT's settings.
ERASING, MIXUP, CUTMIX, SMOOTHING = 0.25, 0.8, 1.0, 0.1


def open_feedline(setup: Setup) -> OpenLoader:
    pipe = cropped_photos(setup)
    if setup.shuffle:
        pipe = pipe.map(vision.RandAugment()).map(vision.RandomErasing(ERASING))
    options = {"num_classes": CLASSES, "p": float(setup.shuffle), "label_smoothing": SMOOTHING}
    mix = transforms.RandomChoice(
        [vision.MixUp(MIXUP, **options), vision.CutMix(CUTMIX, **options)]
    )
    return fl.Loader(normalized(pipe).batch(BATCH_SIZE).collate().map(mix), workers=WORKERS, seed=0)


def open_timm(setup: Setup) -> OpenLoader:
    """As its training script does, but the prefetcher normalizes and erases on the CPU."""
    import torch
    from timm.data import FastCollateMixup, ImageDataset, create_loader

    # `create_loader` takes no start method, and forked workers share the data set's memory.
    multiprocessing.set_start_method("fork", force=True)
    crop, flip = augmentation(setup)
    policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": ERASING} if setup.shuffle else {}
    mix = FastCollateMixup(
        MIXUP, CUTMIX, prob=float(setup.shuffle), label_smoothing=SMOOTHING, num_classes=CLASSES
    )
    loader = create_loader(
        ImageDataset(str(setup.photo_folder)),
        SIZE,
        BATCH_SIZE,
        is_training=True,
        hflip=flip,
        color_jitter=None,
        mean=MEAN,
        std=STDDEV,
        num_workers=WORKERS,
        collate_fn=mix,
        device=torch.device("cpu"),
        # So that the workers don't run dry between epochs.
        use_multi_epochs_loader=setup.shuffle,
        **crop,
        **policy,
    )
    if not setup.shuffle:
        loader.loader.batch_sampler.sampler = range(len(loader.dataset))
    # The prefetcher's threads would spin on the workers' cores.
    torch.set_num_threads(1)
    return contextlib.nullcontext(loader)


class AlbumentationsPhotos(OpenCVPhotos):
    """It mixes uint8, and normalizes straight into the batch."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        a, steps = import_albumentations(), crop_and_flip(setup, SIZE)
        self._transform = a.Compose(
            [*steps, rand_augment(), a.Erasing(p=ERASING)] if setup.shuffle else steps
        )

    def read_many(self, indices: Any, empty: Any = np.empty) -> tuple[Any, Any]:
        images = [self.augmented(index) for index in indices]
        labels = np.full((len(images), CLASSES), SMOOTHING / CLASSES, np.float32)
        labels[range(len(images)), [self.files[index][1] for index in indices]] += 1 - SMOOTHING
        share, mix = random.choice((_mixup, _cutmix))() if self.is_random else (1, lambda a, _: a)
        batch = empty((len(images), 3, SIZE, SIZE), np.dtype(np.float32))
        for place, row in enumerate(np.asarray(batch)):
            self._write(mix(images[place], images[place - 1]), row)
        return batch, share * labels + (1 - share) * np.roll(labels, 1, axis=0)

    def _augment(self, image: Any) -> Any:
        return self._transform(image=image)["image"]


def _mixup() -> tuple[float, Any]:
    share = random.betavariate(MIXUP, MIXUP)
    return share, lambda image, other: cv2.addWeighted(image, share, other, 1 - share, 0)


def _cutmix() -> tuple[float, Any]:
    reach = int(SIZE * math.sqrt(1 - random.betavariate(CUTMIX, CUTMIX)) / 2)
    centre = random.randrange(SIZE), random.randrange(SIZE)
    box = tuple(slice(max(middle - reach, 0), min(middle + reach, SIZE)) for middle in centre)

    def paste(image: Any, other: Any) -> Any:
        image = image.copy()
        image[box] = other[box]
        return image

    return 1 - math.prod(side.stop - side.start for side in box) / SIZE**2, paste


RECIPE = Workload(
    "recipe",
    "photos, with RandAugment, erasing, and MixUp or CutMix",
    feedline=Contender(FEEDLINE, open_feedline),
    peers=(
        Contender(f"timm, {WORKERS} workers", open_timm, 2),
        Contender(
            f"torch, {WORKERS} workers, Albumentations",
            partial(open_torch_batches, AlbumentationsPhotos, BATCH_SIZE),
            1.3,
        ),
        Over(AlbumentationsPhotos, BATCH_SIZE).spdl(1.3, ", Albumentations", threads=WORKERS),
    ),
    pixel_tolerance=LOOSE_TOLERANCE,
)
