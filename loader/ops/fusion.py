"""Speed-ups for images, which let neighbouring operations share work. None changes a result."""

from typing import Any

from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.ops.maps import Call, Columns
from feedline.ops.sampling import Reorder

# Decoded photographs go through the maps a few at a time, so that they are cropped before the next.
_PHOTOS_AT_ONCE = 16


class TransformCall(Call):
    """A node that applies a transform from `feedline.transforms` or `feedline.vision`."""

    name = "map"

    def __init__(self, source: Node, transform: Any, columns: Columns | None) -> None:
        super().__init__(source, transform)
        self.columns = columns

    @property
    def can_fuse(self) -> bool:
        """Whether it is built in, and takes each example as a whole."""
        return not (self.user_code or self.columns or self.batched)

    @property
    def takes_several(self) -> bool:
        return bool(self.columns and self.columns.are_several)

    def changes_same_field(self, other: "TransformCall") -> bool:
        return (self.columns and vars(self.columns)) == (other.columns and vars(other.columns))


def only_reader(graph: Graph, node: Node) -> Node | None:
    """The one node that takes this node's elements, if it reads them by position."""
    consumers = graph.consumers[node]
    return consumers[0] if len(consumers) == 1 and consumers[0].random_access else None


def next_transform(graph: Graph, node: Node) -> Any:
    """The built-in transform that is the first and only one to see the node's elements, or None."""
    reader = only_reader(graph, node)
    while isinstance(reader, Reorder):
        reader = only_reader(graph, reader)
    return reader.function if isinstance(reader, TransformCall) and reader.can_fuse else None


def is_read_in_place(graph: Graph, node: Node) -> bool:
    """Whether the node's arrays go to a transform that never writes to them, such as a crop."""
    return bool(getattr(next_transform(graph, node), "_only_reads", False))


def samples_at_once(source: Node) -> int | None:
    """How many of a batch's samples to read together, if not all."""
    nodes = Graph(source).nodes
    decodes = any(isinstance(node, TransformCall) and node.function._bulky for node in nodes)
    return _PHOTOS_AT_ONCE if decodes else None
