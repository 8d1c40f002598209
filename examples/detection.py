"""Detection and segmentation with torchvision's v2 transforms: `python examples/detection.py`."""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision.transforms import v2

import feedline as fl
from feedline import vision
from feedline.batchify import Group, Pad

COLOURS = {1: "red", 2: "lime", 3: "blue"}


def read_files(sample: dict) -> dict:
    mask = np.asarray(Image.open(sample["mask"]))
    return sample | {"image": Path(sample["image"]).read_bytes(), "mask": mask}


def training_pipe(annotations: Path) -> fl.Pipe:
    steps = [
        v2.RandomIoUCrop(),
        v2.RandomShortestSize([96, 128, 160], max_size=224),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),  # drops the boxes outside the crop, with their labels
    ]
    padding = {
        "image": Pad(axes=(0, 1), round_to=32, return_mask=True),
        "mask": Pad(255, round_to=32, axes=(0, 1)),
        "boxes": Pad(axes=0),
        "labels": Pad(-1),
    }
    return (
        fl.source(json.loads(annotations.read_text()))
        .shuffle()
        .map(read_files)
        .map(vision.Decode(), input_col="image")
        .map(vision.Torchvision(v2.Compose(steps), mask="mask", boxes="boxes", labels="labels"))
        .batch(4)
        .collate(Group(padding))
    )


def write_images(folder: Path) -> Path:
    """Pictures of up to three rectangles, whose colour is their class."""
    rng, samples = np.random.default_rng(0), []
    for number in range(24):
        size = 240, int(rng.integers(120, 240))
        image, mask = Image.new("RGB", size, "grey"), Image.new("L", size)
        boxes, labels = [], rng.integers(1, 4, number % 4).tolist()
        for place, label in enumerate(labels):
            left, top = 80 * place + int(rng.integers(30)), int(rng.integers(70))
            boxes.append([left, top, left + 45, top + 45])
            image.paste(COLOURS[label], boxes[-1])
            mask.paste(label, boxes[-1])
        paths = {"image": f"{folder}/{number}.jpg", "mask": f"{folder}/{number}.png"}
        image.save(paths["image"])
        mask.save(paths["mask"])
        samples.append(paths | {"boxes": boxes, "labels": labels})
    (annotations := folder / "annotations.json").write_text(json.dumps(samples))
    return annotations


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        fl.Loader(training_pipe(write_images(Path(scratch))), seed=0) as loader,
    ):
        for epoch in range(2):
            count = boxes = 0
            for batch in loader:
                images, is_pixel = batch["image"]  # (4, H, W, 3) and (4, H, W)
                count, boxes = count + len(images), boxes + (batch["labels"] >= 0).sum()
            print(f"Epoch {epoch}: {count} images, {boxes} boxes")
