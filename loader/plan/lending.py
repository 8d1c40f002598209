"""Filtering large samples that lie in memory, without copying them or sending them anywhere.

The filters see the source's arrays as read-only views. A `Lent` then stands in the stream for each
sample that they keep, and the last stage takes that sample from its own process's source.
"""

from collections.abc import Iterator
from operator import is_
from typing import Any

import numpy as np

from feedline.columns.values import safe_copy, weigh
from feedline.graph.calls import RedoTask
from feedline.graph.contexts import TaskContext
from feedline.graph.rows import Rows
from feedline.ops.sources import Source
from feedline.plan.stages import Chain, applied
from feedline.protocol.slots import SMALL_BYTES
from feedline.workers.reach import Reach

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
# With more parts, going through a sample takes longer than copying it.
_MOST_PARTS = 64
_END = object()


class Lent:
    """The source's sample at `index`. It weighs as much, so that no task takes on too many."""

    __slots__ = ("index", "nbytes")

    def __init__(self, index: int, nbytes: int) -> None:
        self.index, self.nbytes = index, nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return Lent, (self.index, self.nbytes)

    def __deepcopy__(self, memo: Any) -> "Lent":
        return self


def lends(context: TaskContext, source: Source, filters: Chain) -> bool:
    """Whether the samples are large, and nothing suggests that a filter needs its own copy."""
    known = context.runtime.lends
    if source not in known:
        (first,) = source.uncopied(np.zeros(1, np.int64))
        guards = filter(None, map(context.runtime.guards.of, filters))
        is_worth_it = weigh(first) >= SMALL_BYTES and _view_of(first) is not None
        known[source] = is_worth_it and all(_seems_to_only_read(guard.reach) for guard in guards)
    return known[source]


def _seems_to_only_read(reach: Reach) -> bool:
    # torch warns of a read-only array, and then writes to it all the same.
    may_use_torch = not reach.names.isdisjoint({"torch", "from_numpy", "as_tensor"})
    return not (may_use_torch or reach.may_write(in_libraries=True))


def filtered(context: TaskContext, source: Source, filters: Chain, rows: Rows) -> Rows:
    """What the filters keep of these rows, whose values are the source's own objects."""
    given, parts = [], {}
    for sample in rows.values:
        if (view := _view_of(sample)) is not None:
            parts[id(view)] = list(_parts_of(view))
        given.append(safe_copy(sample) if view is None else view)
    kept = applied(context, filters, rows.with_values(list(given)))
    if kept.failures():  # a read-only array may be the cause
        context.runtime.lends[source] = False
        raise RedoTask

    def outcome(value: Any, index: int) -> Any:
        if (before := parts.get(id(value))) is None:
            return value
        is_unchanged = all(map(is_, _parts_of(value), before))
        return Lent(index, weigh(value)) if is_unchanged else safe_copy(value)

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


class _CannotLend(Exception):
    """The sample has a part that a filter could change unnoticed, or too many parts."""


def _view_of(sample: Any) -> Any | None:
    try:
        return _read_only(sample, iter(range(_MOST_PARTS)))
    except _CannotLend:
        return None


def _read_only(value: Any, allowance: Iterator[int]) -> Any:
    """New containers around views of the arrays. Each part takes one item of the `allowance`."""
    kind = type(value)
    if next(allowance, None) is None:
        raise _CannotLend
    if kind in _PLAIN or isinstance(value, np.number | np.bool_):
        return value
    # A copy is contiguous, and sums over other strides may round differently.
    if kind is np.ndarray and value.flags.forc and not value.dtype.hasobject:
        view = value.view()
        view.flags.writeable = False
        return view
    if kind is dict:
        return {key: _read_only(field, allowance) for key, field in value.items()}
    if kind is tuple or kind is list:
        return kind([_read_only(field, allowance) for field in value])
    raise _CannotLend


def _parts_of(value: Any) -> Iterator[Any]:
    """Every object and key in it. A container's parts are followed by `_END`."""
    yield value
    if (kind := type(value)) in (dict, tuple, list):
        yield from value if kind is dict else ()
        for field in value.values() if kind is dict else value:
            yield from _parts_of(field)
        yield _END
