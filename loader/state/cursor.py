"""Where a loader stands."""

from typing import NamedTuple

from feedline.graph.contexts import Remix
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition


class Cursor(NamedTuple):
    """A loader's position: all that a state holds, besides what identifies the pipe."""

    epoch: int = 0
    # The steps handed out in this epoch.
    steps: int = 0
    position: EpochPosition = EpochPosition()
    remixes: tuple[Remix, ...] = ()
    # Before an epoch's first step: where the last one stood, if a final `take` ended it. A pipe
    # that takes more goes on from there.
    ended: "Cursor | None" = None
    # Only until the first step after a load, and not saved: the epoch ended here in the old pipe.
    is_at_raised_take: bool = False
    # This epoch's bad samples that every rank has met, so that a resume goes on counting.
    bad_samples: int = 0

    def is_at_final_take(self, plan: Plan, count: int | None = None) -> bool:
        """`count` stands in for that of the pipe's `take`."""
        if not (take := plan.final_take) or not self.steps:
            return False
        count = take.count if count is None else count
        if take in (*plan.rank_counting, *plan.counting):
            return self.position.counters[:1] == (count,)
        return count - self.position.samples < plan.stride
