"""MXNet's iterator interface over pipes."""

from feedline.iterators.arrays import NDArrayIter
from feedline.iterators.base import DataBatch, DataInst, DataIter
from feedline.iterators.mnist import MNISTIter

__all__ = ["DataBatch", "DataInst", "DataIter", "MNISTIter", "NDArrayIter"]
