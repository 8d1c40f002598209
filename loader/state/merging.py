"""`merge_states`: one state from those of all ranks of a pipe with fixed shards."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from feedline.errors import StateError
from feedline.state.migration import states_of_ranks
from feedline.state.sealing import sealed

_MOST_LISTED = 8


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One state from those that all ranks saved after the same step, in any order.

    After `sharding_filter(shards=n)` it loads on every world size that divides `n`. A rank that
    has run out of batches gives the state that it has after its loop. Other pipes have the same
    state on all ranks, which is returned.
    """
    listed = () if isinstance(states, Mapping) else states
    if not (saved := [state for each in listed for state in states_of_ranks(each)]):
        raise StateError("merge_states takes a list with the state_dict() of every rank.")
    return sealed(merged(saved))


def merged(saved: list[dict[str, Any]]) -> dict[str, Any]:
    for key in ("seed", "pipe", "mixes", "layout"):
        if any(state.get(key) != saved[0].get(key) for state in saved):
            raise StateError(
                f"merge_states: these states differ in their {key}. Pass those of one run's ranks; "
                "to merge them, the pipe needs sharding_filter(shards=n)."
            )
    if "shards" not in saved[0]:
        _require_one_step(dict(enumerate(saved)), "state")
        return saved[0]
    # A rank that a final `take` has ended knows where its shards stood.
    ended = [state["ended"] or {} for state in saved]
    saved = [state | {"ended": None} for state in saved]
    stood = [state | cursor for state, cursor in zip(saved, ended, strict=True)]
    if not any(ended) or any(state["steps"] for state in saved):
        return _with_all_shards(stood)
    joined = _with_all_shards(saved)
    with contextlib.suppress(StateError):  # the next epoch doesn't need it
        whole = _with_all_shards(stood)
        joined["ended"] = {key: whole[key] for key in next(filter(None, ended))}
    return joined


def _with_all_shards(saved: list[dict[str, Any]]) -> dict[str, Any]:
    by_rank = _by_rank(saved)
    epoch = min(state["epoch"] for state in saved)
    running = {
        rank: state
        for rank, state in by_rank.items()
        if (state["epoch"], state["steps"]) != (epoch + 1, 0)
    }
    _require_one_step(running, "rank")
    count, first = saved[0]["shards"]["count"], running[min(running)]
    positions = {shard: {"shard": shard, "steps": 0, "position": None} for shard in range(count)}
    for state in running.values():
        positions |= {each["shard"]: each for each in state["shards"]["positions"]}
    shards = {"count": count, "rank": 0, "world_size": 1, "positions": list(positions.values())}
    joined = first | {"shards": shards}
    if remixes := _all_remixes([state.get("remixes", []) for state in running.values()]):
        joined["remixes"] = remixes
    return joined


def _all_remixes(by_rank: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    if len(set(map(len, by_rank))) > 1:
        raise StateError("merge_states: these states differ in their remixes. Pass one run's.")
    return [
        same[0] | {"ends": {shard: end for each in same for shard, end in each["ends"].items()}}
        for same in zip(*by_rank, strict=True)
    ]


def _by_rank(states: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
    if len(sizes := {state["shards"]["world_size"] for state in states}) > 1:
        raise StateError(
            f"merge_states: these states are of the world sizes {_listed(sizes)}. Pass those of "
            "one run's ranks."
        )
    # Tensor-parallel peers have one rank, and equal states.
    states = list({json.dumps(state, sort_keys=True): state for state in states}.values())
    (world_size,), ranks = sizes, Counter(state["shards"]["rank"] for state in states)
    if missing := set(range(world_size)) - ranks.keys():
        raise StateError(
            f"merge_states: the state of rank {_listed(missing)} of {world_size} is missing. Every "
            "rank must save its own."
        )
    if twice := [rank for rank, times in ranks.items() if times > 1]:
        raise StateError(
            f"merge_states: rank {_listed(twice)} has different states. Pass one of each."
        )
    return {state["shards"]["rank"]: state for state in states}


def _require_one_step(states: dict[int, dict[str, Any]], owner: str) -> None:
    steps = {number: (state["epoch"], state["steps"]) for number, state in sorted(states.items())}
    usual = Counter(steps.values()).most_common(1)[0][0]
    if (odd := next((n for n, step in steps.items() if step != usual), None)) is not None:
        raise StateError(
            f"merge_states: {owner} {odd} is at epoch {steps[odd][0]}, step {steps[odd][1]}, and "
            f"others are at epoch {usual[0]}, step {usual[1]}. Save all after the same step; a "
            "rank that has run out of batches saves after its loop has ended."
        )


def _listed(numbers: Iterable[int]) -> str:
    first = sorted(numbers)[: _MOST_LISTED + 1]
    return ", ".join(map(str, first[:_MOST_LISTED])) + " and more" * (len(first) > _MOST_LISTED)
