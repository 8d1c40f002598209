"""From a pipe as it is written to the graph that runs.

The user's nodes stay as they are, since a state of an earlier format goes on in their order.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache
from weakref import WeakKeyDictionary

from feedline.errors import ArgumentError
from feedline.graph.graph import Graph, on_inputs
from feedline.graph.node import ENDLESS, Expansion, Node, OneToOne, Selection
from feedline.graph.sequence import IndexOp
from feedline.ops.batch import Batch
from feedline.ops.cache import Cache
from feedline.ops.combining import Combine, Concat, Interleave, Merge
from feedline.ops.elements import Unbatch
from feedline.ops.iterables import IterableSource
from feedline.ops.map_each import MapEach
from feedline.ops.maps import Fork
from feedline.ops.packing.pack import Pack
from feedline.ops.packing.samples import PackSamples
from feedline.ops.sampling import Sample, Shuffle
from feedline.ops.sharding import BlockReader, ShardingFilter, dealt_within_mixtures
from feedline.ops.size_batches import Buckets, SizeBatches
from feedline.ops.slicing import Counting, Repeat
from feedline.ops.zipping import Zip

# Before a buffer that stays, a window of rows need only break up each block's runs.
_WINDOW_BEFORE_BUFFER = 64


def _with_shuffles_at_sources(graph: Graph) -> Node:
    paired = _paired(graph)
    # Their branches must see the same elements and draws, which a copy wouldn't give.
    forks: set[Node] = set()

    @cache
    def is_reshuffled(node: Node) -> bool:
        """Whether the node has all its elements in a new order in each epoch."""
        if isinstance(node, BlockReader):
            return bool(node.shuffling and node.shuffling.reshuffle)
        if isinstance(node, Shuffle | Sample) and node.random_access and node.varies:
            return True
        inputs = node.inputs if isinstance(node, Merge) else node.inputs[:1]
        return bool(inputs) and not isinstance(node, Concat) and all(map(is_reshuffled, inputs))

    def placed(node: Node, written: Node) -> Node:
        if isinstance(node, Fork) and len(graph.consumers[written]) > 1:
            forks.add(node)
        if not isinstance(node, Shuffle) or written in paired:
            return node
        is_whole = node.options.buffer_size == ENDLESS or (node.random_access and not node.sharded)
        return node if is_whole else _placed(node, forks, is_reshuffled)

    return graph.rebuilt(placed)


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


def _placed(shuffle: Shuffle, forks: set[Node], is_reshuffled: Callable[[Node], bool]) -> Node:
    """Takes one shuffle as far towards each source as leaves the elements the same."""
    # Whether the sources' new order is all that was asked for, so that no buffer is needed.
    is_enough = False

    @cache
    def shuffled(node: Node, is_regrouped: bool, is_unbatched: bool) -> Node:
        """The node with its sources permuted. The flags say what follows it."""
        nonlocal is_enough
        options = shuffle.options
        if is_reshuffled(node):
            return node
        if isinstance(node, BlockReader):
            is_enough = not is_regrouped
            if is_regrouped:
                window = min(_WINDOW_BEFORE_BUFFER, options.buffer_size or ENDLESS)
                options = options._replace(buffer_size=window)
            return node.shuffled(options)
        can_permute = node.random_access and not node.endless
        if not can_permute or node.sharded or _only_prepares(node):
            passes_singly = isinstance(node, OneToOne | Selection | Repeat | ShardingFilter)
            moved = node
            if passes_singly and node not in forks and not isinstance(node, Cache):
                moved = on_inputs(node, shuffled(node.input, is_regrouped, is_unbatched))
            elif _regroups(node, is_unbatched):
                is_unbatched |= isinstance(node, Unbatch)
                inputs = (shuffled(each, True, is_unbatched) for each in node.inputs)
                moved = on_inputs(node, *inputs)
            if moved is not node or not can_permute:
                return moved
        is_enough = not is_regrouped
        return Shuffle(node, options)

    source = shuffled(shuffle.input, False, False)
    return source if is_enough else on_inputs(shuffle, source)


def _only_prepares(node: Node) -> bool:
    # The branches of a demux must agree, even if its classifier draws.
    return isinstance(node, OneToOne) and node.is_auxiliary and node.name != "demux"


def _regroups(node: Node, is_unbatched: bool) -> bool:
    """Whether its inputs may be permuted, although its own outputs still need the buffer.

    Not so `take`, `skip`, `zip` or the groupings by key, where the order decides which elements
    come or meet, nor `batch`, unless its lists are opened again.
    """
    if isinstance(node, Batch):
        return is_unbatched
    if isinstance(node, PackSamples):
        return True
    return isinstance(node, Buckets | Expansion | Interleave | Merge | Pack | Shuffle | SizeBatches)


# None stands for the node itself, which as a value would keep its own entry alive.
_known: WeakKeyDictionary[Node, Node | None] = WeakKeyDictionary()


def rewritten(output: Node) -> Node:
    if output not in _known:
        node = Graph(output).rebuilt(lambda node, _: dealt_within_mixtures(_by_shard(node)))
        node = _with_lists_mapped_last(_with_shuffles_at_sources(Graph(node)))
        groups: dict[Node, int] = {}
        node = Graph(node).rebuilt(lambda node, _: _with_own_draws(node, groups))
        _known[output] = None if node is output else node
    return _known[output] or output


def _by_shard(node: Node) -> Node:
    reader = node.by_shard if isinstance(node, IterableSource) else None
    return Graph(reader).copied() if reader else node


def _with_lists_mapped_last(output: Node) -> Node:
    """Puts `map_each` behind a last take, skip, repeat or shuffle, so that the ranks divide it."""
    tail, node = list[Node](), output
    while not node.random_access and not node.sharded:
        is_movable_map = isinstance(node, OneToOne) and node.can_move
        if not is_movable_map and not isinstance(node, Counting | Shuffle):
            break
        tail.append(node)
        node = node.input
    while tail and not isinstance(tail[-1], MapEach):
        node = tail.pop()
    tail.reverse()
    for each in sorted(tail, key=lambda each: isinstance(each, OneToOne)):
        node = on_inputs(each, node)
    return node


def _with_own_draws(node: Node, groups: dict[Node, int]) -> Node:
    """Where an operation is given one pipe twice, each gets draws of its own."""
    if not isinstance(node, Combine) or len(uses := Counter(node.inputs)) == len(node.inputs):
        return node
    return on_inputs(node, *(_view(n, node, groups) if uses[n] > 1 else n for n in node.inputs))


def _view(source: Node, reader: Node, groups: dict[Node, int]) -> Node:
    """A copy that gives the same samples in the same order, and augments them anew."""
    shared: list[Node] = []

    @cache
    def view(node: Node) -> Node:
        if isinstance(node, Fork | Cache):
            return node
        if not isinstance(node, OneToOne | IndexOp) and not node.random_access:
            shared.extend(Graph(node).nodes)
            return node
        inputs = tuple(map(view, node.inputs))
        if isinstance(node, IndexOp):
            if (other := on_inputs(node, *inputs)) is not node:
                other.order_group = node.order_group or groups.setdefault(node, len(groups) + 1)
            return other
        may_draw = node.varies or node.user_code
        return node.with_inputs(*inputs) if may_draw else on_inputs(node, *inputs)

    copy = view(source)
    drawing = next((node for node in shared if isinstance(node, OneToOne) and node.varies), None)
    if drawing and copy is source and isinstance(reader, Zip):
        raise ArgumentError(
            f"zip: this pipe is zipped with itself, and both sides would get the same draws from "
            f"{drawing.label}, since {shared[-1].label} follows it. For two views, put "
            f"{drawing.label} last. For equal ones, zip the branches of fork(2)."
        )
    return copy
