"""Data sets, batchify functions and iterators by name, for configuration files and plug-ins."""

from feedline import batchify as _batchify
from feedline import datasets as _datasets
from feedline import iterators as _iterators
from feedline.registry import mxnet
from feedline.registry.table import Registry

__all__ = ["Registry", "batchify", "datasets", "iterators"]

_NO_DATA_SETS = "ChunkReader", "RecordIOWriter"

datasets = Registry(
    "datasets",
    *(getattr(_datasets, name) for name in _datasets.__all__ if name not in _NO_DATA_SETS),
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
