"""Base classes of data sets that are pipes themselves."""

from typing import Any

from feedline.errors import ArgumentError
from feedline.graph.node import Node
from feedline.ops.sources import Source, Stacked
from feedline.pipes.description import counted
from feedline.pipes.pipe import Pipe
from feedline.terminal import plain


class Dataset(Pipe):
    """The base class of a data set that has all the methods of a pipe.

    Define `__len__` and `__getitem__`. You may also define `__getitems__(indices)`, which returns a
    list of samples and is then used to read several at once.

    Examples:
        >>> class Squares(fl.Dataset):
        ...     def __len__(self):
        ...         return 4
        ...
        ...     def __getitem__(self, index):
        ...         return index * index
        >>> list(Squares().batch(2))
        [[0, 1], [4, 9]]

    Notes:
        A subclass needn't call `super().__init__()`. An attribute that would hide a pipe's method,
        such as `self.shuffle`, is refused.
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
        try:
            length = len(self)
        except Exception:  # its `__len__` is missing, or its `__init__` hasn't finished
            return object.__repr__(self)
        return f"<{plain(type(self).__name__)}: {counted(length)}>"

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
