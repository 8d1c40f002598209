"""Packages that import each of their names at its first use.

Every job starts a fresh interpreter, whose first batch waits for all that it imports.
"""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

_lock = threading.RLock()
_PATIENCE_SECONDS = 10


def _imported(module: str) -> ModuleType:
    """Threads take turns, or else Python may show one a package that another is still importing."""
    # Not for ever: the lock's holder may be waiting for a module that this thread is importing.
    is_locked = _lock.acquire(timeout=_PATIENCE_SECONDS)
    try:
        return import_module(module)
    finally:
        if is_locked:
            _lock.release()


def exports(
    package: str, names_by_module: Mapping[str, Sequence[str]], modules: Sequence[str] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. `modules` are offered under their own names."""
    homes = {name: module for module, names in names_by_module.items() for name in names}
    namespace = vars(sys.modules[package])

    def find(name: str) -> Any:
        if name in modules:
            return _imported(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(_imported(f"{package}.{homes[name]}"), name)
        return namespace[name]

    return find, lambda: sorted({*namespace, *homes, *modules})
