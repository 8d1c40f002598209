"""`source`: a pipe over whatever the user has."""

import sys
from collections.abc import Iterable
from typing import Any

from feedline import arguments, lazy
from feedline.errors import ArgumentError
from feedline.graph.concurrency import concurrency_of, refuse_concurrency
from feedline.ops.iterables import IterableSource, stream_of
from feedline.ops.sources import FromFiles, Source, has_random_access, source_node
from feedline.pipes.dataset import Dataset
from feedline.pipes.pipe import Pipe


def source(data: Any, *, concurrency: int | None = None) -> Pipe:
    """A pipe over data that you already have: a list, arrays, a table, a data set or an iterable.

    | `data` | A sample is |
    |---|---|
    | A list, range, array, tensor or `Ragged`, or an HDF5 or Zarr array | One item or row |
    | A tuple or dict of those, all equally long | A tuple or dict with one row of each |
    | A pandas, pyarrow or Polars table | A dict for each row |
    | Any other object with `__len__` and `__getitem__` | `data[index]` |
    | An iterable, or a function that returns one | Each value that it yields |

    All but the last have random access, so they have a length and are shuffled whole.

    Args:
        data: One of the above.
        concurrency: For your own `__getitem__` that waits, as for a server: how many calls each
            worker has in flight, in threads. An `async def __getitem__` runs on an event loop, by
            default 64 at a time.

    Examples:
        >>> list(fl.source(["a", "b"]))
        ['a', 'b']
        >>> rows = fl.source({"x": np.arange(4) / 2, "label": [0, 1, 0, 1]})
        >>> next(iter(rows.batch(2).collate()))
        {'x': array([0. , 0.5]), 'label': array([0, 1])}

    Notes:
        If the data has `__getitems__(indices)`, that is used to read several samples at once.

        Lists and arrays hand out copies of their items. An HDF5 or Zarr array is read with one call
        a batch, and workers open a read-only HDF5 file for themselves.

        An iterable is read by one worker, and the maps after it use all workers. It is opened again
        for each epoch, rank, retry and resume. If it has `set_epoch`, that is first called on a
        copy, with the epoch, or under `repeat` and `mix` with a number for each pass.

        The rows of a pyarrow `Table` or `RecordBatch`, or of a Polars `DataFrame`, are those that
        `datasets.Arrow` would give. All workers share one copy of the table. A state recognizes
        the table by some values of each column.
    """
    pipe = _source(data, concurrency)
    if concurrency is None:
        return pipe
    node = pipe._node
    is_users = isinstance(node, Source) and node.user_code and not isinstance(data, FromFiles)
    if is_users and isinstance(data, Dataset):
        return Pipe(Source(data, concurrency=concurrency))
    if not is_users or concurrency_of(node) != concurrency:
        why = (
            f"to a {type(data).__name__}, only to a __getitem__ of your own. Make a source of what "
            "is to be read, such as paths, and read them with .map(read, concurrency=n)."
        )
        refuse_concurrency("source", concurrency, why)
    return pipe


def _source(data: Any, concurrency: int | None) -> Pipe:
    if isinstance(data, Pipe):
        return data
    if (table := _arrow_table(data)) is not None:
        from feedline.datasets.tables.arrow_index import TableRows  # it imports the file readers

        return Pipe(Source(TableRows(table), type(data).__name__))
    if has_random_access(data):
        return Pipe(source_node(data, concurrency))
    is_async_only = hasattr(type(data), "__aiter__") and not isinstance(data, Iterable)
    if is_async_only or (not isinstance(data, Iterable) and arguments.is_async_at_all(data)):
        raise ArgumentError(
            "source: an async iterable or function would never be awaited. Give the data __len__ "
            "and an async def __getitem__, or make a source of keys and map an async def over them."
        )
    arguments.refuse_async("source: __iter__", getattr(type(data), "__iter__", None))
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
