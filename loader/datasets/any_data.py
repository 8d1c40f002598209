"""Pipes over the user's own data: `source` takes any object, and `Dataset` is a base class."""

import sys
from collections.abc import Iterable
from typing import Any

from feedline import lazy
from feedline.errors import ArgumentError
from feedline.graph.node import Node
from feedline.ops.iterables import IterableSource, stream_of
from feedline.ops.sources import Source, Stacked, has_random_access, source_node
from feedline.pipes.pipe import Pipe


def source(data: Any) -> Pipe:
    """A pipe over anything with `__len__` and `__getitem__`, or else over an iterable.

    A tuple or dict of equally long arrays is read row by row, and so is a pyarrow or Polars table.
    `__getitems__(indices)` is used where there is one. An iterable, or a function that returns one,
    is opened again for each epoch, rank, retry and resume. If it has `set_epoch`, that is called
    first.
    """
    if isinstance(data, Pipe):
        return data
    if (table := _arrow_table(data)) is not None:
        from feedline.datasets.tables.arrow_index import TableRows  # it imports the file readers

        return Pipe(Source(TableRows(table), type(data).__name__))
    if has_random_access(data):
        return Pipe(source_node(data))
    if not isinstance(data, Iterable) and not callable(data):
        raise ArgumentError(
            "source needs an object with __len__ and __getitem__, an iterable, or a function that "
            f"returns one, not a {type(data).__name__}."
        )
    if stream_of(data) is data:
        from feedline.datasets.hugging_face import stream_source  # it imports the file readers

        return stream_source(data)
    return Pipe(IterableSource(data))


def _arrow_table(data: Any) -> Any:
    """The data in Arrow's form if it is a table, whose own `[]` would select columns."""
    pyarrow, polars = sys.modules.get("pyarrow"), sys.modules.get("polars")
    if polars and isinstance(data, polars.DataFrame):
        if polars.Object in data.dtypes:  # Arrow would get their addresses
            raise ArgumentError(
                "source: a column of this frame holds Python objects. Drop it, or pass to_dicts()."
            )
        lazy.require("pyarrow", "tables")
        return data.to_arrow()
    return data if pyarrow and isinstance(data, pyarrow.Table | pyarrow.RecordBatch) else None


class Dataset(Pipe):
    """A data set with all the methods of a pipe. Define `__len__` and `__getitem__`.

    A subclass needn't call `super().__init__()`. It may also define `__getitems__(indices)`,
    which returns a list of samples and is then used to read several at once.
    """

    def __init__(self) -> None:
        pass

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__mro__[: cls.__mro__.index(Dataset)]:
            for name in vars(base):
                _refuse_hiding(cls, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse_hiding(type(self), name)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return object.__repr__(self)

    @property
    def _node(self) -> Node:
        for method in ("__len__", "__getitem__"):
            if getattr(type(self), method) is getattr(Pipe, method):
                raise ArgumentError(f"{type(self).__name__} is a Dataset, so give it a {method}.")
        return Source(self)


def _refuse_hiding(owner: type, name: str) -> None:
    if not name.startswith("_") and hasattr(Pipe, name):
        raise ArgumentError(
            f"{owner.__name__}.{name} would hide the pipe method {name}(). Rename it, or leave "
            "out the Dataset base class and wrap the object in feedline.source(...)."
        )


class StackedDataset(Stacked, Dataset):
    """A built-in data set that reads a whole batch with one call."""
