"""What a trainer must know of a pipe: whether it ends, and whether it has made its batches."""

from typing import Literal

from feedline.graph.node import ENDLESS, Node, OneToOne, Selection
from feedline.ops.batch import Batch, Grouping
from feedline.ops.grouping import GroupBy
from feedline.ops.map_each import MapEach
from feedline.ops.maps import Collate
from feedline.ops.sampling import Reorder
from feedline.ops.slicing import Counting, Repeat, Take
from feedline.pipes.pipe import Pipe


def never_ends(pipe: Pipe) -> bool:
    return pipe._node.endless or pipe._size() == ENDLESS


def form_of(pipe: Pipe) -> Literal["examples", "lists", "collated"]:
    """A `map` of lists is taken to make an example of each, unless a `collate` follows it."""
    node, is_mapped = pipe._node, False
    while isinstance(node, OneToOne | Selection | Counting | Reorder):
        if isinstance(node, Collate):
            return "collated"
        is_mapped |= isinstance(node, OneToOne) and not isinstance(node, MapEach)
        node = node.input
    return "lists" if _makes_batches(node) and not is_mapped else "examples"


def _makes_batches(node: Node) -> bool:
    return isinstance(node, Batch | Grouping) and not isinstance(node, GroupBy)


def shuffled_by_default(pipe: Pipe) -> Pipe:
    """With a `shuffle` if it has none. That goes before any batching, so that the batches vary."""
    shuffled, node, tail = pipe._shuffled_by_default(), pipe._node, []
    if shuffled is pipe or form_of(pipe) == "examples":
        return shuffled
    while isinstance(node, OneToOne | Selection | Repeat) or _ends_endless(node):
        tail.append(node)
        (node,) = node.inputs
    if not _makes_batches(node):
        return shuffled
    # A grouping's input only measures the samples.
    tail += [node, *node.inputs] if isinstance(node, Grouping) else [node]
    node = Pipe(*tail[-1].inputs)._shuffled_by_default()._node
    for each in reversed(tail):
        node = each.with_inputs(node)
    return Pipe(node)


def _ends_endless(node: Node) -> bool:
    return isinstance(node, Take) and node.input.endless
