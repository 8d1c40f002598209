"""The repr of a built-in transform, which shows the arguments that it was made with."""

import enum
import functools
import os
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.batchify import BatchifyFunction

# The attribute that holds them as text. Fingerprints leave it out, since it changes no result.
SHOWN_ARGUMENTS = "_shown_arguments"


class ShowsArguments:
    """Only the arguments of Feedline's own constructors are noted. A user's could be anything."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("feedline.") and "__init__" in vars(cls):
            cls.__init__ = _noting_arguments(cls.__init__)  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self).get(SHOWN_ARGUMENTS, '')})"


def _noting_arguments(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def construct(self: Any, /, *positional: Any, **named: Any) -> None:
        # A base's constructor comes later. Text is kept, so that workers import nothing for it.
        if SHOWN_ARGUMENTS not in vars(self):
            by_name = (f"{name}={_shown(value)}" for name, value in named.items())
            vars(self)[SHOWN_ARGUMENTS] = ", ".join([*map(_shown, positional), *by_name])
        constructor(self, *positional, **named)

    return construct


class _Brief(reprlib.Repr):
    """Cuts long lists, and shows no addresses, which differ from run to run."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlist = self.maxtuple = 16
        self.maxstring = 100

    def repr_instance(self, value: Any, level: int) -> str:
        if isinstance(value, np.ndarray | np.generic):
            return self.repr1(value.tolist(), level)
        if isinstance(value, os.PathLike):
            return self.repr1(os.fspath(value), level)
        if value is None or isinstance(value, int | float | ShowsArguments | BatchifyFunction):
            return repr(value)
        if isinstance(value, enum.Enum):  # such as torchvision's for interpolation
            return self.repr1(value.value, level)
        kind = type(value).__name__
        return str(value if kind == "dtype" else getattr(value, "__name__", kind))


_shown = _Brief().repr
