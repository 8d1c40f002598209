"""Arrays and records that the user's code holds, with copies from which to undo its writes."""

import bisect
import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.workers import reach
from feedline.workers.contents import Contents, as_array, is_from_file
from feedline.workers.inheritance import Inheritance
from feedline.workers.reach import Place, Reach

Array = np.ndarray[Any, Any]

# Handling one more object takes about as long as copying this much.
_BYTES_AN_OBJECT, _BYTES_AN_ITEM = 2048, 8
_MOST_OBJECTS = 200_000
_WATCHED_PARTS = 2


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _span(array: Array) -> tuple[int, int]:
    """The addresses of its first byte and past its last."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = address(array)
    first = start + sum(step for step in reaches if step < 0)
    return first, start + sum(step for step in reaches if step > 0) + array.itemsize


def _members(value: Any) -> Iterator[Any]:
    """The arrays in an array or a container of samples, and the dicts among those samples."""
    level, count = [value], 0
    while level and (count := count + len(level)) <= _MOST_OBJECTS:
        inner: list[Any] = []
        for item in level:
            if reach.is_array(type(item)) or (type(item) is dict and item is not value):
                yield item
            if type(item) in reach.CONTAINERS and _may_hold_members(item):
                inner += (i for i in reach.items_of(item) if not reach.is_constant(type(i)))
        level = inner


def _may_hold_members(container: Any) -> bool:
    """Judged by some items, so that a long list of paths and labels isn't gone through."""
    items = list(reach.spread(container).values())
    items += [i for item in items if type(item) in (list, tuple) for i in item[:8]]
    return any(type(item) is dict or reach.is_array(type(item)) for item in items)


class _Copy(NamedTuple):
    arrays: list[Array]
    records: dict[int, dict[Any, Any]]
    items: list[Any]


class Stored:
    """One array, or one container of samples."""

    def __init__(self, place: Place, arrays: list[Array], records: list[dict[Any, Any]]) -> None:
        self.place = place
        self.is_only_an_order = not (arrays or records)
        self._arrays = sorted(arrays, key=_span)
        self._starts = [_span(array)[0] for array in self._arrays]
        self._records = {id(record): record for record in records}
        # What it takes to go through all of it, in bytes.
        self.cost = sum(a.nbytes for a in arrays) + _BYTES_AN_OBJECT * (len(arrays) + len(records))
        self.cost += _BYTES_AN_ITEM * len(place.value) if type(place.value) is list else 0
        self._backup = _Copy([], {}, [])
        self.has_backup = False

    def remember(self, with_backup: bool) -> None:
        """Take its present contents for the right ones."""
        self.contents = Contents(self.place.value, math.inf if with_backup else 0)
        self.has_backup = with_backup
        if with_backup:
            self._backup = self.copy()

    def copy(self) -> _Copy:
        return _Copy(
            [array.copy("K") for array in self._arrays],
            {key: dict(record) for key, record in self._records.items()},
            list(self.place.value) if type(self.place.value) is list else [],
        )

    def number_of(self, view: Array) -> int | None:
        """Which of its arrays this one lies in, if any."""
        number = bisect.bisect(self._starts, address(view)) - 1
        return number if number >= 0 and np.may_share_memory(self._arrays[number], view) else None

    def restore(self, copy: _Copy | None = None) -> None:
        """From the backup, unless another copy is given."""
        arrays, records, items = copy or self._backup
        for array, saved in zip(self._arrays, arrays, strict=True):
            np.copyto(array, saved)
        for key, fields in records.items():
            self._refill(key, fields)
        # A list with other items than before is a log or a cache, and no shuffled one.
        if items and sorted(map(id, items)) == sorted(map(id, self.place.value)):
            self.place.value[:] = items

    def _refill(self, key: int, fields: dict[Any, Any]) -> None:
        self._records[key].clear()
        self._records[key].update(fields)

    def restore_part(self, part: Any) -> None:
        """Only what this part of a result shows, and a record's own arrays."""
        if id(part) in self._records:
            self._refill(id(part), self._backup.records[id(part)])
            for field in filter(lambda each: reach.is_array(type(each)), part.values()):
                self.restore_part(field)
        view = as_array(part) if reach.is_array(type(part)) else None
        if view is None or (number := self.number_of(view)) is None:
            return
        array, saved = self._arrays[number], self._backup.arrays[number]
        (first, end), (start, stop) = _span(array), _span(view)
        if array.strides == saved.strides and end - first == array.nbytes and stop <= end:
            window = slice(start - first, stop - first)
            array.ravel("K").view(np.uint8)[window] = saved.ravel("K").view(np.uint8)[window]
        else:
            np.copyto(array, saved)


def stored_in(found: Reach, with_any_list: bool = False) -> list[Stored]:
    """What can be written to, other than files and shared memory, which are meant for that."""
    stored, sharing, taken = [], Inheritance(for_own_workers=True), set[int]()
    for place in found.places:
        value, holder = place.value, place.holder
        kind = type(value)
        is_data = reach.is_array(kind) or kind in (list, tuple) or reach.is_long(value)
        if not is_data or any(id(step.value) in taken for step in place.route):
            continue
        if holder and reach.is_long(holder.value):
            continue
        members = list(_members(value))
        records = [member for member in members if type(member) is dict]
        arrays = [
            array
            for member in members
            if type(member) is not dict and (array := as_array(member)) is not None
            if array.flags.writeable and array.size and not array.dtype.hasobject
            if not is_from_file(array) and not sharing.holds_shared_memory(array)
        ]
        if arrays or records:
            taken.add(id(value))
        if arrays or records or (with_any_list and kind is list):
            stored.append(Stored(place, arrays, records))
    return stored


class Readings:
    """Lets each reading of an iterable start from the data as it was, and keep its own changes.

    An `__iter__` may shuffle its list in place, and one process may be in several epochs at once.
    """

    def __init__(self, stored: list[Stored]) -> None:
        self._unwritten = stored
        # Only what a reading was seen to write to is put back, since the trainer may write too.
        self._written: list[Stored] = []
        self._current: weakref.ref[object] | None = None
        self._set_aside = weakref.WeakKeyDictionary[object, list[tuple[Stored, _Copy]]]()
        self._parts_to_watch = _WATCHED_PARTS

    def before_part(self, reading: object) -> None:
        for stored in self._unwritten if self._parts_to_watch else ():
            if stored.contents.has_changed():
                stored.remember(with_backup=True)
        current = self._current and self._current()
        if current is reading:
            return
        if current:
            self._set_aside[current] = [(stored, stored.copy()) for stored in self._written]
            self.restore()
        for stored, copy in self._set_aside.pop(reading, ()):
            stored.restore(copy)
        self._current = weakref.ref(reading, self.restore)

    def after_part(self) -> None:
        if self._parts_to_watch:
            self._parts_to_watch -= 1
            self._written += [stored for stored in self._unwritten if stored.contents.has_changed()]
            self._unwritten = [stored for stored in self._unwritten if stored not in self._written]

    def restore(self, ended: object = None) -> None:
        """Undo the present reading's writes."""
        for stored in self._written:
            stored.restore()
