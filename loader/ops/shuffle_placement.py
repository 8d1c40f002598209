"""Moving a shuffle to the sources, where it mixes all of the data and not only a buffer of it."""

from collections import Counter
from collections.abc import Callable
from functools import cache

from feedline.graph.graph import Graph, on_inputs
from feedline.graph.node import ENDLESS, Expansion, Node, OneToOne, Selection
from feedline.ops.batch import Batch
from feedline.ops.cache import Cache
from feedline.ops.combining import Concat, Merge
from feedline.ops.elements import Unbatch
from feedline.ops.grouping import Windows
from feedline.ops.interleave import Interleave
from feedline.ops.maps import Fork
from feedline.ops.packing import Pack
from feedline.ops.sampling import Sample, Shuffle
from feedline.ops.sharding import BlockReader, ShardingFilter
from feedline.ops.size_batches import SizeBatches
from feedline.ops.slicing import Repeat

# Before a buffer that stays, a window of rows need only break up each block's runs.
_WINDOW_BEFORE_BUFFER = 64


def with_shuffles_at_sources(graph: Graph) -> Node:
    paired, is_reshuffled = _paired(graph), reshuffling()
    # Their branches must see the same elements and draws, which a copy wouldn't give.
    forks: set[Node] = set()

    def placed(node: Node, written: Node) -> Node:
        if isinstance(node, Fork) and len(graph.consumers[written]) > 1:
            forks.add(node)
        if not isinstance(node, Shuffle) or written in paired:
            return node
        is_whole = node.options.buffer_size == ENDLESS or (node.random_access and not node.sharded)
        return node if is_whole else _Placement(node, forks, is_reshuffled).result()

    return graph.rebuilt(placed)


def reshuffling() -> Callable[[Node], bool]:
    """A function that says whether a node has all its elements in a new order in each epoch."""

    @cache
    def is_reshuffled(node: Node) -> bool:
        if isinstance(node, BlockReader):
            return bool(node.shuffling and node.shuffling.reshuffle)
        if isinstance(node, Shuffle | Sample) and node.random_access and node.varies:
            return True
        inputs = node.inputs if isinstance(node, Merge) else node.inputs[:1]
        return bool(inputs) and not isinstance(node, Concat) and all(map(is_reshuffled, inputs))

    return is_reshuffled


def _paired(graph: Graph) -> set[Node]:
    """Shuffles whose equal seeds keep the inputs of a `zip` in step. Moved, they might not."""
    paired: set[Node] = set()
    for node in graph.nodes:
        if len(node.inputs) > 1 and not isinstance(node, Merge):
            seeded = {
                each: each.options.seed or 0
                for each in Graph(node).nodes
                if isinstance(each, Shuffle) and (each.options.seed is not None or not each.varies)
            }
            uses = Counter(seeded.values())
            paired.update(each for each, seed in seeded.items() if uses[seed] > 1)
    return paired


class _Placement:
    """Takes one shuffle as far towards each source as leaves the elements the same."""

    def __init__(
        self, shuffle: Shuffle, forks: set[Node], is_reshuffled: Callable[[Node], bool]
    ) -> None:
        self._shuffle = shuffle
        self._forks = forks
        self._is_reshuffled = is_reshuffled
        # Whether the sources' new order is all that was asked for, so that no buffer is needed.
        self._is_enough = False
        self._shuffled = cache(self._shuffled_once)

    def result(self) -> Node:
        source = self._shuffled(self._shuffle.input, False, False)
        return source if self._is_enough else on_inputs(self._shuffle, source)

    def _shuffled_once(self, node: Node, is_regrouped: bool, is_unbatched: bool) -> Node:
        """The node with its sources permuted. The flags say what follows it."""
        options = self._shuffle.options
        if self._is_reshuffled(node):
            return node
        if isinstance(node, BlockReader):
            self._is_enough = not is_regrouped
            window = _WINDOW_BEFORE_BUFFER if is_regrouped else options.buffer_size
            return node.shuffled(options._replace(buffer_size=min(window, options.buffer_size)))
        can_permute = node.random_access and not node.endless
        if not can_permute or node.sharded or _only_prepares(node):
            if self._passes_singly(node):
                moved = on_inputs(node, self._shuffled(node.input, is_regrouped, is_unbatched))
            elif _regroups(node, is_unbatched):
                is_unbatched |= isinstance(node, Unbatch)
                moved = on_inputs(
                    node, *(self._shuffled(n, True, is_unbatched) for n in node.inputs)
                )
            else:
                moved = node
            if moved is not node or not can_permute:
                return moved
        self._is_enough = not is_regrouped
        return Shuffle(node, options)

    def _passes_singly(self, node: Node) -> bool:
        if node in self._forks or isinstance(node, Cache):
            return False
        return isinstance(node, OneToOne | Selection | Repeat | ShardingFilter)


def _only_prepares(node: Node) -> bool:
    # The branches of a demux must agree, even if its classifier draws.
    return isinstance(node, OneToOne) and node.is_auxiliary and node.name != "demux"


def _regroups(node: Node, is_unbatched: bool) -> bool:
    """Whether its inputs may be permuted, although its own outputs still need the buffer.

    Not so `take`, `skip`, `zip` or the groupings by key, where the order decides which elements
    come or meet, nor `batch`, unless its lists are opened again.
    """
    if isinstance(node, Batch | Windows):
        return node.name == "bucket_by_length" or (is_unbatched and isinstance(node, Batch))
    return isinstance(node, Expansion | Interleave | Merge | Pack | Shuffle | SizeBatches)
