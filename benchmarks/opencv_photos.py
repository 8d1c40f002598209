"""ImageNet's training recipe as a user who cares about speed writes it, with no framework."""

import math
import random
from typing import Any

import cv2
import numpy as np

from benchmarks.workload import Setup

SIZE = 224
MEAN, STDDEV = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class OpenCVPhotos:
    size = SIZE

    def __init__(self, setup: Setup, cached: bool = False) -> None:
        classes = enumerate(sorted(setup.photo_folder.iterdir()))
        self.files = [(str(path), n) for n, folder in classes for path in sorted(folder.iterdir())]
        self.is_random, self.flip = setup.shuffle, 0.5 if setup.shuffle else 1.0
        self.scale = 1 / (255 * np.array(STDDEV, np.float32)[:, None, None])
        self.shift = (np.array(MEAN, np.float32) / np.array(STDDEV, np.float32))[:, None, None]
        self.cache: dict[str, Any] | None = {} if cached else None

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        tensor = np.empty((3, SIZE, SIZE), np.float32)
        return self._write(self.augmented(index), tensor), self.files[index][1]

    def read_many(self, indices: Any) -> tuple[Any, Any]:
        batch = np.empty((len(indices), 3, SIZE, SIZE), np.float32)
        for index, row in zip(indices, batch, strict=True):
            self._write(self.augmented(index), row)
        return batch, np.array([self.files[index][1] for index in indices])

    def augmented(self, index: int) -> Any:
        return self._augment(self._decoded(self.files[index][0]))

    def collate(self, samples: list[tuple[bytes, int]], empty: Any = np.empty) -> tuple[Any, Any]:
        """For loaders that read the JPEGs themselves. `empty` makes the batch's array or tensor."""
        batch = empty((len(samples), 3, SIZE, SIZE), np.dtype(np.float32))
        for (jpeg, _), row in zip(samples, np.asarray(batch), strict=True):
            image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
            self._write(self._augment(image), row)
        return batch, np.array([label for _, label in samples])

    def _augment(self, image: Any) -> Any:
        image = resized_crop(image, self.is_random)
        return cv2.flip(image, 1) if random.random() < self.flip else image

    def _write(self, image: Any, tensor: Any) -> Any:
        for plane, channel in zip(tensor, cv2.split(image), strict=True):
            plane[...] = channel
        tensor *= self.scale
        tensor -= self.shift
        return tensor

    def _decoded(self, path: str) -> Any:
        if self.cache is None:
            return cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        if path not in self.cache:
            self.cache[path] = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        return self.cache[path]


def resized_crop(image: Any, is_random: bool) -> Any:
    if cv2.getNumThreads() != 1:
        cv2.setNumThreads(1)
    box = _crop(image, is_random)
    method = cv2.INTER_AREA if max(box.shape) > 1.5 * SIZE else cv2.INTER_LINEAR
    return cv2.resize(box, (SIZE, SIZE), interpolation=method)


def _crop(image: Any, is_random: bool) -> Any:
    rows, columns = image.shape[:2]
    for _ in range(10 * is_random):
        area, ratio = rows * columns * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if height <= rows and width <= columns:
            top, left = random.randint(0, rows - height), random.randint(0, columns - width)
            return image[top : top + height, left : left + width]
    side = min(rows, columns)
    return image[(rows - side) // 2 :][:side, (columns - side) // 2 :][:, :side]
