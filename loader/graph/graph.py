"""A pipe's nodes in a fixed order, which is the same in every process."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

from feedline.graph.node import Node, allow_depth
from feedline.graph.origins import OriginCodes


class Graph:
    """The nodes that lead to `output`, numbered so that each comes after its inputs."""

    def __init__(self, output: Node) -> None:
        allow_depth(output.depth)
        self.output = output
        self.numbers: dict[Node, int] = {}
        self._add(output)
        self.nodes = list(self.numbers)
        self.consumers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        # The nodes' numbers in saved states. A node that states ignore, such as a cache, has the
        # number of its input, so adding or removing it shifts no others.
        self.saved_nodes: list[Node] = []
        self.saved_numbers: dict[Node, int] = {}
        # For each node within an input of named mixes, that input's names, outermost first.
        self.scopes = self._scopes()
        # The name from which each node's draws are keyed.
        self.key_names: dict[Node, str] = {}
        seen: Counter[str] = Counter()
        by_group: dict[Node | int, str] = {}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                self.consumers[source].append(node)
            if node.is_in_state:
                self.saved_numbers[node] = len(self.saved_nodes)
                self.saved_nodes.append(node)
            else:
                self.saved_numbers[node] = self.saved_numbers[node.input]
            name = f"{node.key_name} {scope!r}" if (scope := self.scopes[node]) else node.key_name
            own = f"{name} {seen[name]}"
            self.key_names[node] = by_group.setdefault(node.order_group or node, own)
            seen[name] += 1

    @cached_property
    def codes(self) -> OriginCodes:
        return OriginCodes(self.scopes, self.nodes)

    @cached_property
    def operations(self) -> dict[Node, Node]:
        """For each node, the user's operation: itself, or the source whose inner part it is."""
        found = {node: node for node in self.nodes}
        for node in self.nodes:
            if node.summary:
                found |= dict.fromkeys(Graph(node).nodes, node)
        return found

    @cached_property
    def rereaders(self) -> dict[Node, Node]:
        """For each node that may be read out of order or again, an operation that does so."""
        found: dict[Node, Node] = {}
        for node in reversed(self.nodes):
            for source in node.inputs:
                if reader := found.get(node) if node.reads_once(source) else node:
                    found[source] = reader
        return found

    @cached_property
    def counted(self) -> set[Node]:
        """The named mixes whose progress a count can state, and the nodes that follow them."""
        nodes: set[Node] = set()
        for node in self.nodes:
            if (node.input_names or nodes.intersection(node.inputs)) and node not in self.rereaders:
                nodes.add(node)
        return nodes

    def copied(self) -> Node:
        """The output of a graph like this one that shares no node with it."""
        # Once the sources are new, so is all that follows them.
        return self.rebuilt(lambda node, _: node if node.inputs else node.with_inputs())

    def rebuilt(self, rule: Callable[[Node, Node], Node]) -> Node:
        """The output once each node is replaced by `rule(node on its new inputs, node)`.

        What no rule has changed is shared with this graph.
        """
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = rule(on_inputs(node, *map(new.__getitem__, node.inputs)), node)
        return new[self.output]

    def _scopes(self) -> dict[Node, tuple[str, ...]]:
        scopes: dict[Node, tuple[str, ...]] = {self.output: ()}
        for node in reversed(self.nodes):
            for number, source in enumerate(node.inputs):
                scopes[source] = scopes[node] + node.input_names[number : number + 1]
        return scopes

    def _add(self, node: Node) -> None:
        if node not in self.numbers:
            for source in node.inputs:
                self._add(source)
            self.numbers[node] = len(self.numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        # With inputs first, pickle needn't recurse from each node into the one before it.
        return _graph_of_last, (self.nodes,)


def on_inputs(node: Node, *inputs: Node) -> Node:
    """The node itself if these are its inputs, and otherwise a copy that reads them."""
    return node if inputs == node.inputs else node.with_inputs(*inputs)


def _graph_of_last(nodes: list[Node]) -> Graph:
    return Graph(nodes[-1])
