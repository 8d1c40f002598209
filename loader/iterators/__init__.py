"""MXNet's iterator interface over pipes."""

from feedline.iterators.base import DataBatch, DataInst, DataIter
from feedline.iterators.sources import CSVIter, ImageRecordIter, LibSVMIter, MNISTIter, NDArrayIter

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
