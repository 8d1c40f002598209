"""Multi-scale training for detection and segmentation, with torchvision's v2 transforms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedline as fl
from benchmarks.contenders import FEEDLINE, Over, shared_tensor, torch_loader
from benchmarks.workload import WORKERS, Batch, Contender, OpenLoader, Setup, Workload
from feedline import vision
from feedline.batchify import Group, Pad

BATCH_SIZE = 8
ROUND_TO = 32
IGNORED = 255


def recipe(setup: Setup) -> Any:
    """Its draws are fixed to check the data."""
    sizes, flip = (range(320, 513, 32), 0.5) if setup.shuffle else ([416], 1)
    return v2.Compose(
        [
            v2.RandomHorizontalFlip(flip),
            v2.RandomShortestSize(list(sizes), max_size=800),
            v2.SanitizeBoundingBoxes(),
            v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
        ]
    )


class Annotated:
    """Each photograph's bytes, with 1 to 14 boxes, their labels, and a mask painted from them."""

    def __init__(self, setup: Setup) -> None:
        rng = np.random.default_rng(0)
        self._records = []
        for path in sorted(setup.photo_folder.rglob("*.jpg")):
            with Image.open(path) as image:
                size = image.size
            count = rng.integers(1, 15)
            boxes = np.sort(rng.integers(0, size, (count, 2, 2)), axis=1).reshape(count, 4)
            self._records.append((path, size[::-1], boxes, rng.integers(1, 81, count)))

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Any:
        path, size, boxes, labels = self._records[index]
        mask = np.zeros(size, np.uint8)
        for (left, top, right, bottom), label in zip(boxes.tolist(), labels, strict=True):
            mask[top:bottom, left:right] = label
        return path.read_bytes(), mask, boxes.astype(np.float32), labels


def open_feedline(setup: Setup) -> OpenLoader:
    pipe = fl.source(Annotated(setup))
    pipe = (pipe.shuffle() if setup.shuffle else pipe).map(
        vision.Decode(apply_exif_orientation=False)
    )
    pipe = pipe.map(vision.Torchvision(recipe(setup), mask=1, boxes=2, labels=3))
    rounded = [Pad(value, round_to=ROUND_TO, axes=(0, 1)) for value in (0, IGNORED)]
    padding = *rounded, Pad(), Pad(-1)
    return fl.Loader(pipe.batch(BATCH_SIZE).collate(Group(padding)), workers=WORKERS, seed=0)


class Augmented(Annotated):
    """The peers' data set. Channels stay last in memory, where torch resizes fastest."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._recipe = recipe(setup)
        cv2.setNumThreads(0)
        torch.set_num_threads(1)

    def __getitem__(self, index: int) -> Any:
        data, mask, boxes, labels = super().__getitem__(index)
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
        pixels = torch.from_numpy(cv2.imdecode(np.frombuffer(data, np.uint8), flags))
        sample = {
            "image": tv_tensors.Image(pixels.permute(2, 0, 1)),
            "mask": tv_tensors.Mask(mask),
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=mask.shape),
            "labels": torch.from_numpy(labels),
        }
        image, *others = (field.numpy() for field in self._recipe(sample).values())
        return image.transpose(1, 2, 0), *others

    def read_many(self, indices: np.ndarray) -> Batch:
        return padded([self[index] for index in indices.tolist()], np.empty)


def padded(samples: Sequence[Any], empty: Any) -> Batch:
    images, masks, boxes, labels = zip(*samples, strict=True)
    size = -(-np.max([mask.shape for mask in masks], axis=0) // ROUND_TO) * ROUND_TO
    most = max(map(len, labels))
    batch = []
    for arrays, shape, value in (
        (images, (*size, 3), 0),
        (masks, size, IGNORED),
        (boxes, (most, 4), 0),
        (labels, (most,), -1),
    ):
        batch.append(empty((len(arrays), *map(int, shape)), arrays[0].dtype))
        for row, array in zip(np.asarray(batch[-1]), arrays, strict=True):
            row[tuple(map(slice, array.shape))] = array
            row[len(array) :] = value
            if array.ndim > 1:
                row[: len(array), array.shape[1] :] = value
    return batch


def open_torch(setup: Setup) -> OpenLoader:
    options = {"batch_size": BATCH_SIZE, "shuffle": setup.shuffle}
    return torch_loader(
        Augmented(setup), WORKERS, collate_fn=partial(padded, empty=shared_tensor), **options
    )


DETECTION = Workload(
    "detection",
    "JPEG with mask and boxes, v2 flip and random size, float, padded to 32, batch 8",
    feedline=Contender(FEEDLINE, open_feedline),
    peers=(
        Contender(f"torch, {WORKERS} workers", open_torch, 1),
        Over(Augmented, BATCH_SIZE).spdl(1, threads=WORKERS),
    ),
    pixel_tolerance=1e-3,
)
