"""Filtering large samples that lie in memory, without sending them anywhere.

The filters get copies, as always. A `Lent` then stands in the stream for each sample that they keep
and leave unchanged, and the last stage takes that sample from its own process's source.
"""

from typing import Any

import numpy as np

from feedline.columns.values import safe_copy, weigh
from feedline.graph.calls import RedoTask
from feedline.graph.contexts import TaskContext
from feedline.graph.rows import Rows
from feedline.ops.sources import Source
from feedline.plan.stages import Chain, applied
from feedline.protocol.codec import PLAIN_TYPES
from feedline.protocol.slots import SMALL_BYTES

_NUMBERS = np.number, np.bool_
# With more parts, going through a sample takes longer than sending it.
_MOST_PARTS = 64


class Lent:
    """The source's sample at `index`. It weighs as much, so that no task takes on too many."""

    __slots__ = ("index", "nbytes")

    def __init__(self, index: int, nbytes: int) -> None:
        self.index, self.nbytes = index, nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return Lent, (self.index, self.nbytes)

    def __deepcopy__(self, memo: Any) -> "Lent":
        return self


def lends(context: TaskContext, source: Source) -> bool:
    """Whether the samples are large, and of a kind that can be compared with a copy."""
    known = context.runtime.lends
    if source not in known:
        (first,) = source.uncopied(np.zeros(1, np.int64))
        known[source] = weigh(first) >= SMALL_BYTES and _is_unchanged(safe_copy(first), first)
    return known[source]


def filtered(context: TaskContext, source: Source, filters: Chain, rows: Rows) -> Rows:
    """What the filters keep of these rows, whose values are the source's own objects."""
    copies = list(map(safe_copy, rows.values))
    kept = applied(context, filters, rows.with_values(copies))
    if kept.failures():  # the usual path knows what to do with bad samples
        context.runtime.lends[source] = False
        raise RedoTask
    own = dict(zip(map(id, copies), rows.values, strict=True))

    def outcome(value: Any, index: int) -> Any:
        return Lent(index, weigh(value)) if _is_unchanged(value, own[id(value)]) else value

    indices = context.epoch.graph.codes.indices(kept.origins).tolist()
    return kept.with_values(list(map(outcome, kept.values, indices)))


def bytes_held(rows: Rows) -> int:
    """Unlike `Rows.weigh`, it counts nothing for a `Lent`."""
    return sum([weigh(value) for value in rows.values if type(value) is not Lent])


def with_samples(source: Source, rows: Rows, copies: bool) -> Rows:
    """These rows, with the source's sample in the place of each `Lent`."""
    if not rows.listed or Lent not in map(type, rows.listed):
        return rows
    own = source.uncopied(np.array([each.index for each in rows.listed if type(each) is Lent]))
    samples = map(safe_copy, own) if copies else iter(own)
    return rows.with_values([next(samples) if type(v) is Lent else v for v in rows.listed])


def _is_unchanged(copy: Any, own: Any) -> bool:
    """False also for what it can't compare, or only slowly."""
    kind = type(own)
    if kind in PLAIN_TYPES or isinstance(own, _NUMBERS):
        return copy is own
    if type(copy) is not kind:
        return False
    if kind is np.ndarray:
        if own.dtype.hasobject or (copy.dtype, copy.shape) != (own.dtype, own.shape):
            return False
        return bool((copy.ravel().view(np.uint8) == own.ravel().view(np.uint8)).all())
    if kind not in (dict, list, tuple) or not len(copy) == len(own) <= _MOST_PARTS:
        return False
    if kind is dict:
        return list(copy) == list(own) and all(map(_is_unchanged, copy.values(), own.values()))
    return all(map(_is_unchanged, copy, own))
