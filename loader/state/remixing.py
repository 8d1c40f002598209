"""`remix=True` for a pipe with other operations after its sources, or with more files in them.

The old pipe is rebuilt, and read from the state's save points up to its position. What each
operation then holds is carried over to the new pipe.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.errors import FeedlineError, StateError
from feedline.graph.contexts import Remix
from feedline.graph.failure import BadSampleError
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node, OneToOne, Selection
from feedline.graph.random_keys import derive
from feedline.graph.snapshot import SequenceSnapshot
from feedline.ops.batched import BatchedMap
from feedline.ops.cache import Cache
from feedline.ops.combining import Concat
from feedline.ops.growth import Growth, Passes
from feedline.ops.packing.pack import Pack
from feedline.ops.slicing import Repeat
from feedline.ops.sources import Source
from feedline.ops.splitting import split_by_length
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition
from feedline.state import identity
from feedline.state.carrying import Carrier
from feedline.state.cursor import Cursor
from feedline.state.earlier_pipes import EarlierPipe, count_in, earlier_pipes, paired
from feedline.state.exact_places import Expanding, LocalReading, Place, is_refusal, refusal

# The cursor that a state gives under a plan that it fits. Otherwise it raises `StateError`.
Fit = Callable[[Plan, dict[str, Any]], Cursor]
# Gives the state of all ranks.
Whole = Callable[[], dict[str, Any]]
WHAT_CAN = (
    "It can add and remove maps and filters, change the length of pack, and add files after a "
    "source's old ones. Build the same pipe otherwise"
)
_BETWEEN_EPOCHS = "Add the files between two epochs"


def remixed(
    plan: Plan, state: dict[str, Any], whole: Whole, added: Collection[Node], fit: Fit
) -> Cursor:
    """`added` are the nodes of a mix's new inputs."""
    if (numbers := paired(plan.graph, state["pipe"], added)) is None:
        raise refusal(f"{identity.other_operation(plan, state, added)}. {WHAT_CAN}")
    lines, lengths = list(state["pipe"]), dict[Node, int]()
    data = list(state["data"]) or [""] * len(lines)
    for node, number in numbers.items():
        if isinstance(node, Source) and (length := _old_length(node, lines[number], data[number])):
            lengths[node], lines[number], data[number] = length, identity.line_of(plan, node), ""
        elif isinstance(node, Pack):
            data[number] = ""
    amended: dict[str, Any] = {"pipe": lines, "data": data}
    if plan.shards:  # a shard counts its samples, so its batches can take another number of them
        amended["layout"] = identity.layout(plan)
    outcomes, errors = list[Cursor](), list[Exception]()
    for earlier in earlier_pipes(plan.graph, lines, numbers, added):
        remix = _Remix(plan, earlier, lengths, fit)
        try:
            outcomes.append(remix.cursor(state | amended, lambda: whole() | amended))
        except BadSampleError as error:  # as when a function gets what was meant for another
            errors.append(error.failure.error(earlier.graph.codes))
        except FeedlineError as error:
            errors.append(error)
        else:
            if len(outcomes) == 1 and all(reading.is_confirmed for reading in remix.readings):
                break
    if not outcomes:
        raise next(filter(is_refusal, errors), errors[0])  # the others may be of wrong readings
    if any(other != outcomes[0] for other in outcomes):
        raise refusal(
            "the state doesn't tell which of several maps or filters in a row are the new ones. "
            "Load it with the old pipe, take a step and save again, or add one operation at a time"
        )
    return outcomes[0]


def require_same_parts(plan: Plan, state: dict[str, Any], added: Collection[Node]) -> None:
    """Between epochs too, since the model has been trained on the old part."""
    split = split_by_length(plan.graph)
    for node, number in (paired(plan.graph, state["pipe"], added) or {}).items():
        is_same = state["pipe"][number] == identity.line_of(plan, node)
        if isinstance(node, Source) and node in split and not is_same:
            raise StateError(
                f"remix=True: {identity.source_name(node)} has another length, so its split would "
                "deal all samples anew, and the held-out set would get some that were trained on. "
                "Keep the old data as it is, and make the new data another input of a named mix, "
                "or concat it after the split in a new epoch. A random_split with key= survives "
                "new data."
            )


def _old_length(source: Source, line: str, digest: str) -> int | None:
    """If the source has become longer."""
    if not (length := count_in(line, "source")) or length >= source.index_limit:
        return None
    if not digest or not identity.digest_of(source):
        raise refusal(
            f"{identity.source_name(source)} is longer, and the state doesn't know its data. "
            "If it is from an older release, load it with the old data and save it again"
        )
    if not identity.begins_with(source, digest):
        raise refusal(
            f"{identity.source_name(source)} doesn't begin with the data that it had. List the old "
            "files first, in their old order, and then the new ones"
        )
    return length


class _Remix:
    """The remix under one reading of the state's lines."""

    def __init__(
        self, plan: Plan, earlier: EarlierPipe, lengths: dict[Node, int], fit: Fit
    ) -> None:
        self._plan, self._earlier, self._fit = plan, earlier, fit
        self._old = Plan.of(earlier.graph, plan.settings)
        self._lengths = lengths
        self.readings: list[LocalReading] = []

    def cursor(self, state: dict[str, Any], whole: Whole) -> Cursor:
        plan, old, earlier = self._plan, self._old, self._earlier
        cursor = self._fitted(old, state)
        if bool(plan.batch) != bool(old.batch) or len(plan.counting) != len(old.counting):
            raise refusal(
                "a filter after the last batch changes what the ranks share. Put it before"
            )
        if old.stream and not plan.stream and plan.graph.output.sharded and not plan.shards:
            raise refusal("without its filter, the ranks count their steps together. Keep it")
        may_have_skipped = cursor.bad_samples or plan.settings.on_error != "raise"
        if may_have_skipped and any(isinstance(n, BatchedMap) for n in earlier.stand_ins):
            raise refusal("a batched map is gone, which may have left out bad samples. Keep it")
        history = cursor.remixes[: len(cursor.remixes) - len(self._lengths)]
        remixes = tuple(map(self._renumbered, (*history, *self._growths(whole))))
        position = cursor.position
        if earlier.edits[plan.graph.output]:
            carried = {}
            for shard, reading, at in self._parts(old, cursor):
                own = plan.with_remixes(remixes)
                new = LocalReading(own if shard is None else own.for_shard(shard), cursor.epoch)
                carried[shard] = Carrier(earlier, reading, new).carried(at, reading.place_at(at))
            shards = [
                each._replace(position=carried.get(each.shard, each.position))
                for each in position.shards
            ]
            position = carried.get(None) or position._replace(shards=tuple(shards))
        return cursor._replace(position=position, remixes=remixes, ended=None)

    def _fitted(self, old: Plan, state: dict[str, Any]) -> Cursor:
        """With the sources' old lengths for the whole epoch, as the last of its remixes."""
        numbers, olds = old.graph.saved_numbers, self._earlier.olds
        kept = [Growth(numbers[olds[n]], length).as_remix() for n, length in self._lengths.items()]
        cursor = self._fit(old.with_remixes(tuple(kept)), state)
        return cursor._replace(remixes=(*cursor.remixes, *kept))

    def _parts(
        self, old: Plan, cursor: Cursor
    ) -> Iterator[tuple[int | None, LocalReading, EpochPosition]]:
        """The stream, or each shard that hasn't run out."""
        old, position = old.with_remixes(cursor.remixes), cursor.position
        shards = [(each.shard, each.position) for each in position.shards]
        for shard, at in shards if old.shards else [(None, position)]:
            if at is not None:
                own = old if shard is None else old.for_shard(shard)
                stand_ins = self._earlier.stand_ins
                self.readings.append(LocalReading(own, cursor.epoch, stand_ins, cursor.bad_samples))
                yield shard, self.readings[-1], at

    def _growths(self, whole: Whole) -> Iterator[Remix]:
        repeaters = {node: _repeater_of(self._plan, node) for node in self._lengths}
        old, olds, places = self._old, self._earlier.olds, []
        if any(repeaters.values()):
            if old.shards:
                old = Plan.of(old.graph, old.settings._replace(rank=0, world_size=1))
            parts = self._parts(old, self._fitted(old, whole()))
            places = [(reading, reading.place_at(at)) for _, reading, at in parts]
        for node, length in self._lengths.items():
            growth = Growth(old.graph.saved_numbers[olds[node]], length)
            if (repeater := repeaters[node]) and places:
                # All shards divide each pass among them, so the furthest one decides for all.
                begun = (_passes_begun(*place, olds[node], olds[repeater]) for place in places)
                passes, key = max(begun, key=lambda each: each[0])
                is_streamed = key is not None and not repeater.random_access
                growth = growth._replace(passes=passes, key=key, is_streamed=is_streamed)
            if growth.passes:
                yield growth.as_remix()

    def _renumbered(self, remix: Remix) -> Remix:
        node = self._earlier.twins[self._old.graph.saved_nodes[remix.node]]
        return remix._replace(node=self._plan.graph.saved_numbers[node])


def _repeater_of(plan: Plan, source: Node) -> Node | None:
    """The one `repeat` or mix that begins further passes over the source within an epoch."""
    graph, repeaters, after = plan.graph, list[Node](), _following(plan.graph, source)
    for i, node in enumerate(after):
        is_stale = isinstance(node, Cache) and any(not isinstance(n, OneToOne) for n in after[:i])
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


def _following(graph: Graph, source: Node) -> list[Node]:
    found = {source: None}
    for node in graph.nodes:
        if not found.keys().isdisjoint(node.inputs):
            found[node] = None
    return list(found)[1:]


def _passes_begun(
    reading: LocalReading, place: Place, source: Node, repeater: Node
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
                passes, _ = reading.epoch.table(Passes, child, own).locate(np.array([place - 1]))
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
