"""The graph in which a state of format 1 or 2 finishes its epoch.

That is the pipe as it is written, with the defaults of those releases. If the user has followed an
upgrade step of the changelog since the state was saved, the step is undone as well.
"""

import re
from collections.abc import Callable, Iterator
from itertools import combinations

from feedline.client.identity import identity
from feedline.graph.graph import Graph
from feedline.graph.node import Node, OneToOne
from feedline.ops.maps import Fork
from feedline.ops.packing import Pack
from feedline.ops.sampling import Select, Shuffle
from feedline.ops.size_batches import FEWEST_HELD, SizeBatches
from feedline.ops.slicing import Repeat, Skip, Take
from feedline.ops.zipping import Zip
from feedline.plan.plan import Plan


def plan_for(output: Node, lines: list[str], plan_of: Callable[[Node], Plan]) -> Plan:
    """The plan that has a state's operations, or else the one to which they must be compared."""
    written = Graph(output).rebuilt(_with_old_default)
    plans = map(plan_of, _candidates(written))
    fitting = (plan for plan in plans if _outline(identity(plan)) == _outline(lines))
    return next(fitting, None) or plan_of(written)


def _outline(lines: list[str]) -> list[str]:
    """Without the counts that may have grown, on which loading the state decides."""
    return [re.sub(r"^(take\(n|source\(length)=\d+", r"\1", line) for line in lines]


def _with_old_default(node: Node, _: Node) -> Node:
    if isinstance(node, Shuffle) and node.is_implied:
        return node.input
    if isinstance(node, SizeBatches) and not node.buffer_size:
        node = node.with_inputs(node.input)
        node.buffer_size = FEWEST_HELD
    if isinstance(node, Pack) and node.last_is_default:
        node = node.with_inputs(node.input)
        node.pads_last = False
    return node


def _candidates(output: Node) -> Iterator[Node]:
    steps = _without_part_shuffle, _with_split_reshuffled, _with_bare_zip, _without_equal_steps
    for count in range(len(steps) + 1):
        for chosen in combinations(steps, count):
            node = output
            for undo in chosen:
                node = undo(Graph(node))
            yield node


def _split_shuffles(graph: Graph) -> set[Node]:
    """The shuffles with `reshuffle=False` that a `take`, `skip` or `select` follows."""
    slices = (node for node in graph.nodes if isinstance(node, Take | Skip | Select))
    before = {each for node in slices for each in Graph(node).nodes}
    return {node for node in before if isinstance(node, Shuffle) and not node.varies}


def _with_split_reshuffled(graph: Graph) -> Node:
    fixed = _split_shuffles(graph)

    def undone(node: Node, written: Node) -> Node:
        if isinstance(node, Shuffle) and written in fixed:
            return Shuffle(node.input, node.options._replace(reshuffle=True))
        return node

    return graph.rebuilt(undone)


def _without_part_shuffle(graph: Graph) -> Node:
    def undone(node: Node, _: Node) -> Node:
        is_added = isinstance(node, Shuffle) and node.varies and _split_shuffles(Graph(node))
        return node.input if is_added else node

    return graph.rebuilt(undone)


def _with_bare_zip(graph: Graph) -> Node:
    """Without the `take` that gives the inputs one length, or the `fork` for equal views."""

    def undone(node: Node, _: Node) -> Node:
        if not isinstance(node, Zip):
            return node
        return node.with_inputs(
            *(n.input if isinstance(n, Take | Fork) else n for n in node.inputs)
        )

    return graph.rebuilt(undone)


def _without_equal_steps(graph: Graph) -> Node:
    """Without the `.repeat().take(steps)` that ends a sharded pipe."""
    last = graph.output
    while isinstance(last, OneToOne):
        last = last.input
    if not (last.sharded and isinstance(last, Take)):
        return graph.output

    def undone(node: Node, written: Node) -> Node:
        is_repeat = isinstance(node, Repeat) and node.times is None and node.sharded
        return node.input if is_repeat or written is last else node

    return graph.rebuilt(undone)
