"""`sharding_filter`: dealing elements to the ranks, or to a fixed number of shards."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline.graph.contexts import EpochContext, Settings, TaskContext, plain_epoch
from feedline.graph.graph import Graph
from feedline.graph.node import (
    ENDLESS,
    ElementOp,
    Expansion,
    Node,
    OneToOne,
    Selection,
    function_name,
)
from feedline.graph.random_keys import Indices, uniform
from feedline.graph.reader import Item
from feedline.graph.rows import Rows
from feedline.graph.sequence import IndexOp, Planned, SequenceState, Stream
from feedline.ops.combining import Combine, Concat, Merge
from feedline.ops.elements import FlatMap
from feedline.ops.maps import Fork
from feedline.ops.sampling import Shuffle, ShuffleOptions
from feedline.ops.slicing import Counting, Repeat

_ROUNDS_AHEAD = 1024


class ShardingFilter(IndexOp):
    """Keeps every `world_size`-th element, beginning at the rank.

    With `shards`, the plan runs it once for each shard, as that rank of so many.
    """

    name = "sharding_filter"
    in_bulk = True

    def __init__(self, source: Node, shards: int | None = None, rotates: bool = False) -> None:
        """With `rotates`, each round begins at a random rank, so that none follows a pattern."""
        super().__init__(source)
        self.sharded = True
        self.shards = shards
        self._rotates = rotates

    def order_arguments(self) -> dict[str, Any]:
        arguments = {"shards": self.shards, "rotates": self._rotates}
        return {name: value for name, value in arguments.items() if value}

    def size(self, epoch: EpochContext) -> int | None:
        size = epoch.size(self.input)
        if size is None or size == ENDLESS:
            return size
        return len(range(epoch.settings.rank, size, epoch.settings.world_size))

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        return self.input.read(context, self._chosen(context.epoch, index), pass_key)

    def read_ahead(self, context: TaskContext, index: Indices, pass_key: int) -> None:
        self.input.read_ahead(context, self._chosen(context.epoch, index), pass_key)

    def _chosen(self, epoch: EpochContext, rounds: Indices) -> Indices:
        rank, ranks = epoch.settings.rank, epoch.settings.world_size
        if not self._rotates:
            return rounds * ranks + rank
        # A short last round isn't turned, so that the ranks' lengths stay as they are.
        is_full = rounds < (epoch.size(self.input) or ENDLESS) // ranks
        turns = (uniform(0, rounds) * ranks).astype(np.int64) * is_full
        return rounds * ranks + (rank + turns) % ranks

    def reads_once(self, source: Node) -> bool:
        return False  # each rank or shard reads all of it, and to another point

    def stream(self, state: SequenceState) -> Stream:
        source, epoch = state.input(), state.readers.epoch
        asking = state.asking(source)
        # How many elements have been taken from the source, for this rank or for others.
        taken = int(self._chosen(epoch, np.array([state.count - 1]))[0]) + 1 if state.count else 0

        def take_up_to(place: int) -> None:
            nonlocal taken
            source.advance(place - taken)
            taken = place

        def settle(before: int, after: int) -> None:
            take_up_to(listed[done + after - 1] + 1)

        for start in count(state.count, _ROUNDS_AHEAD):
            places = self._chosen(epoch, np.arange(start, start + _ROUNDS_AHEAD))
            listed = places.tolist()
            while (done := state.count - start) < _ROUNDS_AHEAD:
                if not (found := (yield asking)):
                    return
                if type(found) is Item:
                    taken += 1
                    if taken > listed[done]:
                        yield found
                elif len(own := places[done : places.searchsorted(taken + len(found))] - taken):
                    yield Planned(found if len(own) == len(found) else found.select(own), settle)
                else:
                    take_up_to(taken + len(found))


class BlockReader(FlatMap):
    """Reads the rows of whole files or blocks, which can so be dealt to shards unread."""

    may_reuse_outputs = False
    # Whether its schema has only numbers and lists of them. Saved states depend on it.
    has_only_numbers = False

    def __init__(self, blocks: Node, read: Any, count: int) -> None:
        super().__init__(blocks, read)
        self.count = count
        self.summary = f"{function_name(read)}({count:,} block{'s' * (count != 1)})"

    @property
    def shuffling(self) -> ShuffleOptions | None:
        """How its blocks and rows are shuffled, if they are."""
        return None

    @abstractmethod
    def shuffled(self, options: ShuffleOptions) -> Node:
        """A reader of the same rows, which permutes the blocks and mixes their rows."""

    @abstractmethod
    def samples_at(self, details: list[int]) -> list[Any]:
        """The rows whose origins have these details, read again. A bad one is a `BadRow`."""

    @abstractmethod
    def detail_of(self, row: int) -> int:
        """If it reads one file: the detail of that file's row."""

    def with_window(self, rows: int) -> Node:
        """If it is shuffled: the same reader, with so many rows in each window."""
        return self

    def dealt(self, deal: Callable[[Node], Node]) -> Node:
        """The same reader, with `deal` applied to the node that lists its blocks."""
        return self.with_inputs(deal(self.input))


def sharded(source: Node, shards: int | None) -> Node:
    if source.sharded:
        raise ArgumentError(
            "sharding_filter: this pipe is sharded already, and a second filter would drop "
            "samples. Keep only one."
        )
    return _dealt_early(source, shards) if shards else ShardingFilter(source)


def fixed_shards(graph: Graph, world_size: int = 1) -> int | None:
    """The number of shards that the graph's `sharding_filter` names, if it names one."""
    counts = {node.shards for node in graph.nodes if isinstance(node, ShardingFilter)}
    if len(counts) > 1:
        listed = " and ".join(sorted(f"shards={count}" for count in counts))
        raise ArgumentError(f"This pipe has sharding_filter with {listed}. Give all the same.")
    if (shards := next(iter(counts), None)) and shards % world_size:
        raise ArgumentError(
            f"sharding_filter: {shards:,} shards can't be divided among {world_size:,} ranks. "
            "Choose a number of shards that every world size you will use divides."
        )
    return shards


def _dealt_early(output: Node, shards: int) -> Node:
    """Moves the filter towards the sources, so that no shard reads what belongs to another."""
    epoch = plain_epoch(output)
    graph, counted = epoch.graph, EpochContext(epoch.graph, Settings(counts_stored_rows=True), 0)

    def require_enough(node: Node, size: int | None, what: str, remedy: str) -> None:
        if size is not None and size < shards:
            raise ArgumentError(
                f"sharding_filter: {size:,} {what} can't be dealt to {shards:,} shards. They are "
                f"those of {_corpus_name(graph, node)}. Pass fewer shards, or {remedy}."
            )

    def is_dealt_by_rows(node: Node) -> bool:
        """Whether it ends the reading of a mixture's input that has too few blocks."""
        reader = node
        while isinstance(reader, Selection) and reader.reads_ordinals:
            reader = reader.input
        return isinstance(reader, BlockReader) and reader.count < shards and node in mixed

    @cache
    def deal(node: Node) -> Node:
        if not is_dealt_by_rows(node):
            if isinstance(node, BlockReader):
                require_enough(node, node.count, "files or blocks", "split it into more files")
                return node.dealt(lambda blocks: ShardingFilter(blocks, shards))
            if _is_mixture(node) or _passes_through(node):
                return node.with_inputs(*map(deal, node.inputs))
        if user := needed_by.get(node):
            size = (counted if is_dealt_by_rows(node) else epoch).size(node)
            require_enough(node, size, f"elements before {user.name}", "repeat them first")
        return ShardingFilter(node, shards)

    # A shard that got nothing of such an input would lack the mixture, or would end too soon.
    needed_by: dict[Node, Node] = {}
    mixed: set[Node] = set()
    for node in reversed(graph.nodes):
        if _is_mixture(node) or node in mixed:
            mixed.update(node.inputs)
        is_needy = _is_mixture(node) or (isinstance(node, Repeat) and _passes_through(node))
        user = node if is_needy else needed_by.get(node)
        if user and not isinstance(node, Concat):
            needed_by |= dict.fromkeys(node.inputs, user)
    return deal(output)


def _corpus_name(graph: Graph, node: Node) -> str:
    """The node's name in a mix, or else its source and that source's first file."""
    if names := graph.scopes[node]:
        return f"the input {'/'.join(names)!r}"
    source = Graph(node).nodes[0]
    label, files = graph.operations[source].label, getattr(source, "files", None)
    return f"{label}, which begins with {files.paths[0]}" if files and len(files.paths) else label


def dealt_within_mixtures(node: Node) -> Node:
    """Keeps the turns of a mix or mux from being those of the ranks, who'd each get one input.

    A plain filter moves into the inputs, as one with shards has. What can't get there rotates.
    """
    if not isinstance(node, ShardingFilter) or not _takes_turns(node.input):
        return node

    @cache
    def deal(source: Node) -> Node:
        if _is_mixture(source) or (_takes_turns(source) and _passes_through(source)):
            return source.with_inputs(*map(deal, source.inputs))
        return ShardingFilter(source, node.shards, _takes_turns(source))

    return deal(node.input)


def _takes_turns(node: Node) -> bool:
    """Whether its elements come from a mix or mux, one by one and in that order."""
    waiting, seen = [node], set[Node]()
    while waiting:
        if _is_mixture(node := waiting.pop()):
            return True
        keeps_order = isinstance(node, OneToOne | ElementOp | Counting | Combine)
        if keeps_order and node not in seen:
            seen.add(node)
            waiting += node.inputs
    return False


def _is_mixture(node: Node) -> bool:
    return isinstance(node, Merge) and not isinstance(node, Concat)


def _passes_through(node: Node) -> bool:
    """Whether the filter goes before this node instead of after it."""
    if isinstance(node, Fork):  # its branches must see the same elements
        return False
    if isinstance(node, Selection) and node.reads_ordinals:
        return isinstance(node.input, BlockReader) or _passes_through(node.input)
    if isinstance(node, Expansion):
        # An expansion of the user's may have fewer inputs than there are shards.
        return _follows_blocks_or_mixture(node)
    if not node.random_access:
        return isinstance(node, OneToOne | Selection | Repeat | Shuffle | Concat)
    return isinstance(node, OneToOne | Repeat | Concat) and _follows_blocks_or_mixture(node)


def _follows_blocks_or_mixture(node: Node) -> bool:
    sources = [source for each in node.inputs for source in Graph(each).nodes]
    return any(isinstance(source, BlockReader) or _is_mixture(source) for source in sources)
