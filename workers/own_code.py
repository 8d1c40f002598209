"""Telling the user's code from that of libraries, and what its bytecode reads and writes."""

import dis
import functools
import importlib.util
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise, takewhile
from typing import Any, NamedTuple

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
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_VARIABLE = (*_LOADS_GLOBAL, "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_NAMED_LOADS = _LOADS_VARIABLE + _LOADS_ATTRIBUTE
_BUILDS_DICT = ("BUILD_MAP", "BUILD_CONST_KEY_MAP")
_STORES_INSIDE = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "STORE_ATTR")


def is_feedlines(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "feedline"


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return tuple(f"{sysconfig.get_path(kind)}/" for kind in ("stdlib", "purelib", "platlib"))


@functools.cache
def _is_installed(file: str) -> bool:
    is_in_packages = "/site-packages/" in file or "/dist-packages/" in file
    return is_in_packages or file.startswith(_library_folders())


def _location(names: Mapping[str, Any]) -> str | None:
    """A namespace package has only a path, and a built-in module not even that."""
    if not isinstance(file := names.get("__file__"), str):
        file = next(iter(names.get("__path__") or ()), None)
    return file if isinstance(file, str) else None


def is_library(module: str | None) -> bool:
    """Whether it is installed, so that its name and version say what its code is.

    It needn't be imported. One that has no file, such as a notebook's, is no library.
    """
    package = (module or "").partition(".")[0]
    if not package or package in MAIN or is_feedlines(package):
        return is_feedlines(package)
    if imported := sys.modules.get(package):
        file = _location(getattr(imported, "__dict__", {}))
    elif package.isidentifier() and (spec := importlib.util.find_spec(package)):
        origin = spec.origin if spec.has_location else None
        file = _location({"__file__": origin, "__path__": spec.submodule_search_locations})
    else:
        file = None
    return _is_installed(file) if file else package in sys.stdlib_module_names


def globals_of(module: Any) -> dict[str, Any]:
    """An ordinary look-up would make a lazy module load."""
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return names


def is_own(definition: Any) -> bool:
    """Whether a module, function or class is of the script, or of a module not installed."""
    kind = type(definition)
    if kind is types.FunctionType or issubclass(kind, types.ModuleType):
        # A function's `__module__` may be that of a function that it wraps.
        names = definition.__globals__ if kind is types.FunctionType else globals_of(definition)
        if (name := names.get("__name__")) in MAIN or is_feedlines(name):
            return name in MAIN
        return (file := _location(names)) is not None and not _is_installed(file)
    name = definition.__module__
    if not isinstance(name, str):
        return False
    if (module := sys.modules.get(name)) is None:  # a class that came by value
        return any(type(m) is types.FunctionType and is_own(m) for m in vars(definition).values())
    return issubclass(type(module), types.ModuleType) and is_own(module)


def look_up(module: Any, qualified_name: str) -> Any:
    """What pickle would find under that name in an imported module, or else None."""
    found = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


def captured_by(function: types.FunctionType) -> dict[str, Any]:
    """The variables of enclosing functions that it uses, but for those not yet assigned."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


class Import(NamedTuple):
    """An import statement. `module` has its leading dots."""

    module: str
    members: tuple[str, ...]

    @property
    def modules(self) -> list[str]:
        """All that it may bind."""
        prefix = self.module if self.module.endswith(".") else f"{self.module}."
        inner = [prefix + member for member in self.members]
        return [self.module, *(inner or [self.module.partition(".")[0]])]


class Reads(NamedTuple):
    """What a function and those within it look up."""

    globals: tuple[str, ...]
    # Each look-up, as `variable`, `.attribute` or `[key]`, with the one that is then made in its
    # value, or with None where that is used as a whole.
    uses: frozenset[tuple[str, str | None]]
    imports: tuple[Import, ...]
    is_reflective: bool


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of all the functions and classes defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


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


def _look_up(steps: Sequence[dis.Instruction]) -> str | None:
    """The attribute or the constant key that these steps begin by taking."""
    match [(step.opname, step.argval) for step in steps]:
        case [("LOAD_CONST", str(key)), ("BINARY_SUBSCR", _), *_]:
            return f"[{key}]"
        case [(operation, name), *_] if operation in _LOADS_ATTRIBUTE:
            return f".{name}"
    return None


def _uses(steps: Sequence[dis.Instruction]) -> Iterator[tuple[str, str | None]]:
    calls_getattr = any(step.argval == "getattr" for step in steps if step.opname in _NAMED_LOADS)
    for number, step in enumerate(steps):
        is_variable = step.opname in _LOADS_VARIABLE
        name = step.argval if is_variable else _look_up(steps[number : number + 2])
        if name:
            after = number + 1 + name.startswith("[")
            rest = steps[after : after + 5]
            taken = _look_up(rest)
            if taken == ".get" and (key := _key_given_to_get(rest[1:])):
                yield key, None
                taken = key
            yield name, taken
        elif step.opname == "IMPORT_FROM" or (calls_getattr and step.opname == "LOAD_CONST"):
            yield f".{step.argval}", None


def _key_given_to_get(steps: Sequence[dis.Instruction]) -> str | None:
    """If the key and the default are constants."""
    arguments = list(takewhile(lambda step: step.opname == "LOAD_CONST", steps))
    is_all = any(step.opname in ("PRECALL", "CALL") for step in steps[len(arguments) :][:1])
    is_text = arguments and type(arguments[0].argval) is str
    return f"[{arguments[0].argval}]" if is_all and is_text else None


@functools.lru_cache(maxsize=4096)
def reads(code: types.CodeType) -> Reads:
    loaded, uses, imports = list[str](), set[tuple[str, str | None]](), list[Import]()
    is_reflective = not _REFLECTION.isdisjoint(names_in(code))
    for steps in _instructions(code):
        uses.update(_uses(steps))
        for number, step in enumerate(steps):
            if step.opname in _LOADS_GLOBAL:
                loaded.append(step.argval)
            if step.opname == "LOAD_GLOBAL" and step.argval == "getattr":
                rest = (s for s in steps[number + 2 :] if s.opname != "LOAD_ATTR")
                is_reflective |= not any(s.opname == "LOAD_CONST" for s in islice(rest, 1))
            elif step.opname == "IMPORT_NAME":
                level, members = steps[number - 2].argval, steps[number - 1].argval
                imports.append(Import("." * level + step.argval, members or ()))
    return Reads(tuple(dict.fromkeys(loaded)), frozenset(uses), tuple(imports), is_reflective)


@functools.lru_cache(maxsize=4096)
def state_kept_by(code: types.CodeType) -> frozenset[str]:
    """The globals, captured variables and attributes of `self` that it assigns to or fills."""
    kept, selves = set(), ["self", "cls"]
    if code.co_argcount and code.co_qualname.rpartition(".")[0][-1:] not in ("", ">"):
        selves.append(code.co_varnames[0])  # a method's, under any name
    for steps in _instructions(code):
        # An expression begins where its first name does, which is how a store's target is found.
        last_named: dict[object, str] = {}
        for before, step in zip([steps[0], *steps], steps, strict=False):
            start = step.positions and (step.positions.lineno, step.positions.col_offset)
            is_load = step.opname in _NAMED_LOADS
            is_captured = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            is_of_self = step.opname == "STORE_ATTR" and before.argval in selves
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
    return any(map(_stores_into_others, nested_code(code)))


def _stores_into_others(code: types.CodeType) -> bool:
    """Filling a dict that it has just made, as in `sample["label"] = label`, doesn't count."""
    steps = next(_instructions(code))
    named, starred, keywords = inspect.getargs(code)
    made, others = set[object](), {*named, starred, keywords}
    for before, step in pairwise(steps):
        if "STORE_FAST" in step.opname:
            is_made = before.opname in _BUILDS_DICT and not step.is_jump_target
            names = step.argval if type(step.argval) is tuple else [step.argval]
            (made if is_made and step.opname == "STORE_FAST" else others).update(names)
    for number, step in enumerate(steps):
        if step.opname == "BINARY_OP" and step.argrepr[-1] == "=":
            return True
        if step.opname in _STORES_INSIDE:
            holder, key = steps[number - 2 : number]
            is_own_dict = holder.opname == "LOAD_FAST" and holder.argval in made - others
            if not (step.opname == "STORE_SUBSCR" and is_own_dict and key.opname == "LOAD_CONST"):
                return True
    return False
