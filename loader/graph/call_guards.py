"""Keeping one call of the user's code from changing what another has given or will read.

A function may fill the same buffer each time, or change its own data in place. Most do neither, so
a few results of each batch are examined, and only a function that is found out pays for copies.
It is found out by results that it still holds on to, such as a buffer or a row of its data.
"""

import copy
import sys
import time
import types
from collections import Counter, UserDict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from feedline.columns.values import like
from feedline.errors import ArgumentError
from feedline.graph.graph import Graph
from feedline.graph.node import Expansion, Node, OpKind
from feedline.graph.stored_data import Readings, Stored, stored_in
from feedline.workers.contents import as_array, checksum
from feedline.workers.own_code import is_own
from feedline.workers.reach import SCALARS, Reach, attributes_of, is_array, is_constant, is_table

# Of a longer container in a result, only so many items are looked at.
_MOST_ITEMS = 32
_MOST_PARTS = 512
_FLAT = set, bytearray, deque
# So many of a function's first results are examined.
_FIRST_RESULTS = 32
# After that, examining takes up to this part of the time.
_PART_OF_TIME = 0.005
_MOST_BUFFERS = 64
_BACKUP_BYTES = 256 << 20
# Up to the first, data is always put back whole after a call that may have written to it. Up to the
# second, it is if the result doesn't show where that was.
_SMALL_BYTES, _LARGE_BYTES = 256 << 10, 16 << 20
# Writes that a repeated batch leaves as they are, so many times, are those of a buffer or a cache.
_HARMLESS_REPEATS = 3

Call = Callable[[Any], Any]


def _is_record(kind: type) -> bool:
    """Whether its objects are data, unlike a tokenizer or a data set that a sample refers to."""
    if issubclass(kind, UserDict | types.SimpleNamespace):
        return True
    is_active = any(hasattr(kind, name) for name in ("__getitem__", "__iter__"))
    return not (is_active or is_constant(kind) or issubclass(kind, type)) and is_own(kind)


def _copies_itself(kind: type) -> bool:
    return issubclass(kind, _FLAT) or is_table(kind) or hasattr(kind, "getbands")


def _can_change(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return bool(value.flags.writeable)
    return (
        issubclass(kind, list | dict) or is_array(kind) or _copies_itself(kind) or _is_record(kind)
    )


def _inner(value: Any) -> list[Any]:
    """What it holds, or for a view, what it is a view of."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return [value.base] if value.flags.writeable else []
    if is_array(kind):
        return [value._base]
    if kind is memoryview:
        return [value.obj]
    if issubclass(kind, dict):
        return list(islice(value.values(), _MOST_ITEMS))
    if issubclass(kind, list | tuple):
        return list(value[:_MOST_ITEMS])
    return list(attributes_of(value).values()) if _is_record(kind) else []


def parts_within(value: Any, with_bases: bool = True) -> tuple[list[Any], Counter[int]]:
    """The objects that make it up, itself first, and by id how often the others refer to each."""
    parts, references = [value], Counter[int]()
    for part in parts:
        is_open = len(parts) < _MOST_PARTS and (with_bases or not is_array(type(part)))
        for inner in _inner(part) if is_open else ():
            if type(inner) not in SCALARS:
                references[id(inner)] += 1
                if references[id(inner)] == 1 and inner is not value:
                    parts.append(inner)
    return parts, references


def kept_parts(results: list[Any], given: list[Any], is_stored: Callable[[Any], bool]) -> list[Any]:
    """The changeable parts of a result to which something else refers, other than those `given`.

    Only the list `results` may hold the result. `is_stored` is asked of arrays and tensors.
    """
    parts, references = parts_within(results)
    # The count of an object that nothing else holds depends on the version of Python.
    parts.append(object())
    *counts, alone = map(sys.getrefcount, parts)
    theirs, kept = set(map(id, given)), []
    for part, count in list(zip(parts, counts, strict=False))[1:]:
        if id(part) in theirs or not (_can_change(part) or type(part) is tuple):
            continue
        is_held = count - alone > references[id(part)]
        if type(part) is tuple:
            kept += [part] if is_held and any(map(_can_change, parts_within(part)[0])) else []
        elif is_held or (is_array(type(part)) and is_stored(part)):
            kept.append(part)
    return kept


def share_memory(first: Any = None, second: Any = None) -> bool:
    """Whether two results have the same changeable object, or arrays at one address."""
    parts = (parts_within(result, with_bases=False)[0] for result in (first, second))
    for one, other in zip(*parts, strict=False):
        arrays = [as_array(part) for part in (one, other) if is_array(type(part))]
        starts = [each.ctypes.data for each in arrays if each is not None and each.flags.writeable]
        if (len(starts) == 2 and starts[0] == starts[1]) or (one is other and _can_change(one)):
            return True
    return False


def own_copy(value: Any, depth: int = 16) -> Any:
    """A copy of its data. Other objects are left alone, since they may be of any size."""
    kind = type(value)
    if kind in SCALARS or not depth:
        return value
    if issubclass(kind, np.ndarray):
        return value.copy("K") if value.flags.writeable else value
    if kind is dict:  # the usual sample, which would otherwise go through every check below
        return {
            key: item if type(item) in SCALARS else own_copy(item, depth - 1)
            for key, item in value.items()
        }
    if is_array(kind):
        return value.clone()
    if issubclass(kind, tuple):
        is_plain = kind is tuple or hasattr(kind, "_make")
        return like(value, [own_copy(item, depth - 1) for item in value]) if is_plain else value
    if _copies_itself(kind):
        return value.copy()
    if not (issubclass(kind, list | dict) or _is_record(kind)):
        return value
    other = copy.copy(value)
    if issubclass(kind, dict):
        if not SCALARS.issuperset(map(type, value.values())):
            for key, item in value.items():
                other[key] = own_copy(item, depth - 1)
    elif not issubclass(kind, list):
        for name, item in attributes_of(other).items():
            object.__setattr__(other, name, own_copy(item, depth - 1))
    elif not SCALARS.issuperset(map(type, value)):
        other[:] = [own_copy(item, depth - 1) for item in value]
    return other


class CallGuards:
    """The guard of each of a graph's nodes that calls the user's code."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._guards: dict[Node, CallGuard] = {}

    def of(self, node: Node) -> "CallGuard | None":
        guard = self._guards.get(node)
        if guard is None and node.user_code:
            guard = self._guards[node] = CallGuard(node, partial(self._may_be_written, node))
        return guard

    def back_up(self) -> None:
        """Without this call, no write is undone. Processes forked after it share the copies."""
        room = _BACKUP_BYTES
        for node in self._graph.nodes:
            is_flat_map = isinstance(node, Expansion) and node.kind is not OpKind.SOURCE
            if not (is_flat_map or node.runs_in_order) and (guard := self.of(node)):
                room -= guard.back_up(room)

    def _may_be_written(self, node: Node) -> bool:
        """Whether code that follows the node may change its results, the trainer's included."""
        carriers = {node}
        for reader in self._graph.nodes:
            if not carriers.isdisjoint(reader.inputs):
                if (guard := self.of(reader)) and guard.reach.may_write(in_libraries=True):
                    return True
                if guard or reader.name != "collate":
                    carriers.add(reader)
        return self._graph.output in carriers


class CallGuard:
    """Each batch of calls goes between `begin` and `end`."""

    def __init__(self, node: Node, may_be_written: Callable[[], bool]) -> None:
        self._node = node
        self._results_may_be_written = may_be_written
        # Whether each result is copied, for which calls must be made one by one.
        self.copies = False
        # A kept result is watched while the batch's other calls are made. A single call has none.
        self._copies_single_results = False
        self._unexamined = _FIRST_RESULTS
        self._examine_at = self._compare_at = 0.0
        self._is_alone = self._is_late = False
        # A result that its function has kept, and its checksum when it was returned.
        self._kept: tuple[Any, int | None] | None = None
        # What may be returned again and again, and how many references there were to all of it.
        self._buffers: list[Any] = []
        self._tensors: list[Any] = []
        self._references = 0
        self._epoch = -1
        self._stored: list[Stored] = []
        # Those whose writes are undone after each call: whole, or where the result shows.
        self._undone: list[Stored] = []
        self._undone_in_part: list[Stored] = []
        # Those that have been written to, with their checksums, while the batch is repeated.
        self._suspects: dict[Stored, int | None] = {}
        self.readings: Readings | None = None
        self.attempts = self._harmless_repeats = 0
        # For a batched function: its calls on several rows, and whether one drew random numbers.
        self.whole_calls, self.has_drawn = 0, False

    @cached_property
    def reach(self) -> Reach:
        return Reach(self._node.user_code)

    @cached_property
    def _may_write(self) -> bool:
        return self.reach.may_write(in_libraries=False)

    @cached_property
    def _copies_kept_results(self) -> bool:
        return self._may_write or self._results_may_be_written()

    @cached_property
    def _keeps_state(self) -> bool:
        """Whether the code notes what its arrays hold, which an undone write would belie."""
        data = (stored for stored in self._stored if not stored.is_only_an_order)
        own = {step.name for stored in data for step in stored.place.route}
        return bool(self.reach.state_names - own - {""})

    @cached_property
    def _held_arrays(self) -> list[Stored]:
        """Found after the first call, which may have made a buffer."""
        return stored_in(Reach(self._node.user_code))

    @property
    def wants_other_draws(self) -> bool:
        """Erasing a random patch adds up only if it is another patch the next time."""
        return bool(self._suspects) and self._can_undo(self._suspects)

    @property
    def undoes_writes(self) -> bool:
        """Whether the code writes to its data, so that each call must end before the next."""
        return bool(self._suspects or self._undone or self._undone_in_part)

    def shows_one_buffer(self, first: Any, second: Any) -> bool:
        """Whether two calls that ran together may have filled the same memory."""
        return self._may_write and share_memory(first, second)

    def back_up(self, room: int) -> int:
        """Returns the bytes that it took."""
        if not self._may_write:
            return 0
        held = (place.value for place in self.reach.places if place.key != "__dict__")
        self._buffers = [v for v in held if type(v) in (dict, list) or is_array(type(v))]
        del self._buffers[_MOST_BUFFERS:]
        # A view of a view refers to what that one does.
        bases = (b.base for b in self._buffers if isinstance(b, np.ndarray))
        self._buffers += [base for base in bases if isinstance(base, np.ndarray)]
        self._tensors = [buffer for buffer in self._buffers if hasattr(buffer, "_use_count")]
        is_iterable = isinstance(self._node, Expansion)
        self._stored, taken = stored_in(self.reach, with_any_list=is_iterable), 0
        for stored in sorted(self._stored, key=lambda each: each.cost):
            stored.remember(with_backup=taken + stored.cost <= room)
            taken += stored.cost * stored.has_backup
        if is_iterable and self._stored:
            undone = [s for s in self._stored if s.is_only_an_order or not self._keeps_state]
            self.readings = Readings([stored for stored in undone if stored.has_backup])
        return taken

    def begin(self, function: Call, count: int, epoch: int) -> Iterator[Call]:
        """What to call in the function's place, for each call in turn."""
        self._is_alone, self._is_late, self._kept = count == 1, False, None
        # Without workers, the trainer may have written to them since.
        is_new_epoch, self._epoch = epoch != self._epoch, epoch
        for stored in self._undone + self._undone_in_part:
            if (is_new_epoch or stored.cost <= _SMALL_BYTES) and stored.contents.has_changed():
                stored.remember(with_backup=True)
        if self.copies or (self._is_alone and self._copies_single_results):
            return repeat(partial(self._call_and_copy, function))
        if self._buffers:
            self._references = self._count_references()
        if self._unexamined <= 0 and time.perf_counter() >= self._examine_at:
            self._unexamined = 1
        return chain.from_iterable(self._runs_of_calls(function))

    def _runs_of_calls(self, function: Call) -> Iterator[Iterable[Call]]:
        """Once enough results are examined, the batch's other calls cost nothing extra."""
        while self._unexamined > 0:
            yield [partial(self._call_and_examine, function)]
        yield repeat(partial(self._call_and_copy, function) if self.copies else function)

    def _count_references(self) -> int:
        """A view refers to its array, so this grows with each result that shows a buffer."""
        of_views = sum(tensor._use_count() for tensor in self._tensors) if self._tensors else 0
        return sum(map(sys.getrefcount, self._buffers)) + of_views

    def call_whole(self, function: Callable[[], Any], epoch: int) -> Any:
        """For a call that makes a whole batch. Its samples may all be one buffer."""
        results = next(self.begin(lambda _: function(), 0, epoch))(None)
        if self._kept and type(results) is list and share_memory(*results[:2]):
            self.copies = True
        self._is_late = self.copies
        return results

    def _call_and_copy(self, function: Call, argument: Any) -> Any:
        result = None
        try:
            result = function(argument)
            return own_copy(result)
        finally:
            for stored in self._undone:
                stored.restore()
            for stored in self._undone_in_part:
                for part in parts_within(result, with_bases=False)[0]:
                    stored.restore_part(part)

    def _call_and_examine(self, function: Call, argument: Any) -> Any:
        began = time.perf_counter()
        # Taken first, since the function may move things out of its argument.
        given = parts_within(argument)[0]
        spent = time.perf_counter() - began
        results = [function(argument)]
        began = time.perf_counter()
        self._unexamined -= 1
        if type(results[0]) not in SCALARS and kept_parts(results, given, self._is_stored):
            if self._copies_kept_results:
                self.copies, self._unexamined = True, 0
            elif self._is_alone:
                self._copies_single_results, results[0] = True, own_copy(results[0])
            elif not self._kept:
                self._kept = results[0], checksum(results[0], only_spots=True)
            elif share_memory(self._kept[0], results[0]):
                self.copies = self._is_late = True
        now = time.perf_counter()
        self._examine_at = now + (spent + now - began) / _PART_OF_TIME
        return own_copy(results[0]) if self.copies else results[0]

    def _is_stored(self, array: Any) -> bool:
        """For an array over a tensor's memory or the reverse, whose owner has no count to go by."""
        is_bridged = is_array(type(array.base)) if isinstance(array, np.ndarray) else True
        if not is_bridged or isinstance(getattr(array, "base", None), np.ndarray):
            return False
        view = as_array(array)
        return view is not None and any(s.number_of(view) is not None for s in self._held_arrays)

    def end(self) -> bool:
        """Whether the batch's results are good. If not, its calls must be made again."""
        kept, self._kept = self._kept, None
        is_good = not self._is_late
        if kept and checksum(kept[0], only_spots=True) != kept[1]:
            self.copies, is_good = True, False
        if self._buffers and not self.copies and self._count_references() > self._references:
            self.copies, is_good = True, False
        if self._suspects:
            self._judge()
            return False
        if not self._stored:
            return is_good
        began = time.perf_counter()
        is_due = began >= self._compare_at
        watched = [s for s in self._stored if is_due or s.cost <= _SMALL_BYTES // 16]
        written = [s for s in watched if s not in self._undone and s.contents.has_changed()]
        if is_due:
            self._compare_at = began + (time.perf_counter() - began) / _PART_OF_TIME
        if written:
            self._note_writes(written)
        return is_good and not written

    def _note_writes(self, written: list[Stored]) -> None:
        self.copies, self._compare_at = True, 0.0
        self.attempts += 1
        for stored in written:
            if stored not in self._undone_in_part:
                self._suspects[stored] = checksum(stored.place.value)
                continue
            stored.restore()
            if stored.cost > _LARGE_BYTES:
                raise self._refusal(stored)
            self._undone_in_part.remove(stored)
            self._undone.append(stored)

    def _can_undo(self, written: Any) -> bool:
        return not self._keeps_state and all(stored.has_backup for stored in written)

    def _judge(self) -> None:
        """After the same calls were made again: writes that add up are undone from now on."""
        suspects = self._suspects
        growing = [s for s, before in suspects.items() if checksum(s.place.value) != before]
        if not growing and self.wants_other_draws and self._harmless_repeats < _HARMLESS_REPEATS:
            self._harmless_repeats += 1
            self.attempts += 1
            return
        self._suspects, self._harmless_repeats = {}, 0
        if growing and self._can_undo(suspects):
            for stored in suspects:
                stored.restore()
                is_small = stored.cost <= _SMALL_BYTES
                (self._undone if is_small else self._undone_in_part).append(stored)
            return
        for stored in growing:
            if not (self._keeps_state and stored.place.name in self.reach.state_names):
                raise self._refusal(stored)
        self._stored = [stored for stored in self._stored if stored not in suspects]

    def _refusal(self, stored: Stored) -> ArgumentError:
        return ArgumentError(
            f"{self._node.label} changes {stored.place.path} in place, so each reading of a sample "
            "would start from the last one's result. Take a .copy() or .clone() of the sample "
            "before changing it."
        )
