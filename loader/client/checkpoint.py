"""A loader's cursor as the JSON data in which users store it."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from feedline.client import format_1, identity, migration, mixes
from feedline.client.cursor import Cursor
from feedline.client.merging import merged
from feedline.client.sealing import LOADER, sealed
from feedline.errors import FeedlineWarning, StateError
from feedline.graph.contexts import ALL_SHARDS, Remix
from feedline.graph.progress import MixPosition
from feedline.graph.save_point_format import StoredSavePoint
from feedline.graph.snapshot import EndSnapshot
from feedline.plan.indexed import advanced
from feedline.plan.plan import Plan
from feedline.plan.shard_turns import shard_positions
from feedline.plan.step_ranges import EpochPosition, ShardPosition

_REMEDY = "or pass strict=False to keep only the epoch and the number of samples done"


def save(plan: Plan, cursor: Cursor) -> dict[str, Any]:
    state = {
        "loader": LOADER,
        "seed": plan.settings.seed,
        "pipe": identity.identity(plan),
        "layout": identity.layout(plan),
        "as_written": plan.settings.as_written,
        "data": [],
        "mixes": mixes.described(plan.graph),
        "ended": cursor.ended and _cursor_data(plan, cursor.ended),
        **_cursor_data(plan, cursor),
    }
    return sealed(state)


def _cursor_data(plan: Plan, cursor: Cursor) -> dict[str, Any]:
    step_samples = _samples_in_sharded_step(plan)
    position = EpochPosition(cursor.steps * step_samples) if step_samples else cursor.position
    data = {"epoch": cursor.epoch, "steps": cursor.steps, **_position_data(position)}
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
    return {**data, "mixed": position.mixes} if position.mixes else data


def _position_from(data: Mapping[str, Any]) -> EpochPosition:
    save_point = data.get("save_point") and StoredSavePoint(data["save_point"])
    mixed = tuple(map(MixPosition.from_data, data.get("mixed", ())))
    return EpochPosition(data["samples"], tuple(data["counters"]), save_point, (), mixed)


def opened(saved: Any) -> dict[str, Any]:
    """What a `feedline.Loader`'s state of any format says, in the terms of format 3."""
    if migration.has_lost_its_mixes(saved):
        return migration.from_format_2(saved)  # only `load` has the pipe to check it with
    states = migration.states_of_ranks(saved)
    return merged(states) if len(states) > 1 else states[0]


def _opened_for(plan: Plan, saved: Any) -> dict[str, Any]:
    if migration.has_lost_its_mixes(saved):
        states = migration.with_mixes(saved, mixes.described(plan.graph))
    else:
        states = migration.states_of_ranks(saved)
    if len(states) == 1:
        return states[0]
    return next((state for state in states if _is_own(plan, state)), None) or merged(states)


def _is_own(plan: Plan, state: dict[str, Any]) -> bool:
    shards, settings = state["shards"], plan.settings
    return (shards["rank"], shards["world_size"]) == (settings.rank, settings.world_size)


def load(plan: Plan, saved: Any, strict: bool, remix: bool = False) -> Cursor:
    state = _opened_for(plan, saved)
    if raised := identity.with_raised_take(plan, state["pipe"]):
        state |= {"pipe": raised[0], "ended": None, **(state["ended"] or {})}
    changes = mixes.MixChanges(plan.graph, state["mixes"])
    if in_mixes := changes.difference(remix):
        if strict:
            raise StateError(f"This state doesn't fit the loader: {in_mixes}.")
        if state["steps"]:
            text = f"With strict=False, this state will repeat or lose samples: {in_mixes}."
            warnings.warn(text, FeedlineWarning, stacklevel=3)
    difference = in_mixes or identity.difference(plan, state, changes.added)
    if difference and strict:
        raise StateError(f"This state doesn't fit the loader: {difference}, {_REMEDY}.")
    cursor = _cursor_from(plan, state, difference)
    if difference:
        return cursor
    if raised and cursor.is_at_final_take(plan, raised[1]):
        cursor = cursor._replace(is_at_raised_take=True)
    if state["ended"]:
        # The next epoch can begin even where that one couldn't go on, as on another rank.
        with contextlib.suppress(StateError):
            ended = _cursor_from(plan, state | state["ended"], None)
            cursor = cursor._replace(ended=changes.applied(plan, ended))
    return changes.applied(plan, cursor)


def _cursor_from(plan: Plan, state: dict[str, Any], difference: str | None) -> Cursor:
    epoch, steps, position = state["epoch"], state["steps"], _position_from(state)
    if difference:
        counting = plan.rank_counting if plan.shards else plan.counting
        counters = position.counters if len(position.counters) == len(counting) else ()
        position = EpochPosition(position.samples, counters)
    elif state.get("bookmark"):
        save_point = format_1.decode(state["bookmark"], plan.graph)
        # One from after the end would hide the rest of a `take` that has been raised.
        if not (plan.final_take and isinstance(save_point.snapshot, EndSnapshot)):
            position = position._replace(save_point=StoredSavePoint(save_point))
    if plan.shards or "shards" in state:
        position = _among_shards(plan, state, position, difference)
    elif step_samples := _samples_in_sharded_step(plan):
        steps = position.samples // step_samples
        position, _ = advanced(plan, epoch, EpochPosition(), steps)
    # A merged state has those of all shards, and they go to the workers with every task.
    own = {ALL_SHARDS, *(str(each.shard) for each in position.shards)}
    remixes = [
        Remix(each["node"], each["weights"], {k: n for k, n in each["ends"].items() if k in own})
        for each in (() if difference else state.get("remixes", ()))
    ]
    return Cursor(epoch, steps, position, tuple(remixes))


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
    own = plan.own_shards(position.samples)
    if not _is_own(plan, state) and len(known) < plan.shards:
        raise StateError(
            f"This is the state of rank {saved['rank']} of {saved['world_size']}, which knows only "
            f"its own shards, and this loader is rank {settings.rank} of {settings.world_size}. "
            "Load feedline.merge_states(states) of all ranks' states."
        )

    def shard_position(shard: int) -> ShardPosition:
        at = known[shard]["position"] and _position_from(known[shard]["position"])
        if at and difference:
            at = EpochPosition(
                at.samples, at.counters if len(at.counters) == len(plan.counting) else ()
            )
        return ShardPosition(shard, known[shard]["steps"], at)

    return position._replace(shards=tuple(map(shard_position, own)))


def _samples_in_sharded_step(plan: Plan) -> int | None:
    """The samples of one step, if the position must be counted in steps.

    It must after `sharding_filter`: shards differ in length, so the ranks have only the number of
    steps in common.
    """
    output, world_size = plan.graph.output, plan.settings.world_size
    is_shared_out = output.sharded and output.random_access and world_size > 1 and not plan.shards
    return plan.batch_size * world_size if is_shared_out else None
