"""The stages before the split: the runs of operations that a worker does in one task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from feedline.graph.contexts import TaskContext
from feedline.graph.graph import Graph
from feedline.graph.node import Expansion, Node, OneToOne, Selection
from feedline.graph.rows import Rows
from feedline.ops.batched import runs_with_reader
from feedline.plan.overlapping import concurrent_nodes, nodes_read_with

Chain = Sequence[OneToOne | Selection]


@dataclass(frozen=True)
class Stage:
    """Consecutive operations that a worker runs in one task.

    It reads `input` and runs the maps and filters `before`. It may end with one `expansion`, and
    the auxiliary maps `after` it, such as the key function of a grouping that follows, or the
    batched functions on a reader's numbers. Any other operation after an expansion begins a new
    stage, so that all workers share its work even when the outputs come from few inputs.
    """

    output: Node
    # None for an iterable source, which is one position with no input.
    input: Node | None
    before: Chain
    expansion: Expansion | None
    after: Chain
    # How many stages lie between it and the split.
    distance: int

    @property
    def is_given_elements(self) -> bool:
        """Whether its requests bring the input's elements, and not only their positions."""
        alone = self.expansion and self.expansion.runs_alone
        return self.input is not None and (not self.input.random_access or bool(alone))

    @cached_property
    def is_light(self) -> bool:
        """Whether it is only built-in checks, which cost less than sending elements to a worker."""
        checks = [n for n in self.before if isinstance(n, OneToOne) and n.is_auxiliary]
        has_more = checks != self.operations or any(node.user_code for node in checks)
        return self.is_given_elements and not has_more

    @cached_property
    def concurrent(self) -> dict[Node, int]:
        read = nodes_read_with(None if self.is_given_elements else self.input)
        return concurrent_nodes([*read, *self.before])

    @property
    def operations(self) -> list[Node]:
        return [*self.before, *([self.expansion] if self.expansion else []), *self.after]


def stages_of(graph: Graph, stream: Node) -> Mapping[Node, Stage]:
    """The stages that lead to `stream`, by their last node. Sequence operations lie between."""
    stages: dict[Node, Stage] = {}
    distances = {stream: 0}
    for node in reversed(graph.nodes):
        if (distance := distances.get(node)) is None:
            continue
        inputs = node.inputs
        if not node.runs_in_order:
            stages[node] = stage = _stage_ending_in(node, distance)
            inputs = (stage.input,) if stage.input and stage.is_given_elements else ()
            distance += 1
        for source in inputs:
            distances[source] = max(distances.get(source, 0), distance)
    return stages


def _stage_ending_in(output: Node, distance: int) -> Stage:
    after, node = chain_to(output, _may_follow_expansion)
    if not isinstance(node, Expansion):
        before, source = chain_to(output, _is_streamed)
        return Stage(output, source, before, None, (), distance)
    if not node.inputs:
        return Stage(output, None, (), node, after, distance)
    before, source = ((), node.input) if node.runs_alone else chain_to(node.input, _is_streamed)
    return Stage(output, source, before, node, after, distance)


def _may_follow_expansion(node: Node) -> bool:
    return _is_bound_to_expansion(node) or (isinstance(node, OneToOne) and node.is_auxiliary)


def _is_streamed(node: Node) -> bool:
    return not node.random_access and not _is_bound_to_expansion(node)


def _is_bound_to_expansion(node: Node) -> bool:
    return (isinstance(node, Selection) and node.reads_ordinals) or runs_with_reader(node)


def chain_to(node: Node, goes_on: Callable[[Node], bool]) -> tuple[tuple[Any, ...], Node]:
    """The maps and filters that lead up to `node`, in order, and their input."""
    chain = []
    while isinstance(node, OneToOne | Selection) and goes_on(node):
        chain.append(node)
        node = node.input
    return tuple(reversed(chain)), node


def applied(context: TaskContext, chain: Chain, rows: Rows) -> Rows:
    for node in chain:
        rows = node.apply(context, rows)
    return rows
