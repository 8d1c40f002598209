"""How many positions a task needs to have all of its concurrent calls in flight."""

from collections.abc import Sequence

from feedline.graph.concurrency import concurrency_of
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.ops.batch import Batch, samples_at_once
from feedline.ops.map_each import MapEach

# How long a list is only shows when it is made.
_USUAL_LIST = 8


def nodes_read_with(node: Node | None) -> list[Node]:
    """Those that a task runs when it reads this one by index."""
    return list(Graph(node).nodes) if node else []


def concurrent_nodes(nodes: Sequence[Node]) -> dict[Node, int]:
    """Of a task's nodes, inputs first: each with the calls that a position has ready at once."""
    return {node: _calls_at_once(node, nodes) for node in nodes if concurrency_of(node) > 1}


def fewest_positions(concurrent: dict[Node, int]) -> int:
    return max((-(-concurrency_of(node) // calls) for node, calls in concurrent.items()), default=1)


def _calls_at_once(node: Node, nodes: Sequence[Node]) -> int:
    if isinstance(node, MapEach):
        return _USUAL_LIST
    for batch in nodes:
        if isinstance(batch, Batch) and node in nodes_read_with(batch.input):
            at_once = samples_at_once(batch.input) if batch.random_access else None
            return min(batch.batch_size, at_once or batch.batch_size)
    return 1
