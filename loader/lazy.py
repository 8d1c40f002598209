"""Imports at first use: of a package's public names, and of optional libraries.

Every job starts a fresh interpreter, whose first batch waits for all that it imports.
"""

import contextlib
import re
import sys
import threading
from collections.abc import Callable, Sequence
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
    package: str, unlisted: Sequence[str] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """The package's `__getattr__`, `__dir__` and `__all__`, for the names in its `__init__.pyi`.

    `unlisted` are modules that it offers too, but not in `__all__`.
    """
    namespace = vars(sys.modules[package])
    stub = namespace["__loader__"].get_data(f"{namespace['__path__'][0]}/__init__.pyi").decode()
    listed = {name: home for home, name in re.findall(r"from (\S+) import (\w+) as", stub)}
    homes = listed | dict.fromkeys(unlisted, package)

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if homes[name] == package:
            return _imported(f"{package}.{name}")
        namespace[name] = getattr(_imported(homes[name]), name)
        return namespace[name]

    return find, lambda: sorted({*namespace, *homes}), sorted(listed)


class MissingExtraError(FeedlineError, ImportError):
    """An optional library is not installed."""


def require(module_name: str, extra: str) -> Any:
    """The module, which comes with this extra of Feedline's."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module_name}, which can't be imported ({error}). "
            f"Install it with: {_install_command(extra)}"
        ) from error


def _install_command(extra: str) -> str:
    """It names the libraries, since no package index has Feedline."""
    import shlex
    from importlib import metadata  # slow to import

    with contextlib.suppress(metadata.PackageNotFoundError):
        lines = (line.partition("; ") for line in metadata.requires("feedline") or ())
        if libraries := [name for name, _, marker in lines if marker == f'extra == "{extra}"']:
            return shlex.join(["pip", "install", *libraries])
    return f"pip install '.[{extra}]', in a clone of Feedline"
