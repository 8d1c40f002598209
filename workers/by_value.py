"""How to copy what scripts commonly define, where cloudpickle fails or loses a part of it."""

import contextlib
import dataclasses
import enum
import functools
import struct
import types
import typing
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_LRU_CACHE = type(functools.cache(int))
_SENTINELS = {id(getattr(dataclasses, name)): name for name in ("MISSING", "KW_ONLY")}


def reduce_unpicklable(value: Any) -> Any:
    """How to pickle one of the standard library's objects that need help, or else None."""
    kind = type(value)
    if issubclass(kind, functools.cached_property):
        state = {name: item for name, item in vars(value).items() if name != "lock"}
        return _cached_property, (kind, value.func), state
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):  # as in singledispatch
        return kind, (), None, None, iter(list(value.items()))
    if kind is functools.partialmethod:  # since Python 3.14
        return kind, (value.func,), vars(value)
    if kind is struct.Struct:
        return kind, (value.format,)
    if kind is contextlib._GeneratorContextManager and hasattr(value, "func"):  # not yet entered
        return kind, (value.func, value.args, value.kwds)
    if id(value) in _SENTINELS:
        return getattr, (dataclasses, _SENTINELS[id(value)])
    return None


def reduce_named(value: Any) -> Any:
    """How to copy an object that pickle would look up by its name, or None if there is no way."""
    kind: Any = type(value)
    if kind is _LRU_CACHE:
        return _lru_cache, (value.__wrapped__, value.cache_parameters()), _public_state(value)
    if kind is typing.NewType:
        return kind, (value.__name__, value.__supertype__), vars(value)
    if kind.__name__ in ("ParamSpec", "TypeVarTuple"):
        return kind, (value.__name__,)
    if kind.__name__ == "TypeAliasType":
        alias = functools.partial(kind, type_params=value.__type_params__)
        return alias, (value.__name__, value.__value__)
    return None


def complete_class(kind: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Add to cloudpickle's copy of a class what that leaves out."""
    make, arguments, state, _, _, set_state = reduced
    if issubclass(kind, enum.Enum):
        # Unlike iteration, this includes aliases and named combinations of flags.
        for name, member in kind.__members__.items():
            arguments[3][name] = member.value
            state[0].pop(name, None)
        # Such as the attributes that its `__init__` gave them.
        members = [(member, vars(member)) for member in kind.__members__.values()]
        return make, arguments, (set_state, state, members), None, None, _set_enum_state
    # Its instances would get a `__dict__`, and with one they can't return to the trainer.
    if "__slots__" in vars(kind) and not issubclass(kind, tuple):
        arguments[3]["__slots__"] = vars(kind)["__slots__"]
    return reduced


def complete_code(code: types.CodeType, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Keep the name of its file, which cloudpickle 3.1.3 drops and tracebacks need."""
    return _code, (*reduced, code.co_filename)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of all the functions and classes defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _code(make: Callable[..., types.CodeType], arguments: Any, filename: str) -> types.CodeType:
    return make(*arguments).replace(co_filename=filename)


def _public_state(cached: Any) -> dict[str, Any]:
    made_anew = ("cache_parameters", "__annotate__")
    return {name: item for name, item in vars(cached).items() if name not in made_anew}


def _lru_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _cached_property(kind: Any, function: Callable[[Any], Any]) -> Any:
    made = kind.__new__(kind)
    functools.cached_property.__init__(made, function)
    return made


def _set_enum_state(kind: type, whole: tuple[Any, ...]) -> None:
    set_state, state, members = whole
    set_state(kind, state)
    for member, attributes in members:
        vars(member).update(attributes)
