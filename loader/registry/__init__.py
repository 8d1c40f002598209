"""Data sets, batchify functions and iterators by name, for configuration files and plug-ins."""

from feedline import batchify as _batchify
from feedline import datasets as _datasets
from feedline import iterators as _iterators
from feedline.registry import mxnet
from feedline.registry.table import Registry

__all__ = ["Registry", "batchify", "datasets", "iterators"]

datasets = Registry(
    "datasets",
    _datasets.Arrow,
    _datasets.CSV,
    _datasets.HuggingFace,
    _datasets.IDX,
    _datasets.ImageFolder,
    _datasets.ImageList,
    _datasets.ImageRecord,
    _datasets.JSONLines,
    _datasets.Npy,
    _datasets.RecordIO,
    _datasets.LibSVM,
    _datasets.Parquet,
    _datasets.TarShards,
    _datasets.TFRecord,
    _datasets.MDS,
    _datasets.TextLines,
    _datasets.Tokens,
    _datasets.ChunkDataset,
    _datasets.MNIST,
    mxnet.GroupDataset,
    mxnet.IndexedDataset,
    mxnet.LazyTransformDataset,
    mxnet.NDArrayDataset,
)

batchify = Registry(
    "batchify",
    _batchify.Append,
    _batchify.AsList,
    _batchify.Packed,
    _batchify.Pad,
    _batchify.Stack,
    mxnet.GroupBatchify,
    mxnet.PadBatchify,
    mxnet.StackBatchify,
)
# The class takes its functions by position, and `create` passes arguments by name.
batchify.register("Group")(mxnet.GroupBatchify)

iterators = Registry(
    "iterators",
    _iterators.CSVIter,
    _iterators.ImageRecordIter,
    _iterators.LibSVMIter,
    _iterators.DataIter,
    _iterators.MNISTIter,
    _iterators.NDArrayIter,
)
