"""A folder of classes with photographs in them, for the image workloads."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import click
import numpy as np
from PIL import Image

# Enough for an epoch to be several batches for each worker.
FILES = 512
CLASSES = 8


@contextmanager
def class_folders(source: Path | None, files: int = FILES) -> Iterator[Path]:
    """Links to the JPEGs under `source`, repeated as needed, or to generated ones."""
    with tempfile.TemporaryDirectory(prefix="feedline-photos-") as scratch:
        originals = _jpegs_in(source) if source else list(_generated(Path(scratch)))
        root = Path(scratch, "classes")
        for number, original in zip(range(files), cycle(originals), strict=False):
            link = root / f"class{number % CLASSES}" / f"{number:04}.jpg"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(original.absolute())
        yield root


def _jpegs_in(folder: Path) -> list[Path]:
    found = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not found:
        raise click.ClickException(f"There is no JPEG under {folder}.")
    return found


def _generated(folder: Path) -> Iterator[Path]:
    """With ImageNet's usual size, and detail at every scale so that files are about as large."""
    rng = np.random.default_rng(0)
    for number in range(32):
        pixels = np.zeros((375, 500, 3))
        for cells in (4, 16, 64, 256):
            layer = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8))
            pixels += (np.asarray(layer.resize((500, 375), Image.BICUBIC)) - 128.0) / cells**0.3
        path = folder / f"{number}.jpg"
        Image.fromarray((pixels + 128).clip(0, 255).astype(np.uint8)).save(path, quality=95)
        yield path
