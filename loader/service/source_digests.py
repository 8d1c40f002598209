"""Digests of the user's modules that a function will import when it is called."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from feedline.service.digests import digest
from feedline.workers.own_code import is_library, reads


def digest_of_source(package: str) -> str:
    """Of a user's top-level module or package, and of all others of theirs that it imports."""
    digests, waiting, seen = [], [package], {package}
    for name in waiting:
        for path in _files_of(name):
            digests.append((path.name, digest(content := path.read_bytes())))
            if path.suffix != ".py":
                continue
            try:
                imports = reads(compile(content, path, "exec", dont_inherit=True)).imports
            except SyntaxError:
                continue
            others = {module.partition(".")[0] for module, _ in imports} - seen - {""}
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
