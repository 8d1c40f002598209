"""Counting bad samples against `max_errors`."""

import math
from fractions import Fraction
from typing import Any

from feedline.graph.failure import Failure
from feedline.graph.node import ENDLESS, Expansion, Node
from feedline.ops.batch import Batch
from feedline.plan.plan import Plan

# A fraction of the samples so far allows this many more, since the first few may be bad by chance.
SLACK = 10


class ErrorCount:
    """The bad samples in some part of an epoch."""

    def __init__(self, plan: Plan, epoch: int, earlier: int = 0, slack: int = SLACK) -> None:
        """`earlier` is the number of those before that part."""
        self._plan = plan
        self._limit = limit = plan.settings.max_errors
        self._slack = slack
        self._seen: set[tuple[Any, ...]] = set()
        # For a fraction: the epoch's samples, or else those of each pass that has had a bad one.
        self._samples = _samples_in_epoch(plan, epoch) if isinstance(limit, float) else None
        self._among: dict[Any, int] = {}
        self._is_estimate = False
        has_no_length = isinstance(limit, float) and self._samples is None
        self.count = self._weight = 0 if has_no_length else earlier

    def add(self, failure: Failure, steps: int = 0) -> bool:
        """Count one that follows so many steps. False if another branch has met it already."""
        place, settings = failure.place, self._plan.settings
        if place:
            if (identity := (*failure.identity, *place.element)) in self._seen:
                return False
            self._seen.add(identity)
        self.count += 1
        if isinstance(self._limit, float):
            # A rank's own share stands for those of the others, whose bad samples it doesn't see.
            ranks = 1 if place and place.is_on_all_ranks else settings.world_size
            self._weight += ranks
            self._note_samples(failure, ranks, steps)
        return True

    @property
    def is_over(self) -> bool:
        if not isinstance(self._limit, float):
            return self._limit is not None and self.count > self._limit
        share = Fraction(str(self._limit))  # 0.29 * 100 is less than 29
        if self._samples is not None:
            return self._weight > share * self._samples
        slack = self._slack * self._weight / self.count if self._is_estimate else 0
        return self._weight > share * sum(self._among.values()) + Fraction(slack)

    def _note_samples(self, failure: Failure, ranks: int, steps: int) -> None:
        plan, place = self._plan, failure.place
        if place:
            reading, among = place.reading, place.among * ranks
        else:
            reading, among = None, (steps + 1) * plan.batch_size * ranks
            among *= samples_each(plan.samples)
        if not (place and place.is_among_all):
            self._is_estimate, among = True, max(among, failure.index + 1)
        self._among[reading] = max(self._among.get(reading, 0), among)


def samples_each(node: Node) -> int:
    """How many samples each of its elements is made of, as far as `batch` tells."""
    count = 1
    while node.inputs and not isinstance(node, Expansion):
        count *= node.batch_size if isinstance(node, Batch) else 1
        node = node.input
    return count


def _samples_in_epoch(plan: Plan, epoch: int) -> int | None:
    """Those of all ranks, or None if the epoch has no length."""
    if (steps := plan.steps(epoch)) is None or steps == ENDLESS:
        return None
    a_step = Fraction(plan.stride)
    if (in_pass := plan.samples_in_pass(plan.epoch(epoch))) and (each := plan.steps_for(in_pass)):
        a_step = a_step if in_pass == ENDLESS else min(a_step, Fraction(in_pass, each))
    ranks = plan.settings.world_size // plan.world_size
    return math.floor(steps * a_step * ranks * samples_each(plan.samples))
