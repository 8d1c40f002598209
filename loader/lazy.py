"""Packages that import each of their names at its first use.

Every job starts a fresh interpreter, whose first batch waits for all that it imports.

MERGED: Optional libraries, imported when they are first needed.
"""

import contextlib
import importlib
import shlex
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from feedline.errors import FeedlineError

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


class MissingExtraError(FeedlineError, ImportError):
    """An optional library is not installed."""


def require(module_name: str, extra: str) -> Any:
    """The module, which comes with this extra of Feedline's."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module_name}, which can't be imported ({error}). "
            f"Install it with: {_install_command(extra)}"
        ) from error


def _install_command(extra: str) -> str:
    """It names the libraries, since no package index has Feedline."""
    from importlib import metadata  # slow to import

    with contextlib.suppress(metadata.PackageNotFoundError):
        lines = (line.partition("; ") for line in metadata.requires("feedline") or ())
        if libraries := [name for name, _, marker in lines if marker == f'extra == "{extra}"']:
            return shlex.join(["pip", "install", *libraries])
    return f"pip install '.[{extra}]', in a clone of Feedline"
