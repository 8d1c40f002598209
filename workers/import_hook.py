"""Acting on a module as soon as something else has imported it."""

import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """Calls `after` with the name of each of the `modules` that is imported from now on."""

    def __init__(self, modules: Collection[str], after: Callable[[str], None]) -> None:
        self._modules = modules
        self.after = after
        self.loading: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # OpenCV imports a second module under its own name while the first is still loading.
        if name not in self._modules or name in self.loading:
            return None
        others = [finder for finder in sys.meta_path if finder is not self]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            loader: Any = _Loader(spec, self)
            spec.loader = loader
        return spec


class _Loader:
    """Stands in for a module's own loader until that has run."""

    def __init__(self, spec: ModuleSpec, hook: ImportHook) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._hook.loading.add(self._spec.name)
        try:
            self._loader.exec_module(module)
        finally:
            self._hook.loading.discard(self._spec.name)
        self._hook.after(self._spec.name)
