"""Checks of users' arguments, with messages that say what would be right."""

import numbers
import reprlib
from collections.abc import Sequence
from typing import Any, TypeVar

from feedline.errors import ArgumentError

T = TypeVar("T")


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


def function(name: str, value: T) -> T:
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
