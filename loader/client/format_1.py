"""Reading the save point in a state of format 1: its "bookmark", a tree of plain lists."""

from typing import Any

from feedline.errors import StateError
from feedline.graph.graph import Graph
from feedline.graph.sequence import SequenceOp
from feedline.graph.snapshot import (
    Address,
    AssembledAddress,
    EndSnapshot,
    ForwardedAddress,
    InputSnapshot,
    ReplayAddress,
    ReplaySnapshot,
    SavePoint,
    SequenceSnapshot,
    Snapshot,
    StageAddress,
    StageSnapshot,
)
from feedline.ops.mix import Mix


def decode(bookmark: Any, graph: Graph) -> SavePoint:
    elements, snapshot, _ = bookmark
    return SavePoint(elements, _snapshot(snapshot, graph))


def _snapshot(saved: Any, graph: Graph) -> Snapshot | None:
    match saved:
        case "ended":
            return EndSnapshot()
        case int(outputs):
            return ReplaySnapshot(outputs)
        case position, skip:
            return StageSnapshot(position, skip)
        case position, skip, bookmark:
            return StageSnapshot(position, skip, decode(bookmark, graph))
        case outputs, counters, inputs, held:
            inputs = [InputSnapshot(n, key, _snapshot(inner, graph)) for n, key, inner in inputs]
            return SequenceSnapshot(outputs, counters, inputs, [_address(a, graph) for a in held])
    return None


def _address(saved: list[Any], graph: Graph) -> Address:
    # Its node numbers count caches, and it doesn't say where those were: so they must be there now.
    if saved[0] >= len(graph.nodes):
        raise StateError("This state was saved with a cache() that is gone. Put it back.")
    node = graph.nodes[saved[0]]
    number = graph.saved_numbers[node]
    if not node.runs_in_order:
        _, pass_key, source, ordinal = saved
        source = _address(source, graph) if isinstance(source, list) else source
        return StageAddress(number, pass_key, source, ordinal)
    if len(saved) == len(ReplayAddress._fields):
        return ReplayAddress(number, *saved[1:])
    _, key, detail, *others = saved
    members = [_address(member, graph) for member in others]
    assert isinstance(node, SequenceOp)
    if type(node).assemble is not SequenceOp.assemble and not isinstance(node, Mix):
        return AssembledAddress(number, key, detail or 0, tuple(members))
    (member,) = members
    return ForwardedAddress(
        number, key, member.member if type(member) is ForwardedAddress else member
    )
