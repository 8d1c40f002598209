"""Finding the first pass over a source that its added files can join."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.client.exact_places import Expanding, LocalReading, Place, refusal
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node, OneToOne, Selection
from feedline.graph.random_keys import derive
from feedline.graph.snapshot import SequenceSnapshot
from feedline.ops.cache import Cache
from feedline.ops.combining import Concat
from feedline.ops.growth import Growth, Passes
from feedline.ops.slicing import Repeat
from feedline.plan.plan import Plan

_BETWEEN_EPOCHS = "Add the files between two epochs"


def repeater_of(plan: Plan, source: Node) -> Node | None:
    """The one `repeat` or mix that begins further passes over the source within an epoch."""
    graph, repeaters, after = plan.graph, list[Node](), _following(plan.graph, source)
    for node in after:
        is_stale = isinstance(node, Cache) and any(
            not isinstance(n, OneToOne) for n in after[: after.index(node)]
        )
        if is_stale or getattr(node, "last", None) == "rollover":
            raise refusal(f"{node.label} relies on one length in all epochs. Leave it out")
        finite = [n for n in node.inputs if (n is source or n in after) and not n.endless]
        if finite and (isinstance(node, Repeat) or getattr(node, "stop", "first") != "first"):
            repeaters.append(node)
    if not repeaters:
        return None
    first = repeaters[0]
    earlier, later = after[: after.index(first)], after[after.index(first) :]
    is_plain = (
        len(repeaters) == 1
        and first not in plan.counting
        and (first.input_names or isinstance(first, Repeat))
        and (first.endless or not first.random_access)
        and first not in graph.rereaders
        and not any(node.input_names or isinstance(node, Repeat) for node in earlier)
        and all(len(graph.consumers[node]) <= 1 for node in (source, *earlier, *later))
    )
    if not is_plain:
        raise refusal(
            f"the passes that {first.label} begins can't differ in length, as they can with one "
            f"endless repeat or named mix before the last batch. {_BETWEEN_EPOCHS}"
        )
    if first.sharded and not plan.shards and plan.settings.world_size > 1:
        raise refusal(
            f"after sharding_filter() each rank may be in another pass. {_BETWEEN_EPOCHS}"
        )
    return first


def growth_of(
    source: Node, length: int, repeater: Node, places: Sequence[tuple[LocalReading, Place]]
) -> Growth:
    """All shards divide each pass among them, so the one that is furthest decides for all.

    The nodes are those of the readings' plans, and the result isn't yet marked as streamed.
    """
    begun = [_passes_begun(reading, source, repeater, place) for reading, place in places]
    passes, key = max(begun, key=lambda each: each[0], default=(ENDLESS, None))
    return Growth(places[0][0].plan.graph.saved_numbers[source], length, passes, key)


def _following(graph: Graph, source: Node) -> list[Node]:
    found = {source: None}
    for node in graph.nodes:
        if not found.keys().isdisjoint(node.inputs):
            found[node] = None
    return list(found)[1:]


def _passes_begun(
    reading: LocalReading, source: Node, repeater: Node, place: Place
) -> tuple[int, int | None]:
    """How many, and the key that theirs derive from. `ENDLESS` if no further pass will begin."""
    plan, key = reading.plan, 0
    path: list[Any] = [source, *_following(plan.graph, source)]
    for node, child in pairwise(path[path.index(plan.samples) :: -1]):
        if isinstance(node, OneToOne | Selection):
            continue
        if isinstance(place, Expanding):
            place = place.input
            continue
        if not place:
            return 0, None
        if not isinstance(place, int | SequenceSnapshot):
            break
        number = node.inputs.index(child)
        own = derive(key, node.name_keys[number]) if node.input_names else key
        if isinstance(place, int):
            place = node.input_counts(reading.epoch, place)[number]
            if node is repeater and place:
                passes, _ = Passes.of(reading.epoch, child, own).locate(np.array([place - 1]))
                return int(passes[0]) + 1, own
        elif node is repeater and node.input_names:
            return place.counters.get(f"totals {node.input_names[number]}", (0, 0, 0))[2], own
        elif node is repeater:
            return place.counters.get("pass", 0) + 1, own
        elif isinstance(node, Concat) and place.counters.get("input", 0) > number:
            break
        else:
            place = next((i.snapshot for i in place.inputs if node.reads(i.number) is child), None)
        if node is repeater:
            return 0, None
        key = derive(own, 0) if node.input_names or isinstance(node, Repeat) else key
    return ENDLESS, None
