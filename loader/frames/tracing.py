"""Recording what users do to a stand-in for a frame, and doing it again to each real one."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from feedline.errors import ArgumentError
from feedline.frames.rows import checked_frame
from feedline.graph.node import Node

# With axis=1 these stay within a row. The first kind takes the axis as its first argument.
_AXIS_FIRST = """all any argmax argmin count cummax cummin cumprod cumsum idxmax idxmin kurt
    kurtosis max mean median min mode nunique prod product rank sem skew std sum var argsort"""
_AXIS_LATER = """agg aggregate bfill diff ffill interpolate pct_change quantile shift sort_index
    sort_values transform truncate take"""
_NO_AXIS = """asfreq asof autocorr backfill corr corrwith cov describe drop_duplicates duplicated
    equals ewm expanding factorize first first_valid_index get_dummies groupby head item last
    last_valid_index nlargest nsmallest pad pivot pivot_table reindex resample rolling sample
    searchsorted tail transpose unique unstack value_counts"""
_METHODS = {*_AXIS_FIRST.split(), *_AXIS_LATER.split(), *_NO_AXIS.split()}
_ATTRIBUTES = {"T", "size", "empty", "hasnans", "is_unique"}
_ATTRIBUTES |= {"is_monotonic_increasing", "is_monotonic_decreasing"}
# Their methods work on one cell at a time, although some have the same names.
_ACCESSORS = "str", "dt", "list", "struct"
# What these are indexed with is a label, a column or a place within each cell.
_NOT_BY_PLACE = *_ACCESSORS, "loc", "columns", "dtypes", "shape"
_METHODS_IN_PLACE = "insert", "pop", "update"
_CALL_IN_TEXT = re.compile(r"(?<!\.str)(?<!\.dt)\.(\w+)\(")


def _refusal(what: str) -> ArgumentError:
    return ArgumentError(
        f"{what} looks across rows, and would see only one frame at a time. Compute the value "
        "beforehand, or use map(fn) for one of each frame."
    )


def _check_call(
    owner: str, name: str, positional: Sequence[Any], named: Mapping[str, Any], is_frame: bool
) -> None:
    """`name` is a method, and `owner` the attribute that it was taken from, if any."""
    first = positional[0] if positional else None
    axis = named.get("axis", first if name in (*_AXIS_FIRST.split(), "dropna") else None)
    if name == "apply" and len(positional) > 1:
        axis = positional[1]
    is_in_row = isinstance(axis, int | str) and axis in (1, -1, "columns")
    if owner in _ACCESSORS:
        is_across = name == "get_dummies" or (name == "cat" and named.get("others", first) is None)
    elif name in ("query", "eval"):
        text = str(named.get("expr", first))
        is_across = not _METHODS.isdisjoint(_CALL_IN_TEXT.findall(text))
    elif name == "apply":
        is_across = is_frame and not is_in_row and not isinstance(first, np.ufunc)
    elif name == "dropna":
        is_across = is_in_row
    elif name == "fillna":
        is_across = named.get("method") is not None or named.get("limit") is not None
    elif name == "reindex":
        is_across = not is_in_row and (bool(positional) or "columns" not in named)
    else:
        is_across = name in _METHODS and not is_in_row and not isinstance(first, np.ufunc)
    if is_across:
        raise _refusal(f"{name}()")


def _is_by_position(rows: Any) -> bool:
    """Whether this key picks some rows by their place, which would be that in each frame."""
    if isinstance(rows, slice):
        return rows != slice(None)
    return isinstance(rows, int | np.integer | list | range | np.ndarray)


class TracedCall:
    """One recorded step: a function with its arguments, which are constants or earlier steps."""

    def __init__(self, call: Any) -> None:
        self.call = call


class _ResultIndex(int):
    """Where a step's result lies during a replay. The frame itself lies at 0."""


class Trace(NamedTuple):
    """A traced value: the node that gives the frames, and the last step that computes the value.

    With no step, the value is the frame itself.
    """

    frames: Node
    step: TracedCall | None = None

    def then(self, function: Callable[..., Any], /, *positional: Any, **named: Any) -> "Trace":
        """The trace of a call whose arguments may hold traced values."""
        call = _substituted((function, positional, named), self._step_of)
        return Trace(self.frames, TracedCall(call))

    def _step_of(self, value: Any) -> Any:
        if not isinstance(value, Traced):
            return value
        if value._trace.frames is not self.frames:
            raise ArgumentError(
                "A traced expression mixes the frames of two pipes. After an operation such as "
                "shuffle, filter or map, take the columns from the pipe that it returned."
            )
        return value._trace.step or _ResultIndex(0)


def _substituted(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: _substituted(field, change) for key, field in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_substituted(field, change) for field in value)
    return change(value)


class Replay:
    """Runs the recorded steps on one real frame.

    They are kept in a flat list, since pickling a long chain of them would recurse too deeply.
    """

    __name__ = "traced"

    def __init__(self, last: TracedCall) -> None:
        indices: dict[TracedCall, _ResultIndex] = {}
        self.calls: list[Any] = []
        waiting = [last]
        while waiting:
            step = waiting[-1]
            needed = [each for each in _leaves(step.call, TracedCall) if each not in indices]
            waiting += needed
            if not needed and waiting.pop() not in indices:
                indices[step] = _ResultIndex(len(self.calls) + 1)
                call = _substituted(step.call, lambda v: indices[v] if type(v) is TracedCall else v)
                self.calls.append(call)

    def __call__(self, frame: Any) -> Any:
        values = [checked_frame(frame)]
        for call in self.calls:
            function, positional, named = _substituted(
                call, lambda value: values[value] if type(value) is _ResultIndex else value
            )
            values.append(function(*positional, **named))
        return values[-1]


def _leaves(calls: Any, kind: type) -> list[Any]:
    """The functions and arguments of this kind in the calls."""
    leaves: list[Any] = []
    _substituted(calls, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


class Traced:
    """Records operators and NumPy's ufuncs."""

    _trace: Trace
    __hash__ = object.__hash__

    def _recorded(self, function: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
        return type(self)(self._trace.then(function, *positional, **named))

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" and options.get("axis") != 1:
            raise _refusal(f"{ufunc.__name__}.{method}()")
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._recorded(function, *inputs, **options)

    def __round__(self, digits: int = 0) -> Any:
        return self._recorded(round, self, digits)


def _add_operator(name: str, reflected: bool = False) -> None:
    function = getattr(operator, f"__{name}__")

    def record(self: Traced, *other: Any) -> Any:
        return self._recorded(function, *((*other, self) if reflected else (self, *other)))

    setattr(Traced, f"__r{name}__" if reflected else f"__{name}__", record)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    _add_operator(_name)
    _add_operator(_name, reflected=True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
    _add_operator(_name)


class Expression(Traced):
    """A value that is computed from each frame, such as a column."""

    # If it is an attribute: its name, and that of the attribute that has it.
    _name = _owner_name = ""

    def __getattr__(self, name: str) -> "Expression":
        step = self._trace.step
        if name == "codes" and step and "category" in _leaves(Replay(step).calls, str):
            raise _refusal('astype("category"), whose codes are used,')
        attribute = Expression(self._trace.then(getattr, self, _public(name)))
        attribute._name, attribute._owner_name = name, self._name
        return attribute

    def _check_rows(self, key: Any) -> None:
        rows = key[0] if isinstance(key, tuple) and key else key
        # A number or a list may also be a column, as in `str.split(expand=True)[0]`.
        is_place = self._name in ("iloc", "iat", "values") or isinstance(rows, slice)
        if is_place and self._name not in _NOT_BY_PLACE and _is_by_position(rows):
            raise _refusal("Picking rows by their place")
        if self._name == "shape" and key == 0:
            raise _refusal("shape[0]")

    def __getitem__(self, key: Any) -> Any:
        self._check_rows(key)
        return self._recorded(operator.getitem, self, key)

    def __call__(self, *positional: Any, **named: Any) -> Any:
        if named.get("inplace"):
            raise ArgumentError("A traced call can't work in place. Assign its result instead.")
        _check_call(self._owner_name, self._name, positional, named, isinstance(self, _Attribute))
        if self._name == "isin" and any(isinstance(value, Traced) for value in positional):
            raise _refusal("isin() of a column")
        return self._recorded(operator.call, self, *positional, **named)

    def __bool__(self) -> NoReturn:
        raise ArgumentError(
            "A traced value is not known until the pipe runs. Use &, | and ~ instead of and, or "
            "and not, or work on the real frames with .map(fn)."
        )

    def __iter__(self) -> NoReturn:
        raise ArgumentError(
            "A traced value is not a pipe. Assign it to a column, or work on the real frames with "
            ".map(fn)."
        )


def _public(name: str) -> str:
    """Refuse names with a leading underscore, which libraries probe for and must not find."""
    if name.startswith("_"):
        raise AttributeError(f"{name} is not traced. For a column, write pipe[{name!r}].")
    if name in _ATTRIBUTES:
        raise _refusal(f"The attribute {name} (a column would be pipe[{name!r}])")
    return name


class TracedFrame(Traced):
    """Records what is done to a frame. Results that are frames are of this same class."""

    def __getattr__(self, name: str) -> Expression:
        return _Attribute(self, _public(name))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and _is_by_position(key):
            raise _refusal("Picking rows by their place")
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
