"""Reading a `Loader`'s stored state of any format, as format 3."""

from collections.abc import Mapping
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
from feedline.ops.mixing.mix import Mix
from feedline.state.sealing import FORMAT, LOADER, unsealed_of_ranks


def states_of_ranks(saved: Any) -> list[dict[str, Any]]:
    """One state, or with fixed shards perhaps that of each rank."""
    states = unsealed_of_ranks(saved)
    if (owner := states[0].get("loader")) != LOADER:
        raise StateError(f"This state is from a {owner}. Load it into one of those.")
    return [state if state["format"] == FORMAT else from_format_2(state) for state in states]


def any_ranks_state(saved: Any) -> dict[str, Any]:
    """For what the states of all ranks have in common."""
    return from_format_2(saved) if has_lost_its_mixes(saved) else states_of_ranks(saved)[0]


def from_format_2(state: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 differs only in its `bookmark`, which stays until a graph is there to read it."""
    return {"ended": None, "mixes": [], **state, "format": FORMAT, "as_written": True, "data": []}


def has_lost_its_mixes(saved: Any) -> bool:
    """`torch.distributed.checkpoint` doesn't load them from format 2: format 3 has no such keys."""
    if not isinstance(saved, Mapping) or saved.get("format") != 2 or "mixes" in saved:
        return False
    return "mix(named=True" in str(saved.get("pipe"))


def with_mixes(saved: Mapping[str, Any], mixes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Its checksum tells whether these are the mixes that such a state had."""
    try:
        return states_of_ranks({**saved, "mixes": mixes})
    except StateError:
        raise StateError(
            "This state has format 2 and lacks its mix's weights, as it does when "
            "torch.distributed.checkpoint loads it, and it doesn't fit those of this pipe. Load it "
            "with the inputs and weights that it was saved with, save it again, and then remix."
        ) from None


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
