"""Warning of pipes that would serve ranks badly."""

import warnings
from dataclasses import replace

import numpy as np

from feedline.errors import FeedlineWarning
from feedline.graph.contexts import EpochContext
from feedline.graph.graph import Graph
from feedline.graph.node import Node, OneToOne
from feedline.graph.random_keys import Indices
from feedline.ops.combining import Concat, Merge
from feedline.ops.sampling import Shuffle
from feedline.ops.sharding import ShardingFilter
from feedline.ops.slicing import Counting
from feedline.plan.plan import Plan
from feedline.protocol.timing import SEQUENCING
from feedline.stream.meter import Meter

# The check follows this many elements of each rank back to their inputs. It judges only the inputs
# of which an average rank gets at least `_FEWEST_TURNS`.
_ROUNDS, _FEWEST_TURNS = 2048, 16
# Less work than this says little, and isn't worth sharing.
_SECONDS_TO_JUDGE = 2


def warn_of_sharding(plan: Plan) -> None:
    output, settings = plan.graph.output, plan.settings
    if not output.sharded or (plan.shards or settings.world_size) == 1:
        return
    shuffles = [node for node in plan.graph.nodes if isinstance(node, Shuffle)]
    if shuffles and not plan.shards and all(node.sharded for node in shuffles):
        _warn(
            "This pipe is shuffled only after sharding_filter, so each rank sees the same samples "
            "in every epoch. Put .shuffle() before it."
        )
    for node in plan.graph.nodes:
        if isinstance(node, ShardingFilter):
            _warn_of_turns(plan.epoch(0), node.input, plan.shards or settings.world_size)
    ends = 0, settings.world_size - 1
    steps = {replace(plan, settings=settings._replace(rank=rank)).steps(0) for rank in ends}
    if settings.world_size > 1 and (len(steps) > 1 or None in steps):
        _warn(
            "After sharding_filter the ranks can take different numbers of steps, and then wait "
            "for each other for ever. End the pipe with .repeat().take(steps), or leave "
            "sharding_filter out: the loader splits each step by itself."
        )


def _warn_of_turns(epoch: EpochContext, start: Node, world_size: int) -> None:
    """Warn if sharding after a mix or mux would give the ranks different inputs.

    With two inputs in turn and two ranks, for example, each rank would see only one input.
    """
    positions: Indices = np.arange(_ROUNDS * world_size)
    waiting = [(start, positions, positions % world_size)]
    while waiting:
        node, positions, ranks = waiting.pop()
        if isinstance(node, OneToOne | Counting):
            waiting.append((node.input, positions, ranks))
        elif isinstance(node, Concat):
            waiting += [(source, positions, ranks) for source in node.inputs]
        elif isinstance(node, Merge):
            inputs, inner = node.turns(epoch, positions)
            for number, source in enumerate(node.inputs):
                is_its = inputs == number
                counts = np.bincount(ranks[is_its], minlength=world_size)
                if counts.mean() >= _FEWEST_TURNS and counts.max() > 1.5 * counts.min():
                    return _warn(
                        f"The {node.label} before sharding_filter takes its turns in step with the "
                        f"ranks: of its input {number}, rank {counts.argmax()} gets "
                        f"{counts.max() / counts.sum():.0%} and rank {counts.argmin()} "
                        f"{counts.min() / counts.sum():.0%}. Put sharding_filter on each input, "
                        f"before the {node.label}; or leave it out: the loader splits each step."
                    )
                if counts.mean() >= _FEWEST_TURNS:
                    waiting.append((source, inner[is_its], ranks[is_its]))
    return None


def warn_of_repeated_work(plan: Plan, meter: Meter) -> bool:
    """Returns whether the matter is settled, by a warning or because there is no such work."""
    if not plan.stream or plan.world_size == 1 or plan.rank:
        return True
    if meter.in_tasks < _SECONDS_TO_JUDGE:
        return False
    before_split = [SEQUENCING, *(plan.graph.numbers[node] for node in Graph(plan.stream).nodes)]
    repeated = sum(meter.in_operations.get(number, 0) for number in before_split) / meter.in_tasks
    if repeated >= 0.5:
        _warn(
            f"Each of the {plan.world_size} ranks runs this pipe up to {plan.stream.label} on all "
            f"of the data, which is {repeated:.0%} of its work. Pass share=True to do that once a "
            "host, with the same batches, or use sharding_filter(shards=n) to divide it."
        )
    return True


def _warn(message: str) -> None:
    warnings.warn(message, FeedlineWarning, stacklevel=2)
