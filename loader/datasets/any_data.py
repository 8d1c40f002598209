"""`source`: a pipe over whatever the user has."""

from collections.abc import Iterable
from typing import Any

from feedline.errors import ArgumentError
from feedline.ops.iterables import IterableSource, stream_of
from feedline.ops.sources import has_random_access, source_node
from feedline.pipes.pipe import Pipe


def source(data: Any) -> Pipe:
    """A pipe over anything with `__len__` and `__getitem__`, or else over an iterable.

    A tuple or dict of equally long arrays is read row by row. `__getitems__(indices)` is used
    where there is one. An iterable, or a function that returns one, is opened again for each
    epoch, rank, retry and resume. If it has `set_epoch`, that is called first.
    """
    if isinstance(data, Pipe):
        return data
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
