"""Carrying a position over to a pipe with other maps, filters or lengths of packed rows."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import StateError
from feedline.graph.graph import Graph
from feedline.graph.node import Expansion, Node
from feedline.graph.random_keys import derive
from feedline.graph.snapshot import (
    Address,
    AssembledAddress,
    ForwardedAddress,
    InputSnapshot,
    MixPosition,
    Progress,
    ReplayAddress,
    ReplaySnapshot,
    SavePoint,
    SequenceSnapshot,
    Snapshot,
    StageAddress,
    StageSnapshot,
    StoredSavePoint,
    mix_positions,
)
from feedline.ops.batch import Batch, Grouping
from feedline.ops.combining import Concat
from feedline.ops.growth import growths
from feedline.ops.packing.best_fit import BestFit
from feedline.ops.packing.documents import length_of
from feedline.ops.packing.pack import Pack
from feedline.ops.sampling import Shuffle
from feedline.ops.sharding import ShardingFilter
from feedline.ops.slicing import Counting, Repeat
from feedline.plan.step_ranges import EpochPosition
from feedline.state import exact_places
from feedline.state.earlier_pipes import MAPS, EarlierPipe
from feedline.state.exact_places import Expanding, LocalReading, Place, before_maps, refusal

# The changes after which an operation's input has other elements at its positions.
_SHIFTING = {"filter", "no filter", "length"}


class _At(NamedTuple):
    """An element of an old node with random access."""

    node: Node
    pass_key: int
    position: int


class Carrier:
    """For one epoch, or one of its shards. Nodes are the new pipe's, unless they are called old."""

    def __init__(self, earlier: EarlierPipe, old: LocalReading, new: LocalReading) -> None:
        self._earlier, self._old, self._new = earlier, old, new
        self._numbers = new.plan.graph.saved_numbers
        self._old_stages = {old.plan.graph.saved_numbers[n]: s for n, s in old.plan.stages.items()}
        self._inputs_towards = cache(_inputs_towards)
        # A map that leaves out bad samples acts as a filter.
        self._skipping = {f"no {name}" for name in MAPS if old.may_have_skipped}
        if new.plan.settings.on_error != "raise":
            self._skipping |= MAPS
        self._shifting = _SHIFTING | self._skipping

    def carried(self, position: EpochPosition, place: Place) -> EpochPosition:
        plan = self._new.plan
        if plan.stream is None:
            return EpochPosition(self._count(plan.samples, place), position.counters)
        self._require_same_batches()
        snapshot = self._snapshot(plan.stream, exact_places.pass_key_at(plan, position), place)
        save_point = StoredSavePoint(SavePoint(position.samples, snapshot))
        mixes = tuple(self._mixes(position))
        return EpochPosition(position.samples, position.counters, save_point, mixes=mixes)

    def _require_same_batches(self) -> None:
        """A batch or list closes up over its bad samples, and an expansion counts the members."""
        for node in (n for n in self._new.plan.graph.nodes if isinstance(n, Expansion)):
            edits = self._earlier.edits_before(node) & self._skipping
            has_batches = edits and any(isinstance(n, Batch | Grouping) for n in Graph(node).nodes)
            if has_batches or edits & {"map_each", "no map_each"}:
                raise refusal(
                    f"a map that may leave out bad samples changes the lists that {node.label} "
                    "takes apart. Make the change after it"
                )

    def _mixes(self, position: EpochPosition) -> Iterator[MixPosition]:
        plan, epoch, found = self._old.plan, self._old.epoch, position.mixes
        if plan.stream is None and plan.samples in plan.graph.counted:
            found = mix_positions(epoch, [Progress(plan.samples, position.samples)])
        for at in found:
            old: Any = plan.graph.saved_nodes[at.node]
            mix = self._earlier.twins[old]
            totals = () if mix.random_access else tuple(old.totals(epoch, at))
            yield MixPosition(self._numbers[mix], at.elements, totals)

    def _count(self, node: Node, place: Place) -> int:
        if not isinstance(place, int | None):
            raise _lost_its_filter(before_maps(node))
        return place or 0

    def _snapshot(self, node: Node, key: int, place: Place) -> Snapshot | None:
        if place is None:
            return None
        if node.runs_in_order:
            return self._of_sequence(node, key, place)
        stage, skip = self._new.plan.stages[node], 0
        if stage.expansion:
            place, skip = place.input, self._still_skipped(node, stage.expansion, key, place)
        if stage.input and stage.is_given_elements:
            return StageSnapshot(0, skip, SavePoint(0, self._snapshot(stage.input, key, place)))
        return StageSnapshot(self._count(stage.input or node, place), skip)

    def _still_skipped(self, node: Node, expansion: Node, key: int, place: Expanding) -> int:
        """Nothing is, if a new filter leaves out the element that the expansion was in."""
        if not place.skip or not self._earlier.edits_before(expansion) & self._shifting:
            return place.skip
        stages, old_expansion = self._old.plan.stages, self._earlier.olds[expansion]
        old = next(n for n, stage in stages.items() if stage.expansion is old_expansion)
        first = self._old.first_output(old, key, place.snapshot)
        assert first
        address = self._address(node, first.address)
        if _is_one_sample(address) and not self._new.still_given([address]):
            return 0
        start = self._snapshot(node, key, place._replace(skip=0))
        again = self._new.first_output(node, key, start)
        if not again or _made_of(again.address) != _made_of(address):
            raise refusal(
                f"{expansion.label} stands within an element that would no longer come next. Make "
                "the change after it"
            )
        return place.skip

    def _of_sequence(self, node: Any, key: int, place: Place) -> Snapshot:
        edits = self._earlier.edits_before(node)
        counts_input = isinstance(place, ReplaySnapshot) or isinstance(node, ShardingFilter)
        if edits & self._shifting and counts_input:
            raise refusal(f"{node.label} counts its input from the start. Make the change after it")
        if isinstance(place, int):
            place = self._in_order(node, key, place)
        if not isinstance(place, SequenceSnapshot):
            return place  # type: ignore[no-any-return]
        inputs = [
            InputSnapshot(number, own, self._snapshot(node.reads(number), own, inner))
            for number, own, inner in place.inputs
        ]
        source = node.input if len(node.inputs) == 1 else None
        held = [self._address(source, a) if source else self._member(node, a) for a in place.held]
        return self._refilled(node, place._replace(inputs=inputs, held=held), edits)

    def _refilled(self, node: Node, snapshot: SequenceSnapshot, edits: set[str]) -> Snapshot:
        """Without the held elements that a new filter leaves out."""
        held, counters = snapshot.held, dict(snapshot.counters)
        given = self._new.still_given(held) if edits else {}
        kept = [address for address in held if address in given] if edits else held
        if isinstance(node, BestFit):
            if node in self._earlier.resized_packs or edits - {"filter"} or len(kept) < len(held):
                if counters.get("cut"):
                    raise refusal(
                        "pack(split=False) stands within a document that is longer than a row. "
                        "Load the state of another step"
                    )
                counters["kept"] = len(kept)  # so they are all arranged anew
        elif isinstance(node, Pack):
            if edits and not (kept and counters["used"] < length_of(given[kept[0]].value)):
                kept, counters["used"] = [], 0
        elif len(kept) < len(held) and not (
            isinstance(node, Shuffle) and all(map(_is_one_sample, held))
        ):
            raise refusal(
                f"{node.label} holds samples that the new filter leaves out. Filter after it"
            )
        return snapshot._replace(held=kept, counters=counters)

    def _in_order(self, node: Any, key: int, count: int) -> SequenceSnapshot:
        """The place of a node that had random access, after so many outputs."""
        old, counters, inputs = self._had_random_access(node), dict[str, Any](), []
        for number, taken in enumerate(old.input_counts(self._old.epoch, count)):
            if not taken:
                continue
            passes, last = self._within(old, number, key, taken - 1)
            own: tuple[int, Place] = last.pass_key, last.position + 1
            before = taken - last.position - 1
            if isinstance(node, Concat):
                counters["input"], inputs = number, [InputSnapshot(number, *own)]
            elif node.input_names:
                name = node.input_names[number]
                counters |= {"amount": count, "largest": 1}
                counters[f"totals {name}"] = taken, taken, passes + 1
                counters |= {f"before {name}": before} if passes else {}
                inputs.append(InputSnapshot(node.name_keys[number], *own))
            else:
                counters |= {"pass": passes, "before": before} if isinstance(node, Repeat) else {}
                inputs.append(InputSnapshot(0, *own))
        return SequenceSnapshot(count, counters, inputs, ())

    def _had_random_access(self, node: Node) -> Node:
        plan = self._old.plan
        has_grown = any(each.key is not None for each in growths(plan.graph, plan.settings))
        if has_grown or not (isinstance(node, Counting | Concat) or node.input_names):
            raise refusal(
                f"after the new filter, {node.label} has another order. Put the filter after it"
            )
        return self._earlier.olds[node]

    def _within(self, old: Any, number: int, key: int, position: int) -> tuple[int, _At]:
        """The pass and the element that a position among all passes over an input stands for."""
        source, passes = old.inputs[number], 0
        if old.input_names or isinstance(old, Repeat):
            passes, position = divmod(position, self._old.epoch.length(source))
            key = derive(derive(key, old.name_keys[number]) if old.input_names else key, passes)
        return passes, _At(before_maps(source), key, position)

    def _address(self, node: Node, address: Address | _At) -> Address:
        """The address among the node's outputs of an element that has this one in the old pipe."""
        old, address = self._origin(address)
        number = self._numbers[node]
        if not node.runs_in_order:
            return self._of_stage(node, old, address)
        if self._earlier.twins[old] is not node:  # it passes elements on as they are
            return self._member(node, address)
        if isinstance(address, _At):
            return self._member(node, self._taken_for(node, address))
        is_changed = node in self._earlier.resized_packs or self._earlier.edits_before(node)
        if isinstance(node, Pack) and is_changed:
            raise refusal(
                "an operation after pack holds rows that were packed before. Make the change after "
                "that operation"
            )
        if isinstance(address, ForwardedAddress):
            return ForwardedAddress(number, address.key, self._member(node, address.member))
        if isinstance(address, AssembledAddress):
            members = tuple(self._member(node, member) for member in address.members)
            return address._replace(node=number, members=members)
        assert isinstance(address, ReplayAddress)
        return address._replace(node=number)

    def _of_stage(self, node: Node, old: Node, address: Address | _At) -> Address:
        stage, number, ordinal = self._new.plan.stages[node], self._numbers[node], 0
        if stage.expansion:
            assert isinstance(address, StageAddress)
            _, key, inner, ordinal = address
            if not old.inputs:
                return address._replace(node=number)
            address = _At(before_maps(old.input), key, inner) if isinstance(inner, int) else inner
        if stage.input and stage.is_given_elements:
            return StageAddress(number, 0, self._address(stage.input, address), ordinal)
        at, address = self._origin(address)
        source = before_maps(stage.input or node)
        if not isinstance(address, _At) or self._earlier.twins[at] is not source:
            raise _lost_its_filter(source)
        return StageAddress(number, address.pass_key, address.position, ordinal)

    def _origin(self, address: Address | _At) -> tuple[Node, Address | _At]:
        """The old node that made the element, and its address before any maps and filters."""
        while isinstance(address, StageAddress):
            stage = self._old_stages[address.node]
            if stage.expansion:
                return stage.expansion, address
            assert stage.input
            _, key, inner, _ = address
            address = _At(before_maps(stage.input), key, inner) if isinstance(inner, int) else inner
        if isinstance(address, _At):
            return address.node, address
        return self._old.plan.graph.saved_nodes[address.node], address

    def _member(self, node: Node, address: Address | _At) -> Address:
        """The address of an element among the outputs of the node's input that it came through."""
        old, address = self._origin(address)
        source, *others = self._inputs_towards(node)[self._earlier.twins[old]]
        if others:
            raise refusal(f"{node.label} reads one pipe twice. Make the change after it")
        return self._address(source, address)

    def _taken_for(self, node: Node, at: _At) -> _At:
        """The element of its input that a node with random access gave at that position."""
        old, epoch = self._had_random_access(node), self._old.epoch
        before, after = (old.input_counts(epoch, at.position + more) for more in (0, 1))
        number = int(np.argmax(np.subtract(after, before)))
        return self._within(old, number, at.pass_key, after[number] - 1)[1]


def _lost_its_filter(node: Node) -> StateError:
    return refusal(f"without its filter, {node.label} has another order. Keep the filter")


def _inputs_towards(node: Node) -> dict[Node, list[Node]]:
    found: dict[Node, list[Node]] = {}
    for source in node.inputs:
        for earlier in Graph(source).nodes:
            found.setdefault(earlier, []).append(source)
    return found


def _made_of(address: Address) -> Any:
    """What is left of an address without the keys that depend on how it was reached."""
    match address:
        case StageAddress(input=int()) | ReplayAddress():
            return address
        case StageAddress(_, _, inner, ordinal) if not isinstance(inner, int):
            return _made_of(inner), ordinal
        case ForwardedAddress(member=member):
            return _made_of(member)
        case AssembledAddress(_, _, detail, members):
            return [detail, *map(_made_of, members)]


def _is_one_sample(address: Address | int) -> bool:
    match address:
        case StageAddress(input=inner) | ForwardedAddress(member=inner):
            return _is_one_sample(inner)
        case AssembledAddress(members=members):
            return len(members) == 1 and _is_one_sample(members[0])
    return True
