"""A small learnable data set in MNIST's format, so that the demo needs no download."""

from pathlib import Path

import numpy as np

from feedline.datasets.idx_format import write_idx

CLASSES = 10


def write_demo_data(folder: Path, train_count: int = 20_000, test_count: int = 2_000) -> None:
    """Write 28 x 28 images, each its class's pattern of blocks under heavy noise."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 24, (CLASSES, 7, 7), np.uint8)
    patterns = blocks.repeat(4, axis=1).repeat(4, axis=2)
    for prefix, count in (("train", train_count), ("t10k", test_count)):
        labels = rng.integers(0, CLASSES, count, np.uint8)
        images = patterns[labels] + rng.integers(0, 160, (count, 28, 28), np.uint8)
        write_idx(folder / f"{prefix}-images-idx3-ubyte", images)
        write_idx(folder / f"{prefix}-labels-idx1-ubyte", labels)
