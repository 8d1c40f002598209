"""Filtering large samples that lie in memory, without copying them or sending them anywhere.

The filters see the source's arrays as read-only views. A `Lent` then stands in the stream for each
sample that they keep, and the last stage takes that sample from its own process's source.
"""

import dis
from operator import is_
from types import FunctionType
from typing import Any

import numpy as np

from feedline.columns.values import safe_copy, weigh
from feedline.graph.calls import RedoTask
from feedline.graph.contexts import TaskContext
from feedline.graph.rows import Rows
from feedline.ops.sources import Source
from feedline.plan.stages import Chain, applied
from feedline.protocol.slots import SMALL_BYTES
from feedline.workers.own_code import is_feedlines, nested_code
from feedline.workers.reach import Reach

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_NUMBERS = np.number, np.bool_
# With more parts, going through a sample takes longer than copying it.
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


def lends(context: TaskContext, source: Source, filters: Chain) -> bool:
    """Whether the samples are large, and nothing suggests that a filter needs its own copy."""
    known = context.runtime.lends
    if source not in known:
        (first,) = source.uncopied(np.zeros(1, np.int64))
        guards = filter(None, map(context.runtime.guards.of, filters))
        is_worth_it = weigh(first) >= SMALL_BYTES and not _View(first).is_copy
        known[source] = is_worth_it and all(_seems_to_only_read(guard.reach) for guard in guards)
    return known[source]


def _seems_to_only_read(reach: Reach) -> bool:
    # torch warns of a read-only array, and then writes to it all the same.
    may_use_torch = not reach.names.isdisjoint({"torch", "from_numpy", "as_tensor"})
    may_hide_refusal = any(map(_may_catch, reach.functions))
    return not (may_use_torch or may_hide_refusal or reach.may_write(in_libraries=True))


def _may_catch(function: FunctionType) -> bool:
    """Whether it has a `try` or `with`, and so may take a read-only array for a bad sample."""
    if is_feedlines(function.__globals__.get("__name__")):
        return False
    steps = (step for code in nested_code(function.__code__) for step in dis.get_instructions(code))
    return any(step.opname == "PUSH_EXC_INFO" for step in steps)


def filtered(context: TaskContext, source: Source, filters: Chain, rows: Rows) -> Rows:
    """What the filters keep of these rows, whose values are the source's own objects."""
    views = list(map(_View, rows.values))
    kept = applied(context, filters, rows.with_values([view.value for view in views]))
    if kept.failures():  # a read-only array may be the cause
        context.runtime.lends[source] = False
        raise RedoTask
    by_value = {id(view.value): view for view in views}

    def outcome(value: Any, index: int) -> Any:
        if (view := by_value[id(value)]).is_copy:
            return value
        return Lent(index, weigh(value)) if view.is_unchanged else safe_copy(value)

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


class _View:
    """A sample's `value` as new containers around read-only arrays, or else as a copy."""

    __slots__ = ("_contents", "_parts", "is_copy", "value")

    def __init__(self, sample: Any) -> None:
        # Each dict and list, with the keys and items that it was given.
        self._contents: list[tuple[Any, list[Any]]] = []
        self._parts, self.is_copy = 0, False
        try:
            self.value = self._read_only(sample)
        except _CannotLend:
            self.value, self.is_copy = safe_copy(sample), True

    @property
    def is_unchanged(self) -> bool:
        for container, before in self._contents:
            now = _contents_of(container)
            if len(now) != len(before) or not all(map(is_, now, before)):
                return False
        return True

    def _read_only(self, value: Any) -> Any:
        kind = type(value)
        # A copy is contiguous, and sums over other strides may round differently.
        if kind is np.ndarray and value.flags.forc and not value.dtype.hasobject:
            view = value.view()
            view.setflags(False)
            return view
        if kind in _PLAIN or isinstance(value, _NUMBERS):
            return value
        self._parts += len(value) if kind in (dict, list, tuple) else _MOST_PARTS
        if self._parts >= _MOST_PARTS:
            raise _CannotLend
        items = map(self._read_only, value.values() if kind is dict else value)
        container = dict(zip(value, items, strict=True)) if kind is dict else kind(items)
        self._contents.append((container, _contents_of(container)))
        return container


def _contents_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else [*container]
