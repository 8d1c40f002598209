"""`Pipe`: the methods with which users build a graph."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from feedline import arguments, batchify, decoding, pipes
from feedline.errors import ArgumentError
from feedline.frames import rows
from feedline.frames.tracing import Trace, Traced
from feedline.graph.concurrency import refuse_concurrency
from feedline.graph.contexts import EpochContext, Settings
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node
from feedline.ops import (
    batch,
    cache,
    combining,
    decode,
    elements,
    grouping,
    iterables,
    map_each,
    maps,
    read_files,
    sampling,
    sharding,
    size_batches,
    slicing,
    splitting,
    transforming,
    windowing,
    zipping,
)
from feedline.ops.balance import Balance
from feedline.ops.batched import BatchedFilter, BatchedMap
from feedline.ops.packing import best_fit, documents, pack
from feedline.ops.packing.samples import PackSamples
from feedline.ops.rewrites import rewritten
from feedline.pipes.description import described
from feedline.plan.plan import Plan, explain
from feedline.transforms import Transform

Conversion = Callable[[Any], Any] | Mapping[Any, Callable[[Any], Any]]

# Memory for these is taken whatever the data holds, so a slip of the finger would exhaust it.
_MOST_SHARDS, _LONGEST_ROW, _LARGEST_PADDED_BATCH = 1 << 16, 1 << 26, 1 << 24
_NOT_BATCHED = "with batched=True. Leave out one of them, or use .batch(n).map(fn, concurrency=n)."


class Pipe:
    """A recipe for a sequence of elements. It never changes: every method returns a new pipe.

    Iterating over a pipe gives epoch 0 under seed 0 on one rank, computed in this process.
    """

    # Every operation, by name.
    functions: ClassVar[dict[str, Callable[..., Any]]]

    def __init__(self, node: Node) -> None:
        self.__node = node

    @property
    def _node(self) -> Node:
        return self.__node

    def __repr__(self) -> str:
        try:
            size = partial(self._size, counts_stored_rows=True)
            return f"<Pipe {described(self._node, size)}>"
        except Exception:  # a debugger may print a pipe that is only half built
            return object.__repr__(self)

    def __iter__(self) -> Iterator[Any]:
        # Not at the top: workers import `Pipe` with a data set, and have no use for the stream.
        from feedline.stream import epoch

        return epoch.elements(rewritten(self._node))

    def __len__(self) -> int:
        size = self._size(counts_stored_rows=True)
        if size is None or size == ENDLESS:
            why = "never ends" if size else "has an operation whose output can't be counted ahead"
            raise TypeError(f"This pipe has no length: it {why}.")
        return size

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Any:
        node = rewritten(self._node)
        if not node.random_access or (node.sharded and sharding.fixed_shards(Graph(node))):
            raise TypeError("This pipe has no random access. Iterate over it instead.")
        if isinstance(index, slice):
            raise TypeError("A pipe can't be sliced. Use .skip(n), .take(n) or .select(indices).")
        size, position = self._size() or 0, operator.index(index)
        if not (0 if size == ENDLESS else -size) <= position < size:
            raise IndexError(f"Index {position} is outside this pipe.")
        from feedline.stream import epoch

        return epoch.element(node, position % size)

    def _size(self, counts_stored_rows: bool = False) -> int | None:
        graph = Graph(rewritten(self._node))
        settings = Settings(counts_stored_rows=counts_stored_rows)
        if sharding.fixed_shards(graph):
            return Plan.of(graph, settings).steps(0)
        return slicing.size_or_endless(EpochContext(graph, settings, 0), graph.output)

    def map(
        self,
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        *,
        batched: bool = False,
        concurrency: int | None = None,
    ) -> "Pipe":
        """Replace each element by `fn(element)`.

        With `input_col` (an index, a key or a list of them) `fn` is given those fields, and its
        result replaces them in a copy of the element, or goes to `output_col` (-1 appends).

        With `batched`, `fn` is given many elements as columns, and returns columns of that length.
        Numbers are arrays, lists and arrays of numbers are `Ragged`, and the rest are lists. A
        row's result must depend on that row alone.

        With `concurrency`, each worker has up to so many calls in flight, in threads, for a
        function that waits. An `async def` runs on an event loop, by default 64 at a time. Neither
        changes the stream.
        """
        columns = _columns("map", input_col, output_col)
        if arguments.choice("map: batched", batched, (False, True)):
            refuse_concurrency("map", concurrency, _NOT_BATCHED)
            return Pipe(BatchedMap(self._node, fn, columns))
        return Pipe(transforming.map_node(self._node, fn, columns, concurrency))

    def map_each(self, fn: Callable[[Any], Any], *, concurrency: int | None = None) -> "Pipe":
        """Replace each element of each list by `fn(element)`. `fn` may be a transform.

        A failure is one bad sample, and the rest of its list is kept. `concurrency` is as in `map`.
        """
        return Pipe(map_each.map_each_node(self._node, fn, concurrency))

    def random_map(
        self, fn: Callable[[Any, np.random.Generator], Any], *, concurrency: int | None = None
    ) -> "Pipe":
        """Replace each element by `fn(element, rng)`, with a generator keyed by its position.

        `concurrency` is as in `map`.
        """
        return Pipe(maps.RandomMap(self._node, fn, concurrency))

    def cache(self, max_bytes: int | None = None) -> "Pipe":
        """Keep the elements in memory that the workers share. It never changes the stream.

        It stops filling at `max_bytes`, by default half of the free memory. It must come before
        `shuffle`, random operations and whatever loses random access.
        """
        max_bytes = arguments.optional_integer("cache: max_bytes", max_bytes)
        return Pipe(cache.Cache(self._node, max_bytes))

    def filter(
        self,
        filter_fn: Callable[..., Any],
        input_col: Any = None,
        *,
        batched: bool = False,
        concurrency: int | None = None,
    ) -> "Pipe":
        """Keep the elements for which `filter_fn` returns True.

        With `batched`, it is given columns, as in `map`, and returns a mask. `concurrency` is as
        in `map`.
        """
        columns = _columns("filter", input_col)
        if arguments.choice("filter: batched", batched, (False, True)):
            refuse_concurrency("filter", concurrency, _NOT_BATCHED)
            return Pipe(BatchedFilter(self._node, filter_fn, columns))
        return Pipe(elements.Filter(self._node, filter_fn, columns, concurrency))

    def flat_map(self, fn: Callable[..., Iterable[Any]], input_col: Any = None) -> "Pipe":
        """Replace each element by the elements of `fn(element)`, which may be a long generator."""
        return Pipe(elements.FlatMap(self._node, fn, _columns("flat_map", input_col)))

    def unbatch(self, unbatch_level: int = 1) -> "Pipe":
        """Replace each list by its elements, to this depth; -1 opens all lists."""
        levels = arguments.integer("unbatch: unbatch_level", unbatch_level, -1)
        return Pipe(elements.Unbatch(self._node, levels)) if levels else self

    def fork(
        self, num_instances: int, buffer_size: int = 1000, copy: str | None = None
    ) -> "list[Pipe] | Pipe":
        """Branches that each see every element, with the same draws. One branch is the pipe itself.

        `buffer_size` and `copy` have no effect: a branch never overflows, and has its own copies.
        """
        count = arguments.integer("fork: num_instances", num_instances, 1)
        arguments.choice("fork: copy", copy, (None, "shallow", "deep"))
        return self if count == 1 else [Pipe(maps.Fork(self._node))] * count

    def demux(
        self,
        num_instances: int,
        classifier_fn: Callable[[Any], int | None],
        drop_none: bool = False,
        buffer_size: int = 1000,
    ) -> "list[Pipe]":
        """A branch for each class that `classifier_fn` returns. `buffer_size` has no effect."""
        count = arguments.integer("demux: num_instances", num_instances, 1)
        classifier = elements.DemuxFunction(classifier_fn, count, bool(drop_none))
        pairs = maps.Annotate(self._node, "demux", classifier)
        return [Pipe(elements.Branch(pairs, number)) for number in range(count)]

    def groupby(
        self,
        group_key_fn: Callable[[Any], Any],
        *,
        keep_key: bool = False,
        buffer_size: int = 10000,
        group_size: int | None = None,
        guaranteed_group_size: int | None = None,
        drop_remaining: bool = False,
    ) -> "Pipe":
        """Lists of elements with equal keys, or with `keep_key` pairs of a key and a list.

        A group leaves when it reaches `group_size`, when it is the largest in a full buffer, or at
        the end. One that a full buffer pushes out below `guaranteed_group_size` is an error, or is
        dropped with `drop_remaining`.
        """
        node = grouping.GroupBy(
            grouping.Keyed(self._node, "groupby", group_key_fn, "group_key_fn"),
            bool(keep_key),
            arguments.integer("groupby: buffer_size", buffer_size, 1),
            arguments.optional_integer("groupby: group_size", group_size, 1),
            arguments.optional_integer("groupby: guaranteed_group_size", guaranteed_group_size, 1),
            bool(drop_remaining),
        )
        return Pipe(node)

    def group_by_reducer(self, key_func: Callable[[Any], Any], reducer: grouping.Reducer) -> "Pipe":
        """One result for each key, in ascending order of keys, after all input has been read."""
        return Pipe(grouping.group_by_reducer(self._node, key_func, reducer))

    def group_by_window(
        self,
        key_func: Callable[[Any], Any],
        reduce_func: Callable[[Any, list[Any]], Iterable[Any]],
        window_size: int | None = None,
        window_size_func: Callable[[Any], int] | None = None,
    ) -> "Pipe":
        """The elements of `reduce_func(key, window)` for each full window, then for the rest."""
        sizes = window_size, window_size_func
        return Pipe(grouping.group_by_window(self._node, key_func, reduce_func, *sizes))

    def bucket_by_length(
        self,
        element_length_func: Callable[[Any], int],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        *,
        drop_remainder: bool = False,
    ) -> "Pipe":
        """Lists of elements of similar length, for `collate`.

        A length that equals a boundary belongs to the bucket above it.
        """
        buckets = bucket_boundaries, bucket_batch_sizes, bool(drop_remainder)
        return Pipe(size_batches.Buckets(self._node, element_length_func, *buckets))

    def batch_by_size(
        self,
        size_fn: Callable[[Any], float],
        max_size: float,
        *,
        buffer_size: int | None = None,
        padded: bool = True,
    ) -> "Pipe":
        """Lists of elements of similar size from among `buffer_size`, in shuffled order.

        A list's count times its largest size is at most `max_size`; without `padded`, the sum of
        its sizes is. A larger element is a list of one. By default the buffer holds enough for 24
        lists, and at least 1,000 elements.
        """
        buffer_size = arguments.optional_integer("batch_by_size: buffer_size", buffer_size, 1)
        padded = bool(arguments.choice("batch_by_size: padded", padded, (False, True)))
        return Pipe(size_batches.SizeBatches(self._node, size_fn, max_size, buffer_size, padded))

    def pack(
        self,
        length: int,
        eos: int | Mapping[str, float] | None = None,
        *,
        split: bool = True,
        buffer_size: int = 1000,
        pad: int | Mapping[str, float] = 0,
        last: Literal["drop", "pad"] | None = None,
    ) -> "Pipe":
        """Join documents, each ended by `eos`, and cut them into rows of `length`.

        A document is an array of tokens, or a dict of equally long arrays; `eos` and `pad` may be
        dicts by field. A row is a dict of `tokens` or of those fields, and of `segment_ids` (from
        1, and 0 on padding) and `positions` (from 0) that tell its documents apart. An incomplete
        last row is padded, unless `last="drop"`. Labels are padded with -100.

        `split=False` cuts only documents that are longer than a row. It takes those that fit best
        among `buffer_size`, pads each row, and drops none.
        """
        length = arguments.integer("pack: length", length, 1)
        arguments.at_most("pack: length", length, _LONGEST_ROW, "Give the tokens in one row.")
        eos = None if eos is None else documents.by_field("pack: eos", eos)
        pad = documents.by_field("pack: pad", pad)
        buffer_size = arguments.integer("pack: buffer_size", buffer_size, 1)
        arguments.choice("pack: last", last, ("drop", "pad", None))
        if arguments.choice("pack: split", split, (True, False)):
            return Pipe(pack.Pack(self._node, length, eos, pad, last))
        return Pipe(best_fit.BestFit(self._node, length, eos, pad, buffer_size))

    def pack_samples(
        self, size_fn: Callable[[Any], int], max_size: int, *, buffer_size: int = 1000
    ) -> "Pipe":
        """Lists of whole samples whose sizes add up to at most `max_size`, for `batchify.Packed`.

        It takes those that fit best among `buffer_size`. Sizes are whole numbers, and a sample
        that is larger than `max_size` is a bad sample.
        """
        max_size = arguments.integer("pack_samples: max_size", max_size, 1)
        buffer_size = arguments.integer("pack_samples: buffer_size", buffer_size, 1)
        return Pipe(PackSamples(self._node, size_fn, max_size, buffer_size))

    def interleave(
        self, fn: Callable[[Any], Iterable[Any]], cycle_length: int, block_length: int = 1
    ) -> "Pipe":
        """`block_length` elements in turn from each of `cycle_length` open results of `fn`."""
        cycle_length = arguments.integer("interleave: cycle_length", cycle_length, 1)
        block_length = arguments.integer("interleave: block_length", block_length, 1)
        return Pipe(combining.Interleave(self._node, fn, cycle_length, block_length))

    def read_files(
        self,
        input_col: Any = None,
        output_col: Any = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Pipe":
        """Replace each path or URL by `(path, bytes)`. Reads that wait are made side by side.

        With `input_col` that field holds the path, and the bytes replace it or go to `output_col`.
        """
        columns = _columns("read_files", input_col, output_col)
        return Pipe(read_files.ReadFiles(self._node, columns, storage_options))

    def decode(
        self,
        *handlers: decode.Handler | Transform | Mapping[str, Callable[[bytes], Any]],
        key_fn: Callable[[Any], Any] = decoding.extension,
        allow_pickle: bool = False,
    ) -> "Pipe":
        """Turn the content in each `(path, bytes or stream)`, or each field of a dict, to a value.

        A handler is a dict `{extension: fn(data)}`, a decoder such as `video.Clip(8)`, or a
        function `(key_fn(path), data)` that returns None to pass. The first that answers wins.
        Without any, text, integers, JSON, .npy and images are decoded. Pickles, which can run
        code, are loaded only with `allow_pickle`.
        """
        decoder = decode.Decoder(decoding.chosen_handlers(handlers, allow_pickle), key_fn)
        node = decode.RandomDecodeMap if decoder.draws else decode.DecodeMap
        return Pipe(node(self._node, decoder))

    routed_decode = decode

    def collate(
        self,
        fn: Conversion | None = None,
        collate_fn: Conversion | None = None,
        *,
        conversion: Conversion | None = None,
    ) -> "Pipe":
        """Turn each batch from a list of samples into arrays, by default with `batchify.Stack`.

        A dict `{column: fn}` makes a named tuple of a batch from data frames. `collate_fn` and
        `conversion` are torch's names for `fn`, and `collate_fn` wins.
        """
        given = next(f for f in (collate_fn, fn, conversion, batchify.Stack()) if f is not None)
        function = rows.ByColumn(given) if isinstance(given, Mapping) else given
        return Pipe(transforming.collate_node(self._node, function))

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: int | None = None,
        reshuffle: bool = True,
        *,
        unbatch_level: int = 0,
        open_blocks: int | None = None,
    ) -> "Pipe":
        """Permute all elements anew in each epoch and `repeat` pass.

        Wherever it is written, it permutes the sources: those with random access fully, and of a
        streamed one the blocks, of which it mixes `open_blocks` (by default 4) within
        `buffer_size` rows, by default about 32 MB of them. What has no such order moves within a
        buffer of `buffer_size`, by default 10,000.
        `seed` replaces the loader's. With `reshuffle=False` the order depends on `seed` alone.
        """
        options = sampling.ShuffleOptions(
            arguments.optional_integer("shuffle: buffer_size", buffer_size, 1),
            arguments.optional_integer("shuffle: seed", seed, None),
            bool(reshuffle),
            arguments.optional_integer("shuffle: open_blocks", open_blocks, 1),
        )
        return Pipe(sampling.Shuffle(self.unbatch(unbatch_level)._node, options))

    def random_split(
        self, fractions: Sequence[float], seed: int = 0, key: Callable[[Any], Any] | None = None
    ) -> "list[Pipe]":
        """Disjoint pipes that hold every element, the same in every epoch and on any ranks.

        With `key`, an element's part depends only on `key(element)` and `seed`, so it survives new
        files and keeps groups together. Without it, random access is kept.
        """
        seed = arguments.integer("random_split: seed", seed, None)
        return list(map(Pipe, splitting.random_split(self._node, fractions, seed, key)))

    def batch(
        self,
        batch_size: int,
        drop_last: bool = False,
        last: batch.Last = "keep",
        *,
        wrapper_class: Callable[[list[Any]], Any] = list,
        balance: Callable[[Any], float] | None = None,
    ) -> "Pipe":
        """Gather elements into lists of `batch_size`.

        `last` says what becomes of a short final batch: "keep", "drop", "pad" (fill it with
        earlier samples) or "rollover" (open the next epoch with its samples).

        With `balance`, each step's samples are dealt so that the ranks' sums of `balance(sample)`
        are about equal. Each rank keeps its count, and on one rank the function isn't called.
        """
        batch_size = arguments.integer("batch: batch_size", batch_size, 1)
        arguments.choice("batch: drop_last", drop_last, (False, True))
        arguments.choice("batch: last", last, get_args(batch.Last))
        if drop_last and last not in ("keep", "drop"):
            raise ArgumentError(f"batch: drop_last=True contradicts last={last!r}. Give only one.")
        if last == "pad":
            name, remedy = 'batch: with last="pad", batch_size', 'Lower it, or use last="keep".'
            arguments.at_most(name, batch_size, _LARGEST_PADDED_BATCH, remedy)
        source = self._node if balance is None else Balance(self._node, balance)
        batches = Pipe(batch.Batch(source, batch_size, "drop" if drop_last else last))
        return batches if wrapper_class is list else batches.map(wrapper_class)

    def window(
        self,
        size: int,
        stride: int = 1,
        *,
        within: Callable[[Any], Any] | None = None,
        pad: bool = False,
    ) -> "Pipe":
        """Lists of `size` consecutive elements, one from every `stride`-th element on.

        No window crosses a change of `within(element)`. One that would is left out, or with `pad`
        is filled by repeating its last element. To keep random access, this call reads the pipe
        once for `within`.
        """
        size = arguments.integer("window: size", size, 1)
        arguments.at_most("window: size", size, _LARGEST_PADDED_BATCH, "Give a window's elements.")
        stride = min(arguments.integer("window: stride", stride, 1), ENDLESS)
        pad = bool(arguments.choice("window: pad", pad, (False, True)))
        return Pipe(windowing.window_node(self._node, windowing.Shape(size, stride, pad), within))

    def concat(self, *others: "Pipe") -> "Pipe":
        """This pipe's elements, then those of each of the others."""
        return Pipe(combining.Concat(*nodes_of("concat", [self, *others])))

    def zip(self, *others: "Pipe") -> "Pipe":
        """Tuples of one element from each pipe, which are equally long or endless."""
        return Pipe(zipping.zip_node(nodes_of("zip", [self, *others])))

    def mux(self, *others: "Pipe", longest: bool = False) -> "Pipe":
        """One element from each pipe in turn: whole rounds only, or until the longest ends."""
        return Pipe(combining.Mux(nodes_of("mux", [self, *others]), bool(longest)))

    def take(self, n: int) -> "Pipe":
        """The first `n` elements."""
        return Pipe(slicing.Take(self._node, arguments.integer("take: n", n)))

    def skip(self, n: int) -> "Pipe":
        """All but the first `n` elements."""
        if count := arguments.integer("skip: n", n):
            splitting.refuse_leak("skip", self._node)
        return Pipe(slicing.Skip(self._node, count))

    def repeat(self, times: int | None = None) -> "Pipe":
        """`times` passes, or passes without end, each with its own shuffles and draws."""
        return Pipe(slicing.Repeat(self._node, arguments.optional_integer("repeat: times", times)))

    def select(self, indices: ArrayLike) -> "Pipe":
        """The elements at these indices, in this order."""
        selected = sampling.Select(self._node, self._size(), indices)
        splitting.refuse_leak("select", self._node)
        return Pipe(selected)

    def sample(self, n: int, weights: ArrayLike | None = None, replacement: bool = True) -> "Pipe":
        """`n` elements drawn afresh in each epoch, evenly or in proportion to `weights`."""
        n = arguments.integer("sample: n", n)
        return Pipe(sampling.Sample(self._node, self._size(), n, weights, bool(replacement)))

    def sharding_filter(self, *, shards: int | None = None) -> "Pipe":
        """Give each rank every `world_size`-th element here, instead of a share of each step.

        With `shards`, the elements are dealt to so many shards, and all that follows runs once for
        each. The ranks take the shards' batches in turn, so those are the same on every world size
        that divides `shards`.
        """
        shards = arguments.optional_integer("sharding_filter: shards", shards, 1)
        remedy = "Give the largest world size that you will use: each shard has its own buffers."
        arguments.at_most("sharding_filter: shards", shards or 0, _MOST_SHARDS, remedy)
        return Pipe(sharding.sharded(self._node, shards))

    def trace_as_dataframe(self, schema_df: Any = None) -> "pipes.FramePipe":
        """Treat a pipe of data frames as one frame. `schema_df` has no effect: none is needed."""
        rows.pandas()
        return pipes.FramePipe(Trace(self._as_frames()._node))

    def to_dataframes_pipe(
        self, dataframe_size: int = 10, columns: Sequence[Any] | None = None
    ) -> "pipes.FramePipe":
        """Frames of `dataframe_size` rows, with one row for each element."""
        size = arguments.integer("to_dataframes_pipe: dataframe_size", dataframe_size, 1)
        return Pipe(self._node).batch(size).map(rows.FrameBuilder(columns)).trace_as_dataframe()

    def dataframes_as_tuples(self) -> "Pipe":
        """The rows of each frame, as named tuples without their labels."""
        return self._as_frames().flat_map(rows.as_tuples)

    def dataframes_per_row(self) -> "pipes.FramePipe":
        """A frame for each row."""
        return self._as_frames().flat_map(rows.per_row).trace_as_dataframe()

    def dataframes_concat(self, batch: int = 3) -> "pipes.FramePipe":
        """Join every `batch` frames into one."""
        count = arguments.integer("dataframes_concat: batch", batch, 1)
        return self._as_frames().batch(count).map(rows.joined).trace_as_dataframe()

    def dataframes_filter(self, filter_fn: Any) -> "pipes.FramePipe":
        """The rows for which `filter_fn(row)` or a traced mask holds, in frames like the first."""
        if not isinstance(filter_fn, Traced):
            kept = self._as_frames().flat_map(rows.RowFilter(filter_fn))
        elif isinstance(self, pipes.FramePipe):
            kept = self[filter_fn].as_datapipe().flat_map(rows.records)
        else:
            raise ArgumentError("dataframes_filter: a traced mask needs the pipe that it is from.")
        return pipes.FramePipe._regrouped(kept, self._as_frames())

    def dataframes_shuffle(
        self, buffer_size: int | None = None, seed: int | None = None, reshuffle: bool = True
    ) -> "pipes.FramePipe":
        """Permute all rows, or move them within `buffer_size` rows, in frames like the first."""
        frames = self._as_frames()
        if buffer_size is None and frames._node.endless:
            raise ArgumentError(
                "dataframes_shuffle reads all of its input first, and this one never ends. Give a "
                "buffer_size, or shuffle before .repeat()."
            )
        size = ENDLESS if buffer_size is None else buffer_size
        return pipes.FramePipe._regrouped(
            frames.flat_map(rows.records).shuffle(size, seed, reshuffle), frames
        )

    def _as_frames(self) -> "Pipe":
        """The pipe whose elements are the frames. A traced pipe's own elements are rows."""
        return self

    # torch's names for the operations on frames.
    _to_dataframes_pipe = to_dataframes_pipe
    _dataframes_as_tuples = dataframes_as_tuples
    _dataframes_per_row = dataframes_per_row
    _dataframes_concat = dataframes_concat
    _dataframes_filter = dataframes_filter
    _dataframes_shuffle = dataframes_shuffle

    def count(self, size: Callable[[Any], float] | None = None) -> float:
        """The number of elements that iterating gives, or the sum of `size(element)`.

        Unless the length is known, workers make one pass, without the work that can't change it.
        """
        from feedline.pipes import counting  # not at the top, for the reason in `__iter__`

        return counting.count(rewritten(self._node), size)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        workers: int | None = None,
        address: str | None = None,
        overwrite: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        max_errors: int | float | None = 100,
    ) -> "Pipe":
        """Run this pipe once into the folder `path`, and return a source of what was saved.

        The work is done on all cores, by so many `workers`, or by the service at `address`. A save
        that was stopped goes on where it was, a finished one returns at once, and ranks that call
        it together do the work once. A folder that another pipe or other data made is refused, or
        with `overwrite` made anew. Random operations draw once, as in epoch 0 under seed 0.
        """
        return pipes.save(self._node, path, workers, address, overwrite, on_error, max_errors)

    def preview(self, count: int = 16, *, seed: int = 0) -> Any:
        """The first `count` samples, which a notebook shows as a picture, or else as a table.

        Batches are taken apart, and `Normalize` is undone. The result's `save(path)` writes a file.
        """
        return pipes.of_pipe(self, count, seed)

    def _shuffled_by_default(self) -> "Pipe":
        """For a trainer that shuffles its data sets: this pipe, with a `shuffle` if it has none."""
        node = self._node
        if any(isinstance(each, sampling.Reorder) and each.varies for each in Graph(node).nodes):
            return self
        # A take that only ends an endless pipe stays last, so that it can be raised.
        is_end = isinstance(node, slicing.Take) and node.input.endless
        shuffle = Pipe(node.input if is_end else node).shuffle()._node
        assert isinstance(shuffle, sampling.Shuffle)
        shuffle.is_implied = True
        return Pipe(node.with_inputs(shuffle) if is_end else shuffle)

    def explain(self) -> None:
        """Print the stages that a loader on one rank cuts this pipe into, and where each runs."""
        print(explain(Plan.of(Graph(rewritten(self._node)), Settings())))

    @classmethod
    def register_datapipe_as_function(cls, function_name: str, cls_to_register: type) -> None:
        """Make `pipe.function_name(*args)` mean the elements of `cls_to_register(pipe, *args)`.

        The class has an `__iter__`, and runs in the client. If it keeps nothing between elements,
        an attribute `kind = "element"` or `kind = "one-to-one"` makes it run in the workers.
        """
        iterables.checked_kind(cls_to_register)
        name = function_name
        if not isinstance(name, str) or not name.isidentifier():
            raise ArgumentError(f"An operation's name must be an identifier, not {name!r}.")
        if hasattr(Pipe, name):
            raise ArgumentError(f"Pipe.{name} exists already. Give the operation another name.")

        def operation(*positional: Any, **named: Any) -> Pipe:
            nodes = {key: _node_if_pipe(value) for key, value in named.items()}
            given = list(map(_node_if_pipe, positional))
            return Pipe(iterables.custom_node(name, cls_to_register, given, nodes))

        operation.__doc__ = cls_to_register.__doc__
        Pipe.functions[name] = operation
        setattr(Pipe, name, operation)


_NO_OPERATIONS = "count", "explain", "preview", "save", "register_datapipe_as_function"
Pipe.functions = {
    name: method
    for name, method in vars(Pipe).items()
    if (not name.startswith("_") or "dataframes" in name) and name not in _NO_OPERATIONS
}


def _node_if_pipe(value: Any) -> Any:
    return value._node if isinstance(value, Pipe) else value


def _columns(operation: str, input_col: Any, output_col: Any = None) -> maps.Columns | None:
    has_columns = input_col is not None or output_col is not None
    return maps.Columns(operation, input_col, output_col) if has_columns else None


def nodes_of(operation: str, given: Sequence[Pipe]) -> list[Node]:
    for pipe in given:
        if not isinstance(pipe, Pipe):
            raise ArgumentError(
                f"{operation} takes pipes, not a {type(pipe).__name__}. "
                "Wrap it in feedline.source(...)."
            )
    return [pipe._node for pipe in given]
