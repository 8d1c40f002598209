"""`Pipe`: the methods with which users build a graph."""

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
from feedline.pipes.description import TO_GET_A_LENGTH, described
from feedline.pipes.lookup import element_at
from feedline.plan.plan import Plan, explain
from feedline.transforms import Transform

Conversion = Callable[[Any], Any] | Mapping[Any, Callable[[Any], Any]]

# Memory for these sizes is taken whatever the data holds, so a slip of the finger would exhaust it.
_MOST_SHARDS, _LONGEST_ROW, _LARGEST_PADDED_BATCH = 1 << 16, 1 << 26, 1 << 24
_NOT_BATCHED = "with batched=True. Leave out one of them, or use .batch(n).map(fn, concurrency=n)."


class Pipe:
    """A recipe for a sequence of elements: a source, and the operations that follow it.

    Get one from `feedline.source` or `feedline.datasets`, and give it to a `Loader` to train. A
    pipe never changes: every method returns a new one.

    A loop over the pipe itself runs in this process, and gives epoch 0 under seed 0 on one rank. A
    pipe with random access has `pipe[i]` and `len(pipe)`. A stream has a length if that is known
    ahead, as for Parquet files or after `take` on an endless pipe.

    Examples:
        >>> pipe = fl.source(range(5)).map(lambda n: n * n).batch(2)
        >>> pipe
        <Pipe source > map(<lambda>) > batch(2): 3 elements>
        >>> list(pipe)
        [[0, 1], [4, 9], [16]]
        >>> len(pipe), pipe[1]
        (3, [4, 9])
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
            raise TypeError(f"This pipe has no length: it {why}. {TO_GET_A_LENGTH}")
        return size

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Any:
        return element_at(self, self._node, index)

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

        Args:
            fn: A function or a transform.
            input_col: An index, a key or a list of them. `fn` is given those fields as arguments,
                and its one result replaces them all, under the first key. A built-in transform
                changes each listed field instead, and keeps the keys.
            output_col: Where the result goes instead. -1 appends it.
            batched: Give `fn` many elements at once, as columns. It returns columns of the same
                length, and a row's result must depend on that row alone.
            concurrency: How many calls each worker has in flight, for a function that waits. The
                default is 1, or 64 for an `async def`.

        Examples:
            >>> list(fl.source([1, 2, 3]).map(lambda n: 10 * n))
            [10, 20, 30]
            >>> list(fl.source([{"text": "abc"}]).map(len, "text", "length"))
            [{'text': 'abc', 'length': 3}]
            >>> list(fl.source([1, 2, 3]).map(lambda column: 10 * column, batched=True))
            [10, 20, 30]
        """
        columns = _columns("map", input_col, output_col)
        if columns and columns.are_several and isinstance(fn, np.ufunc) and fn.nin == 1:
            raise ArgumentError(
                f"map: {fn.__name__} takes one field, and would write its result over the second. "
                "Call map once for each field."
            )
        if arguments.choice("map: batched", batched, (False, True)):
            refuse_concurrency("map", concurrency, _NOT_BATCHED)
            return Pipe(BatchedMap(self._node, fn, columns))
        return Pipe(transforming.map_node(self._node, fn, columns, concurrency))

    def map_each(self, fn: Callable[[Any], Any], *, concurrency: int | None = None) -> "Pipe":
        """Replace each item of each list by `fn(item)`.

        Use it after `batch_by_size` or `pack_samples`, so that each rank decodes only its own
        lists. `fn` and `concurrency` are as in `map`. A failure is one bad sample, and not a lost
        list.

        Examples:
            >>> list(fl.source([["1", "2"], ["3"]]).map_each(int))
            [[1, 2], [3]]

        Notes:
            Directly after `batch`, it is the same as a `map` before the `batch`. Elsewhere the
            loader's `on_error` works within each list:

            - `"skip"` makes the list shorter.
            - `"replace"` puts in a copy of a good item of that list, so that a budget still holds.
              It skips instead after `pack_samples`, where a filter or sequence operation follows,
              and in a stream with a `sharding_filter`.
            - A list whose items all fail is left out. If it was one rank's step, that rank repeats
              another rank's list. If that fails too, the loader raises, unless all ranks have tried
              all of the step's lists and can leave the step out.
            - After a `map` has rebuilt a list, an error names the list's first sample and the
              item's place.
        """
        return Pipe(map_each.map_each_node(self._node, fn, concurrency))

    def random_map(
        self, fn: Callable[[Any, np.random.Generator], Any], *, concurrency: int | None = None
    ) -> "Pipe":
        """Replace each element by `fn(element, rng)`, where `rng` is a `numpy.random.Generator`.

        The draws follow from the seed, the epoch, the operation and the element's position. So they
        don't change with the workers, the batch size or the world size. `concurrency` is as in
        `map`.

        Examples:
            >>> noisy = fl.source([0.0, 0.0]).random_map(lambda x, rng: x + rng.normal())
            >>> noisy[0] == noisy[0], noisy[0] == noisy[1]
            (True, False)
        """
        return Pipe(maps.RandomMap(self._node, fn, concurrency))

    def cache(self, max_bytes: int | None = None) -> "Pipe":
        """Keep the elements in memory that the workers share, so that each is made only once.

        Put it after costly work that is the same in every epoch, such as decoding. It must come
        before `shuffle`, `repeat`, random operations and whatever loses random access. It never
        changes the stream. Each host has its own cache.

        Args:
            max_bytes: Where it stops filling. By default half of the free memory.

        Examples:
            >>> pipe = fl.source(["1", "2", "3"]).map(int).cache().shuffle()
            >>> sorted(pipe)
            [1, 2, 3]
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
        """Keep the elements for which `filter_fn` returns True. The result is a stream.

        `input_col`, `batched` and `concurrency` are as in `map`. With `batched`, `filter_fn`
        returns a mask.

        Examples:
            >>> list(fl.source(range(6)).filter(lambda n: n % 2 == 0))
            [0, 2, 4]
            >>> list(fl.source(range(6)).filter(lambda column: column > 3, batched=True))
            [4, 5]
        """
        columns = _columns("filter", input_col)
        if arguments.choice("filter: batched", batched, (False, True)):
            refuse_concurrency("filter", concurrency, _NOT_BATCHED)
            return Pipe(BatchedFilter(self._node, filter_fn, columns))
        return Pipe(elements.Filter(self._node, filter_fn, columns, concurrency))

    def flat_map(self, fn: Callable[..., Iterable[Any]], input_col: Any = None) -> "Pipe":
        """Replace each element by the elements of `fn(element)`. The result is a stream.

        `fn` may return a long generator. `input_col` chooses the fields that it is given.

        Examples:
            >>> list(fl.source(["a b", "c"]).flat_map(str.split))
            ['a', 'b', 'c']

        Notes:
            The outputs are copied. A retry or a resume runs the current generator from its start.
        """
        return Pipe(elements.FlatMap(self._node, fn, _columns("flat_map", input_col)))

    def unbatch(self, unbatch_level: int = 1) -> "Pipe":
        """Replace each batch by its rows, `unbatch_level` levels deep.

        A batch is a list, or is collated: an array, a tensor, or a dict or tuple of equally long
        arrays, tensors and lists.

        Examples:
            >>> list(fl.source([[1, [2]], [3]]).unbatch())
            [1, [2], 3]
            >>> list(fl.source([{"id": ["a", "b"], "x": np.eye(2)}]).unbatch())
            [{'id': 'a', 'x': array([1., 0.])}, {'id': 'b', 'x': array([0., 1.])}]

        Notes:
            `unbatch_level=-1` opens lists at all levels, and nothing else. If a function before
            it keeps the number of rows, row `i` gets the origin of the batch's sample `i`.
        """
        levels = arguments.integer("unbatch: unbatch_level", unbatch_level, -1)
        return Pipe(elements.Unbatch(self._node, levels)) if levels else self

    def fork(
        self, num_instances: int, buffer_size: int = 1000, copy: str | None = None
    ) -> "list[Pipe] | Pipe":
        """Make `num_instances` branches that each see every element, with the same random draws.

        Examples:
            >>> left, right = fl.source(range(100)).shuffle().fork(2)
            >>> all(a == -b for a, b in left.zip(right.map(lambda n: -n)))
            True

        Notes:
            Nothing is buffered, so `buffer_size` and `copy` have no effect. Each branch reads the
            input anew, but branches with random access that are read together, as by `zip`, share
            one read. `fork(1)` returns the pipe itself, and not a list.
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
        """Make a stream for each class from 0 to `num_instances - 1`, as `classifier_fn` says.

        With `drop_none`, an element whose class is None is left out. Each branch reads the whole
        input, so `buffer_size` has no effect.

        Examples:
            >>> even, odd = fl.source(range(5)).demux(2, lambda n: n % 2)
            >>> list(even), list(odd)
            ([0, 2, 4], [1, 3])
        """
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
        """Gather elements with equal keys into lists.

        A group leaves when it reaches `group_size`, when the buffer is full and it is the largest,
        or at the end.

        Args:
            group_key_fn: Gives an element's key.
            keep_key: Give pairs of a key and a list.
            buffer_size: The most elements that wait in all groups together.
            group_size: The size of a complete group.
            guaranteed_group_size: A smaller group that a full buffer pushes out is an error.
            drop_remaining: Drop such a group instead.

        Examples:
            >>> files = fl.source(["a.jpg", "b.jpg", "a.txt", "b.txt"])
            >>> list(files.groupby(lambda name: name[0], group_size=2))
            [['a.jpg', 'a.txt'], ['b.jpg', 'b.txt']]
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
        """Fold the elements of each key into one result, with a `Reducer`.

        The results come by ascending key, after all input has been read. It holds one state for
        each key, and a resume replays the epoch.

        Examples:
            >>> total = fl.Reducer(lambda key: 0, lambda state, n: state + n, lambda state: state)
            >>> list(fl.source(range(10)).group_by_reducer(lambda n: n % 2, total))
            [20, 25]
        """
        return Pipe(grouping.group_by_reducer(self._node, key_func, reducer))

    def group_by_window(
        self,
        key_func: Callable[[Any], Any],
        reduce_func: Callable[[Any, list[Any]], Iterable[Any]],
        window_size: int | None = None,
        window_size_func: Callable[[Any], int] | None = None,
    ) -> "Pipe":
        """Gather lists by key, and give the elements of `reduce_func(key, window)` for each.

        A key's list is passed on whenever it has `window_size` elements, or
        `window_size_func(key)`. Give one of the two. The incomplete lists follow at the end, by
        ascending key.

        Examples:
            >>> numbers = fl.source(range(6))
            >>> list(numbers.group_by_window(lambda n: n % 2, lambda key, window: [window], 2))
            [[0, 2], [1, 3], [4], [5]]
        """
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
        """Gather elements of similar length into batches, so that `collate` pads little.

        Args:
            element_length_func: Gives an element's length.
            bucket_boundaries: The ascending lengths at which a new bucket begins.
            bucket_batch_sizes: Each bucket's batch size: one more than there are boundaries.
            drop_remainder: Drop each bucket's short last batch.

        Examples:
            >>> words = fl.source(["a", "long", "b", "words"])
            >>> list(words.bucket_by_length(len, [3], [2, 2]))
            [['a', 'b'], ['long', 'words']]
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
        """Gather elements of similar size into lists within a budget, in shuffled order.

        Take the sizes from metadata, and decode afterwards with `map_each`. Each list begins with
        its largest element. An element that is over the budget is a list of one.

        Args:
            size_fn: Gives an element's size, such as its tokens or seconds. It may be a float.
            max_size: The most that a list's count times its largest size may be.
            buffer_size: How many elements it chooses from. By default enough for 24 lists, and at
                least 1,000, which keeps padding under 5%.
            padded: If False, `max_size` limits the sum of a list's sizes.

        Examples:
            >>> seconds = fl.source([2, 9, 3, 2.5])
            >>> sorted(seconds.batch_by_size(float, 10))
            [[3, 2.5, 2], [9]]

        Notes:
            Whenever the buffer is full, the lists that waste least leave, about a quarter of it.
            Rare sizes wait for neighbours, but only until about 16 buffers have passed them.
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
        """Join documents of tokens into rows of `length`.

        A document is a 1-D array or list of tokens, or a dict of equally long ones. A row is a dict
        of `tokens` or of those fields. It also has `segment_ids`, which number its documents from
        1, and `positions`, which count from 0 in each. Both are 0 on padding. `batchify.Packed`
        makes a transformers model's arguments of such rows.

        Args:
            length: The tokens in a row, at most 2**26.
            eos: The token that ends each document, or a dict with one for every field.
            split: If True, documents are joined in order and cut wherever a row is full. If False,
                no document that fits a row is cut, and each row is padded.
            buffer_size: With `split=False`, how many documents are fitted into rows at a time.
            pad: The token that fills a row, or a dict by field.
            last: `"drop"` drops an incomplete last row, which is otherwise padded. With
                `split=False` no row is dropped.

        Examples:
            >>> documents = fl.source([[1, 2, 3], [4, 5], [6]])
            >>> [row["tokens"].tolist() for row in documents.pack(5, eos=9)]
            [[1, 2, 3, 9, 4], [5, 9, 6, 9, 0]]
            >>> [row["tokens"].tolist() for row in documents.pack(5, eos=9, split=False)]
            [[1, 2, 3, 9, 0], [4, 5, 9, 6, 9]]

        Notes:
            - An integer `eos` goes into `tokens`, `input_ids` or a document's only field. `labels`
              gets it too, or -100 after a -100, and `attention_mask` gets 1. Any other field needs
              the dict, which is taken as written.
            - Unless a `pad` dict names them, `labels` and `shift_labels` are padded with -100, and
              fields other than the tokens with 0. Unsigned labels become int64.
            - An empty document is passed over, unless it gets an `eos`.
            - `split=False` places the largest documents first, each where it fits best. Those of
              the emptiest rows get one more try with the next buffer. Rows leave in the order of
              their first documents, so a shuffled input stays shuffled.
            - On chat data such rows are over 99% full. They are less so if many documents are about
              half a row long, or if the buffer holds only a few rows.
            - With `split=False`, a document that is longer than a row gives full rows, and its end
              is packed like any other document. To leave it out, `filter` first.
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
        """Gather whole samples into lists whose sizes add up to at most `max_size`.

        Use it for samples that `pack` can't cut, such as text with images. Take the sizes from
        metadata, decode afterwards with `map_each`, and collate with `batchify.Packed`. It fits
        `buffer_size` samples at a time, as `pack(split=False)` does.

        Examples:
            >>> list(fl.source(["a", "bb", "ccc", "dddd"]).pack_samples(len, 6))
            [['ccc', 'a'], ['dddd', 'bb']]

        Notes:
            Sizes are whole numbers, and 0 counts as 1. A sample that is larger than `max_size` is a
            bad sample. Without a `batch` after it, each list is a step of one row.
        """
        max_size = arguments.integer("pack_samples: max_size", max_size, 1)
        buffer_size = arguments.integer("pack_samples: buffer_size", buffer_size, 1)
        return Pipe(PackSamples(self._node, size_fn, max_size, buffer_size))

    def interleave(
        self, fn: Callable[[Any], Iterable[Any]], cycle_length: int, block_length: int = 1
    ) -> "Pipe":
        """Keep `cycle_length` iterables `fn(element)` open, and take from each in turn.

        Each turn takes `block_length` items. Workers read the iterables in parallel, and a resume
        runs the open ones from their start. Short iterables are read ahead, many at a time. A long
        one among them, and those read ahead with it, may then be run a second time.

        Examples:
            >>> list(fl.source(["ab", "cde"]).interleave(iter, cycle_length=2))
            ['a', 'c', 'b', 'd', 'e']
        """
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

        With `input_col`, that field holds the path, and the bytes replace it or go to `output_col`.
        `storage_options` go to the store's client, as for the file sources.

        Examples:
            >>> from pathlib import Path
            >>> _ = Path("a.txt").write_text("hello")
            >>> list(fl.source(["a.txt"]).read_files())
            [('a.txt', b'hello')]
        """
        columns = _columns("read_files", input_col, output_col)
        return Pipe(read_files.ReadFiles(self._node, columns, storage_options))

    def decode(
        self,
        *handlers: decode.Handler | Transform | Mapping[str, Callable[[bytes], Any]],
        key_fn: Callable[[Any], Any] = decoding.extension,
        allow_pickle: bool = False,
    ) -> "Pipe":
        """Decode each `(path, bytes or stream)`, or each field of a dict, by its extension.

        Without handlers it decodes text, integers, JSON, .npy files and images. `routed_decode` is
        torch's name for it.

        Args:
            *handlers: Each is a dict `{extension: fn(data)}`, a decoder such as `video.Clip(8)`, or
                a function `(key, data)` that returns None to pass. The first that answers wins.
            key_fn: Makes a handler's key of the path. By default that is the extension.
            allow_pickle: Also load pickles, which can run code.

        Examples:
            >>> list(fl.source([{"txt": b"a cat", "cls": b"3"}]).decode())
            [{'txt': 'a cat', 'cls': 3}]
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
        """Turn each batch from a list of samples into arrays.

        Args:
            fn: A batchify function, by default `batchify.Stack()`, or any function of a list. For
                batches from data frames, a dict `{column: fn}` makes a named tuple.
            collate_fn: torch's name for `fn`. It wins if both are given.
            conversion: Another of torch's names for `fn`.

        Examples:
            >>> fl.source([{"x": 1}, {"x": 2}]).batch(2).collate()[0]
            {'x': array([1, 2])}
            >>> fl.source([[5, 6], [7]]).batch(2).collate(batchify.Pad())[0].tolist()
            [[5, 6], [7, 0]]
        """
        given = next(f for f in (collate_fn, fn, conversion, batchify.Stack()) if f is not None)
        function = rows.ByColumn(given) if isinstance(given, Mapping) else given
        of_windows = windowing.collate_of_windows(self._node, function)
        return Pipe(of_windows or transforming.collate_node(self._node, function))

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: int | None = None,
        reshuffle: bool = True,
        *,
        unbatch_level: int = 0,
        open_blocks: int | None = None,
    ) -> "Pipe":
        """Give the elements a new order in each epoch, and in each pass of `repeat`.

        Wherever it is written, it moves towards the sources, where it can reorder all of the data.
        A source with random access is permuted in full. A streamed file source has its blocks
        permuted, and the rows of a few blocks mixed. Anything else goes through a buffer.

        Args:
            buffer_size: The elements in that buffer, by default 10,000. For a streamed file source,
                the rows that are mixed at a time, by default about 32 MB of them.
            seed: Replaces the loader's seed.
            reshuffle: If False, the order is always the same, and depends on `seed` alone.
            unbatch_level: Open lists to this depth first, as `unbatch` does.
            open_blocks: How many blocks of a streamed file source are mixed, by default 4.

        Examples:
            >>> loader = fl.Loader(fl.source(range(10)).shuffle(), workers=0)
            >>> first, second = list(loader), list(loader)
            >>> first == second, sorted(first) == sorted(second)
            (False, True)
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
        """Divide the elements among disjoint pipes, such as a training set and a held-out set.

        The parts are the same in every epoch, under every loader's seed and on any ranks. Each can
        be shuffled as the whole could.

        Args:
            fractions: Each part's share. With random access, counts that add up to the length will
                do.
            seed: Chooses the split.
            key: If given, an element's part depends only on `key(element)` and `seed`. That keeps
                groups together and survives new data, but the parts are streams.

        Examples:
            >>> visits = fl.source([{"patient": n % 20, "day": n} for n in range(100)])
            >>> train, held_out = visits.random_split([0.9, 0.1])
            >>> len(train), len(held_out)
            (90, 10)
            >>> train, held_out = visits.random_split([0.8, 0.2], key=lambda v: v["patient"])
            >>> {v["patient"] for v in train} & {v["patient"] for v in held_out}
            set()

        Notes:
            - With random access and no `key`, the sizes are exact and random access is kept. The
              split then depends on the length, so a remix refuses more data: pass `key`, or make
              the new data another input of a named mix.
            - With `key`, each key falls into a part by chance, so with few keys the sizes can be
              far from the fractions. For an exact share of the groups, split the list of keys, and
              `filter` by each part.
            - Otherwise the sizes are near the fractions. A stream is split by each element's place
              in its files or iterable, so files may be added after the old ones.
            - Where elements have no fixed place, as after `pack`, split earlier or pass `key`.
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
        """Gather elements into lists of `batch_size`. `collate` then makes arrays of them.

        Args:
            batch_size: The samples that each rank gets in a step.
            drop_last: The same as `last="drop"`.
            last: What becomes of a short last batch: `"keep"`, `"drop"`, `"pad"` to fill it with
                earlier samples, or `"rollover"` to begin the next epoch with its samples.
            wrapper_class: Is called on each list.
            balance: Gives a sample's cost. Each step's samples are then dealt so that the ranks'
                costs are about equal.

        Examples:
            >>> list(fl.source(range(5)).batch(2))
            [[0, 1], [2, 3], [4]]
            >>> list(fl.source(range(5)).batch(2, last="pad"))
            [[0, 1], [2, 3], [4, 0]]

        Notes:
            `"pad"` takes the epoch's first samples, or in a stream repeats the batch's own. It
            allows a `batch_size` of up to 2**24. `"rollover"` needs random access.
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
        """Give lists of `size` consecutive elements, such as the steps of a time series.

        A window is one sample, with its own copies of its elements. A `shuffle` after it shuffles
        the windows. The default `collate` stacks a window's elements field by field, also within a
        batch of windows.

        Args:
            size: The elements in a window.
            stride: The distance from one window's start to the next.
            within: No window crosses a change of `within(element)`, such as an episode's number.
            pad: Fill a window that would cross such a change or the end, by repeating its last
                element. Otherwise it is left out.

        Examples:
            >>> steps = fl.source(["a0", "a1", "a2", "b0", "b1"])
            >>> list(steps.window(2, within=lambda step: step[0]))
            [['a0', 'a1'], ['a1', 'a2'], ['b0', 'b1']]
            >>> fl.source({"x": np.arange(4)}).window(3).batch(2).collate()[0]["x"].tolist()
            [[0, 1, 2], [1, 2, 3]]

        Notes:
            - To keep random access, this call reads the pipe once for `within`, in your process. So
              put costly work after it, with `map_each`. After `sharding_filter`, or an operation
              that differs between epochs or passes, `within` makes it a stream instead.
            - With random access, a bad sample makes each window that holds it a bad sample. In a
              stream it is left out before the windows are cut, unless they go to a `zip` and have
              no `within`.
            - What a `map` or `map_each` makes of a window is a list like any other. To stack its
              fields, put a `collate()` before `batch`.
        """
        size = arguments.integer("window: size", size, 1)
        arguments.at_most("window: size", size, _LARGEST_PADDED_BATCH, "Give a window's elements.")
        stride = min(arguments.integer("window: stride", stride, 1), ENDLESS)
        pad = bool(arguments.choice("window: pad", pad, (False, True)))
        return Pipe(windowing.window_node(self._node, windowing.Shape(size, stride, pad), within))

    def concat(self, *others: "Pipe") -> "Pipe":
        """Give this pipe's elements, and then those of each of the others.

        Examples:
            >>> list(fl.source([1, 2]).concat(fl.source([3])))
            [1, 2, 3]
        """
        return Pipe(combining.Concat(*nodes_of("concat", [self, *others])))

    def zip(self, *others: "Pipe") -> "Pipe":
        """Give tuples of one element from each pipe.

        The pipes must be equally long, or endless by `repeat()`. Other lengths are refused, or
        raise when one input ends: put `take(n)` on the longer ones.

        Examples:
            >>> list(fl.source([1, 2]).zip(fl.source(["a", "b"])))
            [(1, 'a'), (2, 'b')]

        Notes:
            - A pipe that is given twice, as in `p.zip(p)` or `p.mux(p)`, has the same samples with
              draws of its own, which makes two views. For equal draws, use `fork`.
            - A `TextLines` that would drop a blank line is refused. Pass `keep_blank=True`, and
              filter after `zip`.
        """
        return Pipe(zipping.zip_node(nodes_of("zip", [self, *others])))

    def mux(self, *others: "Pipe", longest: bool = False) -> "Pipe":
        """Give one element from each pipe in turn.

        It ends with the last complete round, or with `longest` when all pipes have ended.

        Examples:
            >>> list(fl.source([1, 2, 3]).mux(fl.source(["a", "b"])))
            [1, 'a', 2, 'b']
        """
        return Pipe(combining.Mux(nodes_of("mux", [self, *others]), bool(longest)))

    def take(self, n: int) -> "Pipe":
        """Keep the first `n` elements. After the last `batch`, `n` counts steps.

        Examples:
            >>> list(fl.source(range(3)).repeat().batch(2).take(3))
            [[0, 1], [2, 0], [1, 2]]
        """
        return Pipe(slicing.Take(self._node, arguments.integer("take: n", n)))

    def skip(self, n: int) -> "Pipe":
        """Leave out the first `n` elements.

        It is refused after a shuffle that changes with the epoch, where it would leave out other
        samples each time. For a held-out set, use `random_split`.

        Examples:
            >>> list(fl.source(range(5)).skip(3))
            [3, 4]
        """
        if count := arguments.integer("skip: n", n):
            splitting.refuse_leak("skip", self._node)
        return Pipe(slicing.Skip(self._node, count))

    def repeat(self, times: int | None = None) -> "Pipe":
        """Make `times` passes over the pipe, or passes without end.

        Each pass has its own shuffles and random draws. One that gives nothing raises `DataError`.

        Examples:
            >>> list(fl.source([1, 2]).repeat(2))
            [1, 2, 1, 2]
        """
        return Pipe(slicing.Repeat(self._node, arguments.optional_integer("repeat: times", times)))

    def select(self, indices: ArrayLike) -> "Pipe":
        """Keep the elements at these indices, in this order. It needs random access.

        It must come before `sharding_filter`, and before a shuffle that changes with the epoch.

        Examples:
            >>> list(fl.source(["a", "b", "c"]).select([2, 0]))
            ['c', 'a']
        """
        selected = sampling.Select(self._node, self._size(), indices)
        splitting.refuse_leak("select", self._node)
        return Pipe(selected)

    def sample(self, n: int, weights: ArrayLike | None = None, replacement: bool = True) -> "Pipe":
        """Draw `n` elements anew in each epoch, evenly or in proportion to `weights`.

        It needs random access. With `weights`, or without `replacement`, it must come before
        `sharding_filter`.

        Examples:
            >>> list(fl.source(["never", "always"]).sample(3, weights=[0, 1]))
            ['always', 'always', 'always']
        """
        n = arguments.integer("sample: n", n)
        return Pipe(sampling.Sample(self._node, self._size(), n, weights, bool(replacement)))

    def sharding_filter(self, *, shards: int | None = None) -> "Pipe":
        """Divide the elements among the ranks here, and not at the last `batch`.

        Most pipes don't need it. Use it when one host can't read or tokenize for all ranks. Each
        rank keeps every `world_size`-th element, and runs the rest of the pipe on those alone.

        Args:
            shards: Deal the elements to so many shards, at most 65,536, and divide the shards among
                the ranks. The batches are then the same on every world size that divides `shards`.

        Examples:
            >>> pipe = fl.source(range(8)).sharding_filter().batch(2)
            >>> list(fl.Loader(pipe, workers=0, rank=1, world_size=2))
            [[1, 3], [5, 7]]
        """
        shards = arguments.optional_integer("sharding_filter: shards", shards, 1)
        remedy = "Give the largest world size that you will use: each shard has its own buffers."
        arguments.at_most("sharding_filter: shards", shards or 0, _MOST_SHARDS, remedy)
        return Pipe(sharding.sharded(self._node, shards))

    def trace_as_dataframe(self, schema_df: Any = None) -> "pipes.FramePipe":
        """Treat a pipe of pandas frames as one frame, whose elements are rows.

        What you do to the result is recorded, and repeated on each frame. `schema_df` has no
        effect.

        Examples:
            >>> import pandas as pd
            >>> table = fl.source([pd.DataFrame({"i": [1, 2]})]).trace_as_dataframe()
            >>> table["twice"] = 2 * table.i
            >>> [row.twice for row in table]
            [2, 4]
        """
        rows.pandas()
        return pipes.FramePipe(Trace(self._as_frames()._node))

    def to_dataframes_pipe(
        self, dataframe_size: int = 10, columns: Sequence[Any] | None = None
    ) -> "pipes.FramePipe":
        """Make traced frames of `dataframe_size` rows, with one row for each element.

        Dicts and named tuples name the columns, and otherwise `columns` does. A scalar or a string
        is one cell.

        Examples:
            >>> table = fl.source([(1, 2), (3, 4)]).to_dataframes_pipe(columns=["i", "j"])
            >>> [row.j for row in table]
            [2, 4]
        """
        size = arguments.integer("to_dataframes_pipe: dataframe_size", dataframe_size, 1)
        return Pipe(self._node).batch(size).map(rows.FrameBuilder(columns)).trace_as_dataframe()

    def dataframes_as_tuples(self) -> "Pipe":
        """Give the rows of each frame as named tuples, without their labels.

        A column whose name is no identifier becomes `_0`, `_1` and so on, by position.

        Examples:
            >>> table = fl.source([{"i": 1}, {"i": 2}]).to_dataframes_pipe()
            >>> [row.i for row in table.dataframes_as_tuples()]
            [1, 2]
        """
        return self._as_frames().flat_map(rows.as_tuples)

    def dataframes_per_row(self) -> "pipes.FramePipe":
        """Make a frame of each row.

        Examples:
            >>> table = fl.source(range(3)).to_dataframes_pipe().dataframes_per_row()
            >>> [len(frame) for frame in table.as_datapipe()]
            [1, 1, 1]
        """
        return self._as_frames().flat_map(rows.per_row).trace_as_dataframe()

    def dataframes_concat(self, batch: int = 3) -> "pipes.FramePipe":
        """Join every `batch` frames into one.

        Examples:
            >>> table = fl.source(range(6)).to_dataframes_pipe(2).dataframes_concat(2)
            >>> [len(frame) for frame in table.as_datapipe()]
            [4, 2]
        """
        count = arguments.integer("dataframes_concat: batch", batch, 1)
        return self._as_frames().batch(count).map(rows.joined).trace_as_dataframe()

    def dataframes_filter(self, filter_fn: Any) -> "pipes.FramePipe":
        """Keep the rows for which `filter_fn(row)` is true, given a Series.

        A traced mask in place of the function is computed a frame at a time. The rows are regrouped
        into frames as long as the first that has any.

        Examples:
            >>> table = fl.source(range(4)).to_dataframes_pipe(columns=["i"])
            >>> [row.i for row in table.dataframes_filter(table.i > 1)]
            [2, 3]
        """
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
        """Permute all rows, or move them within a buffer of `buffer_size` rows.

        `seed` and `reshuffle` are as in `shuffle`, and the rows are regrouped as in
        `dataframes_filter`. Without `buffer_size` it holds all rows, and a saved state grows with
        the rows still held.

        Examples:
            >>> table = fl.source(range(4)).to_dataframes_pipe(2, columns=["i"])
            >>> sorted(row.i for row in table.dataframes_shuffle())
            [0, 1, 2, 3]
        """
        frames = self._as_frames()
        if buffer_size is None and frames._node.endless:
            raise ArgumentError(
                "dataframes_shuffle reads all of its input first, and this one never ends. Give a "
                "buffer_size, or shuffle before .repeat()."
            )
        size = ENDLESS if buffer_size is None else buffer_size
        shuffled = frames.flat_map(rows.records).shuffle(size, seed, reshuffle)
        return pipes.FramePipe._regrouped(shuffled, frames)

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
        """Return the number of elements, or the sum of `size(element)`.

        Unless the length is known, workers make one pass. Without `size`, that pass leaves out the
        maps, shuffles and reads that can't change the number. An endless pipe is refused.

        Examples:
            >>> documents = fl.source([[1, 2, 3], [], [4]])
            >>> documents.count()
            3
            >>> documents.filter(bool).count(len)  # doctest: +SKIP
            4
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

        Use it for work that is the same in every epoch, such as tokenizing. A finished save returns
        at once, a stopped one goes on where it was, and ranks that call it together do the work
        once. Random operations draw once, as in epoch 0 under seed 0.

        Args:
            path: A folder on a local or mounted disk.
            workers: By default one for each core. 0 works in this process.
            address: Use the workers of a running service. This process still writes the files.
            overwrite: Replace a folder that another pipe or other data made, which is otherwise
                refused. One that matches is still kept.
            on_error: With `"skip"`, bad samples are left out, and listed in the folder's manifest.
            max_errors: The most that are left out: a number, a fraction, or None for any.

        Examples:
            >>> saved = fl.source(["a", "bc"]).map(len).save("lengths", workers=0)
            >>> len(saved), saved[1]
            (2, 2)
        """
        return pipes.save(self._node, path, workers, address, overwrite, on_error, max_errors)

    def preview(self, count: int = 16, *, seed: int = 0) -> Any:
        """Return the first `count` samples, which a notebook shows as a picture or a table.

        Batches are taken apart, and `Normalize` is undone. The result's `save(path)` writes the
        picture, or the table to a .txt file.

        Examples:
            >>> fl.source(np.zeros((20, 32, 32, 3), np.uint8)).batch(8).preview(4)
            <Preview of 4 ...>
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
        """Print the stages that a loader on one rank cuts this pipe into, and where each runs.

        Examples:
            >>> fl.source(range(100)).filter(bool).shuffle().map(str).batch(8).explain()
            1. workers, by index range        source > shuffle > filter(bool)
            2. client, in order               stage 1 > batch (the split)
            3. workers, on this rank's share  stage 2 > map(str)
        """
        print(explain(Plan.of(Graph(rewritten(self._node)), Settings())))

    @classmethod
    def register_datapipe_as_function(cls, function_name: str, cls_to_register: type) -> None:
        """Make `pipe.function_name(*args)` give the elements of `cls_to_register(pipe, *args)`.

        It is `functional_datapipe` as a call. `Pipe.functions` has every operation by name.

        Examples:
            >>> class Twice:
            ...     def __init__(self, source):
            ...         self.source = source
            ...
            ...     def __iter__(self):
            ...         return (each for element in self.source for each in (element, element))
            >>> fl.Pipe.register_datapipe_as_function("each_twice", Twice)
            >>> list(fl.source([1, 2]).each_twice())
            [1, 1, 2, 2]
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
