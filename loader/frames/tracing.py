"""Recording what users do to a stand-in for a frame, and doing it again to each real one."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from feedline.errors import ArgumentError
from feedline.frames import across_rows
from feedline.frames.rows import checked_frame
from feedline.graph.node import Node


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
        return Trace(
            self.frames, TracedCall(_substituted((function, positional, named), self._step_of))
        )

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
        self._calls: list[Any] = []
        waiting = [last]
        while waiting:
            step = waiting[-1]
            needed = [earlier for earlier in _steps_in(step.call) if earlier not in indices]
            waiting += needed
            if not needed and waiting.pop() not in indices:
                indices[step] = _ResultIndex(len(self._calls) + 1)
                self._calls.append(
                    _substituted(step.call, lambda v: indices[v] if type(v) is TracedCall else v)
                )

    def __call__(self, frame: Any) -> Any:
        values = [checked_frame(frame)]
        for call in self._calls:
            function, positional, named = _substituted(
                call, lambda value: values[value] if type(value) is _ResultIndex else value
            )
            values.append(function(*positional, **named))
        return values[-1]


def _steps_in(call: Any) -> list[TracedCall]:
    leaves: list[Any] = []
    _substituted(call, leaves.append)
    return [leaf for leaf in leaves if type(leaf) is TracedCall]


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
            raise across_rows.refusal(f"{ufunc.__name__}.{method}()")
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

    # If it is an attribute: its name, that of the attribute that has it, and whether a frame does.
    _name = _owner_name = ""
    _is_of_frame = False

    def __getattr__(self, name: str) -> "Expression":
        if name == "codes" and self._finds_categories():
            raise across_rows.refusal('astype("category"), whose codes are used,')
        attribute = Expression(self._trace.then(getattr, self, public(name)))
        attribute._name, attribute._owner_name = name, self._name
        return attribute

    def _finds_categories(self) -> bool:
        leaves: list[Any] = []
        _substituted(self._trace.step and Replay(self._trace.step)._calls, leaves.append)
        return any(isinstance(leaf, str) and leaf == "category" for leaf in leaves)

    def _check_rows(self, key: Any) -> None:
        rows = key[0] if isinstance(key, tuple) and key else key
        # A number or a list may also be a column, as in `str.split(expand=True)[0]`.
        is_place = self._name in ("iloc", "iat", "values") or isinstance(rows, slice)
        if (
            is_place
            and self._name not in across_rows.NOT_BY_PLACE
            and across_rows.is_by_position(rows)
        ):
            raise across_rows.refusal("Picking rows by their place")
        if self._name == "shape" and key == 0:
            raise across_rows.refusal("shape[0]")

    def __getitem__(self, key: Any) -> Any:
        self._check_rows(key)
        return self._recorded(operator.getitem, self, key)

    def __call__(self, *positional: Any, **named: Any) -> Any:
        if named.get("inplace"):
            raise ArgumentError("A traced call can't work in place. Assign its result instead.")
        across_rows.check_call(self._owner_name, self._name, positional, named, self._is_of_frame)
        if self._name == "isin" and any(isinstance(value, Traced) for value in positional):
            raise across_rows.refusal("isin() of a column")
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


def public(name: str) -> str:
    """Refuse names with a leading underscore, which libraries probe for and must not find."""
    if name.startswith("_"):
        raise AttributeError(f"{name} is not traced. For a column, write pipe[{name!r}].")
    if name in across_rows.ATTRIBUTES:
        raise across_rows.refusal(f"The attribute {name} (a column would be pipe[{name!r}])")
    return name
