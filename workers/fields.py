"""Which fields of a dict or an object of options the pipe's code takes.

Options hold the learning rate and the step too, which change all the time and affect no sample.
"""

import types
from functools import cached_property
from typing import Any

from feedline.workers import own_code
from feedline.workers.reach import Place, Reach, is_options, is_written_by_user

_DEEPEST = 8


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
        is_own = own_code.is_own(holder if kind is types.ModuleType else kind)
        return _look_up(place) if is_own and not issubclass(kind, dict | type) else None


def _look_up(place: Place) -> str:
    assert place.holder
    return f"[{place.key}]" if type(place.holder.value) is dict else f".{place.key}"


def _is_record(kind: type) -> bool:
    return kind is dict or is_options(kind)


def _is_code(kind: Any, name: str) -> bool:
    """A method or a property reads other fields."""
    return kind is not dict and hasattr(type(getattr(kind, name, None)), "__get__")
