"""From a pipe as it is written to the graph that runs.

The user's nodes stay as they are, since a state of an earlier format goes on in their order.
"""

from collections import Counter
from functools import cache
from weakref import WeakKeyDictionary

from feedline.errors import ArgumentError
from feedline.graph.graph import Graph, on_inputs
from feedline.graph.node import Node, OneToOne
from feedline.graph.sequence import IndexOp
from feedline.ops.cache import Cache
from feedline.ops.combining import Combine
from feedline.ops.iterables import IterableSource
from feedline.ops.map_each import MapEach
from feedline.ops.maps import Fork
from feedline.ops.sampling import Shuffle
from feedline.ops.sharding import dealt_within_mixtures
from feedline.ops.shuffle_placement import with_shuffles_at_sources
from feedline.ops.slicing import Counting
from feedline.ops.zipping import Zip

# None stands for the node itself, which as a value would keep its own entry alive.
_known: WeakKeyDictionary[Node, Node | None] = WeakKeyDictionary()


def rewritten(output: Node) -> Node:
    if output not in _known:
        node = Graph(output).rebuilt(lambda node, _: dealt_within_mixtures(_by_shard(node)))
        node = _with_lists_mapped_last(with_shuffles_at_sources(Graph(node)))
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
        if not (
            isinstance(node, Counting | Shuffle) or (isinstance(node, OneToOne) and node.can_move)
        ):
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
