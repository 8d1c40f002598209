"""How many samples go through the maps before a batch together."""

from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.ops.maps import Call
from feedline.transforms.base import is_decoder

_DECODED_AT_ONCE = 16


def samples_at_once(source: Node) -> int | None:
    """Decoded files go a few at a time, so that they are cropped before the next. None means all.

    The optimizer has no say in this, since the global generators are seeded for each such group.
    """
    maps = (node for node in Graph(source).nodes if isinstance(node, Call) and node.name == "map")
    return _DECODED_AT_ONCE if any(is_decoder(node.function) for node in maps) else None
