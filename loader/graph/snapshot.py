"""What a streamed pipe saves: where each reader stands, and how to make again what it holds.

No element's value is saved. `node` is always a number from `Graph.saved_numbers`.

`Progress` is how far named mixes have got at a step, which `stats` shows and a remix starts from. A
mix runs ahead of the steps, so each reader says how far its own last element reaches back into it.
"""

import base64
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.graph.contexts import EpochContext
from feedline.graph.node import Node
from feedline.graph.random_keys import Indices


class StageAddress(NamedTuple):
    """Output number `ordinal` that a stage makes of one input: a position, or another element."""

    node: int
    pass_key: int
    input: "int | Address"
    ordinal: int


class ForwardedAddress(NamedTuple):
    """The element `member`, passed on unchanged by sequence operations such as a shuffle buffer.

    `node` is the last of those operations, and `key` the key for draws that it gave the element.
    """

    node: int
    key: int
    member: "Address"


class AssembledAddress(NamedTuple):
    """An element that `SequenceOp.assemble` makes of others, such as a batch or a packed row."""

    node: int
    key: int
    detail: int
    members: "tuple[Address, ...]"


class ReplayAddress(NamedTuple):
    """Output number `ordinal` of an operation that can only be run again from its start."""

    node: int
    pass_key: int
    ordinal: int


Address = StageAddress | ForwardedAddress | AssembledAddress | ReplayAddress


def depth_in_source(address: Address | int) -> int:
    """A number that grows along a source, and doesn't depend on the nodes' numbers."""
    total = 0
    while type(address) is not int:
        if type(address) is StageAddress:
            total, address = total + address.ordinal, address.input
        elif type(address) is ForwardedAddress:
            address = address.member
        elif type(address) is AssembledAddress and address.members:
            address = address.members[-1]
        else:
            return total
    return total + address


class Addresses(Sequence[Address]):
    """The addresses of many elements, as arrays. They become objects only when they are read.

    Each element has a function that makes addresses, its row number for that function, and its
    `depth_in_source`.
    """

    def __init__(self, makers: NDArray[Any], rows: Indices, depths: Indices) -> None:
        self.arrays = makers, rows, depths
        self.depths = depths

    @classmethod
    def made_by(cls, make: Callable[[Indices], list[Address]], depths: Indices) -> "Addresses":
        """`make` lives as long as any of the addresses, so it must not refer to the values."""
        makers = np.empty(len(depths), object)
        makers.fill(make)
        return cls(makers, np.arange(len(depths)), depths)

    @classmethod
    def of(cls, addresses: list[Address]) -> "Addresses":
        depths = np.fromiter(map(depth_in_source, addresses), np.int64, len(addresses))
        return cls.made_by(lambda rows: [addresses[row] for row in rows.tolist()], depths)

    @classmethod
    def joined(cls, parts: Sequence["Addresses"]) -> "Addresses":
        return cls(*map(np.concatenate, zip(*(part.arrays for part in parts), strict=True)))

    def select(self, chosen: slice | Indices) -> "Addresses":
        makers, rows, depths = self.arrays
        return Addresses(makers[chosen], rows[chosen], depths[chosen])

    def __len__(self) -> int:
        return len(self.depths)

    def __iter__(self) -> Iterator[Address]:
        return iter(self._listed)

    def __getitem__(self, index: Any) -> Any:
        return self._listed[index]

    @cached_property
    def _listed(self) -> list[Address]:
        makers, rows, _ = self.arrays
        distinct = dict.fromkeys(listed := makers.tolist())
        if len(distinct) == 1:
            return listed[0](rows)  # type: ignore[no-any-return]
        places = defaultdict(list)
        for place, make in enumerate(listed):
            places[make].append(place)
        made = {make: iter(make(rows[own])) for make, own in places.items()}
        return list(map(next, map(made.__getitem__, listed)))


# `new_named(kind, fields)` makes a named tuple. Its constructor would take twice as long.
new_named = tuple.__new__


def named(kind: type[Any], *fields: Iterable[Any]) -> list[Any]:
    """Named tuples from their fields' columns."""
    return list(map(new_named, repeat(kind), zip(*fields, strict=False)))


class StageSnapshot(NamedTuple):
    """A stage goes on with the input at `position`, whose first `skip` outputs are done."""

    position: int
    skip: int
    # If the stage's inputs come from another reader, the save point from which that one resumes.
    source: "SavePoint | None" = None
    # After a filter: what that reader's mark must be at `position`. See `stream/snapshot_log.py`.
    mark: int | None = None


class InputSnapshot(NamedTuple):
    """An open pass over input `number` of a sequence operation. None stands for its start."""

    number: int
    pass_key: int
    snapshot: "Snapshot | None"


class SequenceSnapshot(NamedTuple):
    """A sequence operation after so many `outputs`, with the elements that it has `held` back."""

    outputs: int
    counters: dict[str, Any]
    inputs: Sequence[InputSnapshot]
    held: Sequence[Address]


class ReplaySnapshot(NamedTuple):
    """An operation that resumes by running again and passing over so many `outputs`."""

    outputs: int


class EndSnapshot(NamedTuple):
    """A sequence operation that has ended."""


Snapshot = StageSnapshot | SequenceSnapshot | ReplaySnapshot | EndSnapshot


class SavePoint(NamedTuple):
    """A reader's snapshot, taken after it gave so many `elements`. None stands for its start."""

    elements: int = 0
    snapshot: Snapshot | None = None


def snapshot_size(snapshot: Snapshot | None) -> int:
    """How many addresses and readers it lists, which is what it costs to take."""
    if isinstance(snapshot, SequenceSnapshot):
        return 1 + len(snapshot.held) + sum([snapshot_size(i.snapshot) for i in snapshot.inputs])
    if isinstance(snapshot, StageSnapshot) and snapshot.source:
        return 1 + snapshot_size(snapshot.source.snapshot)
    return 1


# A save point as the text that a state holds. `docs/reference/state-format.md` specifies it.
# It is flat, so that no depth of pipe is too much for a JSON library, and it keeps addresses in
# binary columns, so that a shuffle buffer of 100,000 is quick to write.


class StoredSavePoint:
    """A save point as an object, as text, or both. The missing form is made when first needed.

    So a trainer that gets the text from the sequencer never parses it.
    """

    def __init__(self, form: SavePoint | str) -> None:
        vars(self)["text" if isinstance(form, str) else "parsed"] = form

    @cached_property
    def text(self) -> str:
        writer = _Writer()
        top = writer.save_point(self.parsed)
        return _dumps({"top": top, "readers": writer.readers, "tables": writer.tables()})

    @cached_property
    def parsed(self) -> SavePoint:
        return _decode(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredSavePoint) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)


def _dumps(document: dict[str, Any]) -> str:
    return json.dumps(document, sort_keys=True, separators=(",", ":"))


def renumbered(text: str, numbers: Sequence[int]) -> str:
    """The save point for a graph in which each node n has the number `numbers[n]`."""

    def with_new_node(entry: dict[str, Any]) -> dict[str, Any]:
        if isinstance(node := entry.get("node"), int):
            entry["node"] = numbers[node]
        elif node:
            entry["node"] = _column([numbers[each] for each in _numbers(node)])
        return entry

    return _dumps(json.loads(text, object_hook=with_new_node))


def without_marks(text: str) -> str:
    document = json.loads(text)
    for reader in document["readers"]:
        reader.pop("mark", None)
    return _dumps(document)


def _column(numbers: Sequence[int]) -> list[Any]:
    if numbers and numbers.count(numbers[0]) == len(numbers):
        return [len(numbers), numbers[0]]
    array = np.fromiter(numbers, np.uint64, len(numbers))
    narrowest = np.min_scalar_type(array.max(initial=0)).newbyteorder("<")
    return [len(numbers), base64.b64encode(array.astype(narrowest).tobytes()).decode()]


def _numbers(column: list[Any]) -> list[int]:
    count, content = column
    if not count or isinstance(content, int):
        return [content] * int(count)
    data = base64.b64decode(content)
    numbers: list[int] = np.frombuffer(data, f"<u{len(data) // count}").tolist()
    return numbers


class _Writer:
    def __init__(self) -> None:
        self.readers: list[dict[str, Any]] = []
        # By node, the row of each of its addresses.
        self._rows: defaultdict[int, dict[Address, int]] = defaultdict(dict)

    def save_point(self, save_point: SavePoint) -> dict[str, Any]:
        return {"elements": save_point.elements, "reader": self._reader(save_point.snapshot)}

    def _reader(self, snapshot: Snapshot | None) -> int | None:
        entry: dict[str, Any]
        match snapshot:
            case None:
                return None
            case StageSnapshot(position, skip, source, mark):
                entry = {"kind": "stage", "position": position, "skip": skip}
                entry["source"] = source and self.save_point(source)
                entry |= {} if mark is None else {"mark": mark}
            case SequenceSnapshot(outputs, counters, inputs, held):
                entry = {"kind": "sequence", "outputs": outputs, "counters": counters}
                entry["inputs"] = [[i.number, i.pass_key, self._reader(i.snapshot)] for i in inputs]
                entry["held"] = self._references(held)
            case ReplaySnapshot(outputs):
                entry = {"kind": "replay", "outputs": outputs}
            case EndSnapshot():
                entry = {"kind": "ended"}
        self.readers.append(entry)
        return len(self.readers) - 1

    def _references(self, addresses: Sequence[Address]) -> dict[str, Any]:
        nodes = list(map(itemgetter(0), addresses))
        tables = map(self._rows.__getitem__, nodes)
        rows = [table.setdefault(a, len(table)) for table, a in zip(tables, addresses, strict=True)]
        return {"node": _column(nodes), "row": _column(rows)}

    def tables(self) -> list[dict[str, Any]]:
        # An address refers only to those of earlier nodes, so the last table is complete first.
        tables = []
        while self._rows:
            node = max(self._rows)
            tables.append({"node": node, **self._table(list(self._rows.pop(node)))})
        return tables[::-1]

    def _table(self, addresses: list[Address]) -> dict[str, Any]:
        first = addresses[0]
        column: dict[str, list[Any]] = {
            name: list(map(itemgetter(index), addresses))
            for index, name in enumerate(first._fields[1:], 1)
        }
        table: dict[str, Any]
        match first:
            case StageAddress(input=int()):
                table = {"kind": "stage", "position": _column(column.pop("input"))}
            case StageAddress():
                table = {"kind": "stage", "input": self._references(column.pop("input"))}
            case ForwardedAddress():
                table = {"kind": "forwarded", "member": self._references(column.pop("member"))}
            case AssembledAddress():
                members = column.pop("members")
                table = {"kind": "assembled", "size": _column(list(map(len, members)))}
                table["members"] = self._references(list(chain.from_iterable(members)))
            case ReplayAddress():
                table = {"kind": "replay"}
        return table | {name: _column(numbers) for name, numbers in column.items()}


def _decode(text: str) -> SavePoint:
    """Tables and readers refer only to earlier ones."""
    document = json.loads(text)
    tables: dict[int, Sequence[Address]] = {}
    for table in document["tables"]:
        tables[table["node"]] = _parsed_table(table, tables)
    readers: dict[int | None, Snapshot | None] = {None: None}

    def save_point(entry: dict[str, Any]) -> SavePoint:
        return SavePoint(entry["elements"], readers[entry["reader"]])

    for number, entry in enumerate(document["readers"]):
        match entry["kind"]:
            case "stage":
                source, mark = entry["source"] and save_point(entry["source"]), entry.get("mark")
                readers[number] = StageSnapshot(entry["position"], entry["skip"], source, mark)
            case "sequence":
                inputs = [InputSnapshot(n, key, readers[r]) for n, key, r in entry["inputs"]]
                counters, held = entry["counters"], _referred_to(entry["held"], tables)
                readers[number] = SequenceSnapshot(entry["outputs"], counters, inputs, held)
            case "replay":
                readers[number] = ReplaySnapshot(entry["outputs"])
            case _:
                readers[number] = EndSnapshot()
    return save_point(document["top"])


def _parsed_table(table: dict[str, Any], earlier: dict[int, Sequence[Address]]) -> list[Address]:
    def numbers(name: str) -> list[int]:
        return _numbers(table[name])

    node = repeat(table["node"])
    match table["kind"]:
        case "stage":
            given = table.get("input")
            inputs = _referred_to(given, earlier) if given else numbers("position")
            return named(StageAddress, node, numbers("pass_key"), inputs, numbers("ordinal"))
        case "forwarded":
            forwarded = _referred_to(table["member"], earlier)
            return named(ForwardedAddress, node, numbers("key"), forwarded)
        case "assembled":
            flat = _referred_to(table["members"], earlier)
            members = [(*flat[a:b],) for a, b in pairwise(accumulate(numbers("size"), initial=0))]
            return named(AssembledAddress, node, numbers("key"), numbers("detail"), members)
    return named(ReplayAddress, node, numbers("pass_key"), numbers("ordinal"))


def _referred_to(references: dict[str, Any], tables: dict[int, Sequence[Address]]) -> list[Address]:
    nodes, rows = _numbers(references["node"]), _numbers(references["row"])
    return [tables[node][row] for node, row in zip(nodes, rows, strict=True)]


class InputTotals(NamedTuple):
    """What an input of a mix has given, and how many passes over it have begun."""

    name: str
    elements: int
    size: float
    passes: int


class Progress(NamedTuple):
    """So many `elements` have been taken from a streamed mix, or from a node with random access."""

    node: Node
    elements: int
    # For a streamed mix: in the first `entries` of `log`, each input's last one has its totals.
    # A copy of all totals with every element would cost too much in a mix of many inputs.
    log: Sequence[InputTotals] = ()
    entries: int = 0


class MixPosition(NamedTuple):
    """The mix with the saved number `node` has given so many `elements`.

    With random access `inputs` is empty, since the totals follow from that count.
    """

    node: int
    elements: int
    inputs: tuple[InputTotals, ...]

    @classmethod
    def from_data(cls, data: Sequence[object]) -> "MixPosition":
        node, elements, inputs = cls._make(data)
        return cls(node, elements, tuple(map(InputTotals._make, inputs)))


def latest_totals(log: Iterable[InputTotals]) -> list[InputTotals]:
    return sorted({totals.name: totals for totals in log}.values())


def mix_positions(
    epoch: EpochContext, progress: Iterable[Progress], earlier: Iterable[MixPosition] = ()
) -> tuple[MixPosition, ...]:
    """`earlier` holds for the mixes whose readers haven't been needed since a resume."""
    found = [position for each in progress for position in _positions(epoch, each)]
    furthest = {position.node: position for position in sorted([*earlier, *found])}
    return tuple(furthest.values())


def _positions(epoch: EpochContext, progress: Progress) -> Iterator[MixPosition]:
    graph, (node, elements, log, entries) = epoch.graph, progress
    if node.input_names and elements:
        yield MixPosition(graph.saved_numbers[node], elements, tuple(latest_totals(log[:entries])))
    if node.random_access and not graph.counted.isdisjoint(node.inputs):
        for source, count in zip(node.inputs, node.input_counts(epoch, elements), strict=True):
            if source in graph.counted:
                yield from _positions(epoch, Progress(source, count))
