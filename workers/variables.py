"""Variables of modules and classes, which a worker's own import would leave at their defaults."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.protocol.errors import ServiceError
from feedline.workers.own_code import MAIN, globals_of, is_feedlines, is_own
from feedline.workers.reach import SCALARS, WRAPPERS, Reach, is_patch, parts_of

ABSENT = object()
# What is patched here concerns the trainer's own output, or how workers are run.
_NOT_PATCHED = ("sys", "warnings", "logging", "threading", "signal", "traceback", "cloudpickle")
_BUILT_INS_NOT_PATCHED = ("print", "input", "_", "__import__")


class UnsentError(ServiceError):
    """The pipe has used a variable whose value couldn't be sent. No sample is to blame."""


class Item(NamedTuple):
    """A step to a container's item. Any other step is an attribute's name."""

    key: Any


class Variable(NamedTuple):
    """A place that has the same name in every process."""

    module: str
    steps: tuple[str | Item, ...]

    def __str__(self) -> str:
        steps = (f".{step}" if isinstance(step, str) else f"[{step.key!r}]" for step in self.steps)
        return self.module + "".join(steps)

    def then(self, *steps: str | Item) -> "Variable":
        return Variable(self.module, (*self.steps, *steps))

    def is_within(self, other: "Variable") -> bool:
        return Variable(self.module, self.steps[: len(other.steps)]) == other

    def _holder(self) -> Any:
        holder: Any = importlib.import_module(self.module)
        for step in self.steps[:-1]:
            holder = getattr(holder, step) if isinstance(step, str) else holder[step.key]
        return holder

    def get(self) -> Any:
        """Its value, or `ABSENT`. A method is given as its class holds it."""
        with contextlib.suppress(AttributeError, LookupError):
            holder, last = self._holder(), self.steps[-1]
            if isinstance(last, Item):
                return holder[last.key]
            is_namespace = issubclass(type(holder), type | types.ModuleType)
            return vars(holder)[last] if is_namespace else getattr(holder, last)
        return ABSENT

    def set(self, value: Any) -> None:
        holder, last = self._holder(), self.steps[-1]
        if isinstance(last, Item):
            holder[last.key] = value
        elif issubclass(type(holder), type | types.ModuleType):
            setattr(holder, last, value)
        else:
            object.__setattr__(holder, last, value)  # it may be frozen


# What patches have replaced in this process.
displaced: dict[Variable, Any] = {}


def original(variable: Variable) -> Any:
    """What a library defines there, whether or not it has been patched yet."""
    value = displaced[variable] if variable in displaced else variable.get()
    return value.__func__ if type(value) in (staticmethod, classmethod) else value


def home_of(definition: Any) -> Variable | None:
    """Where a function or class says that it is defined, if that is an imported module."""
    try:
        module, name = definition.__module__, definition.__qualname__
    except Exception:  # a stand-in for a missing import may raise anything
        return None
    if not isinstance(name, str) or module in MAIN or module not in sys.modules or "<" in name:
        return None
    return Variable(module, tuple(name.split(".")))


def _layers(value: Any) -> Iterator[Any]:
    """A method or a decorated function, and each function inside it."""
    seen = set()
    while value is not None and id(value) not in seen:
        seen.add(id(value))
        yield value
        parts = vars(value) if type(value) is types.FunctionType else parts_of(value)
        is_cached = type(value).__name__ == "cached_property"
        names = ("func",) if is_cached else ("__wrapped__", "__func__", "fget")
        value = next((parts[name] for name in names if name in parts), None)


def _is_of_script(value: Any) -> bool:
    return type(value) is types.FunctionType and value.__globals__.get("__name__") in MAIN


def _is_as_defined(variable: Variable, value: Any) -> bool:
    """Whether it is the function or class that the module's source has in that place."""
    if type(value) in (types.MemberDescriptorType, types.GetSetDescriptorType):
        return True
    layers = list(_layers(value))
    is_definition = bool(layers) and issubclass(type(layers[-1]), type | types.FunctionType)
    return is_definition and not any(map(_is_of_script, layers)) and home_of(layers[-1]) == variable


def named_home(definition: Any) -> Variable | None:
    """The place from which a worker imports this function or class, if there is one."""
    home = home_of(definition)
    if not home or _is_of_script(definition):
        return None
    return home if any(layer is definition for layer in _layers(home.get())) else None


def imported_modules(reach: Reach) -> set[str]:
    """The user's modules that a worker imports in order to load what has been reached."""
    names = set()
    for place in reach.places:
        value, kind = place.value, type(place.value)
        if issubclass(kind, types.ModuleType) and is_own(value) and place.holder:
            names.add(globals_of(value).get("__name__"))
        elif issubclass(kind, type | types.FunctionType) and is_own(value):
            names.add((home := named_home(value)) and home.module)
    return {name for name in names if name in sys.modules and name not in MAIN}


def read_by(reach: Reach, modules: set[str]) -> Iterator[tuple[Variable, Any]]:
    """The variables that the reached code reads. Functions' globals count only in `modules`."""
    for place in reach.places:
        value, kind = place.value, type(place.value)
        found: list[tuple[Variable, Any]] = []
        if kind is types.FunctionType and is_own(value):
            found = list(_of_function(value, modules))
        elif issubclass(kind, type | types.ModuleType) and (home := _place_of(value)):
            parts = parts_of(value).items()
            found = [(home.then(k), part) for k, part in parts if reach.is_read(value, k, part)]
            if not is_own(value):  # its patches are found with all others
                found = [(variable, part) for variable, part in found if type(part) in SCALARS]
        for variable, part in found:
            if variable.steps[-1] != "__bases__" and not _is_as_defined(variable, part):
                yield variable, part


def _place_of(namespace: Any) -> Variable | None:
    if issubclass(type(namespace), type):
        is_fixed = type(namespace).__name__ in ("EnumType", "EnumMeta")
        home = None if is_fixed else named_home(namespace)
    else:
        name = globals_of(namespace).get("__name__")
        home = Variable(name, ()) if sys.modules.get(name or "") is namespace else None  # type: ignore[arg-type]
    return None if not home or home.module in MAIN or is_feedlines(home.module) else home


def _of_function(function: Any, modules: set[str]) -> Iterator[tuple[Variable, Any]]:
    name = function.__globals__.get("__name__")
    module = sys.modules.get(name)
    if not module or globals_of(module) is not function.__globals__ or name not in modules:
        return
    for key, part in parts_of(function).items():
        if key in function.__globals__ and not key.startswith("__"):
            yield Variable(name, (key,)), part
    if (home := home_of(function)) and home.get() is function:
        # A default such as `config=CONFIG` would stay the object that the import made.
        for key in ("__defaults__", "__kwdefaults__"):
            if getattr(function, key):
                yield home.then(key), getattr(function, key)
        yield from ((home.then(key), part) for key, part in vars(function).items() if key[0] != "_")


class _MayBePatch(dict[type, bool]):
    """By type, whether `is_patch` is worth asking."""

    def __missing__(self, kind: type) -> bool:
        self[kind] = answer = kind in WRAPPERS or issubclass(kind, type) or is_own(kind)
        return answer


def patches() -> Iterator[tuple[Variable, Any]]:
    """The user's functions and classes in the modules of libraries, and in their classes."""
    libraries = {
        name: globals_of(module)
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), types.ModuleType) and not is_own(module)
    }
    theirs = set(map(id, libraries.values()))
    may_be_patch, function = _MayBePatch(), types.FunctionType

    def candidates(
        names: dict[str, Any] | types.MappingProxyType[str, Any],
    ) -> list[tuple[str, Any]]:
        """A process with torch has several hundred thousand values to go through."""
        return [
            (key, value)
            for key, value in names.copy().items()
            if (
                id(value.__globals__) not in theirs
                if (kind := type(value)) is function
                else may_be_patch[kind] and id(value) not in theirs
            )
        ]

    def wraps_theirs(member: Any) -> bool:
        """Most properties and static methods do, and this costs less than `is_patch`."""
        inner = getattr(member, WRAPPERS[type(member)]) if type(member) in WRAPPERS else None
        return type(inner) is function and id(inner.__globals__) in theirs

    for name, known in libraries.items():
        if _is_left_alone(name) or known.get("__name__") != name:
            continue
        for key, value in candidates(known):
            home = vars(value).get("__module__") if issubclass(type(value), type) else None
            if type(home) is str and home in libraries:
                # Once for each class, though many modules import it.
                if id(value) in theirs or _is_left_alone(home):
                    continue
                theirs.add(id(value))
                for inner, member in candidates(vars(value)):
                    if not wraps_theirs(member) and is_patch(member):
                        yield (named_home(value) or Variable(name, (key,))).then(inner), member
            elif is_patch(value) and not (name == "builtins" and key in _BUILT_INS_NOT_PATCHED):
                yield Variable(name, (key,)), value


def _is_left_alone(module: str) -> bool:
    return is_feedlines(module) or module.partition(".")[0] in _NOT_PATCHED
