"""What each input of a named mix has given, for `Loader.stats`."""

from dataclasses import dataclass

from feedline.client import mixes
from feedline.client.cursor import Cursor
from feedline.ops.mix import Mix
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import ShardPosition


@dataclass(frozen=True)
class InputStats:
    """`size` is what the weights count. `passes` over the input have begun."""

    elements: int = 0
    size: float = 0
    passes: int = 0


class MixMeter:
    """Keeps the latest batch's position, which the cursor loses when a shard or the epoch ends."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._shards: dict[int, ShardPosition] = {}
        self.note(cursor)

    def note(self, cursor: Cursor) -> None:
        if cursor.steps <= self._cursor.steps or cursor.epoch != self._cursor.epoch:
            self._shards = {}
        self._cursor = cursor
        self._shards.update((each.shard, each) for each in cursor.position.shards if each.position)

    def totals(self, plan: Plan) -> dict[str, InputStats]:
        graph = plan.graph
        scopes = {mix: graph.scopes[mix] for mix in graph.nodes if mix in graph.counted}
        totals = {
            "/".join((*scope, name)): InputStats()
            for mix, scope in scopes.items()
            for name in mix.input_names
        }
        position = self._cursor.position._replace(shards=tuple(self._shards.values()))
        for _, epoch, at in mixes.positions(plan, self._cursor._replace(position=position)):
            mix = graph.saved_nodes[at.node]
            assert isinstance(mix, Mix)
            for name, elements, size, passes in mix.totals(epoch, at):
                old = totals[path := "/".join((*scopes[mix], name))]
                totals[path] = InputStats(
                    old.elements + elements, old.size + size, max(old.passes, passes)
                )
        return totals
