"""The weights of a mix, which may change with the amount mixed so far."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

from feedline.errors import ArgumentError
from feedline.ops.sampling import checked_weights

# For each phase, the amount at which it begins, and by name the shares that aren't 0. It is made of
# lists, so that it equals what comes back from JSON.
Weights = list[list[Any]]

_LARGEST = sys.float_info.max
_EXAMPLE = '[(0, {"web": 1}), (2e9, {"web": 3, "code": 1})]'


def named_weights(weights: Any, names: Sequence[str]) -> Weights:
    """What the user gave, checked: a dict by name, or a schedule of such."""
    phases = [(0, weights)] if isinstance(weights, Mapping) else weights
    if not isinstance(phases, list | tuple) or not phases or not all(map(_is_phase, phases)):
        raise ArgumentError(
            f"mix: named inputs need a dict of weights by name, or a schedule such as {_EXAMPLE}."
        )
    starts = [float(start) if abs(start) <= _LARGEST else math.inf for start, _ in phases]
    if starts[0] or not all(earlier < later < math.inf for earlier, later in pairwise(starts)):
        raise ArgumentError(
            f"mix: a schedule's amounts must begin at 0 and rise, as in {_EXAMPLE}, not {starts}."
        )
    named = {name for _, by_name in phases for name in by_name}
    if unknown := sorted(named.difference(names), key=repr):
        raise ArgumentError(
            f"mix: there is a weight for {unknown[0]!r}, but no input of that name. Add it, or "
            "correct the name."
        )
    if missing := set(names).difference(named):
        raise ArgumentError(f"mix: input {min(missing)!r} has no weight. Give it one, or 0.")
    return [[start, _shares(phase[1])] for start, phase in zip(starts, phases, strict=True)]


def listed_weights(weights: Any, count: int) -> Weights:
    """Those of a list of inputs, each of which has its place for a name."""
    shares = checked_weights("mix", weights, count).tolist()
    return [[0.0, {str(place): share for place, share in enumerate(shares) if share}]]


def _is_phase(phase: Any) -> bool:
    is_pair = isinstance(phase, list | tuple) and len(phase) == 2
    return is_pair and isinstance(phase[0], Real) and isinstance(phase[1], Mapping)


def _shares(by_name: Mapping[str, Any]) -> dict[str, float]:
    names = sorted(by_name)
    weights = checked_weights("mix", [by_name[name] for name in names], len(names)).tolist()
    total = math.fsum(weights)
    # Rounded, so that 3:1 and 0.6:0.2 are the same weights.
    return {name: float(f"{w / total:.12g}") for name, w in zip(names, weights, strict=True) if w}


def phases_of(
    weights: Weights, names: Sequence[str], ways: int
) -> Iterator[tuple[float, float, list[float]]]:
    """Each phase's start and end, and every input's share, for one of so many shards of a mix."""
    bounds = pairwise([*(start / ways for start, _ in weights), math.inf])
    for (start, end), (_, shares) in zip(bounds, weights, strict=True):
        yield start, end, [shares.get(name, 0.0) for name in names]
