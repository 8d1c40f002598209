"""A pipe's named mixes in states: their weights, how far they have got, and remixing them."""

from collections.abc import Iterator
from typing import Any

from feedline.errors import StateError
from feedline.graph import snapshot
from feedline.graph.contexts import ALL_SHARDS, EpochContext, Remix
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node
from feedline.graph.snapshot import MixPosition
from feedline.ops.mixing.mix import Mix
from feedline.ops.sampling import Shuffle
from feedline.ops.sharding import ShardingFilter
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition
from feedline.state.cursor import Cursor


def described(graph: Graph) -> list[dict[str, Any]]:
    return [
        {"inputs": mix.input_names, "weights": mix.weights, "random_access": mix.random_access}
        for mix in graph.nodes
        if isinstance(mix, Mix) and mix.input_names
    ]


def positions(plan: Plan, cursor: Cursor) -> Iterator[tuple[str, EpochContext, MixPosition]]:
    """How far each mix has got in each shard that has begun and not run out."""
    plan = plan.with_remixes(cursor.remixes)
    shards = [(str(n), plan.for_shard(n), at) for n, _, at in cursor.position.shards]
    for shard, own, position in shards if plan.shards else [(ALL_SHARDS, plan, cursor.position)]:
        if position and plan.samples in plan.graph.counted:
            epoch, read = own.epoch(cursor.epoch), snapshot.Progress(plan.samples, position.samples)
            for mix in position.mixes if plan.stream else snapshot.mix_positions(epoch, [read]):
                yield shard, epoch, mix


class MixChanges:
    """How a pipe's named mixes differ from those that a state describes."""

    def __init__(self, graph: Graph, saved: list[dict[str, Any]]) -> None:
        self._graph = graph
        # The nodes of new inputs, and each changed mix with its description in the state.
        self.added: set[Node] = set()
        self._changed: dict[Mix, dict[str, Any]] = {}
        unmatched = list(saved)
        for node in reversed(graph.nodes):
            if node in self.added:
                self.added.update(node.inputs)
            elif isinstance(node, Mix) and node.input_names and unmatched:
                then = unmatched.pop()
                if (then["inputs"], then["weights"]) != (list(node.input_names), node.weights):
                    self._changed[node] = then
                    inputs = dict(zip(node.input_names, node.inputs, strict=True))
                    self.added.update(inputs[name] for name in inputs.keys() - then["inputs"])

    def difference(self, remix: bool) -> str | None:
        for mix, then in self._changed.items():
            if gone := sorted(set(then["inputs"]).difference(mix.input_names)):
                return (
                    f"its mix had an input {gone[0]!r}, which is gone. To retire an input, keep it "
                    "with the weight 0, and pass remix=True"
                )
            if not remix:
                new = sorted(set(mix.input_names).difference(then["inputs"]))
                change = f"no input {new[0]!r}" if new else "other weights"
                return (
                    f"its mix had {change}. Pass remix=True to have every input go on from where "
                    "it was"
                )
        return None

    def applied(self, plan: Plan, cursor: Cursor) -> Cursor:
        """A cursor from the state, for this pipe: the weights change where it stands."""
        if not self._changed or not cursor.steps:
            return cursor
        for mix, then in self._changed.items():
            if obstacle := self._obstacle(mix, then):
                raise StateError(f"remix=True can't change this mix within an epoch: {obstacle}.")
        saved_numbers = self._graph.saved_numbers
        numbers = [saved_numbers[n] for n in self._graph.saved_nodes if n not in self.added]
        earlier = tuple(remix._replace(node=numbers[remix.node]) for remix in cursor.remixes)
        cursor = cursor._replace(position=_renumbered(cursor.position, numbers))
        weights = {saved_numbers[mix]: then["weights"] for mix, then in self._changed.items()}

        def with_ends(ends: dict[int, dict[str, int]]) -> Cursor:
            new = (Remix(node, old, ends[node]) for node, old in weights.items())
            return cursor._replace(remixes=(*earlier, *new))

        unchanged = with_ends({node: {ALL_SHARDS: ENDLESS} for node in weights})
        ends: dict[int, dict[str, int]] = {node: {} for node in weights}
        for shard, _, position in positions(plan, unchanged):
            if position.node in ends:
                ends[position.node][shard] = position.elements
        return with_ends(ends)

    def _obstacle(self, mix: Mix, then: dict[str, Any]) -> str:
        later = self._graph.rereaders.get(mix)
        if mix.stop != "never":
            return f'it has stop="{mix.stop}". Use stop="never", and end the pipe with take(steps)'
        if isinstance(later, ShardingFilter):
            return (
                "each rank has read it to another point. Put sharding_filter(shards=n) directly "
                "after the mix, or leave it out: the loader splits each step"
            )
        if isinstance(later, Shuffle):
            return "a full permutation follows it. Shuffle each input, or shuffle before the take"
        if later:
            return f"{later.label} reads it again or out of order. Put that before the mix"
        if mix.random_access != then["random_access"]:
            return (
                "its inputs had random access, and a new one has none. Give that input random "
                "access, with no filter or other streamed operation"
            )
        scopes = self._graph.scopes
        shared = {scopes[n] for n in self.added} & {scopes[n] for n in scopes.keys() - self.added}
        if shared:
            return (
                f"another mix has an input {min(shared)[-1]!r} too. Give the new one another name"
            )
        return ""


def _renumbered(position: EpochPosition, numbers: list[int]) -> EpochPosition:
    stored = position.save_point
    return position._replace(
        save_point=stored and snapshot.StoredSavePoint(snapshot.renumbered(stored.text, numbers)),
        mixes=tuple(mix._replace(node=numbers[mix.node]) for mix in position.mixes),
        shards=tuple(
            shard._replace(position=shard.position and _renumbered(shard.position, numbers))
            for shard in position.shards
        ),
    )
