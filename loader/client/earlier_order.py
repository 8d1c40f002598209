"""The graph in which a state of format 1 or 2 finishes its epoch.

That is the pipe as it is written, with the defaults of those releases. If the user has followed an
upgrade step of the changelog since the state was saved, the step is undone as well.
"""

import re
import warnings
from collections.abc import Callable
from typing import Any

from feedline.client import checkpoint, migration
from feedline.client.earlier_pipes import name_in
from feedline.client.identity import identity, source_name
from feedline.client.sealing import sealed
from feedline.client.upgrade_steps import before_upgrade
from feedline.errors import FeedlineWarning
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.ops.hub_streams import steps_of, stream_of
from feedline.ops.iterables import IterableSource
from feedline.ops.packing import Pack
from feedline.ops.sampling import Shuffle
from feedline.ops.size_batches import FEWEST_HELD, SizeBatches
from feedline.ops.sources import Source
from feedline.plan.plan import Plan
from feedline.service.launch import Placement


def for_state(output: Node, saved: Any, plan_of: Callable[[Node], Plan]) -> tuple[Node | None, Any]:
    """The graph that the state needs, or None for today's, and the state to load there.

    Where none has the state's operations, it is the one from which they are said to differ.
    """
    if not (state := migration.any_ranks_state(saved))["as_written"]:
        return None, saved
    written = Graph(output).rebuilt(_with_old_default)
    if not (node := before_upgrade(written, state)):
        return written, saved
    return node, _with_regained_rows(plan_of(node), saved, state["pipe"])


def placement_for(plan: Plan, placement: Placement) -> Placement:
    """The clients of a named job may change to today's order at different times."""
    is_named = plan.settings.as_written and isinstance(placement.share, str)
    return placement._replace(share=f"{placement.share} as written") if is_named else placement


def _with_regained_rows(plan: Plan, saved: Any, lines: list[str]) -> Any:
    """Those releases left rows of some files out, so their order of the rest can't be had."""
    if list(map(name_in, lines)) != [node.name for node in plan.graph.saved_nodes]:
        return saved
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
    if isinstance(node, SizeBatches) and not node.buffer_size:
        node = node.with_inputs(node.input)
        node.buffer_size = FEWEST_HELD
    if isinstance(node, Pack) and node.last_is_default:
        node = node.with_inputs(node.input)
        node.pads_last = False
    return node
