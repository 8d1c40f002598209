"""Undoing the changelog's upgrade steps, to find the pipe that saved a state of format 1 or 2.

The state's lines say which of the steps were taken, and where.
"""

import json
import re
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

from feedline.client.earlier_pipes import STATELESS, name_in
from feedline.client.identity import call_of
from feedline.graph.graph import Graph, on_inputs
from feedline.graph.node import Node, OneToOne
from feedline.ops.maps import Fork
from feedline.ops.sampling import Select, Shuffle
from feedline.ops.sharding import ShardingFilter
from feedline.ops.slicing import Repeat, Skip, Take
from feedline.ops.sources import Source
from feedline.ops.zipping import Zip

# Whether these may differ is decided when the state is loaded.
_OPEN_ARGUMENTS = re.compile(r"^(take\(n|source\(length|pack\(length|batch\(batch_size)=\d+(, )?")


def before_upgrade(output: Node, state: dict[str, Any]) -> Node | None:
    """The pipe without the steps, if it then has the state's operations, or can be remixed."""
    graph, lines = Graph(output), state["pipe"]
    searches = (_Search(graph, state, is_remix) for is_remix in (False, True))
    return next(filter(None, (each.fitted(output, len(lines) - 1) for each in searches)), None)


class _Search:
    """Pairs nodes with lines, from the output to the sources."""

    def __init__(self, graph: Graph, state: dict[str, Any], is_remix: bool) -> None:
        """With `is_remix`, maps and filters need no line, and their lines no node."""
        self._graph, self._is_remix = graph, is_remix
        self._lines: list[str] = state["pipe"]
        self._mixed_names = {name for mix in state["mixes"] for name in mix["inputs"]}
        self._without_blanks: set[Node] = set()
        self.fitted = cache(self._fitted_once)

    def _fitted_once(self, node: Node, number: int) -> Node | None:
        """The node as it was, if that can be the operation of this line."""
        return next(filter(None, self._ways(node, number)), None) if number >= 0 else None

    def _ways(self, node: Node, number: int) -> Iterator[Node | None]:
        line, before = self._lines[number], self._inputs_of(number)
        if node.is_in_state and node.name == name_in(line):
            yield self._on_fitted_inputs(node, line, before)
        if self._may_be_added(node):
            yield self.fitted(node.input, number)
        if node.name == "filter" and (source := self.fitted(node.input, number)):
            # It stands in for the reader's dropping of blank lines.
            yield source if self._without_blanks.intersection(Graph(source).nodes) else None
        if not node.is_in_state or (self._is_remix and node.name in STATELESS):
            yield (source := self.fitted(node.input, number)) and on_inputs(node, source)
        if self._is_remix and name_in(line) in STATELESS:
            yield self.fitted(node, before[0])
        dealt = re.match(r"sharding_filter\((?:shards=(\d+))?\)", line)
        if dealt and not self._graph.output.sharded and (source := self.fitted(node, before[0])):
            yield ShardingFilter(source, int(dealt[1]) if dealt[1] else None)

    def _inputs_of(self, number: int) -> list[int]:
        listed = self._lines[number].partition(" of operations ")[2]
        return list(json.loads(listed)) if listed else [number - 1]

    def _on_fitted_inputs(self, node: Node, line: str, before: list[int]) -> Node | None:
        inputs, numbers = list[Node](), iter(before)
        for place, source in enumerate(node.inputs):
            is_new = node.input_names and node.input_names[place] not in self._mixed_names
            if not (found := source if is_new else self.fitted(source, next(numbers, -1))):
                return None
            inputs.append(found)
        line = line.partition(" of operations ")[0]
        old = self._with_old_arguments(on_inputs(node, *inputs), node, line)
        return old if _outline(call_of(old)) == _outline(line) else None

    def _with_old_arguments(self, node: Node, written: Node, line: str) -> Node:
        if call_of(node) == line:
            return node
        if isinstance(node, Shuffle) and written in self._split_shuffles:
            return Shuffle(node.input, node.options._replace(reshuffle=True))
        if isinstance(node, Source) and written in self._zipped:
            old = node.without_blank_lines()
            if old and call_of(old) == line:
                self._without_blanks.add(old)
                return old
        return node

    def _may_be_added(self, node: Node) -> bool:
        if isinstance(node, Shuffle):  # that of a split's training part
            return node.varies and not self._split_shuffles.isdisjoint(Graph(node).nodes)
        if isinstance(node, Skip):
            return not node.count
        is_endless = isinstance(node, Repeat) and node.times is None
        if any(isinstance(each, Zip) for each in self._graph.consumers[node]):
            return is_endless or isinstance(node, Take | Fork)
        return node.sharded and (is_endless or node is self._take_of_equal_steps)

    @cached_property
    def _split_shuffles(self) -> set[Node]:
        """The shuffles with `reshuffle=False` that a `take`, `skip` or `select` follows."""
        before = self._before(Take, Skip, Select)
        return {node for node in before if isinstance(node, Shuffle) and not node.varies}

    @cached_property
    def _zipped(self) -> set[Node]:
        return self._before(Zip)

    def _before(self, *kinds: type[Node]) -> set[Node]:
        found: set[Node] = set()
        for node in reversed(self._graph.nodes):
            if node in found or isinstance(node, kinds):
                found.update(node.inputs)
        return found

    @cached_property
    def _take_of_equal_steps(self) -> Node | None:
        """That of a closing `.repeat().take(steps)`, unless the `repeat` was there already."""
        last = self._graph.output
        while isinstance(last, OneToOne):
            last = last.input
        then, now = (
            sum(line.startswith("repeat(times=None)") for line in lines)
            for lines in (self._lines, map(call_of, self._graph.nodes))
        )
        return last if isinstance(last, Take) and then < now else None


def _outline(line: str) -> str:
    return _OPEN_ARGUMENTS.sub(f"{name_in(line)}(", line)
