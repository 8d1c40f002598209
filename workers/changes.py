"""Noticing that the trainer has changed something which the pipe's code reads.

Of options, only the fields that it takes count: the learning rate and the step affect no sample.
"""

import os
import time
import types
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from feedline.workers import module_state, own_code
from feedline.workers.contents import Contents, checksum, has_contents
from feedline.workers.inheritance import Inheritance
from feedline.workers.own_code import is_feedlines, is_own
from feedline.workers.reach import (
    CONTAINERS,
    SCALARS,
    Place,
    Reach,
    is_options,
    is_written_by_user,
    parts_of,
)
from feedline.workers.variables import ABSENT

_DEEPEST = 8
_FIRST_LOOK_SECONDS = 2
# Data that takes longer than this to compare in full is paid for out of an allowance, which
# is so many seconds at first, and grows by this part of the time that passes.
_FREE_SECONDS, _ALLOWANCE_SECONDS, _PART_OF_TIME = 0.005, 0.5, 0.02
# The private attributes in which Feedline's objects hold the user's data as it was given.
_GIVEN = "_data", "_columns"


class Fields:
    """Goes by the look-ups that follow each mention of the holder, such as `config["size"]`."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._uses: dict[str, set[str | None]] = {}

    def may_be_read(self, place: Place) -> bool:
        """Whether some way to it leads only through fields that are taken."""
        ways, seen = self._ways_to(place), set[int]()
        for way in filter(self._is_taken, ways):
            if not way.holder or issubclass(type(way.holder.value), type):
                return True
            if id(way.holder.value) not in seen:
                seen.add(id(way.holder.value))
                ways += self._ways_to(way.holder)
        return False

    @cached_property
    def _evaluates(self) -> bool:
        own = filter(is_written_by_user, self._reach.functions)
        return any({"globals", "eval"} & {*own_code.reads(f.__code__).globals} for f in own)

    def _ways_to(self, place: Place) -> list[Place]:
        return [place, *self._reach.other_places.get(id(place.value), ())]

    def _is_taken(self, place: Place) -> bool:
        if not place.holder or type(place.key) is not str or place.key.startswith("__"):
            return True
        taken = self._taken_from(place.holder)
        return taken is None or _look_up(place) in taken

    def _uses_of(self, mention: str) -> set[str | None]:
        if mention not in self._uses:
            word, codes = mention.strip(".[]"), (f.__code__ for f in self._reach.functions)
            self._uses[mention] = {
                taken
                for code in codes
                if not word.isidentifier() or word in (*own_code.names_in(code), *code.co_freevars)
                for name, taken in own_code.reads(code).uses
                if name == mention
            }
        return self._uses[mention]

    def _taken_from(self, place: Place, depth: int = _DEEPEST) -> set[str] | None:
        """None if some code may use all of it."""
        kind = type(place.value)
        if self._reach.reads_any_global or not depth or not _is_record(kind):
            return None
        found = set[str]()
        for way in self._ways_to(place):
            if (mention := self._mention(way, depth)) is None:
                return None
            for taken in self._uses_of(mention):
                is_key = taken and taken[0] == "["
                if not taken or is_key != (kind is dict) or _is_code(kind, taken[1:]):
                    return None
                found.add(taken)
        return found

    def _mention(self, place: Place, depth: int) -> str | None:
        """How code gets at it, if it can do so only by name."""
        if not place.holder or type(place.key) is not str:
            return None
        holder, kind = place.holder.value, type(place.holder.value)
        if kind is types.CellType:
            return None if place.name == place.key else str(place.name)
        if place.key.startswith("__"):
            return None
        if kind is types.FunctionType:
            is_plain = is_written_by_user(holder) and not self._evaluates
            return place.key if is_plain else None
        if _is_record(kind) and self._taken_from(place.holder, depth - 1) is not None:
            return _look_up(place)
        if is_options(kind) and not (callable(holder) or hasattr(kind, "__getitem__")):
            return None
        is_users = is_own(holder if kind is types.ModuleType else kind)
        return _look_up(place) if is_users and not issubclass(kind, dict | type) else None


def _look_up(place: Place) -> str:
    assert place.holder
    return f"[{place.key}]" if type(place.holder.value) is dict else f".{place.key}"


def _is_record(kind: type) -> bool:
    return kind is dict or is_options(kind)


def _is_code(kind: Any, name: str) -> bool:
    """A method or a property reads other fields."""
    return kind is not dict and hasattr(type(getattr(kind, name, None)), "__get__")


class Watch:
    """Remembers what can be reached from `roots`, to say later what of it differs.

    The search doesn't go into the objects that are `left_out`.
    """

    def __init__(self, roots: Sequence[Any], left_out: Sequence[Any] = ()) -> None:
        self._roots, self._left_out = roots, left_out
        self._allowance, self._looked_at = _ALLOWANCE_SECONDS, time.monotonic()
        self._remember()

    def _remember(self) -> None:
        self._reach = Reach(self._roots, left_out=self._left_out)
        self._fields = Fields(self._reach)
        self._parts: list[tuple[Place, dict[Any, Any], Any]] = []
        self._contents: list[tuple[Place, Contents]] = []
        seconds: float = _FIRST_LOOK_SECONDS
        for place in _watched(self._reach):
            if has_contents(place.value):
                self._contents.append((place, contents := Contents(place.value, seconds)))
                seconds = max(seconds - contents.seconds, _FREE_SECONDS / 10)
            parts = parts_of(place.value)
            if (read := self._read_parts(place.value, parts)) or _may_grow(place.value):
                self._parts.append((place, read, _identities(parts)))
        self._process = self._process_state()
        self._has_copies = False

    def _read_parts(self, holder: Any, parts: dict[Any, Any]) -> dict[Any, Any]:
        is_read = self._reach.is_read
        return {key: part for key, part in parts.items() if is_read(holder, key, part)}

    def _process_state(self) -> dict[str, object]:
        state: dict[str, object] = {
            f"{module}'s setting {name}": value
            for module, values in module_state.current_settings().items()
            for name, value in values.items()
            if module not in ("decimal", "sys")  # ordinary work changes these
        }
        if not self._reach.names.isdisjoint(("environ", "getenv")):
            state |= {f"os.environ[{name!r}]": os.environ.get(name) for name in self._reach.names}
        return state

    def first_change(self, counts_own_state: bool) -> str | None:
        """The name of something that has changed, if anything has.

        What the pipe's functions write to themselves, such as a cache, counts only with
        `counts_own_state`. It never does in shared memory, where the workers write to it.
        """
        now = self._process_state()
        if name := next((n for n, value in self._process.items() if now.get(n) != value), None):
            return name
        for place, was_empty in self._changed_parts():
            # Workers open their own handles at first use, and mustn't be given the trainer's.
            may_count = counts_own_state and not (was_empty and _is_handle(place.value))
            if (may_count or not self._is_own_state(place)) and self._fields.may_be_read(place):
                return place.path
        for place in filter(self._fields.may_be_read, self._changed_contents()):
            may_count = counts_own_state and not Inheritance(True).holds_shared_memory(place.value)
            if may_count or not self._is_own_state(place):
                return place.path
        if self._has_copies:
            self._remember()
        return None

    def _is_own_state(self, place: Place) -> bool:
        kept = self._reach.state_names
        return any(type(step.name) is str and step.name in kept for step in place.route)

    def _changed_parts(self) -> Iterator[tuple[Place, bool]]:
        """Each with whether there was nothing in its place before."""
        for place, before, identities in self._parts:
            if _identities(parts := parts_of(place.value)) == identities:
                continue
            now, is_ours = self._read_parts(place.value, parts), _is_feedlines_object(place.value)
            for key in before if is_ours else {**before, **now}:
                old, new = before.get(key, ABSENT), now.get(key, ABSENT)
                is_same = old is new or (is_ours and _is_private(key))
                if not is_same and not self._is_copy(old, new):
                    yield Place(new, key, place), old is None or old is ABSENT
            if issubclass(type(place.value), dict) and list(before) != list(now)[: len(before)]:
                yield place, False

    def _is_copy(self, old: Any, new: Any) -> bool:
        if type(old) is not type(new):
            return False
        # From now on it is the copy that may be changed.
        self._has_copies |= type(new) not in SCALARS
        first = checksum(old, _FIRST_LOOK_SECONDS)
        return first is not None and first == checksum(new, _FIRST_LOOK_SECONDS)

    def _changed_contents(self) -> Iterator[Place]:
        now = time.monotonic()
        self._allowance += (now - self._looked_at) * _PART_OF_TIME
        self._looked_at = now
        for place, contents in self._contents:
            cost = contents.seconds if contents.seconds > _FREE_SECONDS else 0
            in_full = cost <= self._allowance
            self._allowance -= cost * in_full
            if contents.has_changed(in_full):
                yield place


def _identities(parts: dict[Any, Any]) -> Any:
    """Not the parts themselves, since one that the pipe doesn't read may be a model to be freed."""
    return list(parts), list(map(id, parts.values()))


def _is_feedlines_object(value: Any) -> bool:
    return is_feedlines(type(value).__module__)


def _is_handle(value: Any) -> bool:
    return hasattr(type(value), "close") or issubclass(type(value), np.memmap)


def _is_private(key: Any) -> bool:
    return type(key) is str and key.startswith("_") and key not in _GIVEN


def _may_grow(value: Any) -> bool:
    return issubclass(type(value), (*CONTAINERS, types.CellType, types.ModuleType))


def _watched(reach: Reach) -> Iterator[Place]:
    """All but libraries' functions, and the indexes and caches of Feedline's own objects."""
    hidden: set[int] = set()
    for place in reach.places:
        value, kind, holder = place.value, type(place.value), place.holder
        is_inside = holder and (
            id(holder.value) in hidden
            or (_is_feedlines_object(holder.value) and _is_private(place.key))
        )
        if kind is types.FunctionType and not is_written_by_user(value):
            if is_feedlines(value.__module__):
                hidden.add(id(value))
        elif is_inside and not _may_be_given(value):
            hidden.add(id(value))
        elif not (issubclass(kind, type) and is_feedlines(value.__module__)):
            yield place


def _may_be_given(value: Any) -> bool:
    """Whether it is a function, a transform or a data set, as a user hands to a built-in one."""
    kind = type(value)
    is_data_set = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    is_plain = issubclass(kind, CONTAINERS) or has_contents(value)
    return callable(value) or is_own(kind) or (is_data_set and not is_plain)
