"""The graph in which a state of format 1 or 2 finishes its epoch.

That is the pipe as it is written, with the defaults of those releases. If the user has followed an
upgrade step of the changelog since the state was saved, the step is undone as well.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

from feedline.client import checkpoint, migration
from feedline.client.identity import identity, source_name
from feedline.client.sealing import sealed
from feedline.errors import FeedlineWarning
from feedline.graph.graph import Graph
from feedline.graph.node import Node, OneToOne
from feedline.ops.hub_streams import steps_of, stream_of
from feedline.ops.iterables import IterableSource
from feedline.ops.maps import Fork
from feedline.ops.packing import Pack
from feedline.ops.sampling import Select, Shuffle
from feedline.ops.size_batches import FEWEST_HELD, SizeBatches
from feedline.ops.slicing import Repeat, Skip, Take
from feedline.ops.sources import Source
from feedline.ops.zipping import Zip
from feedline.plan.plan import Plan
from feedline.service.launch import Placement


def for_state(output: Node, saved: Any, plan_of: Callable[[Node], Plan]) -> tuple[Node | None, Any]:
    """The graph that the state needs, or None for today's, and the state to load there.

    Where none has the state's operations, it is the one from which they are said to differ.
    """
    if not (state := migration.any_ranks_state(saved))["as_written"]:
        return None, saved
    written, lines = Graph(output).rebuilt(_with_old_default), state["pipe"]
    for node in _candidates(written):
        if _outline(identity(plan := plan_of(node))) == _outline(lines):
            return node, _with_regained_rows(plan, saved, lines)
    return written, saved


def placement_for(plan: Plan, placement: Placement) -> Placement:
    """The clients of a named job may change to today's order at different times."""
    is_named = plan.settings.as_written and isinstance(placement.share, str)
    return placement._replace(share=f"{placement.share} as written") if is_named else placement


def _with_regained_rows(plan: Plan, saved: Any, lines: list[str]) -> Any:
    """Those releases left rows of some files out, so their order of the rest can't be had."""
    longer = {
        number: node
        for number, node in enumerate(plan.graph.saved_nodes)
        if isinstance(node, Source)
        and (found := re.fullmatch(r"source\(length=(\d+)\)", lines[number]))
        and int(found[1]) < node.index_limit
        and node.may_have_had(int(found[1]))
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
    return sealed(state | {"pipe": lines})


def _outline(lines: list[str]) -> list[str]:
    """Without the counts that may have grown, on which loading the state decides."""
    return [re.sub(r"^(take\(n|source\(length)=\d+", r"\1", line) for line in lines]


def _with_old_default(node: Node, _: Node) -> Node:
    if isinstance(node, Shuffle) and node.is_implied:
        return node.input
    if isinstance(node, IterableSource) and (stream := stream_of(node.user_code[0])) is not None:
        # Those releases seeded the stream's own generators, as they do any that user code holds.
        steps = steps_of(stream._ex_iterable)
        node = node.with_inputs()
        node.user_code += tuple(step.generator for step in steps if hasattr(step, "generator"))
    if isinstance(node, SizeBatches) and not node.buffer_size:
        node = node.with_inputs(node.input)
        node.buffer_size = FEWEST_HELD
    if isinstance(node, Pack) and node.last_is_default:
        node = node.with_inputs(node.input)
        node.pads_last = False
    return node


def _candidates(output: Node) -> Iterator[Node]:
    steps = _without_part_shuffle, _with_split_reshuffled, _with_bare_zip, _without_equal_steps
    for count in range(len(steps) + 1):
        for chosen in combinations(steps, count):
            node = output
            for undo in chosen:
                node = undo(Graph(node))
            yield node


def _split_shuffles(graph: Graph) -> set[Node]:
    """The shuffles with `reshuffle=False` that a `take`, `skip` or `select` follows."""
    slices = (node for node in graph.nodes if isinstance(node, Take | Skip | Select))
    before = {each for node in slices for each in Graph(node).nodes}
    return {node for node in before if isinstance(node, Shuffle) and not node.varies}


def _with_split_reshuffled(graph: Graph) -> Node:
    fixed = _split_shuffles(graph)

    def undone(node: Node, written: Node) -> Node:
        if isinstance(node, Shuffle) and written in fixed:
            return Shuffle(node.input, node.options._replace(reshuffle=True))
        return node

    return graph.rebuilt(undone)


def _without_part_shuffle(graph: Graph) -> Node:
    def undone(node: Node, _: Node) -> Node:
        is_added = isinstance(node, Shuffle) and node.varies and _split_shuffles(Graph(node))
        return node.input if is_added else node

    return graph.rebuilt(undone)


def _with_bare_zip(graph: Graph) -> Node:
    """Without the `take` that gives the inputs one length, or the `fork` for equal views."""

    def undone(node: Node, _: Node) -> Node:
        if not isinstance(node, Zip):
            return node
        return node.with_inputs(
            *(n.input if isinstance(n, Take | Fork) else n for n in node.inputs)
        )

    return graph.rebuilt(undone)


def _without_equal_steps(graph: Graph) -> Node:
    """Without the `.repeat().take(steps)` that ends a sharded pipe."""
    last = graph.output
    while isinstance(last, OneToOne):
        last = last.input
    if not (last.sharded and isinstance(last, Take)):
        return graph.output

    def undone(node: Node, written: Node) -> Node:
        is_repeat = isinstance(node, Repeat) and node.times is None and node.sharded
        return node.input if is_repeat or written is last else node

    return graph.rebuilt(undone)
