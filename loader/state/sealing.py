"""The form in which a state is stored: fixed keys, one of which has all of it as checked text.

`torch.distributed.checkpoint` dictates that form. It stores each leaf of the dict under its own
key, from any one of the ranks that have the key. It loads only the keys of a new loader's state,
and fails if one is missing. So the keys never change, and all of them were in format 2.

A `Loader`'s state of an older format is read as one of format 3.
"""

import codecs
import hashlib
import json
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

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

FORMAT = 3
LOADER = "feedline.Loader"
# What a `Loader`'s state repeats beside its text, for people and scripts to read.
_SHOWN = "format", "loader", "seed", "pipe", "layout", "epoch", "steps", "samples", "counters"
_SHOWN_OF_SHARDS = "count", "rank", "world_size"
# The drop-in shows nothing, since its ranks' values differ and any rank's whole state will do.
_UNUSED_BY_DROP_IN = "draws", "persistent seed", "generators", "checksum"
_DAMAGED = (
    "This state was changed or damaged after it was saved. Load it unchanged; to choose an epoch, "
    "call set_epoch."
)


class _OfAnotherRank(str):
    """An empty text that `torch.distributed.checkpoint` leaves for another rank to write."""

    __slots__ = ()

    def __create_write_items__(self, name: str, value: object) -> list[Any]:
        return []

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A plain "", made by one of the few functions that `torch.load` allows by default.
        return codecs.encode, ("", "rot13")


# An asynchronous save may hand the state to another process, which then writes it.
ForkingPickler.register(_OfAnotherRank, lambda _: (_OfAnotherRank, ()))


def _canonical(state: Mapping[str, Any]) -> str:
    return json.dumps(state, sort_keys=True, separators=(",", ":"))


def _checksum(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def sealed(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state as the JSON data that users store."""
    state = {**state, "format": FORMAT}
    checksum = _checksum(text := _canonical(state))
    text = f'{{"checksum":"{checksum}",{text[1:]}'
    if state["loader"] != LOADER:
        unused = dict.fromkeys(_UNUSED_BY_DROP_IN)
        return {"format": FORMAT, "loader": state["loader"], "epoch": text, **unused}
    shown: dict[str, Any] = json.loads(_canonical(_shown(state | {"checksum": checksum})))
    if not (shards := state.get("shards")):
        return shown | {"save_point": text}
    shown["shards"]["positions"] = [_slot(n, shards, text) for n in range(shards["count"])]
    return shown | {"save_point": None}


def _shown(state: Mapping[str, Any]) -> dict[str, Any]:
    shown = {key: state[key] for key in (*_SHOWN, "checksum")}
    if shards := state.get("shards"):
        shown["shards"] = {key: shards[key] for key in _SHOWN_OF_SHARDS}
    return shown


def _slot(number: int, shards: Mapping[str, Any], text: str) -> dict[str, Any]:
    """There is one for each rank of the largest world size. Rank r has its text in slot r."""
    if number != shards["rank"]:
        text = _OfAnotherRank() if number < shards["world_size"] else ""
    position = {"samples": None, "counters": None, "save_point": text}
    return {"shard": None, "steps": None, "position": position}


def unsealed(saved: Any) -> dict[str, Any]:
    return _unsealed_of_ranks(saved)[0]


def _unsealed_of_ranks(saved: Any) -> list[dict[str, Any]]:
    """The checked states in it: one, unless a checkpoint has joined those of several ranks."""
    if not isinstance(saved, Mapping) or "format" not in saved:
        raise StateError(
            f"This {type(saved).__name__} is not a loader's state. Pass what Loader.state_dict() "
            "returned."
        )
    try:
        stored: dict[str, Any] = json.loads(_canonical(dict(saved)))
    except (TypeError, ValueError, RecursionError) as error:
        raise StateError(f"This state is not the JSON data that was saved: {error}.") from None
    if stored["format"] not in range(1, FORMAT + 1):
        raise StateError(
            f"This state has format {stored['format']!r:.20}, and this release of Feedline reads "
            f"formats 1 to {FORMAT}. Upgrade Feedline."
        )
    try:
        return _states_in(stored) if stored["format"] == FORMAT else [_checked(_own_part(stored))]
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError):
        raise StateError(_DAMAGED) from None


def _own_part(stored: dict[str, Any]) -> dict[str, Any]:
    """A partial load of a rank's state of format 2 leaves the new loader's later slots in it."""
    if shards := stored.get("shards"):
        del shards["positions"][shards["count"] // shards["world_size"] :]
    return stored


def _states_in(stored: dict[str, Any]) -> list[dict[str, Any]]:
    if stored["loader"] != LOADER:
        return [_checked(json.loads(stored["epoch"]))]
    texts = [stored["save_point"]]
    if "shards" in stored:
        texts = [slot["position"]["save_point"] for slot in stored["shards"]["positions"]]
    states = [json.loads(text) for text in texts if text]
    originals = list(map(_leaves_shown, states))
    shown = _leaves_shown(stored)
    if any(all(own[key] != value for own in originals) for key, value in shown.items()):
        hint = (
            " If torch.distributed.checkpoint saved it: after sharding_filter() each rank has "
            "another state, so give each its own key, or use sharding_filter(shards=n)."
        )
        raise StateError(_DAMAGED + hint * stored["layout"].startswith("rank"))
    return list(map(_checked, states))


def _leaves_shown(state: Mapping[str, Any]) -> dict[str, Any]:
    shown = _shown(state)
    shards: dict[str, Any] = shown.pop("shards", {})
    return shown | shards


def _checked(state: dict[str, Any]) -> dict[str, Any]:
    if state.pop("checksum") != _checksum(_canonical(state)):
        raise StateError(_DAMAGED)
    return state


def states_of_ranks(saved: Any) -> list[dict[str, Any]]:
    """One state, or with fixed shards perhaps that of each rank."""
    states = _unsealed_of_ranks(saved)
    if (owner := states[0].get("loader")) != LOADER:
        raise StateError(f"This state is from a {owner}. Load it into one of those.")
    return [state if state["format"] == FORMAT else _from_format_2(state) for state in states]


def _from_format_2(state: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 differs only in its `bookmark`, which stays until a graph is there to read it."""
    return {"ended": None, "mixes": [], **state, "format": FORMAT, "as_written": True, "data": []}


def states_to_load(saved: Any, mixes: list[dict[str, Any]] | None = None) -> list[dict[str, Any]]:
    """As `states_of_ranks`, also for a state of format 2 that has lost its mixes.

    `torch.distributed.checkpoint` doesn't load them, since format 3 has no such keys. The checksum
    tells whether they were the pipe's `mixes`. Without those, such a state isn't checked.
    """
    may_have_lost = isinstance(saved, Mapping) and saved.get("format") == 2 and "mixes" not in saved
    if not may_have_lost or "mix(named=True" not in str(saved.get("pipe")):
        return states_of_ranks(saved)
    if mixes is None:
        return [_from_format_2(saved)]
    try:
        return states_of_ranks({**saved, "mixes": mixes})
    except StateError:
        raise StateError(
            "This state has format 2 and lacks its mix's weights, as it does when "
            "torch.distributed.checkpoint loads it, and it doesn't fit those of this pipe. Load it "
            "with the inputs and weights that it was saved with, save it again, and then remix."
        ) from None


def from_bookmark(bookmark: Any, graph: Graph) -> SavePoint:
    """The save point of a state of format 1."""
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
            return StageSnapshot(position, skip, from_bookmark(bookmark, graph))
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
    inner = member.member if type(member) is ForwardedAddress else member
    return ForwardedAddress(number, key, inner)
