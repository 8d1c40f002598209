"""MNIST, and the data sets that share its files' names and format."""

import os
import reprlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feedline import arguments
from feedline.columns.deferred import Deferred
from feedline.datasets.arrays.array_files import read_idx
from feedline.datasets.printing import PrintsFiles
from feedline.errors import ArgumentError, DataError
from feedline.example import Example
from feedline.ops.sources import FromFiles, InMemory
from feedline.pipes.dataset import StackedDataset

_FOLDERS = (".", "raw", "MNIST/raw", "FashionMNIST/raw")
_SCALE = np.array(1 / 255, np.float32)


class MNIST(PrintsFiles, StackedDataset, InMemory, FromFiles):
    """MNIST or Fashion-MNIST, from its IDX files, plain or gzipped. It has random access.

    A sample is an `Example` of a float32 image, of shape (1, H, W) and in [0, 1], and an int64
    label. Nothing is downloaded.

    Args:
        root: The files are looked for in `root`, `root/raw`, `root/MNIST/raw` and
            `root/FashionMNIST/raw`, in that order.
        train: False gives the test set.

    Examples:
        >>> image, label = datasets.MNIST("~/data/mnist")[0]  # doctest: +SKIP
        >>> image.shape  # doctest: +SKIP
        (1, 28, 28)
    """

    def __init__(self, root: str | os.PathLike[str], train: bool = True) -> None:
        if not isinstance(root, str | os.PathLike):
            raise ArgumentError(f"MNIST: root must be a folder's path, not {reprlib.repr(root)}.")
        self.root = Path(root).expanduser()
        self.train = arguments.choice("MNIST: train", train, (True, False))
        image_path, label_path = _find_files(self.root, "train" if train else "t10k")
        images, labels = read_idx(image_path), read_idx(label_path)
        if images.ndim != 3 or images.dtype != np.uint8:
            raise _wrong_content(image_path, images, "uint8 images in the shape (N, H, W)")
        if labels.ndim != 1 or labels.dtype.kind not in "iu":
            raise _wrong_content(label_path, labels, "integer labels in the shape (N,)")
        if len(images) != len(labels):
            raise DataError(
                f"{image_path} holds {len(images):,} images, but {label_path} holds "
                f"{len(labels):,} labels. Download both files again, from the same data set."
            )
        self._path = str(image_path)
        self._pixels, self._labels = images[:, np.newaxis], labels.astype(np.int64)
        self._columns = self._pixels, self._labels

    def __len__(self) -> int:
        return len(self._labels)

    def _file_and_row(self, index: int) -> tuple[str, int]:
        return self._path, index

    def _read_stacked(self, index: NDArray[np.int64]) -> Example:
        images = Deferred(self._pixels, index, _SCALE.dtype, ((np.multiply, _SCALE),))
        return Example(images, self._labels.take(index))


def _find_files(root: Path, prefix: str) -> tuple[Path, Path]:
    """The images and the labels, from one folder, so that two data sets are never mixed."""
    names = f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"
    incomplete = None
    for folder in (root / subfolder for subfolder in _FOLDERS):
        images, labels = (_find_file(folder, name) for name in names)
        if images and labels:
            return images, labels
        if (images or labels) and not incomplete:
            incomplete = (
                f"{folder / names[1 if images else 0]} is missing, though {images or labels} is "
                "there. Download it into the same folder, plain or as .gz."
            )
    if incomplete:
        raise DataError(incomplete)
    cause = "holds no MNIST files" if os.path.isdir(root) else "is not a folder"
    raise DataError(
        f"{root} {cause}. Download {names[0]} and {names[1]}, plain or as .gz, and pass the folder "
        f"that holds them, itself or under {', '.join(_FOLDERS[1:])}."
    )


def _find_file(folder: Path, name: str) -> Path | None:
    spellings = name, name.replace("-idx", ".idx")
    paths = (folder / (spelling + suffix) for suffix in ("", ".gz") for spelling in spellings)
    return next(filter(os.path.isfile, paths), None)


def _wrong_content(path: Path, array: NDArray[np.generic], expected: str) -> DataError:
    return DataError(
        f"{path} holds {array.dtype} in the shape {array.shape}, not {expected}. "
        "Check that the image and label files aren't swapped, or download them again."
    )
