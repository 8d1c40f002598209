"""Telling apart the kinds of objects, classes and members that descriptions treat differently."""

import functools
import inspect
import io
import os
import types
from itertools import chain
from typing import Any

from feedline.fingerprint.digests import digest_of_file
from feedline.workers.own_code import is_library, look_up

_IS_HEAP_TYPE = 1 << 9
# The objects of these modules hold the user's dicts, whose order counts.
_CONTAINER_MODULES = ("builtins", "collections", "functools", "argparse", "types", "feedline")
_CHANNEL_MODULES = ("multiprocessing", "queue", "_queue", "socket")
# The base classes from these modules read no attribute of a subclass's.
_IDLE_BASES = ("builtins", "abc", "typing", "torch.utils.data.dataset", "feedline.pipes")
_LONGEST_COLUMN = 1 << 22


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".replace("__mp_main__", "__main__")


def is_channel(value: Any) -> bool:
    """Whether it gives other things with time, or to whoever asks first."""
    if issubclass(kind := type(value), io.IOBase):
        return kind not in (io.BytesIO, io.StringIO)
    return any(base.__module__.partition(".")[0] in _CHANNEL_MODULES for base in kind.__mro__)


def is_foreign(kind: type) -> bool:
    """Whether it is a library's class that is more than a container."""
    return is_library(kind.__module__) and not kind.__module__.startswith(_CONTAINER_MODULES)


def is_compiled(kind: type) -> bool:
    return not kind.__flags__ & _IS_HEAP_TYPE


def columns_of(kind: type, values: list[Any]) -> list[list[Any]] | None:
    """The columns that hold all there is to these containers or plain objects, if any do."""
    if kind in (list, tuple, dict) or (issubclass(kind, tuple) and not kind.__dictoffset__):
        lengths = list(map(len, values))
        if sum(lengths) > _LONGEST_COLUMN:
            return None
        items = [list(chain.from_iterable(map(dict.values, values)))] if kind is dict else []
        return [lengths, list(chain.from_iterable(values)), *items]
    if issubclass(kind, os.PathLike) and is_library(kind.__module__):
        return [list(map(os.fspath, values))]
    if _is_plain_class(kind):
        return [list(map(vars, values))]
    return None


def _is_plain_class(kind: type) -> bool:
    """Whether its instances are pickled as their `__dict__` alone."""
    hooks = "__slots__", "__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__"
    bases = kind.__mro__[:-1]
    return bool(bases) and all(
        not is_library(base.__module__)
        and not is_compiled(base)
        and vars(base).keys().isdisjoint(hooks)
        for base in bases
    )


def has_only_users_code(kind: type) -> bool:
    """Whether it is a function or data set whose attributes no library's method reads."""
    bases = [base.__module__ for base in kind.__mro__ if is_library(base.__module__)]
    methods = {name for base in kind.__mro__ for name in vars(base)}
    return (
        not is_library(kind.__module__)
        and not methods.isdisjoint(("__call__", "__getitem__", "__iter__"))
        and all(module.startswith(_IDLE_BASES) for module in bases)
    )


def is_importable(definition: Any) -> bool:
    found = look_up(definition.__module__, definition.__qualname__)
    return getattr(found, "__func__", found) is definition


def is_made_by_dataclass(function: types.FunctionType) -> bool:
    return function.__name__.startswith("__") and function.__code__.co_filename == "<string>"


def members_of(namespace: Any) -> dict[str, Any]:
    """Those of a class or module, without the notes that Python keeps on it."""
    return {name: each for name, each in vars(namespace).items() if not _is_note(name, each)}


def _is_note(name: str, member: Any) -> bool:
    is_code = callable(member) or isinstance(member, classmethod | property)
    is_special = name.startswith("__") and name.endswith("__") and not is_code
    is_slot = type(member) is types.MemberDescriptorType
    return is_special or is_slot or name in ("_abc_impl", "__annotate__", "__annotate_func__")


def may_be_patched(attribute: Any) -> bool:
    """Whether a library's attribute is one that the user has put there."""
    is_definition = isinstance(attribute, type | types.FunctionType | functools.partial)
    return is_definition and not is_library(getattr(attribute, "__module__", None))


def compiled_file(module: Any) -> str:
    path = getattr(module, "__file__", None) or ""
    return f"#{digest_of_file(path)}" if path.endswith(".so") else ""


def is_only_data(holder: Any, field: str | None) -> bool:
    """Whether taking this attribute reads nothing else of its holder. None stands for all."""
    if field is None or inspect.isdatadescriptor(getattr(type(holder), field, None)):
        return False
    return field in vars(holder) or not hasattr(type(holder), field)
