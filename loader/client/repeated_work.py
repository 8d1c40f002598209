"""The warning that every rank repeats much of the others' work."""

import warnings

from feedline.errors import FeedlineWarning
from feedline.graph.graph import Graph
from feedline.plan.plan import Plan
from feedline.protocol.timing import SEQUENCING
from feedline.stream.meter import Meter

# Less work than this says little, and isn't worth sharing.
_SECONDS_TO_JUDGE = 2


def warn_of_repeated_work(plan: Plan, meter: Meter) -> bool:
    """Returns whether the matter is settled, by a warning or because there is no such work."""
    if not plan.stream or plan.world_size == 1 or plan.rank:
        return True
    if meter.in_tasks < _SECONDS_TO_JUDGE:
        return False
    before_split = [SEQUENCING, *(plan.graph.numbers[node] for node in Graph(plan.stream).nodes)]
    repeated = sum(meter.in_operations.get(number, 0) for number in before_split) / meter.in_tasks
    if repeated >= 0.5:
        warnings.warn(
            f"Each of the {plan.world_size} ranks runs this pipe up to {plan.stream.label} on all "
            f"of the data, which is {repeated:.0%} of its work. Pass share=True to do that once a "
            "host, with the same batches, or use sharding_filter(shards=n) to divide it.",
            FeedlineWarning,
            stacklevel=1,
        )
    return True
