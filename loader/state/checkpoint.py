"""A loader's cursor as the JSON data in which users store it: saving, loading and merging it."""

import contextlib
import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from feedline.errors import StateError
from feedline.graph.contexts import ALL_SHARDS, Remix
from feedline.graph.node import Node
from feedline.graph.snapshot import EndSnapshot, MixPosition, StoredSavePoint, without_marks
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition, ShardPosition, advanced, shard_positions
from feedline.state import identity, mixes, remixing, sealing
from feedline.state.cursor import Cursor
from feedline.state.earlier_pipes import count_in, name_in
from feedline.state.exact_places import refusal
from feedline.state.sealing import LOADER, sealed, states_of_ranks

_MOST_LISTED = 8
_REMIX = "To have every source go on where it stood, pass remix=True"
_OR_AN_EPOCH = "To begin an epoch, call set_epoch in place of the load."


def save(plan: Plan, cursor: Cursor) -> dict[str, Any]:
    state = {
        "loader": LOADER,
        "seed": plan.settings.seed,
        "pipe": identity.identity(plan),
        "layout": identity.layout(plan),
        "as_written": plan.settings.as_written,
        "data": list(map(identity.digest_of, plan.graph.saved_nodes)),
        "mixes": mixes.described(plan.graph),
        "ended": cursor.ended and _cursor_data(plan, cursor.ended),
        **_cursor_data(plan, cursor),
    }
    return sealed(state)


def _cursor_data(plan: Plan, cursor: Cursor) -> dict[str, Any]:
    step_samples = _samples_in_sharded_step(plan)
    position = EpochPosition(cursor.steps * step_samples) if step_samples else cursor.position
    data = {"epoch": cursor.epoch, "steps": cursor.steps, **_position_data(position)}
    if cursor.bad_samples:
        data["bad_samples"] = cursor.bad_samples
    if cursor.remixes:
        data["remixes"] = [remix._asdict() for remix in cursor.remixes]
    if plan.shards:
        data["shards"] = {
            "count": plan.shards,
            "rank": plan.settings.rank,
            "world_size": plan.settings.world_size,
            "positions": [
                {"shard": shard, "steps": steps, "position": at and _position_data(at)}
                for shard, steps, at in shard_positions(plan, position)
            ],
        }
    return data


def _position_data(position: EpochPosition) -> dict[str, Any]:
    save_point = position.save_point and position.save_point.text
    data = {"samples": position.samples, "counters": position.counters, "save_point": save_point}
    mark = {} if position.mark is None else {"mark": position.mark}
    return data | mark | ({"mixed": position.mixes} if position.mixes else {})


def _position_from(data: Mapping[str, Any]) -> EpochPosition:
    save_point = data.get("save_point") and StoredSavePoint(data["save_point"])
    mixed = tuple(map(MixPosition.from_data, data.get("mixed", ())))
    counters = tuple(data["counters"])
    return EpochPosition(data["samples"], counters, save_point, (), mixed, data.get("mark"))


def opened(saved: Any) -> dict[str, Any]:
    """What a `feedline.Loader`'s state of any format says, in the terms of format 3."""
    return _of_all_ranks(sealing.states_to_load(saved))


def _of_all_ranks(states: list[dict[str, Any]]) -> dict[str, Any]:
    return _merged(states) if len(states) > 1 else states[0]


def _is_own(plan: Plan, state: dict[str, Any]) -> bool:
    shards, settings = state["shards"], plan.settings
    return (shards["rank"], shards["world_size"]) == (settings.rank, settings.world_size)


def load(plan: Plan, saved: Any, strict: bool, remix: bool = False) -> Cursor:
    states = sealing.states_to_load(saved, mixes.described(plan.graph))

    def whole() -> dict[str, Any]:
        return _with_raised_take(plan, _of_all_ranks(states))[0]

    own = next((each for each in states if "shards" in each and _is_own(plan, each)), None)
    state, old_count = _with_raised_take(plan, own or _of_all_ranks(states))
    changes = mixes.MixChanges(plan.graph, state["mixes"])
    if (in_mixes := changes.difference(remix)) and (strict or state["steps"]):
        raise StateError(f"This state doesn't fit the loader: {in_mixes}.")
    difference = in_mixes or _difference(plan, state, changes.added)
    if not difference:
        cursor = _fitted(plan, state, strict)
    elif remix and not in_mixes and not identity.other_seed(plan, state):
        remixing.require_same_parts(plan, state, changes.added)
        if not state["steps"] and not (plan.batch and plan.batch.last == "rollover"):
            return Cursor(state["epoch"])
        cursor = remixing.remixed(plan, state, whole, changes.added, _fitted_or_refused)
    elif strict:
        raise StateError(f"This state doesn't fit the loader: {difference}. {_OR_AN_EPOCH}")
    elif not in_mixes and not _difference(plan, state | {"data": []}, changes.added):
        cursor = _fitted(plan, state, strict)
    elif state["steps"] and (other := identity.other_kind_of_sample(plan, state)):
        raise StateError(
            f"Even with strict=False, this state's count of samples doesn't fit: {other}. "
            f"{_REMIX}. {_OR_AN_EPOCH}"
        )
    else:
        return _cursor_from(plan, state, difference)
    is_at_raised_take = old_count is not None and cursor.is_at_final_take(plan, old_count)
    return cursor._replace(is_at_raised_take=is_at_raised_take)


def _with_raised_take(plan: Plan, state: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
    """The state as if it had been saved with this pipe's higher final `take`, and the old count."""
    take, lines = plan.final_take, list(state["pipe"])
    places = [number for number, line in enumerate(lines) if name_in(line) == "take"]
    count = count_in(lines[places[-1]], "take") if places else None
    if not take or count is None or count >= take.count:
        return state, None
    lines[places[-1]] = lines[places[-1]].replace(f"n={count}", f"n={take.count}")
    return state | {"pipe": lines, "ended": None, **(state["ended"] or {})}, count


def _difference(plan: Plan, state: dict[str, Any], added: Collection[Node]) -> str | None:
    """Why the state doesn't fit, and what to do."""
    if other := identity.other_seed(plan, state):
        return f"{other}. Use the same seed"
    if other := identity.other_operation(plan, state, added):
        return f"{other}. Build the same pipe. {_REMIX}"
    if other := identity.other_layout(plan, state):
        return f"{other}. Use the same" + ", or pass remix=True" * bool(plan.shards)
    if other := identity.other_data(plan, state, added):
        return f"{other}. Use the same" + ", or pass remix=True" * other.endswith("eos")
    return None


def _fitted_or_refused(plan: Plan, state: dict[str, Any]) -> Cursor:
    added = mixes.MixChanges(plan.graph, state["mixes"]).added
    if other := identity.other_operation(plan, state, added):
        raise refusal(f"{other}. {remixing.WHAT_CAN}")
    if other := identity.other_layout(plan, state) or identity.other_data(plan, state, added):
        raise refusal(f"{other}. Use the same")
    return _fitted(plan, state, True)


def _fitted(plan: Plan, state: dict[str, Any], strict: bool) -> Cursor:
    """The cursor of a state that differs from the pipe at most in its mixes and its data."""
    changes = mixes.MixChanges(plan.graph, state["mixes"])
    cursor = _cursor_from(plan, state, None)
    if state["ended"]:
        # The next epoch can begin even where that one couldn't go on, as on another rank.
        with contextlib.suppress(StateError):
            ended = _cursor_from(plan, state | state["ended"], None)
            cursor = cursor._replace(ended=changes.applied(plan, ended))
    cursor = changes.applied(plan, cursor)
    return cursor if strict else cursor._replace(position=_unmarked(cursor.position))


def _unmarked(position: EpochPosition) -> EpochPosition:
    stored = position.save_point
    save_point = stored and StoredSavePoint(without_marks(stored.text))
    shards = (s._replace(position=s.position and _unmarked(s.position)) for s in position.shards)
    return position._replace(save_point=save_point, shards=tuple(shards), mark=None)


def _cursor_from(plan: Plan, state: dict[str, Any], difference: str | None) -> Cursor:
    epoch, steps, position = state["epoch"], state["steps"], _position_from(state)
    if difference:
        position = _only_counts(position, plan.rank_counting if plan.shards else plan.counting)
    elif state.get("bookmark"):
        save_point = sealing.from_bookmark(state["bookmark"], plan.graph)
        # A save point from after the end would hide the rest of a `take` that has been raised.
        if not (plan.final_take and isinstance(save_point.snapshot, EndSnapshot)):
            position = position._replace(save_point=StoredSavePoint(save_point))
    if plan.shards or "shards" in state:
        position = _among_shards(plan, state, position, difference)
    # A merged state has all shards' remixes. Only this rank's are kept, since every task has them.
    own = {ALL_SHARDS, *(str(each.shard) for each in position.shards)}
    remixes = [
        Remix(each["node"], each["weights"], {k: n for k, n in each["ends"].items() if k in own})
        for each in (() if difference else state.get("remixes", ()))
    ]
    if step_samples := _samples_in_sharded_step(plan):
        steps, grown = position.samples // step_samples, (*remixes, *plan.settings.remixes)
        position, _ = advanced(plan.with_remixes(grown), epoch, EpochPosition(), steps)
    return Cursor(epoch, steps, position, tuple(remixes), bad_samples=state.get("bad_samples", 0))


def _among_shards(
    plan: Plan, state: dict[str, Any], position: EpochPosition, difference: str | None
) -> EpochPosition:
    """The position with this rank's shards, from its own state or from a merged one."""
    if not state["steps"]:
        return EpochPosition()
    if not plan.shards or state.get("shards", {}).get("count") != plan.shards:
        raise StateError(
            "Within an epoch, a state fits only a pipe with the same sharding_filter(shards=n), "
            "even with strict=False. Use the same, or choose an epoch with set_epoch."
        )
    saved, settings = state["shards"], plan.settings
    known = {each["shard"]: each for each in saved["positions"]}
    if not _is_own(plan, state) and len(known) < plan.shards:
        raise StateError(
            f"This is the state of rank {saved['rank']} of {saved['world_size']}, which knows only "
            f"its own shards, and this loader is rank {settings.rank} of {settings.world_size}. "
            "Load feedline.merge_states(states) of all ranks' states."
        )
    shards = []
    for shard in plan.own_shards(position.samples):
        at = known[shard]["position"] and _position_from(known[shard]["position"])
        if at and difference:
            at = _only_counts(at, plan.counting)
        shards.append(ShardPosition(shard, known[shard]["steps"], at))
    return position._replace(shards=tuple(shards))


def _only_counts(position: EpochPosition, counting: Collection[Node]) -> EpochPosition:
    """What is left of a position in a pipe that it doesn't fit."""
    counters = position.counters if len(position.counters) == len(counting) else ()
    return EpochPosition(position.samples, counters)


def _samples_in_sharded_step(plan: Plan) -> int | None:
    """The samples of one step, if the position must be counted in steps.

    It must after `sharding_filter`: shards differ in length, so the ranks have only the number of
    steps in common.
    """
    output, world_size = plan.graph.output, plan.settings.world_size
    is_shared_out = output.sharded and output.random_access and world_size > 1 and not plan.shards
    return plan.batch_size * world_size if is_shared_out else None


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Make one state of those that all ranks saved after the same step, given in any order.

    It is needed after `sharding_filter(shards=n)`, where a rank's state knows only its own shards.
    The result loads on every world size that divides `n`.

    Examples:
        >>> pipe = fl.source(range(16)).sharding_filter(shards=4).batch(2)
        >>> ranks = [fl.Loader(pipe, workers=0, rank=rank, world_size=2) for rank in (0, 1)]
        >>> [next(iter(loader)) for loader in ranks]
        [[0, 4], [1, 5]]
        >>> alone = fl.Loader(pipe, workers=0)
        >>> alone.load_state_dict(fl.merge_states([loader.state_dict() for loader in ranks]))
        >>> next(iter(alone))
        [2, 6]

    Notes:
        A rank that has run out of batches gives the state that it has after its loop. Other pipes
        have the same state on all ranks, which is returned.
    """
    listed = () if isinstance(states, Mapping) else states
    if not (saved := [state for each in listed for state in states_of_ranks(each)]):
        raise StateError("merge_states takes a list with the state_dict() of every rank.")
    return sealed(_merged(saved))


def _merged(saved: list[dict[str, Any]]) -> dict[str, Any]:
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
    next_epoch = min(state["epoch"] for state in saved) + 1, 0
    running = {rank: s for rank, s in by_rank.items() if (s["epoch"], s["steps"]) != next_epoch}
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
