"""Which modules of large installed libraries a job's process will import as it loads the job."""

import sys
import types
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from feedline.workers.own_code import MAIN, globals_of, is_feedlines, is_library, is_own

# A module takes 1 to 3 ms to import. Unlike a time, a count is known beforehand and never varies.
_MANY_MODULES = 100
# Every job imports these.
_ALWAYS_IMPORTED = frozenset({"numpy", "feedline"})


def package_of(module: str) -> str:
    return module.partition(".")[0]


def packages_of(modules: Iterable[str]) -> set[str]:
    """Other than those that every job imports."""
    return set(map(package_of, modules)) - _ALWAYS_IMPORTED


def module_of(value: Any) -> str:
    """The name of a module, or of the one that defines a function, a class or an object's class."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        name = globals_of(value).get("__name__")
    elif issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
        name = getattr(value, "__module__", None)
    else:
        name = kind.__module__
    return name if isinstance(name, str) else ""


def costly_imports(named: Iterable[str]) -> list[str]:
    """What importing the `named` modules takes of large libraries and of Feedline, in order.

    It is empty if they need no large library. What is missed here, the job imports by itself.
    """
    loaded = sys.modules.copy()
    sizes = Counter(map(package_of, loaded))
    large = {name for name, size in sizes.items() if size >= _MANY_MODULES} - _ALWAYS_IMPORTED
    if not (large := set(filter(is_library, large))):
        return []
    found, waiting = set[str](), set(named)
    while waiting:
        name = waiting.pop()
        module = loaded.get(name)
        if name in found or name in MAIN or not issubclass(type(module), types.ModuleType):
            continue
        found.add(name)
        if is_feedlines(name) or is_own(module):
            waiting.update(_imported_by(name, module))
    if large.isdisjoint(map(package_of, found)):
        return []
    large.add("feedline")
    return [name for name in loaded if name in found and package_of(name) in large]


def _imported_by(name: str, module: Any) -> Iterator[str]:
    yield name.rpartition(".")[0]
    if name == "feedline":  # its names are imported at first use
        return
    for value in list(globals_of(module).values()):
        # Other objects may have been put there since, as a package's modules are by any importer.
        is_module = issubclass(type(value), types.ModuleType)
        if is_module or issubclass(type(value), type | types.FunctionType):
            home = module_of(value)
            if not (home.startswith(f"{name}.") and (is_module or is_feedlines(name))):
                yield home
