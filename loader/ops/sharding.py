"""`sharding_filter`: dealing elements to the ranks, or to a fixed number of shards."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any

from feedline.errors import ArgumentError
from feedline.graph.contexts import EpochContext, Settings, TaskContext
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Expansion, Node, OneToOne, Selection, function_name
from feedline.graph.random_keys import Indices
from feedline.graph.rows import Rows
from feedline.graph.sequence import IndexOp, SequenceState, Stream
from feedline.ops.combining import Concat, Merge
from feedline.ops.elements import FlatMap
from feedline.ops.maps import Fork
from feedline.ops.sampling import Shuffle, ShuffleOptions
from feedline.ops.slicing import Repeat


class ShardingFilter(IndexOp):
    """Keeps every `world_size`-th element, beginning at the rank.

    With `shards`, the plan runs it once for each shard, as that rank of so many.
    """

    name = "sharding_filter"

    def __init__(self, source: Node, shards: int | None = None) -> None:
        super().__init__(source)
        self.sharded = True
        self.shards = shards

    def order_arguments(self) -> dict[str, Any]:
        return {"shards": self.shards} if self.shards else {}

    def size(self, epoch: EpochContext) -> int | None:
        size = epoch.size(self.input)
        if size is None or size == ENDLESS:
            return size
        return len(range(epoch.settings.rank, size, epoch.settings.world_size))

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        settings = context.epoch.settings
        return self.input.read(context, index * settings.world_size + settings.rank, pass_key)

    def reads_once(self, source: Node) -> bool:
        return False  # each rank or shard reads all of it, and to another point

    def stream(self, state: SequenceState) -> Stream:
        source, settings = state.input(), state.readers.epoch.settings
        skipping = settings.world_size - 1 if state.count else settings.rank
        while item := (yield source):
            if skipping:
                skipping -= 1
            else:
                yield item
                skipping = settings.world_size - 1


class BlockReader(FlatMap):
    """Reads the rows of whole files or blocks, which can so be dealt to shards unread."""

    may_reuse_outputs = False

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


def fixed_shards(graph: Graph) -> int | None:
    """The number of shards that the graph's `sharding_filter` names, if it names one."""
    counts = {node.shards for node in graph.nodes if isinstance(node, ShardingFilter)}
    if len(counts) > 1:
        listed = " and ".join(sorted(f"shards={count}" for count in counts))
        raise ArgumentError(f"This pipe has sharding_filter with {listed}. Give all the same.")
    return next(iter(counts), None)


def _dealt_early(output: Node, shards: int) -> Node:
    """Moves the filter towards the sources, so that no shard reads what belongs to another."""
    epoch = EpochContext(Graph(output), Settings(), 0)

    def filtered(node: Node, what: str, remedy: str) -> Node:
        if what and (size := epoch.size(node)) is not None and size < shards:
            raise ArgumentError(
                f"sharding_filter: {size:,} {what} can't be dealt to {shards:,} shards. Pass "
                f"fewer shards, or {remedy}."
            )
        return ShardingFilter(node, shards)

    def deal_blocks(blocks: Node) -> Node:
        return filtered(blocks, "files or blocks", "split the data into more files")

    @cache
    def deal(node: Node) -> Node:
        if isinstance(node, BlockReader):
            return node.dealt(deal_blocks)
        if _is_mixture(node) or _passes_through(node):
            return node.with_inputs(*map(deal, node.inputs))
        user = needed_by.get(node)
        return filtered(node, f"elements before {user.name}" if user else "", "repeat them first")

    # A shard that got nothing of such an input would lack the mixture, or would end too soon.
    needed_by: dict[Node, Node] = {}
    for node in reversed(epoch.graph.nodes):
        is_needy = _is_mixture(node) or (isinstance(node, Repeat) and _passes_through(node))
        user = node if is_needy else needed_by.get(node)
        if user and not isinstance(node, Concat):
            needed_by |= dict.fromkeys(node.inputs, user)
    return deal(output)


def dealt_within_mixtures(node: Node) -> Node:
    """Moves a plain filter into the inputs of a mix or mux, whose turns may be the ranks' too."""

    @cache
    def deal(node: Node) -> Node:
        is_mixed = any(map(_is_mixture, Graph(node).nodes))
        if _is_mixture(node) or (is_mixed and _passes_through(node)):
            return node.with_inputs(*map(deal, node.inputs))
        return ShardingFilter(node)

    if not isinstance(node, ShardingFilter) or node.shards:
        return node
    dealt = deal(node.input)
    return node if isinstance(dealt, ShardingFilter) else dealt


def _is_mixture(node: Node) -> bool:
    return isinstance(node, Merge) and not isinstance(node, Concat)


def _passes_through(node: Node) -> bool:
    """Whether the filter goes before this node instead of after it."""
    if isinstance(node, Fork):  # its branches must see the same elements
        return False
    if isinstance(node, Selection) and node.reads_ordinals:
        return isinstance(node.input, BlockReader) or _passes_through(node.input)
    if isinstance(node, Expansion):
        # One of the user's may have fewer inputs than there are shards.
        return _follows_blocks_or_mixture(node)
    if not node.random_access:
        return isinstance(node, OneToOne | Selection | Repeat | Shuffle | Concat)
    return isinstance(node, OneToOne | Repeat | Concat) and _follows_blocks_or_mixture(node)


def _follows_blocks_or_mixture(node: Node) -> bool:
    sources = [source for each in node.inputs for source in Graph(each).nodes]
    return any(isinstance(source, BlockReader) or _is_mixture(source) for source in sources)
