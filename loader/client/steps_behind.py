"""A position in steps of the present size, for a framework that ends an epoch by its own count."""

from feedline.client.cursor import Cursor
from feedline.plan.plan import Plan


def steps_behind(plan: Plan, cursor: Cursor) -> int:
    """The epoch's length less the steps that are left, or a lower number where that is unknown."""
    if plan.rank_counting or (plan.counting and not plan.shards):
        return cursor.steps  # a `take` after the split counts steps of any size
    done = cursor.position.samples
    if plan.shards:
        return done // plan.settings.world_size
    samples = plan.samples_in_pass(plan.epoch(cursor.epoch))
    if samples is None:
        return cursor.steps
    return (plan.steps_for(samples) or 0) - (plan.steps_for(max(samples - done, 0)) or 0)
