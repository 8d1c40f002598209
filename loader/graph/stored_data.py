"""Arrays and records that the user's code holds, with copies from which to undo its writes."""

import bisect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.workers import reach
from feedline.workers.contents import Contents, as_array, is_from_file
from feedline.workers.inheritance import Inheritance
from feedline.workers.reach import Place, Reach

Array = np.ndarray[Any, Any]

# Handling one more object takes about as long as copying this much.
_BYTES_AN_OBJECT = 2048
_MOST_OBJECTS = 200_000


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


class Stored:
    """One array, or one container of samples."""

    def __init__(self, place: Place, arrays: list[Array], records: list[dict[Any, Any]]) -> None:
        self.place = place
        self._arrays = sorted(arrays, key=_span)
        self._starts = [_span(array)[0] for array in self._arrays]
        self._records = {id(record): record for record in records}
        # What it takes to go through all of it, in bytes.
        self.cost = sum(a.nbytes for a in arrays) + _BYTES_AN_OBJECT * (len(arrays) + len(records))
        self._array_copies: list[Array] = []
        self._record_copies: dict[int, dict[Any, Any]] = {}
        self.has_backup = False

    def remember(self, with_backup: bool) -> None:
        """Take its present contents for the right ones."""
        self.contents = Contents(self.place.value, math.inf if with_backup else 0)
        self.has_backup = with_backup
        if with_backup:
            self._array_copies = [array.copy("K") for array in self._arrays]
            self._record_copies = {key: dict(record) for key, record in self._records.items()}

    def number_of(self, view: Array) -> int | None:
        """Which of its arrays this one lies in, if any."""
        number = bisect.bisect(self._starts, address(view)) - 1
        return number if number >= 0 and np.may_share_memory(self._arrays[number], view) else None

    def restore(self) -> None:
        for array, saved in zip(self._arrays, self._array_copies, strict=True):
            np.copyto(array, saved)
        for key in self._records:
            self._restore_record(key)

    def _restore_record(self, key: int) -> None:
        self._records[key].clear()
        self._records[key].update(self._record_copies[key])

    def restore_part(self, part: Any) -> None:
        """Only what this part of a result shows, and a record's own arrays."""
        if id(part) in self._records:
            self._restore_record(id(part))
            for field in filter(lambda each: reach.is_array(type(each)), part.values()):
                self.restore_part(field)
        view = as_array(part) if reach.is_array(type(part)) else None
        if view is None or (number := self.number_of(view)) is None:
            return
        array, saved = self._arrays[number], self._array_copies[number]
        (first, end), (start, stop) = _span(array), _span(view)
        if array.strides == saved.strides and end - first == array.nbytes and stop <= end:
            window = slice(start - first, stop - first)
            array.ravel("K").view(np.uint8)[window] = saved.ravel("K").view(np.uint8)[window]
        else:
            np.copyto(array, saved)


def stored_in(found: Reach) -> list[Stored]:
    """What can be written to, other than files and shared memory, which are meant for that."""
    stored, sharing, taken = [], Inheritance(for_own_workers=True), set[int]()
    for place in found.places:
        value, holder = place.value, place.holder
        is_data = (
            reach.is_array(type(value)) or type(value) in (list, tuple) or reach.is_long(value)
        )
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
            stored.append(Stored(place, arrays, records))
    return stored
