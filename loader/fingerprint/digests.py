"""Descriptions: trees of digests, whose branches have names so that a difference can be told."""

import hashlib
import importlib.util
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from feedline.protocol import system
from feedline.workers.own_code import is_library, reads
from feedline.workers.pickling import spanned_bytes

# Past this many names, the largest branches are kept only as their digests.
_MOST_NAMES = 400
_PIECE_BYTES = 16 << 20
# The part that says best how two sources differ, where it does.
FILES = "the list of files"


class Parts(dict[str, "Description"]):
    """A value's parts by name. It isn't changed once it is made."""

    def __init__(self, parts: Mapping[str, "Description"]) -> None:
        super().__init__(parts)
        self.digest: str = digest(repr(sorted(zip(self, map(leaf, self.values()), strict=True))))
        branches = {name: part.names for name, part in self.items() if isinstance(part, Parts)}
        self.names: int = len(self) + sum(branches.values())
        while self.names > _MOST_NAMES and branches:
            largest = max(branches, key=branches.__getitem__)
            self[largest], self.names = leaf(self[largest]), self.names - branches.pop(largest)


# A leaf is what messages may show of a value, and after a "#" the digest of all the rest.
Description = str | Parts


def leaf(description: Description) -> str:
    return description if isinstance(description, str) else f"an object#{description.digest}"


def digest(data: Any) -> str:
    """Of a string, or of anything that has a buffer."""
    data = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    return hashlib.sha256(data).hexdigest()[:32]


def digest_of_array(array: Any) -> str:
    """Of all its bytes, without a copy of more than a piece at a time."""
    low, high = (0, array.nbytes) if array.flags.forc else np.lib.array_utils.byte_bounds(array)
    if high - low < array.nbytes:  # windows or a broadcast, which may be far larger than memory
        return digest(f"{array.strides} {digest_of_array(spanned_bytes(array))}")
    if array.nbytes <= _PIECE_BYTES or array.size == 1:
        return digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    with ThreadPoolExecutor(system.usable_cpus()) as threads:
        return digest(" ".join(threads.map(digest_of_array, _pieces(array))))


def _pieces(array: Any) -> list[Any]:
    if array.nbytes <= _PIECE_BYTES or array.size == 1:
        return [array]
    if rows := _PIECE_BYTES * len(array) // array.nbytes:
        return [array[start : start + rows] for start in range(0, len(array), rows)]
    return [piece for row in range(len(array)) for piece in _pieces(array[row, ...])]


def digest_of_file(path: str | os.PathLike[str], size: int = -1) -> str:
    with open(path, "rb") as file:
        return digest(file.read(size))


def difference(there: Any, here: Any, their_place: str, our_place: str) -> str:
    """The first part in which two descriptions differ, with both values unless they are hidden."""
    path = []
    while isinstance(there, dict) and isinstance(here, dict) and there != here:
        names = [FILES, *sorted({*there, *here})]
        name = next(n for n in names if there.get(n) != here.get(n))
        there, here = there.get(name, "missing"), here.get(name, "missing")
        path.append(name.lstrip("_"))
    theirs, ours = (
        each.partition("#")[0] if isinstance(each, str) else "an object" for each in (there, here)
    )
    part = ".".join(path) or "it"
    if theirs == ours:
        return f"{part} differs"
    return f"{part} is {theirs} {their_place}, and {ours} {our_place}"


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
