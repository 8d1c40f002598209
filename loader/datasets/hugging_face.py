"""`HuggingFace`.

The library has no public way to list what has been done to a data set. So this reads its tree of
iterables, and accepts only the kinds that are known to give the same rows shard by shard.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from feedline.columns.values import safe_copy
from feedline.datasets.blocks import BlockRows
from feedline.errors import ArgumentError, DataError, UnreachableError
from feedline.graph.failure import may_differ_by_host
from feedline.ops.iterables import IterableSource, is_a, refuse_split_by_node, steps_of
from feedline.pipes.pipe import Pipe
from feedline.storage import files

_SAME_BY_SHARD = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}
_MIX = "interleave_datasets", "Give each data set a HuggingFace of its own, and feedline.mix them."
# For each kind, the call that makes it and the remedy.
_REFUSED = {
    "BufferShuffledExamplesIterable": ("shuffle", "Write HuggingFace(dataset).shuffle() instead."),
    "CyclingMultiSourcesExamplesIterable": _MIX,
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": (
        "concatenate_datasets with axis=1",
        "Give each data set a HuggingFace of its own, and zip them.",
    ),
    "RandomlyCyclingMultiSourcesExamplesIterable": _MIX,
    "RepeatExamplesIterable": ("repeat", "Write HuggingFace(dataset).repeat(n) instead."),
    "SkipExamplesIterable": ("skip", "Write HuggingFace(dataset).skip(n) instead."),
    "TakeExamplesIterable": ("take", "Write HuggingFace(dataset).take(n) instead."),
}
_BATCH_FUNCTIONS = {"_batch_fn", "_batch_arrow_table"}


class HuggingFace(BlockRows):
    """The rows of a Hugging Face `IterableDataset`, as `load_dataset(..., streaming=True)` returns.

    It is streamed, with the data set's shards as blocks. So workers read shards side by side,
    `shuffle()` gives a new order in each epoch, and a resume doesn't read finished shards again.
    `dataset.reshard()` makes a shard of each Parquet row group. For a `Dataset`, which has random
    access, use `fl.source`.

    The rows are the library's own, with its `map`, `filter`, casts, column selections, formats and
    `concatenate_datasets`. The library also opens the files, so Feedline's retries and disk cache
    don't apply. To get those, give the files to `Parquet` or `Arrow`.

    Examples:
        >>> from datasets import load_dataset  # doctest: +SKIP
        >>> splits = load_dataset("allenai/c4", "en", streaming=True)  # doctest: +SKIP
        >>> pipe = datasets.HuggingFace(splits["train"]).shuffle().batch(64)  # doctest: +SKIP

    Notes:
        Whatever would give other rows when each shard is read by itself is refused:

        | On the data set | Use instead |
        |---|---|
        | `split_dataset_by_node` | The whole data set, which the loader divides among the ranks |
        | `shuffle`, `take`, `skip`, `repeat`, `batch` | The pipe's method of that name |
        | `interleave_datasets` | `fl.mix` of a `HuggingFace` for each |
        | `add_column`, `with_indices=True`, `concatenate_datasets(axis=1)` | The pipe's `zip` |
        | `map` with `drop_last_batch=True` or `batch_size=None` | The pipe's `batch` |
        | `load_state_dict` | The loader's `load_state_dict` |

        With `sharding_filter(shards=n)`, each rank reads only its own shards. An error ends its
        shard, and is one bad sample that names the shard's file. The batches of a `map` or `filter`
        with `batched=True` end with each shard, as they do under the library's own workers. The
        data set's `set_epoch` has no effect.

        `fl.source(dataset)` reads in this way where it can. Otherwise it reads one stream in one
        worker, which a resume reads again from the start. A data set that shuffles itself then gets
        a new order in each epoch and repeat, unless its own `take` or `skip` follows the shuffle.
    """

    def __init__(self, dataset: Any) -> None:
        _check_dataset(dataset)
        for step in steps_of(dataset._ex_iterable):
            if refused := _refusal(step):
                raise ArgumentError(
                    f"HuggingFace reads each shard by itself, where {refused[0]} would give other "
                    f"rows. {refused[1]}"
                )
        super().__init__(range(dataset.num_shards), _Shards(dataset))
        self._column_names = dataset.column_names or []


def stream_source(dataset: Any) -> Pipe:
    """What `feedline.source` makes of a streaming data set: it is read by shard if it can be."""
    node = IterableSource(dataset)
    with contextlib.suppress(ArgumentError):
        node.by_shard = HuggingFace(dataset)._node
    return Pipe(node)


def _check_dataset(dataset: Any) -> None:
    if is_a(dataset, "IterableDatasetDict") or is_a(dataset, "DatasetDict"):
        raise ArgumentError(f"HuggingFace takes one split. Pass one of {list(map(str, dataset))}.")
    if not is_a(dataset, "IterableDataset"):
        raise ArgumentError(
            "HuggingFace takes what load_dataset(..., streaming=True) returns, not a "
            f"{type(dataset).__name__}. For a Dataset, which has random access, use "
            "feedline.source."
        )
    refuse_split_by_node("HuggingFace", dataset)
    if dataset._starting_state_dict:
        raise ArgumentError(
            "HuggingFace reads each shard from its start, whatever the data set's load_state_dict "
            "was given. Resume with the loader's state_dict and load_state_dict instead."
        )


def _refusal(step: Any) -> tuple[str, str] | None:
    """The call that keeps this step from being read shard by shard, and the remedy."""
    if (kind := type(step).__name__) not in _SAME_BY_SHARD:
        return _REFUSED.get(kind, (f"its {kind}", "Read it as one stream, with feedline.source."))
    if not hasattr(step, "function"):
        return None
    name = getattr(step.function, "__name__", "")
    if name in _BATCH_FUNCTIONS or getattr(step, "is_batch_accumulate_arrow_table_function", False):
        return "batch", "Use the pipe's batch or groupby instead."
    if step.with_indices:
        remedy = "Write HuggingFace(dataset).zip(feedline.source(values)) instead."
        return "add_column or with_indices=True", remedy
    if step.batched and step.drop_last_batch:
        return "drop_last_batch=True", "Leave it out, and give the pipe's batch drop_last=True."
    if step.batched and (step.batch_size or 0) <= 0:
        return "a batch of the whole data set", "Give map and filter a batch_size."
    return None


class _Shards:
    # Finding the file of each shard takes too long to do for all of them.
    lists_files = False

    def __init__(self, dataset: Any) -> None:
        self.__name__ = "HuggingFace"
        # A copy that has read nothing, and in which a concatenation is cut up once, not each time.
        self._dataset, self._count = dataset.shard(1, 0), dataset.num_shards
        self._dataset._epoch = 0  # a tensor in shared memory, which can't go to a service

    def start_of(self, number: int) -> tuple[str, int]:
        return _file_of(self._dataset.shard(self._count, number)) or f"shard {number}", 0

    def __call__(self, number: int) -> Iterator[Any]:
        shard, rows = self._dataset.shard(self._count, number), 0
        try:
            for row in shard:
                yield safe_copy(row)  # the user's map may reuse a buffer
                rows += 1
        except MemoryError:
            raise
        except Exception as error:  # of any format's library, or of the user's map
            kind = UnreachableError if may_differ_by_host(error) else DataError
            file = f" ({files.shown(path)})" if (path := _file_of(shard)) else ""
            raise kind(
                f"Shard {number}{file} failed after {rows:,} rows, and can't be read "
                f"further: {type(error).__name__}: {error}"
            ) from error


def _file_of(shard: Any) -> str:
    """The shard's file, if it has one. Every list in `kwargs` has an item a shard."""
    for step in steps_of(shard._ex_iterable):
        for value in getattr(step, "kwargs", {}).values():
            if isinstance(value, list) and value and isinstance(value[0], str):
                return value[0]
    return ""
