"""The size of a task with concurrent calls, for the coordinator and for `workers=0` alike."""

# Calls in flight thin out at the end of a task. So it takes several rounds of them, if it stays
# this short.
_MOST_ROUNDS, _LONGEST_SECONDS = 4, 0.5


def overlapping_size(fewest: int, most: int, seconds_each: float | None) -> int:
    """Up to `most` positions, in whole rounds of the `fewest` that have all calls in flight."""
    rounds = int(_LONGEST_SECONDS / (fewest * seconds_each)) if seconds_each else 1
    return min(fewest * max(min(rounds, _MOST_ROUNDS, most // fewest), 1), most)
