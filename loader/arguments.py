"""Checks of users' arguments, with messages that say what would be right.

`call` checks named arguments against a signature, and converts those that come as strings.
"""

import ast
import contextlib
import difflib
import functools
import inspect
import numbers
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from feedline.errors import ArgumentError

T = TypeVar("T")

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_EXAMPLES: dict[Any, str] = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    tuple: "a tuple such as (3, 28, 28)",
    **dict.fromkeys((list, Sequence), "a list such as [1, 2]"),
    **dict.fromkeys((dict, Mapping), "a dict such as {'a': 1}"),
}


def integer(name: str, value: Any, minimum: int | None = 0) -> int:
    """`value` as an int; `name` is how the message refers to it, such as "batch: batch_size"."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or (minimum is not None and value < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise ArgumentError(f"{name} must be an integer{bound}, not {reprlib.repr(value)}.")
    return int(value)


def at_most(name: str, value: int, limit: int, remedy: str) -> None:
    if value > limit:
        raise ArgumentError(f"{name} is {value:,}, and the limit is {limit:,}. {remedy}")


def optional_integer(name: str, value: Any, minimum: int | None = 0) -> int | None:
    return None if value is None else integer(name, value, minimum)


def _is_defined_as(is_kind: Callable[[Any], bool], value: Any) -> bool:
    while isinstance(value, functools.partial):
        value = value.func
    return callable(value) and (is_kind(value) or is_kind(type(value).__call__))


def is_async(value: Any) -> bool:
    """Whether it is an `async def`, or an object whose `__call__` is one."""
    return _is_defined_as(inspect.iscoroutinefunction, value)


def is_async_at_all(value: Any) -> bool:
    """Async generators too."""
    return is_async(value) or _is_defined_as(inspect.isasyncgenfunction, value)


def refuse_async(name: str, value: Any, is_awaited: bool = False) -> None:
    is_generator = _is_defined_as(inspect.isasyncgenfunction, value)
    if is_generator or (not is_awaited and is_async(value)):
        raise ArgumentError(
            f"{name} is an async {'generator' if is_generator else 'def'}, which would never be "
            "awaited here. Do the waiting in an async def that returns its result, for map, "
            "filter, map_each or random_map (without batched=True), and pass a plain "
            "function here."
        )


def function(name: str, value: T, is_awaited: bool = False) -> T:
    refuse_async(name, value, is_awaited)
    if not callable(value):
        raise ArgumentError(
            f"{name} must be a function, not {reprlib.repr(value)}. "
            "Pass the function itself, without calling it."
        )
    return value


def choice(name: str, value: T, options: Sequence[object]) -> T:
    if value not in options:
        listed = ", ".join(map(repr, options))
        raise ArgumentError(f"{name} must be one of {listed}, not {reprlib.repr(value)}.")
    return value


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ArgumentError(f"{name} must be a number of seconds, not {reprlib.repr(value)}.")
    return float(value)


def named_parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    by_name = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
    parameters = inspect.signature(function).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.kind in by_name}


def suggestion(name: str, known: Iterable[str]) -> str:
    """The nearest known name, if one is near, and then all of them."""
    by_lower_case = {option.lower(): option for option in known}
    near = difflib.get_close_matches(name.lower(), by_lower_case, 1)
    guess = f"Did you mean {by_lower_case[near[0]]!r}? " if near else ""
    return f"{guess}It has: {', '.join(by_lower_case.values()) or 'none'}."


def refuse_unknown(owner: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise ArgumentError(
                f"{owner} doesn't support the argument {name!r}. {suggestion(name, known)}"
            )


def call(owner: str, function: Callable[..., Any], given: Mapping[str, Any]) -> Any:
    """`function(**given)`, with strings converted. `owner` is how messages refer to it."""
    parameters = named_parameters(function)
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    if Parameter.VAR_KEYWORD not in kinds:
        refuse_unknown(owner, given, list(parameters))
    for name, parameter in parameters.items():
        if parameter.default is Parameter.empty and name not in given:
            near = difflib.get_close_matches(name, given.keys() - parameters.keys(), 1)
            guess = f" Did you mean it by {near[0]!r}?" if near else ""
            raise ArgumentError(f"{owner} needs the argument {name!r}.{guess}")
    values = dict(given)
    for name, value in given.items():
        if isinstance(value, str) and name in parameters:
            annotation = _annotation(function, parameters[name])
            values[name] = _from_text(f"{owner}: {name}", value, annotation)
    return function(**values)


def _annotation(function: Callable[..., Any], parameter: Parameter) -> Any:
    """The declared type, or else that of the default value."""
    if parameter.annotation is not Parameter.empty:
        # One at a time, since another may name something imported only for type checkers.
        holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
        module = sys.modules.get(function.__module__)
        with contextlib.suppress(NameError):
            return get_type_hints(holder, vars(module) if module else {})["value"]
    has_typed_default = parameter.default is not Parameter.empty and parameter.default is not None
    return type(parameter.default) if has_typed_default else Any


def _from_text(name: str, text: str, annotation: Any) -> Any:
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    if text == "None" and NoneType in options:
        return None
    kinds = [get_origin(option) or option for option in options]
    if str in kinds or os.PathLike in kinds:
        return text
    for option, kind in zip(options, kinds, strict=True):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, KeyError, RecursionError):
            if kind is Literal:
                return {str(choice): choice for choice in get_args(option)}[text]
            if kind in _EXAMPLES:
                return _parsed(text.strip(), option, kind)
    if all(kind in _EXAMPLES or kind is NoneType for kind in kinds):
        expected = " or ".join(_EXAMPLES.get(kind, "None") for kind in kinds)
        raise ArgumentError(f"{name} must be {expected}, not {reprlib.repr(text)}.")
    return text


def _parsed(text: str, annotation: Any, kind: Any) -> Any:
    if kind is bool:
        return _TRUTHS[text.lower()]
    if kind in (int, float):
        return kind(text)
    value = ast.literal_eval(text)
    if not isinstance(value, dict if kind in (dict, Mapping) else tuple | list):
        raise TypeError
    if isinstance(value, dict):
        return value
    members = get_args(annotation) or (Any,)
    is_fixed = kind is tuple and get_args(annotation) and ... not in members
    members = members if is_fixed else members[:1] * len(value)
    for item, member in zip(value, members, strict=True):
        if member in (int, float) and type(item) not in (int, member):
            raise TypeError
    return value if kind is Sequence else kind(value)
