"""`pipe[i]`, which a user's function may call for every sample, as to look a text up."""

import operator
import weakref
from typing import Any

from feedline.graph.contexts import EpochContext, plain_epoch
from feedline.graph.node import ENDLESS, Node
from feedline.ops.rewrites import rewritten
from feedline.ops.sharding import fixed_shards
from feedline.ops.slicing import size_or_endless

# By the id of a living pipe. On the pipe they would change its pickle and its fingerprint.
_epochs: dict[int, tuple[Node, EpochContext]] = {}


def element_at(pipe: object, node: Node, index: int) -> Any:
    # Not at the top: workers import `Pipe` with a data set, and most have no use for the stream.
    from feedline.stream.epoch import element

    epoch = _epoch_of(pipe, node)
    if isinstance(index, slice):
        raise TypeError("A pipe can't be sliced. Use .skip(n), .take(n) or .select(indices).")
    size, position = size_or_endless(epoch, epoch.graph.output) or 0, operator.index(index)
    if not (0 if size == ENDLESS else -size) <= position < size:
        raise IndexError(f"Index {position} is outside this pipe.")
    return element(epoch.graph.output, position % size, epoch)


def _epoch_of(pipe: object, node: Node) -> EpochContext:
    if (known := _epochs.get(id(pipe))) and known[0] is node:
        return known[1]
    graph = (epoch := plain_epoch(rewritten(node))).graph
    if not graph.output.random_access or (graph.output.sharded and fixed_shards(graph)):
        raise TypeError("This pipe has no random access. Iterate over it instead.")
    # The user's code may refer to the pipe, which would then never be freed.
    if not known and not any(each.user_code for each in graph.nodes):
        _epochs[id(pipe)] = node, epoch
        weakref.finalize(pipe, _epochs.pop, id(pipe), None).atexit = False
    return epoch
