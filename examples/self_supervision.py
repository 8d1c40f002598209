"""DINO's ten views of each image: `python examples/self_supervision.py [FOLDER]`.

FOLDER holds a folder of images for each class, whose labels training wouldn't use. Without it, a
few images are generated. It needs the extras `vision` and `torch`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import feedline as fl
from feedline import datasets, transforms, vision

MEAN, STDDEV = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def view(size: int, scale: tuple[float, float], blur: float, solarize: float = 0) -> list:
    return [
        vision.RandomResizedCrop(size, scale, interpolation="bicubic"),
        vision.RandomHorizontalFlip(),
        transforms.RandomApply([vision.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
        vision.RandomGrayscale(p=0.2),
        transforms.RandomApply([vision.GaussianBlur(13, sigma=(0.1, 2.0))], p=blur),
        vision.RandomSolarize(128, p=solarize),
    ]


def training_pipe(folder: Path) -> fl.Pipe:
    large = [view(224, (0.4, 1), blur=1), view(224, (0.4, 1), blur=0.1, solarize=0.2)]
    small = [view(96, (0.05, 0.4), blur=0.5)] * 8
    return (
        datasets.ImageFolder(folder)
        .shuffle()
        .map(vision.Decode())
        .map(vision.Views(large + small))
        .batch(8)
        .collate()  # ten uint8 arrays, and the labels
    )


def write_images(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    (folder / "unlabelled").mkdir()
    for number in range(24):
        image = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((400, 300))
        image.save(folder / "unlabelled" / f"{number}.jpg")
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1]) if sys.argv[1:] else write_images(Path(scratch))
        with fl.Loader(
            training_pipe(folder),
            seed=0,
            output="torch",
            device="cuda" if torch.cuda.is_available() else "cpu",
            on_device=vision.NormalizeOnDevice(MEAN, STDDEV),
        ) as loader:
            for epoch in range(2):
                large_count = small_count = 0
                for views, _ in loader:
                    # The teacher sees the large views, and the student all.
                    large, small = torch.cat(views[:2]), torch.cat(views[2:])
                    large_count, small_count = large_count + len(large), small_count + len(small)
                print(f"Epoch {epoch}: {large_count} large views and {small_count} small ones")
