"""Whose code a function is, and what its bytecode reads."""

import dis
import functools
import importlib.util
import sys
import sysconfig
import types
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from feedline.service.digests import digest
from feedline.workers.by_value import nested_code

_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_CAPTURED = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


class Reads(NamedTuple):
    """What a function's code reads, with that of all that is defined within it."""

    globals: frozenset[str]
    # Each name that is loaded, with a dot before it if it is an attribute; and the attribute that
    # is then taken from its value, or None where the value is used as a whole.
    uses: frozenset[tuple[str, str | None]]
    # Each import's level, its module, and the names that are taken from that.
    imports: tuple[tuple[int, str, tuple[str, ...]], ...]


@functools.lru_cache(4096)
def reads_of(function_code: types.CodeType) -> Reads:
    global_names, uses, imports = set(), set(), []
    for code in nested_code(function_code):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for number, (step, following) in enumerate(pairwise(steps)):
            attribute = following.argval if following.opname in _LOADS_ATTRIBUTE else None
            if step.opname in _LOADS_GLOBAL:
                global_names.add(step.argval)
            if step.opname in (*_LOADS_GLOBAL, *_LOADS_CAPTURED):
                uses.add((step.argval, attribute))
            elif step.opname in _LOADS_ATTRIBUTE:
                uses.add((f".{step.argval}", attribute))
            elif step.opname == "IMPORT_NAME":
                level, names = steps[number - 2].argval, steps[number - 1].argval
                imports.append((level, step.argval, names or ()))
    return Reads(frozenset(global_names), frozenset(uses), tuple(imports))


def is_library(module: str | None) -> bool:
    """Whether it is installed, so that its name and version say what its code is."""
    package = (module or "").partition(".")[0]
    if package == "feedline":
        return True
    if package in ("", "__main__", "__mp_main__"):
        return False
    if imported := sys.modules.get(package):
        attributes = getattr(imported, "__dict__", {})
        place = attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), None)
    else:
        spec = importlib.util.find_spec(package) if package.isidentifier() else None
        folders = (spec and spec.submodule_search_locations) or ()
        place = spec.origin if spec and spec.has_location else next(iter(folders), None)
    return _is_installed(place) if place else package in sys.stdlib_module_names


@functools.cache
def _is_installed(place: str) -> bool:
    folders = tuple(f"{sysconfig.get_path(kind)}/" for kind in ("stdlib", "purelib", "platlib"))
    return place.startswith(folders) or "/site-packages/" in place or "/dist-packages/" in place


def digest_of_source(package: str) -> str:
    """Of a user's top-level module or package, and of all others of theirs that it imports."""
    digests, waiting, seen = [], [package], {package}
    for name in waiting:
        for path in _files_of(name):
            digests.append((path.name, digest(content := path.read_bytes())))
            if path.suffix != ".py":
                continue
            try:
                imports = reads_of(compile(content, path, "exec", dont_inherit=True)).imports
            except SyntaxError:
                continue
            others = {module.partition(".")[0] for level, module, _ in imports if not level} - seen
            seen |= others
            waiting += sorted(other for other in others if not is_library(other))
    return digest(repr(digests))


def _files_of(package: str) -> Iterator[Path]:
    spec = None if package == "__main__" else importlib.util.find_spec(package)
    if spec and spec.submodule_search_locations:
        for folder in map(Path, spec.submodule_search_locations):
            yield from sorted([*folder.rglob("*.py"), *folder.rglob("*.so")])
    elif spec and spec.has_location and spec.origin:
        yield Path(spec.origin)
