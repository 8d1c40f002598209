"""The pipe that saved a state, rebuilt from the state's lines and the pipe that loads it."""

import re
from collections.abc import Collection, Iterator
from itertools import islice

from feedline.columns.kinds import leaves
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.ops.batched import BatchedFilter, BatchedMap
from feedline.ops.elements import Filter
from feedline.ops.maps import Map
from feedline.ops.packing.pack import Pack

# The operations that a remix can add and remove. A state doesn't know their functions.
MAPS = frozenset({"map", "random_map", "map_each", "decode", "read_files", "collate"})
STATELESS = MAPS | {"filter"}
_MOST_READINGS = 8

# How a run of maps and filters was: each is a node of the new pipe, or the line of a lost one.
_Run = tuple[Node | str, ...]


def name_in(line: str) -> str:
    return line.partition("(")[0]


def count_in(line: str, name: str) -> int | None:
    """The length of a `source` or `pack`, or the count of a `take`, if the line is of that name."""
    return int(found[1]) if (found := re.match(rf"{name}\((?:length|n)=(\d+)", line)) else None


class EarlierPipe:
    """One reading of a state's lines. It may not fit them in their arguments."""

    def __init__(self, new: Graph, runs: dict[Node, _Run], lines: dict[Node, str]) -> None:
        """For each operation that is no map or filter: what followed it, and its line."""
        # The old node of each new one that it has, and the other way round.
        self.olds: dict[Node, Node] = {}
        self.twins: dict[Node, Node] = {}
        # The old nodes that take the place of what is gone.
        self.stand_ins: set[Node] = set()
        # The kinds of change that each new node's outputs have been through.
        self.edits: dict[Node, set[str]] = {}
        self.resized_packs: set[Node] = set()
        outputs: dict[Node, Node] = {}
        known = {each for run in runs.values() for each in run}
        # By node, the lines of the operations that followed it and are gone.
        gone: dict[Node, list[str]] = {}
        for before, run in runs.items():
            for each in run:
                if isinstance(each, str):
                    gone.setdefault(before, []).append(each)
                else:
                    before = each
        for node in new.nodes:
            inputs = [outputs[each] for each in node.inputs]
            self.edits[node] = edits = self.edits_before(node)
            is_added = node.name in STATELESS and node not in known and _is_in_old_part(node, lines)
            if is_added:
                edits.add(node.name)
            if is_added or not node.is_in_state:
                outputs[node] = inputs[0]
                continue
            outputs[node] = self.olds[node] = old = node.with_inputs(*inputs)
            self.twins[old] = node
            length = count_in(lines.get(node, ""), "pack")
            if isinstance(old, Pack) and length and length != old._length:
                old._length = length
                edits.add("length")
                self.resized_packs.add(node)
            for line in gone.get(node, ()):
                outputs[node] = _stand_in(line, outputs[node])
                self.stand_ins.add(outputs[node])
                edits.add(f"no {name_in(line)}")
        self.graph = Graph(outputs[new.output])

    def edits_before(self, node: Node) -> set[str]:
        return set().union(*(self.edits[each] for each in node.inputs))


def _is_in_old_part(node: Node, lines: dict[Node, str]) -> bool:
    """Whether it is in the old part of the pipe, and not in a new input of a mix."""
    while node.name in STATELESS or not node.is_in_state:
        node = node.input
    return node in lines


def paired(graph: Graph, lines: list[str], without: Collection[Node]) -> dict[Node, int] | None:
    """The line of each operation that is no map or filter, if the pipes have the same ones."""
    nodes = [n for n in graph.saved_nodes if n not in without and n.name not in STATELESS]
    numbers = [n for n, line in enumerate(lines) if name_in(line) not in STATELESS]
    are_same = [node.name for node in nodes] == [name_in(lines[n]) for n in numbers]
    return dict(zip(nodes, numbers, strict=True)) if are_same else None


def earlier_pipes(
    graph: Graph, lines: list[str], numbers: dict[Node, int], without: Collection[Node]
) -> Iterator[EarlierPipe]:
    """Of two filters in a row, either may be the new one. The later one is tried first."""
    following: dict[Node, list[Node]] = {}
    for node in graph.saved_nodes:
        if node in numbers:
            following[node] = run = []
        elif node not in without:
            run.append(node)
    ends = [*numbers.values(), len(lines)][1:]
    readings = {
        node: list(islice(_readings(lines[start + 1 : end], following[node]), _MOST_READINGS))
        for (node, start), end in zip(numbers.items(), ends, strict=True)
    }
    # The inputs of a mix are mostly made by one function, so all runs are read alike.
    for number in range(max(map(len, readings.values()))):
        runs = {node: each[min(number, len(each) - 1)] for node, each in readings.items()}
        yield EarlierPipe(graph, runs, {node: lines[n] for node, n in numbers.items()})


def _readings(lines: list[str], nodes: list[Node]) -> Iterator[_Run]:
    """The ways to find as many of the old lines as possible among the nodes, in order."""
    # How many can be found of the lines from i on, among the nodes from j on.
    most = [[0] * (len(nodes) + 1) for _ in range(len(lines) + 1)]
    for i in reversed(range(len(lines))):
        for j in reversed(range(len(nodes))):
            found = most[i + 1][j + 1] + _may_be(lines[i], nodes[j])
            most[i][j] = max(found, most[i + 1][j], most[i][j + 1])

    def readings(i: int, first: int) -> Iterator[_Run]:
        if i == len(lines):
            yield ()
            return
        for j in range(first, len(nodes)):
            if _may_be(lines[i], nodes[j]) and most[i + 1][j + 1] + 1 == most[i][first]:
                yield from ((nodes[j], *rest) for rest in readings(i + 1, j + 1))
        if most[i + 1][first] == most[i][first]:
            yield from ((lines[i], *rest) for rest in readings(i + 1, first))

    return readings(0, 0)


def _may_be(line: str, node: Node) -> bool:
    is_batched = isinstance(node, BatchedMap | BatchedFilter)
    return name_in(line) == node.name and (is_batched or "batched=True" not in line)


def _stand_in(line: str, source: Node) -> Node:
    """It passes everything on. A batched one runs in its reader's stage, as the lost one did."""
    is_filter = name_in(line) == "filter"
    node: Node
    if "batched=True" not in line:
        node = Filter(source, lambda _: True, None) if is_filter else Map(source, lambda x: x)
    elif is_filter:
        node = BatchedFilter(source, lambda columns: [True] * len(leaves(columns)[0]), None)
    else:
        node = BatchedMap(source, lambda columns: columns, None)
    node.name = name_in(line)
    return node
