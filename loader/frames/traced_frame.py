"""The stand-in for a whole data frame, on which columns are read and assigned."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline.frames import across_rows
from feedline.frames.tracing import Expression, Traced, public

_METHODS_IN_PLACE = "insert", "pop", "update"


class TracedFrame(Traced):
    """Records what is done to a frame. Results that are frames are of this same class."""

    def __getattr__(self, name: str) -> Expression:
        return _Attribute(self, public(name))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and across_rows.is_by_position(key):
            raise across_rows.refusal("Picking rows by their place")
        trace = self._trace.then(operator.getitem, self, key)
        return type(self)(trace) if _selects_many(key) else Expression(trace)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._assign(None, key, value)

    def __delitem__(self, column: Any) -> None:
        self._trace = self.drop(columns=column)._trace

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        elif name in ("columns", "index"):
            self._trace = self.set_axis(value, axis=name)._trace
        else:
            self[name] = value

    def _assign(self, indexer: str | None, key: Any, value: Any) -> None:
        self._trace = self._trace.then(_assigned, self, indexer, key, value)


class _Attribute(Expression):
    """A column, a method or an indexer of the frame."""

    def __init__(self, owner: TracedFrame, name: str) -> None:
        super().__init__(owner._trace.then(getattr, owner, name))
        self._owner = owner
        self._name = name
        self._is_of_frame = True

    def _recorded(self, function: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
        return Expression(self._trace.then(function, *positional, **named))

    def __call__(self, *positional: Any, **named: Any) -> TracedFrame:
        if self._name in _METHODS_IN_PLACE:
            raise ArgumentError(
                f"{self._name}() works in place, and can't be traced. Use pipe[column] = ... or "
                "del pipe[column]."
            )
        return type(self._owner)(super().__call__(*positional, **named)._trace)

    def __getitem__(self, key: Any) -> Any:
        selection = super().__getitem__(key)
        keys = key if isinstance(key, tuple) else [key]
        is_frame = self._name in ("loc", "iloc") and all(map(_selects_many, keys))
        return type(self._owner)(selection._trace) if is_frame else selection

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._name not in ("loc", "iloc", "at", "iat"):
            raise ArgumentError(
                f"To change a part of a column, write pipe.loc[rows, {self._name!r}] = ..."
            )
        self._check_rows(key)
        self._owner._assign(self._name, key, value)


def _selects_many(key: Any) -> bool:
    return isinstance(key, list | slice | np.ndarray | Traced) or callable(key)


def _assigned(frame: Any, indexer: str | None, key: Any, value: Any) -> Any:
    # Before pandas 3 an indexer writes through to the data that a shallow copy shares.
    frame = frame.copy(deep=indexer is not None)
    (getattr(frame, indexer) if indexer else frame)[key] = value
    return frame
