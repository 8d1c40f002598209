"""The graph in which a state of format 1 or 2 finishes its epoch: no rewrites, no upgrade steps.

That is the pipe as it is written, with the defaults of those releases. If the user has followed an
upgrade step of the changelog since the state was saved, the step is undone as well. The state's
lines say which of the steps were taken, and where.
"""

import json
import re
import warnings
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any

from feedline.errors import FeedlineWarning
from feedline.graph.graph import Graph, on_inputs
from feedline.graph.node import Node, OneToOne
from feedline.ops.iterables import IterableSource, steps_of, stream_of
from feedline.ops.maps import Fork
from feedline.ops.packing.pack import Pack
from feedline.ops.sampling import USUAL_BUFFER, Select, Shuffle
from feedline.ops.sharding import BlockReader, ShardingFilter
from feedline.ops.size_batches import FEWEST_HELD, SizeBatches
from feedline.ops.slicing import Repeat, Skip, Take
from feedline.ops.sources import Source
from feedline.ops.zipping import Zip
from feedline.plan.plan import Plan
from feedline.state import checkpoint, sealing
from feedline.state.earlier_pipes import STATELESS, count_in, name_in
from feedline.state.identity import call_of, identity, source_name

# Whether these may differ is decided when the state is loaded.
_OPEN_ARGUMENTS = re.compile(r"^(take\(n|source\(length|pack\(length|batch\(batch_size)=\d+(, )?")


def for_state(output: Node, saved: Any, plan_of: Callable[[Node], Plan]) -> tuple[Node | None, Any]:
    """The graph that the state needs, or None for today's, and the state to load there.

    Where none has the state's operations, it is the one from which they are said to differ.
    """
    if not (state := sealing.states_to_load(saved)[0])["as_written"]:
        return None, saved
    written = Graph(output).rebuilt(_with_old_default)
    graph, lines = Graph(written), state["pipe"]
    # Without the upgrade steps, the pipe may have the state's operations, or else allow a remix.
    for is_remix in (False, True):
        if node := _Search(graph, state, is_remix).fitted(written, len(lines) - 1):
            return node, _with_regained_rows(plan_of(node), saved, lines)
    return written, saved


def _with_regained_rows(plan: Plan, saved: Any, lines: list[str]) -> Any:
    """Those releases left rows of some files out, so their order of the rest can't be had."""
    if list(map(name_in, lines)) != [node.name for node in plan.graph.saved_nodes]:
        return saved
    longer = {
        number: node
        for number, node in enumerate(plan.graph.saved_nodes)
        if isinstance(node, Source)
        and (length := count_in(lines[number], "source")) is not None
        and length < node.index_limit
        and node.may_have_had(length)
    }
    if not longer:
        return saved
    state, now = checkpoint.opened(saved), identity(plan)
    if state["steps"]:
        warnings.warn(
            f"{source_name(next(iter(longer.values())))} now has rows that the release which saved "
            "this state left out. The epoch goes on from the same count, in a new order.",
            FeedlineWarning,
            stacklevel=4,
        )
    lines = [now[number] if number in longer else line for number, line in enumerate(lines)]
    return sealing.sealed(state | {"pipe": lines})


def _with_old_default(node: Node, _: Node) -> Node:
    if isinstance(node, Source):
        return node.as_it_was()
    if isinstance(node, Shuffle) and node.is_implied:
        return node.input
    if isinstance(node, IterableSource) and (stream := stream_of(node.user_code[0])) is not None:
        # Those releases seeded the stream's own generators, as they do any that user code holds.
        steps = steps_of(stream._ex_iterable)
        node = node.with_inputs()
        node.user_code += tuple(step.generator for step in steps if hasattr(step, "generator"))
    if isinstance(node, BlockReader) and node.shuffling and not node.shuffling.buffer_size:
        return node.with_window(USUAL_BUFFER)
    if isinstance(node, SizeBatches) and not node.buffer_size:
        node = node.with_inputs(node.input)
        node.buffer_size = FEWEST_HELD
    if isinstance(node, Pack) and node.last_is_default:
        node = node.with_inputs(node.input)
        node.pads_last = False
    return node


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
