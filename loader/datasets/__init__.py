"""Sources that read well-known data sets and file formats."""

from typing import TYPE_CHECKING

from feedline import lazy

if TYPE_CHECKING:
    from feedline.datasets.arrays.array_files import IDX, Npy
    from feedline.datasets.arrays.mnist import MNIST
    from feedline.datasets.arrays.tokens import Tokens
    from feedline.datasets.chunks import ChunkDataset, ChunkReader
    from feedline.datasets.hugging_face import HuggingFace
    from feedline.datasets.images import ImageFolder, ImageList
    from feedline.datasets.lines.delimited import CSV
    from feedline.datasets.lines.json_lines import JSONLines
    from feedline.datasets.lines.libsvm import LibSVM
    from feedline.datasets.lines.line_rows import TextLines
    from feedline.datasets.records.mds import MDS
    from feedline.datasets.records.recordio import ImageRecord, RecordIO, RecordIOWriter
    from feedline.datasets.records.tar_shards import TarShards
    from feedline.datasets.records.tfrecord import TFRecord
    from feedline.datasets.tables.arrow_files import Arrow
    from feedline.datasets.tables.parquet import Parquet
else:
    __getattr__, __dir__ = lazy.exports(
        __name__,
        {
            "arrays.array_files": ["IDX", "Npy"],
            "arrays.mnist": ["MNIST"],
            "arrays.tokens": ["Tokens"],
            "chunks": ["ChunkDataset", "ChunkReader"],
            "hugging_face": ["HuggingFace"],
            "images": ["ImageFolder", "ImageList"],
            "lines.delimited": ["CSV"],
            "lines.json_lines": ["JSONLines"],
            "lines.libsvm": ["LibSVM"],
            "lines.line_rows": ["TextLines"],
            "records.mds": ["MDS"],
            "records.recordio": ["ImageRecord", "RecordIO", "RecordIOWriter"],
            "records.tar_shards": ["TarShards"],
            "records.tfrecord": ["TFRecord"],
            "tables.arrow_files": ["Arrow"],
            "tables.parquet": ["Parquet"],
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
