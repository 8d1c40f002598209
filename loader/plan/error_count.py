"""Listing an epoch's bad samples, and counting them against `max_errors`."""

import math
import numbers
import reprlib
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Generic, TypeVar

from feedline.errors import ArgumentError
from feedline.graph.failure import Failure
from feedline.graph.node import ENDLESS, Expansion, Node
from feedline.graph.origins import OriginCodes
from feedline.graph.reader import Sink
from feedline.ops.batch import Batch
from feedline.plan.plan import Plan

T = TypeVar("T")

# A fraction of the samples so far allows this many more, since the first few may be bad by chance.
_SLACK = 10
# The loader knows more of the epoch's samples than one step does, so it is to raise first.
_SLACK_IN_A_STEP = 1000


def checked_limit(max_errors: Any) -> int | float | None:
    if max_errors is None:
        return None
    if isinstance(max_errors, numbers.Integral):
        if int(max_errors) >= 0 and not isinstance(max_errors, bool):
            return int(max_errors)
    elif isinstance(max_errors, numbers.Real) and 0 <= float(max_errors) <= 1:
        return float(max_errors)
    raise ArgumentError(
        "Loader: max_errors must be an integer of at least 0, a fraction from 0.0 to 1.0, or None "
        f"for no limit, not {reprlib.repr(max_errors)}."
    )


class _ErrorCount:
    """The bad samples in some part of an epoch."""

    def __init__(self, plan: Plan, epoch: int, earlier: int, slack: int) -> None:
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


class BadSamples(Generic[T]):
    """A loader's bad samples in one epoch, after the `earlier` ones that a loaded state counts."""

    def __init__(
        self, record: Callable[[Failure, OriginCodes], T], epoch: int = 0, earlier: int = 0
    ) -> None:
        self.listed: list[T] = []
        # How many a state counts. All ranks save the same, so it leaves out each rank's own.
        self.in_state = earlier
        self._record = record
        self._epoch = epoch
        self._count: _ErrorCount | None = None
        self._first: Failure | None = None

    def add(self, failures: Sequence[Failure], plan: Plan, steps: int) -> None:
        """List failures that follow so many steps. It raises at the first that is too many."""
        self._count = count = self._count or _ErrorCount(plan, self._epoch, self.in_state, _SLACK)
        for failure in failures:
            if not count.add(failure, steps):
                continue
            self._first = self._first or failure
            self.listed.append(self._record(failure, plan.graph.codes))
            is_common = failure.place is not None and not plan.graph.output.sharded
            self.in_state += is_common or plan.settings.world_size == 1
            if count.is_over:
                which = f"first of {len(self.listed)} bad samples in this epoch"
                if len(self.listed) != count.count:
                    which = f"first of {len(self.listed)} bad samples since the resume, "
                    which += f"{count.count} in all"
                raise _too_many(plan, self._first, which, "See loader.errors")


def limit_in_one_step(plan: Plan, epoch: int) -> Sink:
    """For readers, which would never finish a step if they left out every sample."""
    count = _ErrorCount(plan, epoch, 0, _SLACK_IN_A_STEP)

    def note(failure: Failure) -> None:
        if count.add(failure) and count.is_over:
            which = f"last of {count.count} bad samples in one step"
            raise _too_many(plan, failure, which, "Mend their cause")

    return note


def _too_many(plan: Plan, failure: Failure, which: str, remedy: str) -> Exception:
    limit = f"max_errors={plan.settings.max_errors}"
    advice = f"It is the {which}, which is more than {limit}. {remedy}, or raise the limit."
    return failure.error(plan.graph.codes, advice)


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
