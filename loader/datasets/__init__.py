"""Sources that read well-known data sets and file formats."""

from feedline.datasets.chunks import ChunkDataset, ChunkReader
from feedline.datasets.delimited import CSV
from feedline.datasets.json_lines import JSONLines
from feedline.datasets.libsvm import LibSVM
from feedline.datasets.mnist import MNIST
from feedline.datasets.parquet import Parquet
from feedline.datasets.text import TextLines

__all__ = [
    "CSV",
    "MNIST",
    "ChunkDataset",
    "ChunkReader",
    "JSONLines",
    "LibSVM",
    "Parquet",
    "TextLines",
]
