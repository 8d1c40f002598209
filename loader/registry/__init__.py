"""Data sets, batchify functions and iterators by name, for configuration files and plug-ins."""

from feedline import datasets as _datasets
from feedline import iterators as _iterators
from feedline.batchify import Append, AsList, Packed, Pad, Stack
from feedline.registry import mxnet
from feedline.registry.table import Registry

__all__ = ["Registry", "batchify", "datasets", "iterators"]

# The module's stub has no `__all__`, since its names are what `__all__` is made from.
_FORMATS = set(_datasets.__all__) - {"ChunkReader", "RecordIOWriter"}  # type: ignore[attr-defined]
_MXNET_BATCHIFY = mxnet.GroupBatchify, mxnet.PadBatchify, mxnet.StackBatchify
_ITERATORS = [name for name in _iterators.__all__ if name.endswith("Iter")]

datasets = Registry(
    "datasets",
    *(getattr(_datasets, name) for name in _FORMATS),
    mxnet.GroupDataset,
    mxnet.IndexedDataset,
    mxnet.LazyTransformDataset,
    mxnet.NDArrayDataset,
)

batchify = Registry("batchify", Append, AsList, Packed, Pad, Stack, *_MXNET_BATCHIFY)
# The class takes its functions by position, and `create` passes arguments by name.
batchify.register("Group")(mxnet.GroupBatchify)

iterators = Registry("iterators", *(getattr(_iterators, name) for name in _ITERATORS))
