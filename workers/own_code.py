"""Telling the user's code from that of libraries, and what its bytecode reads and writes."""

import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from feedline.workers.by_value import nested_code

# The second is the script's name in a process that multiprocessing has spawned.
MAIN = ("__main__", "__mp_main__")
# Methods that set an object up, which says nothing of what happens for each sample.
SET_UP = frozenset({"__init__", "__new__", "__post_init__", "__setstate__"})
# With one of these, code can read attributes that it doesn't name.
_REFLECTION = frozenset({"vars", "__dict__", "asdict", "astuple", "attrgetter", "format_map"})
_CHANGING_CONTAINERS = frozenset(
    {"add", "append", "clear", "extend", "insert", "pop", "popitem", "put", "remove"}
    | {"reverse", "setdefault", "update"}
)
_CHANGING_ARRAYS = frozenset(
    {"at", "copyto", "dst", "fill", "inplace", "out", "paste", "putmask", "putpixel", "readinto"}
    | {"shuffle", "sort", "thumbnail"}
)
_NAMED_LOADS = ("LOAD_ATTR", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_METHOD")
_STORES_INSIDE = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "STORE_ATTR")


def is_feedlines(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "feedline"


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def _is_installed(file: str) -> bool:
    return file.startswith(_library_folders()) or "site-packages" in file or "dist-packages" in file


def is_own_namespace(names: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the script, or of a module that isn't installed."""
    name, file = names.get("__name__"), names.get("__file__")
    if name in MAIN or is_feedlines(name):
        return name in MAIN
    if not isinstance(file, str):  # a namespace package has a path, and a built-in module neither
        file = next(iter(names.get("__path__") or ()), None)
    return isinstance(file, str) and not _is_installed(file)


def globals_of(module: Any) -> dict[str, Any]:
    """An ordinary look-up would make a lazy module load."""
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return names


def is_own(definition: Any) -> bool:
    """For a module, a function or a class."""
    kind = type(definition)
    if kind is types.FunctionType:  # its `__module__` may be that of a function that it wraps
        return is_own_namespace(definition.__globals__)
    if issubclass(kind, types.ModuleType):
        return is_own_namespace(globals_of(definition))
    name = definition.__module__
    if not isinstance(name, str):
        return False
    if (module := sys.modules.get(name)) is None:  # a class that came by value
        return any(type(m) is types.FunctionType and is_own(m) for m in vars(definition).values())
    return issubclass(type(module), types.ModuleType) and is_own(module)


class Reads(NamedTuple):
    """What a function and those within it look up."""

    globals: tuple[str, ...]
    # Each module that it imports when it is called, with its leading dots.
    imports: tuple[str, ...]
    is_reflective: bool


def _instructions(code: types.CodeType) -> Iterator[list[dis.Instruction]]:
    for each in nested_code(code):
        yield [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """All that may be an attribute's name, as a string given to `getattr` may."""
    names: list[str] = []
    for each in nested_code(code):
        names += each.co_names
        for constant in each.co_consts:
            texts = constant if type(constant) is tuple else (constant,)
            names += (text for text in texts if type(text) is str and text.isidentifier())
    return tuple(dict.fromkeys(names))


@functools.lru_cache(maxsize=4096)
def reads(code: types.CodeType) -> Reads:
    loaded, imports = list[str](), list[str]()
    is_reflective = not _REFLECTION.isdisjoint(names_in(code))
    for steps in _instructions(code):
        for number, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                loaded.append(step.argval)
            if step.opname == "LOAD_GLOBAL" and step.argval == "getattr":
                rest = (s for s in steps[number + 2 :] if s.opname != "LOAD_ATTR")
                is_reflective |= next(rest).opname != "LOAD_CONST"
            elif step.opname == "IMPORT_NAME":
                level, members = steps[number - 2].argval, steps[number - 1].argval
                name = "." * level + step.argval
                prefix = f"{name}." if step.argval else name
                imports += [name, *(prefix + member for member in members or ())]
                imports += [] if level or members else [name.partition(".")[0]]
    return Reads(tuple(dict.fromkeys(loaded)), tuple(imports), is_reflective)


@functools.lru_cache(maxsize=4096)
def state_kept_by(code: types.CodeType) -> frozenset[str]:
    """The globals, captured variables and attributes of `self` that it assigns to or fills."""
    kept = set()
    for steps in _instructions(code):
        # An expression begins where its first name does, which is how a store's target is found.
        last_named: dict[object, str] = {}
        for before, step in zip([steps[0], *steps], steps, strict=False):
            start = step.positions and (step.positions.lineno, step.positions.col_offset)
            is_load = step.opname in _NAMED_LOADS
            is_captured = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            is_of_self = step.opname == "STORE_ATTR" and before.argval in ("self", "cls")
            if step.opname == "STORE_GLOBAL" or is_captured or is_of_self:
                kept.add(step.argval)
            elif step.opname in _STORES_INSIDE or (is_load and step.argval in _CHANGING_CONTAINERS):
                kept.add(last_named.get(start, ""))
            if is_load and before.opname != "COPY":  # which is how `a.b += 1` reads its target
                last_named[start] = step.argval
    return frozenset(kept)


@functools.lru_cache(maxsize=4096)
def may_write(code: types.CodeType) -> bool:
    """Whether it has a statement or call of a kind that changes something in place."""
    names = names_in(code)
    if not (_CHANGING_CONTAINERS.isdisjoint(names) and _CHANGING_ARRAYS.isdisjoint(names)):
        return True
    if any(name.endswith("_") and not name.startswith("_") for name in names):  # as torch's do
        return True
    return any(
        step.opname in _STORES_INSIDE or (step.opname == "BINARY_OP" and step.argrepr[-1] == "=")
        for steps in _instructions(code)
        for step in steps
    )
