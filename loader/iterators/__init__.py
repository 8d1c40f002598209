"""MXNet's iterator interface over pipes."""

from feedline.iterators.arrays import NDArrayIter
from feedline.iterators.base import DataBatch, DataInst, DataIter
from feedline.iterators.images import ImageRecordIter
from feedline.iterators.mnist import MNISTIter
from feedline.iterators.tables import CSVIter, LibSVMIter

__all__ = [
    "CSVIter",
    "DataBatch",
    "DataInst",
    "DataIter",
    "ImageRecordIter",
    "LibSVMIter",
    "MNISTIter",
    "NDArrayIter",
]
