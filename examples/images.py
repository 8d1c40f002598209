"""ImageNet's training recipe: `python examples/images.py [FOLDER]`.

FOLDER holds a folder of images for each class. Without it, a few images are generated. It needs
the extras `vision` and `torch`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import feedline as fl
from feedline import datasets, vision

MEAN, STDDEV = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def training_pipe(folder: Path) -> fl.Pipe:
    return (
        datasets.ImageFolder(folder)
        .map(vision.Decode(min_size=256))
        .cache(max_bytes=2 << 30)  # later epochs skip the decoding, for as many images as fit
        .shuffle()
        .map(vision.RandomResizedCrop(224))
        .map(vision.RandomHorizontalFlip())
        .batch(16)
        .collate()  # as uint8, a quarter of the size of floats
    )


def write_images(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for number in range(40):
        path = folder / ("even", "odd")[number % 2] / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((400, 300)).save(path)
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1]) if sys.argv[1:] else write_images(Path(scratch))
        with fl.Loader(
            training_pipe(folder),
            seed=0,
            on_error="skip",
            output="torch",
            device="cuda" if torch.cuda.is_available() else "cpu",
            on_device=vision.NormalizeOnDevice(MEAN, STDDEV),
        ) as loader:
            for epoch in range(2):
                count = sum(len(labels) for images, labels in loader)
                print(f"Epoch {epoch}: {count} images, {len(loader.errors)} skipped")
