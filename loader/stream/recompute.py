"""Making again, from their addresses, the elements that operations held when a state was saved."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.columns.values import weigh
from feedline.errors import StateError
from feedline.graph.failure import BadSampleError, Failure
from feedline.graph.reader import Item, Pending, ReaderFactory, Remaking, as_rows, copied
from feedline.graph.rows import Rows
from feedline.graph.sequence import SequenceOp
from feedline.graph.snapshot import (
    Address,
    AssembledAddress,
    ForwardedAddress,
    ReplayAddress,
    StageAddress,
)
from feedline.plan.plan import Plan
from feedline.plan.stages import Stage
from feedline.plan.tasks import StageInputs
from feedline.stream.lane import Lane
from feedline.stream.snapshot_log import CHANGED_FUNCTION

_INPUTS_A_REQUEST = 128

# Elements, with `Pending` wherever the next one waits for a worker.
Making = Iterator[Item | Pending]


@dataclass
class Recomputation:
    """Each element is made once however many others need it, and is dropped when they are made.

    So a buffer of short rows that were cut from long documents never holds all of the documents.
    """

    plan: Plan
    readers: ReaderFactory
    open_lane: Callable[[Stage], Lane]
    # Whether bad samples are among the elements, on their way to a `zip`.
    may_fail: bool
    # Whether an element that its stage no longer gives is left out.
    may_be_gone: bool = False

    def __post_init__(self) -> None:
        numbers = self.plan.graph.saved_numbers
        self._stages = {numbers[node]: stage for node, stage in self.plan.stages.items()}

    def items(self, addresses: Sequence[Address]) -> Remaking:
        made = {}
        for found in self.make(addresses):
            if isinstance(found, Pending):
                yield found
            else:
                made[found.address] = copied(found)
        # An element that is held twice needs two copies.
        items, seen = [], set()
        for address in addresses:
            items.append(copied(made[address]) if address in seen else made[address])
            seen.add(address)
        return items

    def make(self, addresses: Iterable[Address]) -> Making:
        """The element at each distinct address, in any order."""
        forwarded: defaultdict[Address, list[ForwardedAddress]] = defaultdict(list)
        assembled: defaultdict[int, list[AssembledAddress]] = defaultdict(list)
        staged: defaultdict[tuple[int, int], list[StageAddress]] = defaultdict(list)
        replayed: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
        for address in dict.fromkeys(addresses):
            match address:
                case StageAddress():
                    staged[address.node, address.pass_key].append(address)
                case ForwardedAddress():
                    forwarded[address.member].append(address)
                case AssembledAddress():
                    assembled[address.node].append(address)
                case ReplayAddress():
                    replayed[address.node, address.pass_key].add(address.ordinal)
        if forwarded:
            yield from self._forward(forwarded)
        for node, wanted in assembled.items():
            yield from self._assemble(node, wanted)
        for (node, pass_key), outputs in staged.items():
            yield from self._run_stage(node, pass_key, outputs)
        for (node, pass_key), ordinals in replayed.items():
            yield from self._replay(node, pass_key, ordinals)

    def _forward(self, by_member: dict[Address, list[ForwardedAddress]]) -> Making:
        for member in self.make(by_member):
            if isinstance(member, Pending):
                yield member
                continue
            for address in by_member[member.address]:
                yield Item(member.value, address.key, member.origin, address)

    def _assemble(self, number: int, addresses: list[AssembledAddress]) -> Making:
        node = self.plan.graph.saved_nodes[number]
        assert isinstance(node, SequenceOp)
        # In the order of the stream, where neighbours are those that share members.
        addresses.sort(key=lambda address: address.key)
        needed_by: defaultdict[Address, list[int]] = defaultdict(list)
        missing = [len(set(address.members)) for address in addresses]
        for index, address in enumerate(addresses):
            for member in dict.fromkeys(address.members):
                needed_by[member].append(index)
        uses = Counter({member: len(indices) for member, indices in needed_by.items()})
        made: dict[Address, Item] = {}
        for item in self.make(needed_by):
            if isinstance(item, Pending):
                yield item
                continue
            is_used_now = all(missing[index] == 1 for index in needed_by[item.address])
            made[item.address] = item if is_used_now else copied(item)
            for index in needed_by[item.address]:
                missing[index] -= 1
                if missing[index]:
                    continue
                address = addresses[index]
                members = [made[member] for member in address.members]
                if self.may_fail and (bad := [m for m in members if type(m.value) is Failure]):
                    value, origin = bad[0].value, bad[0].origin
                else:
                    value, origin = node.assemble(members, address.detail)
                yield Item(value, address.key, origin, address)
                for member in set(address.members):
                    uses[member] -= 1
                    if not uses[member]:
                        del made[member]

    def _replay(self, number: int, pass_key: int, ordinals: set[int]) -> Making:
        node = self.plan.graph.saved_nodes[number]
        with contextlib.closing(self.readers.open(node, pass_key)) as reader:
            for ordinal in range(max(ordinals) + 1):
                while isinstance(found := reader.poll(), Pending):
                    yield found
                if found is None:
                    raise _changed(node.label)
                if ordinal in ordinals:
                    yield found

    def _run_stage(self, number: int, pass_key: int, addresses: list[StageAddress]) -> Making:
        stage = self._stages[number]
        spec = self.plan.for_pass(pass_key).task_spec(self.readers.epoch.number, pass_key)
        wanted: defaultdict[Any, dict[int, StageAddress]] = defaultdict(dict)
        for address in addresses:
            wanted[address.input][address.ordinal] = address
        # For each of the lane's positions, the outputs that are still to come, by ordinal.
        expected: list[dict[int, StageAddress]] = []
        with contextlib.closing(self.open_lane(stage)) as lane:
            for request in self._requests(stage, list(wanted), lane):
                if isinstance(request, Pending):
                    yield request
                    continue
                inputs, source = request
                expected += [wanted[each] for each in inputs]
                ordinals = [list(wanted[each]) for each in inputs]
                lane.ask(spec, len(inputs), tuple(StageInputs(source, ordinals)))
                while lane.outstanding > len(inputs) * lane.tasks:
                    yield from _received(lane, expected, self.may_fail)
            while lane.outstanding:
                yield from _received(lane, expected, self.may_fail)
        if any(expected) and not self.may_be_gone:
            raise _changed(stage.output.label)

    def _requests(
        self, stage: Stage, inputs: list[Any], lane: Lane
    ) -> Iterator[tuple[list[Any], Any] | Pending]:
        """Some of the inputs at a time, each time with what a request must bring for them."""
        if not stage.is_given_elements:
            for start in range(0, len(inputs), _INPUTS_A_REQUEST):
                some = inputs[start : start + _INPUTS_A_REQUEST]
                yield some, np.array(some, np.int64)
            return
        items, size = list[Item](), 0
        for item in self.make(inputs):
            if isinstance(item, Pending):
                yield item
                continue
            items.append(item)
            size += weigh(item.value)
            if len(items) == _INPUTS_A_REQUEST or size >= lane.request_bytes:
                yield [each.address for each in items], as_rows(items).packed()
                items, size = [], 0
        if items:
            yield [each.address for each in items], as_rows(items).packed()


def _received(lane: Lane, expected: list[dict[int, StageAddress]], may_fail: bool) -> Making:
    while not lane.has_part:
        yield Pending(lane.wait)
    rows = Rows.unpacked(lane.receive()[0])
    assert rows.positions is not None
    if not may_fail and (failures := rows.failures()):
        raise BadSampleError(next(iter(failures.values())))
    columns = rows.values, rows.keys.tolist(), rows.origins.tolist(), rows.positions.tolist()
    for value, key, origin, (position, ordinal) in zip(*columns, strict=True):
        if address := expected[position].pop(ordinal, None):
            yield Item(value, key, origin, address)
        elif type(value) is Failure:
            raise BadSampleError(value)


def _changed(label: str) -> StateError:
    return StateError(
        f"{label} no longer gives the elements that the saved state names. {CHANGED_FUNCTION}"
    )
