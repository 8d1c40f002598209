"""Sources that read well-known data sets and file formats."""

from typing import TYPE_CHECKING

from feedline import lazy

if TYPE_CHECKING:
    from feedline.datasets.array_files import IDX, Npy
    from feedline.datasets.arrow_files import Arrow
    from feedline.datasets.chunks import ChunkDataset, ChunkReader
    from feedline.datasets.delimited import CSV
    from feedline.datasets.hugging_face import HuggingFace
    from feedline.datasets.images import ImageFolder, ImageList
    from feedline.datasets.json_lines import JSONLines
    from feedline.datasets.libsvm import LibSVM
    from feedline.datasets.line_rows import TextLines
    from feedline.datasets.mds import MDS
    from feedline.datasets.mnist import MNIST
    from feedline.datasets.parquet import Parquet
    from feedline.datasets.recordio import ImageRecord, RecordIO
    from feedline.datasets.recordio_format import RecordIOWriter
    from feedline.datasets.tar_shards import TarShards
    from feedline.datasets.tfrecord import TFRecord
    from feedline.datasets.tokens import Tokens
else:
    __getattr__, __dir__ = lazy.exports(
        __name__,
        {
            "array_files": ["IDX", "Npy"],
            "arrow_files": ["Arrow"],
            "chunks": ["ChunkDataset", "ChunkReader"],
            "delimited": ["CSV"],
            "hugging_face": ["HuggingFace"],
            "images": ["ImageFolder", "ImageList"],
            "json_lines": ["JSONLines"],
            "libsvm": ["LibSVM"],
            "line_rows": ["TextLines"],
            "mds": ["MDS"],
            "mnist": ["MNIST"],
            "parquet": ["Parquet"],
            "recordio": ["ImageRecord", "RecordIO"],
            "recordio_format": ["RecordIOWriter"],
            "tar_shards": ["TarShards"],
            "tfrecord": ["TFRecord"],
            "tokens": ["Tokens"],
        },
    )

__all__ = [
    "CSV",
    "IDX",
    "MDS",
    "MNIST",
    "Arrow",
    "ChunkDataset",
    "ChunkReader",
    "HuggingFace",
    "ImageFolder",
    "ImageList",
    "ImageRecord",
    "JSONLines",
    "LibSVM",
    "Npy",
    "Parquet",
    "RecordIO",
    "RecordIOWriter",
    "TFRecord",
    "TarShards",
    "TextLines",
    "Tokens",
]
