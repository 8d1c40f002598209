"""The recipe of timm and DeiT: `python examples/image_recipe.py [FOLDER]`.

A crop, a flip, RandAugment and erasing for each image, and MixUp or CutMix for each batch. FOLDER
holds a folder of images for each class. Without it, a few images are generated. It needs the
extras `vision` and `torch`.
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
MEAN_COLOUR = (124, 116, 104)  # which normalizing turns into 0


def training_pipe(folder: Path) -> fl.Pipe:
    images = datasets.ImageFolder(folder)
    classes = len(images.classes)
    mixup = vision.MixUp(0.8, classes, label_smoothing=0.1)
    cutmix = vision.CutMix(1.0, classes, label_smoothing=0.1)
    return (
        images.shuffle()
        .map(vision.Decode())
        .map(vision.RandomResizedCrop(224))
        .map(vision.RandomHorizontalFlip())
        .map(vision.RandAugment(2, 9, interpolation="bilinear", fill=MEAN_COLOUR))
        .map(vision.RandomErasing(0.25, value="random"))
        .batch(8)
        .collate()  # as uint8, a quarter of the size of floats
        .map(transforms.RandomChoice([mixup, cutmix]))
    )


def write_images(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for number in range(40):
        path = folder / f"class {number % 4}" / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((400, 300)).save(path)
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
                # The labels are probabilities, which cross_entropy takes as they are.
                shapes = [labels.shape for images, labels in loader]
                count = sum(rows for rows, _ in shapes)
                print(f"Epoch {epoch}: {count} images of {shapes[0][1]} classes")
