"""`Pipe`: the methods with which users build a graph."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from feedline import arguments, batchify
from feedline.client import in_process
from feedline.errors import ArgumentError
from feedline.pipes import batch, combining, maps, sampling, slicing, sources
from feedline.pipes.graph import Graph
from feedline.pipes.node import ENDLESS, Node
from feedline.pipes.run import Run, Settings


class Pipe:
    """A recipe for a sequence of elements. It never changes: every method returns a new pipe.

    Iterating over a pipe gives epoch 0 under seed 0 on one rank, computed in this process.
    """

    def __init__(self, node: Node) -> None:
        self.__node = node

    @property
    def _node(self) -> Node:
        return self.__node

    def __repr__(self) -> str:
        return f"<Pipe {' > '.join(node.label for node in Graph(self._node).nodes)}>"

    def __iter__(self) -> Iterator[Any]:
        return in_process.elements(self._node)

    def __len__(self) -> int:
        size = self._size()
        if size is None or size == ENDLESS:
            why = "never ends" if size else "has an operation whose output can't be counted ahead"
            raise TypeError(f"This pipe has no length: it {why}.")
        return size

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Any:
        if not self._node.random_access:
            raise TypeError("This pipe has no random access. Iterate over it instead.")
        if isinstance(index, slice):
            raise TypeError("A pipe can't be sliced. Use .skip(n), .take(n) or .select(indices).")
        size, position = self._size() or 0, operator.index(index)
        if not (0 if size == ENDLESS else -size) <= position < size:
            raise IndexError(f"Index {position} is outside this pipe.")
        return in_process.element(self._node, position % size)

    def _size(self) -> int | None:
        node = self._node
        return Run(Graph(node), Settings(), 0).size(node)

    def map(self, fn: Callable[..., Any], input_col: Any = None, output_col: Any = None) -> "Pipe":
        """Replace each element by `fn(element)`.

        With `input_col` (an index, a key or a list of them) `fn` is given those fields, and its
        result replaces them in a copy of the element, or goes to `output_col` (-1 appends).
        """
        has_columns = input_col is not None or output_col is not None
        columns = maps.Columns("map", input_col, output_col) if has_columns else None
        return Pipe(maps.map_node(self._node, fn, columns))

    def random_map(self, fn: Callable[[Any, np.random.Generator], Any]) -> "Pipe":
        """Replace each element by `fn(element, rng)`, with a generator keyed by its position."""
        return Pipe(maps.RandomMap(self._node, fn))

    def collate(self, fn: Callable[[Any], Any] | None = None) -> "Pipe":
        """Turn each batch from a list of samples into arrays, by default with `batchify.Stack`."""
        return Pipe(maps.Collate(self._node, batchify.Stack() if fn is None else fn))

    def shuffle(
        self, buffer_size: int = 10000, seed: int | None = None, reshuffle: bool = True
    ) -> "Pipe":
        """Permute all elements anew in each epoch and `repeat` pass.

        Without random access or an end, elements move only within a buffer of `buffer_size`.
        `seed` replaces the loader's. With `reshuffle=False` the order depends on `seed` alone.
        """
        buffer_size = arguments.integer("shuffle: buffer_size", buffer_size, 1)
        seed = arguments.optional_integer("shuffle: seed", seed, None)
        return Pipe(sampling.Shuffle(self._node, buffer_size, seed, bool(reshuffle)))

    def batch(self, batch_size: int, drop_last: bool = False, last: batch.Last = "keep") -> "Pipe":
        """Gather elements into lists of `batch_size`.

        `last` says what becomes of a short final batch: "keep", "drop", "pad" (fill it with
        earlier samples) or "rollover" (open the next epoch with its samples).
        """
        batch_size = arguments.integer("batch: batch_size", batch_size, 1)
        arguments.choice("batch: drop_last", drop_last, (False, True))
        arguments.choice("batch: last", last, get_args(batch.Last))
        if drop_last and last not in ("keep", "drop"):
            raise ArgumentError(f"batch: drop_last=True contradicts last={last!r}. Give only one.")
        return Pipe(batch.Batch(self._node, batch_size, "drop" if drop_last else last))

    def concat(self, *others: "Pipe") -> "Pipe":
        """This pipe's elements, then those of each of the others."""
        return Pipe(combining.Concat(*nodes_of("concat", [self, *others])))

    def zip(self, *others: "Pipe") -> "Pipe":
        """Tuples of one element from each pipe, until the shortest ends."""
        return Pipe(combining.Zip(*nodes_of("zip", [self, *others])))

    def mux(self, *others: "Pipe", longest: bool = False) -> "Pipe":
        """One element from each pipe in turn: whole rounds only, or until the longest ends."""
        return Pipe(combining.Mux(nodes_of("mux", [self, *others]), bool(longest)))

    def take(self, n: int) -> "Pipe":
        """The first `n` elements."""
        return Pipe(slicing.Take(self._node, arguments.integer("take: n", n)))

    def skip(self, n: int) -> "Pipe":
        """All but the first `n` elements."""
        return Pipe(slicing.Skip(self._node, arguments.integer("skip: n", n)))

    def repeat(self, times: int | None = None) -> "Pipe":
        """`times` passes, or passes without end, each with its own shuffles and draws."""
        times = arguments.optional_integer("repeat: times", times)
        return Pipe(slicing.Repeat(self._node, times))

    def select(self, indices: ArrayLike) -> "Pipe":
        """The elements at these indices, in this order."""
        return Pipe(sampling.Select(self._node, self._size(), indices))

    def sample(self, n: int, weights: ArrayLike | None = None, replacement: bool = True) -> "Pipe":
        """`n` elements drawn afresh in each epoch, evenly or in proportion to `weights`."""
        n = arguments.integer("sample: n", n)
        return Pipe(sampling.Sample(self._node, self._size(), n, weights, bool(replacement)))

    def sharding_filter(self) -> "Pipe":
        """Give each rank every `world_size`-th element here, instead of a share of each step."""
        return Pipe(slicing.ShardingFilter(self._node))


def nodes_of(operation: str, pipes: Sequence[Pipe]) -> list[Node]:
    for pipe in pipes:
        if not isinstance(pipe, Pipe):
            raise ArgumentError(
                f"{operation} takes pipes, not a {type(pipe).__name__}. "
                "Wrap it in feedline.source(...)."
            )
    return [pipe._node for pipe in pipes]


def source(data: Any) -> Pipe:
    """A pipe over anything with `__len__` and `__getitem__`.

    A tuple or dict of equally long arrays is read row by row. `__getitems__(indices)` is used
    where there is one.
    """
    if isinstance(data, Pipe):
        return data
    if not sources.has_random_access(data):
        raise ArgumentError(
            f"source needs an object with __len__ and __getitem__, not a {type(data).__name__}."
        )
    return Pipe(sources.source_node(data))


def mix(pipes: Sequence[Pipe], weights: ArrayLike, stop: combining.Stop = "first") -> Pipe:
    """Elements from several pipes on a fixed schedule, in proportion to `weights`.

    It ends when the "first" pipe runs out, when "all" have, or "never". Until then a pipe that
    runs out begins a new pass.
    """
    arguments.choice("mix: stop", stop, get_args(combining.Stop))
    if not isinstance(pipes, list | tuple) or not pipes:
        raise ArgumentError("mix takes a list of one or more pipes, then a list of their weights.")
    return Pipe(combining.Mix(nodes_of("mix", pipes), weights, stop))
