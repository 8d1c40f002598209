"""What a state says of its pipe, and whether a loader's pipe agrees with that."""

import re
from collections.abc import Collection
from itertools import zip_longest
from typing import Any

from feedline.client import data_digests
from feedline.client.earlier_pipes import MAPS, name_in
from feedline.graph.node import Node
from feedline.ops.sources import Source
from feedline.plan.plan import Plan

# They leave each sample one sample.
_KEEPING_SAMPLES = MAPS | {"source", "shuffle", "select", "sample", "take", "skip", "repeat"}


def identity(plan: Plan, without: Collection[Node] = ()) -> list[str]:
    """One line for each operation, with all that decides the order of the samples."""
    graph, nodes = plan.graph, _nodes(plan, without)
    numbers = {graph.saved_numbers[node]: number for number, node in enumerate(nodes)}
    lines: list[str] = []
    for number, node in enumerate(nodes):
        line = line_of(plan, node)
        inputs = [numbers[graph.saved_numbers[each]] for each in node.inputs if each not in without]
        lines.append(line if inputs in ([], [number - 1]) else f"{line} of operations {inputs}")
    return lines


def line_of(plan: Plan, node: Node) -> str:
    return call_of(node, node is plan.batch)


def call_of(node: Node, is_split: bool = False) -> str:
    arguments = node.order_arguments()
    if is_split:
        del arguments["batch_size"]
    return f"{node.name}({', '.join(f'{name}={value}' for name, value in arguments.items())})"


def data(plan: Plan) -> list[str]:
    """The digest that goes with each line."""
    return list(map(data_digests.digest_of, plan.graph.saved_nodes))


def layout(plan: Plan) -> str:
    """Empty, unless the order of the samples depends on how they are shared out."""
    sharded, settings = plan.graph.output.sharded, plan.settings
    if plan.shards:
        return f"batch size {plan.batch_size}"
    if sharded or (plan.batch and plan.batch.last == "rollover"):
        rank = f"rank {settings.rank}, " if sharded and plan.stream else ""
        return f"{rank}world size {settings.world_size} and batch size {plan.batch_size}"
    return ""


def other_seed(plan: Plan, state: dict[str, Any]) -> str | None:
    then, now = state["seed"], plan.settings.seed
    return None if then == now else f"it was saved with seed {then}, not {now}"


def other_operation(plan: Plan, state: dict[str, Any], added: Collection[Node]) -> str | None:
    """The `added` nodes are those of a mix's new inputs, which don't count."""
    operations = zip_longest(state["pipe"], identity(plan, added), fillvalue="nothing")
    for number, (then, now) in enumerate(operations):
        if then != now:
            return f"its operation {number} was {then}, and is now {now}"
    return None


def other_layout(plan: Plan, state: dict[str, Any]) -> str | None:
    if state["layout"] == layout(plan):
        return None
    return (
        f"it was saved with {state['layout']}, not {layout(plan)}, on which the order after "
        'sharding_filter or last="rollover" depends'
    )


def other_data(plan: Plan, state: dict[str, Any], added: Collection[Node]) -> str | None:
    """For a state with the pipe's operations. One of format 1 or 2 knows no data."""
    for number, (node, then) in enumerate(zip(_nodes(plan, added), state["data"], strict=False)):
        if then and not data_digests.agree(then, data_digests.digest_of(node)):
            if not isinstance(node, Source):
                what = "another eos" if node.name == "pack" else "other weights"
                return f"its operation {number}, {node.name}, had {what}"
            what = "other files, of other sizes or in another order" if node.files else "other rows"
            return f"its operation {number}, {source_name(node)}, had {what}"
    return None


def other_kind_of_sample(plan: Plan, state: dict[str, Any]) -> str | None:
    """Why the state's count of samples would be a count of something else in this pipe."""
    lines = identity(plan)
    for then, now in zip_longest(_shaping(state["pipe"]), _shaping(lines), fillvalue="nothing"):
        if then != now:
            return f"it had {then} where this pipe has {now}"
    sources = (node for node in plan.graph.saved_nodes if node.name == "source")
    for node, then in zip(
        sources, [n for n in state["pipe"] if name_in(n) == "source"], strict=False
    ):
        if isinstance(node, Source) and node.files and then != line_of(plan, node):
            return f"{source_name(node)} has another length"
    return None


def source_name(source: Source) -> str:
    if not source.files or not len(source.files.paths):
        return source.label
    return (
        f"the source that begins with {source.files.paths[0].partition('?')[0].rpartition('/')[2]}"
    )


def with_raised_take(plan: Plan, lines: list[str]) -> tuple[list[str], int] | None:
    """If the pipe's final `take` has been raised: a state's lines with it, and the old count."""
    take, places = plan.final_take, [n for n, line in enumerate(lines) if name_in(line) == "take"]
    if not take or not places:
        return None
    saved = re.fullmatch(r"take\(n=(\d+)\)", lines[place := places[-1]])
    if not saved or int(saved[1]) >= take.count:
        return None
    return [*lines[:place], f"take(n={take.count})", *lines[place + 1 :]], int(saved[1])


def _nodes(plan: Plan, without: Collection[Node]) -> list[Node]:
    return [node for node in plan.graph.saved_nodes if node not in without]


def _shaping(lines: list[str]) -> list[str]:
    # Only the split's line lacks the size of its batches.
    return [
        line.partition(" of operations")[0]
        for line in lines
        if name_in(line) not in _KEEPING_SAMPLES and not line.startswith("batch(last=")
    ]
