"""Finding all that a pipe's functions and data sets can read, without running any of their code."""

import contextlib
import dataclasses
import enum
import functools
import gc
import importlib.util
import pathlib
import random
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from feedline.workers import own_code
from feedline.workers.own_code import MAIN, SET_UP, globals_of, is_feedlines, is_own

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
CONTAINERS = list, tuple, dict, deque
# A container with more items than the first may be a data set's samples, which aren't gone through.
# Of one with more than the second, evenly spaced items say what it holds.
_FEW_ITEMS, _MANY_ITEMS = 64, 4096
_DATA_DEPTH = 6
_NEAR_OBJECTS, _MOST_OBJECTS = 5000, 100_000
_NOT_RUN = SET_UP | {"__reduce__", "__reduce_ex__", "__getstate__", "__repr__", "__del__"}
_NOT_RUN |= {"__setattr__", "__delattr__", "__setitem__", "__delitem__", "__init_subclass__"}
_NOT_RUN |= {"__copy__", "__deepcopy__", "__dir__"}
# The objects of these packages change by themselves, and in no way that a sample shows.
_MACHINERY = frozenset(
    {"_io", "_thread", "asyncio", "concurrent", "logging", "multiprocessing", "queue", "socket"}
    | {"threading", "tqdm", "weakref", "_weakrefset", "pyarrow", "fsspec", "botocore", "urllib3"}
)
_METHODS = types.FunctionType, property, staticmethod, classmethod, functools.cached_property
# What wraps a function, with the attribute that holds it.
WRAPPERS: dict[type, str] = {property: "fget"}
WRAPPERS |= dict.fromkeys((staticmethod, classmethod, types.MethodType), "__func__")
WRAPPERS |= dict.fromkeys((functools.partial, functools.partialmethod), "func")
# The key of an object's class among its parts.
CLASS = "__class__"


class Place(NamedTuple):
    """A value, and the way by which it was found."""

    value: Any
    key: Any
    holder: "Place | None"
    # Beyond a module, a long container or the nearest objects.
    is_far: bool = False

    @property
    def route(self) -> Iterator["Place"]:
        """Itself, its holder, and so on."""
        place: Place | None = self
        while place:
            yield place
            place = place.holder

    @property
    def path(self) -> str:
        """As the user would write it, such as `settings.SIZE` or `Photos.transform.size`."""
        steps = ""
        for place in self.route:
            if place.holder is None:
                break
            key, holder = place.key, place.holder.value
            kind = type(holder)
            if issubclass(kind, types.ModuleType):
                return f"{globals_of(holder).get('__name__')}.{key}{steps}"
            if issubclass(kind, type):
                return f"{holder.__name__}.{key}{steps}"
            if kind is types.CellType:
                return f"{place.name}{steps}"
            if kind is types.FunctionType and key in own_code.names_in(holder.__code__):
                module = holder.__globals__.get("__name__")
                return f"{key}{steps}" if module in MAIN else f"{module}.{key}{steps}"
            if key == "__self__":
                break
            if issubclass(kind, CONTAINERS):
                is_shown = type(key) is int or (type(key) is str and key.isidentifier())
                steps = f"[{key!r}]{steps}" if is_shown else f"[...]{steps}"
            else:
                steps = f".{key}{steps}"
        is_named = issubclass(type(place.value), type | types.FunctionType)
        return str((place.value if is_named else type(place.value)).__name__) + steps

    @property
    def name(self) -> Any:
        """Its key, or the name of a captured variable."""
        cell = self.holder
        if cell and type(cell.value) is types.CellType and cell.holder and cell.holder.holder:
            with contextlib.suppress(AttributeError):  # a cell that no function holds
                return cell.holder.holder.value.__code__.co_freevars[cell.key]
        return self.key


def is_generator(value: Any) -> bool:
    """Whether it is a random generator that can be seeded."""
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, random.Random | np.random.RandomState | np.random.Generator):
        return not issubclass(kind, random.SystemRandom)
    return kind is getattr(torch, "Generator", None)


def global_generators() -> list[Any]:
    """Those behind the functions of `random`, NumPy and, once it is imported, torch."""
    draws: list[Any] = [random.random, np.random.random_sample]
    torchs = getattr(sys.modules.get("torch"), "default_generator", None)
    return [draw.__self__ for draw in draws] + ([torchs] if torchs else [])


def is_array(kind: type) -> bool:
    """NumPy's or torch's."""
    return issubclass(kind, (np.ndarray, getattr(sys.modules.get("torch"), "Tensor", np.ndarray)))


def is_constant(kind: type) -> bool:
    return kind in SCALARS or issubclass(kind, np.generic | np.dtype | pathlib.PurePath | enum.Enum)


def is_options(kind: type) -> bool:
    """Whether its objects are only their attributes, as parsed arguments are."""
    # Every job would wait for an import of argparse.
    parsed = getattr(sys.modules.get("argparse"), "Namespace", types.SimpleNamespace)
    is_namespace = issubclass(kind, (parsed, types.SimpleNamespace))
    return (is_namespace or dataclasses.is_dataclass(kind)) and not hasattr(kind, "__getattr__")


def is_table(kind: type) -> bool:
    return hasattr(kind, "iloc")


def is_long(value: Any) -> bool:
    """Whether it is a container whose items aren't all gone through."""
    if not issubclass(type(value), CONTAINERS) or len(items := items_of(value)) <= _FEW_ITEMS:
        return False
    return len(items) > _MANY_ITEMS or _is_data(list(items))


def items_of(container: Any) -> Any:
    return dict.values(container) if issubclass(type(container), dict) else container


def spread(container: Any, count: int = _FEW_ITEMS) -> dict[Any, Any]:
    """About so many of its items, evenly spaced, by their keys."""
    stride = len(container) // count + 1
    if issubclass(type(container), dict):
        return dict(islice(dict.items(container), 0, None, stride))
    items = islice(container, 0, None, stride) if type(container) is deque else container[::stride]
    return dict(zip(range(0, len(container), stride), items, strict=False))


def _is_data(items: list[Any]) -> bool:
    """Whether they are only constants and arrays, and containers of those."""
    for _ in range(_DATA_DEPTH):
        kinds = {k for k in set(map(type, items)) if not (is_constant(k) or is_array(k))}
        if not kinds or not kinds.issubset(CONTAINERS):
            return not kinds
        inner = [item for item in items if type(item) in kinds][:_MANY_ITEMS]
        items = [i for each in inner for i in islice(items_of(each), _FEW_ITEMS)]
    return False


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its `__dict__` and its slots. Its own `__getattr__` could do anything."""
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(member) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


def parts_of(value: Any) -> dict[Any, Any]:
    """What it refers to directly, by name or key. Of a long container, only some items."""
    kind = type(value)
    if is_constant(kind) and not (issubclass(kind, enum.Enum) and is_own(kind)):
        return {}
    if issubclass(kind, types.ModuleType):
        return {name: part for name, part in globals_of(value).copy().items() if name[:2] != "__"}
    if issubclass(kind, type):
        return {**vars(value), "__bases__": value.__bases__}
    if kind is types.FunctionType:
        return _parts_of_function(value)
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # an empty cell
            return {"cell_contents": value.cell_contents}
        return {}
    if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        return {"__self__": value.__self__, "__func__": getattr(value, "__func__", None)}
    if kind is types.MappingProxyType:
        return {"mapping": gc.get_referents(value)[0]}
    if issubclass(kind, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if issubclass(kind, property):
        return {"fget": value.fget}
    if issubclass(kind, staticmethod | classmethod):
        return {"__func__": value.__func__}
    if issubclass(kind, CONTAINERS):
        items = spread(value, _FEW_ITEMS if is_long(value) else sys.maxsize)
        return items if kind in CONTAINERS else {**items, **attributes_of(value), CLASS: kind}
    if is_array(kind) or is_table(kind) or is_generator(value) or is_machinery(kind):
        return {}
    return {**attributes_of(value), CLASS: kind}


def is_machinery(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _MACHINERY


def _parts_of_function(function: types.FunctionType) -> dict[str, Any]:
    code, known = function.__code__, function.__globals__
    names: Iterable[str] = code.co_names
    if is_written_by_user(function):
        names = own_code.reads(code).globals
        if "globals" in names or "eval" in names:
            names = [name for name in known if name[0] != "_"]
    return {
        **{name: known[name] for name in names if name in known},
        "__closure__": function.__closure__,
        "__defaults__": function.__defaults__,
        "__kwdefaults__": function.__kwdefaults__,
        "__code__": code,
        "__dict__": vars(function),
    }


def is_written_by_user(function: types.FunctionType) -> bool:
    """Code that was given to `exec` counts too."""
    return is_own(function) or "__file__" not in function.__globals__


def _runs_for_samples(function: types.FunctionType) -> bool:
    is_ours = is_feedlines(function.__globals__.get("__name__"))
    return function.__code__.co_name not in SET_UP and not is_ours


def _is_setting(name: str, value: Any, is_of_module: bool) -> bool:
    """Whether a library's attribute looks like one that is there for users to set."""
    return type(value) in SCALARS and name[0] != "_" and (name.isupper() or not is_of_module)


class Reach:
    """The places that can be reached from `roots`, nearest first.

    Of a module or a class, and of the user's objects, only the attributes count that some function
    on the way names. With `is_thorough`, all attributes of classes and objects do.
    """

    def __init__(
        self, roots: Sequence[Any], is_thorough: bool = False, left_out: Sequence[Any] = ()
    ) -> None:
        self.places: list[Place] = []
        self.names: set[str] = set()
        self.functions: list[types.FunctionType] = []
        # The modules that functions import when they are called, and that nothing has imported yet.
        self.missing_modules: set[str] = set()
        self._is_thorough = self._is_reflective = is_thorough
        self.reads_any_global = False
        self._seen = set(map(id, left_out))
        # By id, the further ways to an object that is among the places.
        self.other_places: defaultdict[int, list[Place]] = defaultdict(list)
        self._near = deque(Place(root, number, None) for number, root in enumerate(roots))
        self._far, self._imported = deque[Place](), deque[Place]()
        self._unnamed: defaultdict[str, list[Place]] = defaultdict(list)
        while waiting := self._near or self._far or self._imported:
            if id((place := waiting.popleft()).value) not in self._seen:
                self._seen.add(id(place.value))
                self.places.append(place)
                if len(self.places) < _MOST_OBJECTS:
                    self._open(place)
            elif not issubclass(type(place.value), type):
                self.other_places[id(place.value)].append(place)
            elif place.key != CLASS:
                self._note_call_of(place)

    @functools.cached_property
    def state_names(self) -> set[str]:
        """The variables and attributes in which the functions keep something, such as a cache."""
        return {
            name
            for function in filter(_runs_for_samples, self.functions)
            for name in own_code.state_kept_by(function.__code__)
            if type(function.__globals__.get(name)) is not types.ModuleType  # as in `np.append`
        }

    def may_write(self, in_libraries: bool) -> bool:
        """Whether anything on the way looks as if it changed an object in place."""
        callables = (place.value for place in self.places if callable(place.value))
        if any(parts_of(each).get("inplace") is True for each in callables):
            return True
        functions = (f for f in self.functions if in_libraries or is_written_by_user(f))
        return any(own_code.may_write(f.__code__) for f in filter(_runs_for_samples, functions))

    def is_read(self, holder: Any, key: Any, value: Any) -> bool:
        """Whether this part of `holder` counts, given the functions that have been found."""
        kind = type(holder)
        if issubclass(kind, types.ModuleType):
            if key not in self.names:
                return self.reads_any_global and is_own(holder)
            return is_own(holder) or _is_setting(key, value, True) or is_patch(value)
        if kind is types.FunctionType:
            if key not in holder.__globals__ or is_written_by_user(holder):
                return True
            return is_patch(value) or (self._is_thorough and _is_beside(holder, value))
        if issubclass(kind, type):
            return self._is_read_of_class(holder, key, value)
        is_namespace = kind.__name__ in ("Namespace", "SimpleNamespace")
        if issubclass(kind, CONTAINERS) or not (is_namespace or is_own(kind)):
            return True
        return key in self.names or key == CLASS or self._is_reflective

    def _is_read_of_class(self, kind: type, name: str, value: Any) -> bool:
        is_method = issubclass(type(value), _METHODS)
        if name.startswith(("__", "_abc_")) and not is_method:
            return name == "__bases__" or (name == "__call__" and is_own(kind))
        if self._is_thorough:
            return True
        if not (is_method or is_own(kind) or _is_setting(name, value, False)):
            return False
        if name.startswith("__"):
            return name not in _NOT_RUN
        return name in self.names or (self._is_reflective and is_own(kind))

    def _open(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if kind is types.FunctionType:
            self._learn_from(value)
        parts = parts_of(value)
        if is_many := is_long(value):
            some = list(parts.values())
            if _is_data(some):
                return
            if any(map(is_generator, some + gc.get_referents(*some, *gc.get_referents(*some)))):
                parts = spread(value, sys.maxsize)
        for number, (key, part) in enumerate(parts.items()):
            if type(part) in SCALARS:
                continue
            is_far = place.is_far or is_many or len(self._seen) > _NEAR_OBJECTS
            is_far = is_far or _leads_far(value, number, key, part)
            self._add(Place(part, key, place, is_far), value)
        if place.key != CLASS and issubclass(kind, type):
            self._note_call_of(place)

    def _add(self, place: Place, holder: Any) -> None:
        """A part that doesn't count yet is put aside until some function names it."""
        if not self.is_read(holder, place.key, place.value):
            if type(place.key) is str:
                self._unnamed[place.key].append(place)
            return
        is_global = type(holder) is types.FunctionType and place.key in holder.__globals__
        if place.is_far and is_global and not (is_written_by_user(holder) or is_patch(place.value)):
            return  # or else the search would go through whole libraries
        (self._far if place.is_far else self._near).append(place)

    def _note_call_of(self, place: Place) -> None:
        """A class that is held or named may be called. One that is only inherited from isn't."""
        if place.holder and place.holder.key == "__bases__":
            return
        for kind in filter(is_own, place.value.__mro__):
            for name in sorted(SET_UP & vars(kind).keys()):
                self._far.append(Place(vars(kind)[name], name, place, True))

    def _learn_from(self, function: types.FunctionType) -> None:
        self.functions.append(function)
        if is_feedlines(function.__globals__.get("__name__")):
            return
        names = [name for name in own_code.names_in(function.__code__) if name not in self.names]
        self.names.update(names)
        if is_written_by_user(function):
            reads = own_code.reads(function.__code__)
            is_run = function.__code__.co_name not in _NOT_RUN
            if reads.is_reflective and is_run and not self.reads_any_global:
                self._is_reflective = self.reads_any_global = True
                names = list(self._unnamed)
            for name in (name for each in reads.imports for name in each.modules):
                self._note_import(name, function.__globals__.get("__package__"))
        for name in names:
            for found in self._unnamed.pop(name, ()):
                assert found.holder
                self._add(found._replace(is_far=True), found.holder.value)

    def _note_import(self, name: str, package: str | None) -> None:
        with contextlib.suppress(ImportError):  # a relative import outside any package
            name = importlib.util.resolve_name(name, package)
            if issubclass(type(module := sys.modules.get(name)), types.ModuleType):
                self._imported.append(Place(module, name, None, True))
            else:
                self.missing_modules.add(name)


def is_patch(value: Any) -> bool:
    """Whether it is the user's own code, where that is found in a library."""
    kind = type(value)
    if kind is types.FunctionType or issubclass(kind, type):
        return is_own(value)
    if kind in WRAPPERS:
        return is_patch(getattr(value, WRAPPERS[kind]))
    return callable(value) and is_own(kind)


def _is_beside(function: types.FunctionType, value: Any) -> bool:
    """Whether a function's global is a generator, or was defined in the same module."""
    is_named = issubclass(type(value), type | types.FunctionType | types.MethodType)
    home = getattr(value if is_named else type(value), "__module__", None)
    return is_generator(value) or home == function.__module__


def _leads_far(holder: Any, number: int, key: Any, part: Any) -> bool:
    kind = type(holder)
    if kind is types.FunctionType:
        if key not in holder.__globals__:
            return bool(key == "__dict__")
        return key not in holder.__code__.co_names or not _is_beside(holder, part)
    if issubclass(kind, CONTAINERS):
        return number >= min(_FEW_ITEMS, len(holder)) or kind is deque
    return issubclass(kind, types.ModuleType | property)
