"""Sources that read well-known data sets and file formats."""

from feedline.datasets.chunks import ChunkDataset, ChunkReader
from feedline.datasets.mnist import MNIST

__all__ = ["MNIST", "ChunkDataset", "ChunkReader"]
