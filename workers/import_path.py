"""Letting another process find this one's modules: where they lie, or in an archive of them."""

import importlib.util
import io
import os
import sys
import zipfile
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from inspect import getattr_static
from pathlib import Path
from types import ModuleType

from feedline.protocol import system
from feedline.protocol.errors import ServiceError

# A module's file, or else the folders of a namespace package.
Location = str | list[str]
_MOST_ARCHIVE_BYTES = 8 << 20


def folders() -> list[str]:
    """`sys.path` in full. A relative entry stays where it led when it was first searched."""
    found = [getattr(sys.path_importer_cache.get(entry), "path", entry) for entry in sys.path]
    return [os.fsdecode(path) or os.getcwd() for path in found]


def modules_elsewhere() -> dict[str, Location]:
    """The top-level modules that were imported from places to which the path no longer leads."""
    searched, found = set(map(os.path.abspath, folders())), dict[str, Location]()
    for name, module in sys.modules.copy().items():
        # An ordinary look-up would make a lazy module load.
        spec = None if "." in name else getattr_static(module, "__spec__", None)
        if isinstance(spec, ModuleSpec) and spec.name == name != "__main__":
            homes = inner = list(spec.submodule_search_locations or ())
            if file := spec.has_location and spec.origin:
                homes = [os.path.dirname(file) if inner else file]
            if not searched.issuperset(os.path.dirname(os.path.abspath(home)) for home in homes):
                found[name] = file or inner
    return found


def adopt(paths: Sequence[str], elsewhere: Mapping[str, Location]) -> None:
    sys.path[:] = dict.fromkeys([*paths, *sys.path])
    sys.meta_path.insert(0, _Finder(elsewhere))


class _Finder:
    """An import hook that finds modules at the locations that the trainer reported."""

    def __init__(self, locations: Mapping[str, Location]) -> None:
        self._locations = locations

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        location = self._locations.get(name)
        if isinstance(location, str):
            return spec_from_file_location(name, location) if os.path.isfile(location) else None
        if not location or not all(map(os.path.isdir, location)):
            return None
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = location
        return spec


def archive(modules: Sequence[str | ModuleType]) -> bytes:
    """A zip file of the Python source of these top-level modules and packages."""
    content = io.BytesIO()
    names = {getattr(module, "__name__", str(module)).partition(".")[0] for module in modules}
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as file:
        for name in sorted(names):
            for inner_name, path in _files_of(name).items():
                file.write(path, inner_name)
                if content.tell() > _MOST_ARCHIVE_BYTES:
                    raise ServiceError(
                        f"modules= sends up to {_MOST_ARCHIVE_BYTES >> 20} MB of compressed "
                        f"source, and {name} is larger. Install it on the workers."
                    )
    return content.getvalue() if names else b""


def _files_of(name: str) -> dict[str, Path]:
    spec = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    if spec and spec.submodule_search_locations:
        return {
            str(name / path.relative_to(folder)): path
            for folder in map(Path, spec.submodule_search_locations)
            for source in folder.rglob("*.py")
            for path in (source.parent, source)  # a folder's entry makes a namespace package
        }
    if not spec or not (spec.origin or "").endswith(".py"):
        raise ServiceError(
            f"modules= names {name!r}, which is no Python module that can be imported here."
        )
    return {f"{name}.py": Path(spec.origin or "")}


def names_in(content: bytes) -> set[str]:
    files = zipfile.ZipFile(io.BytesIO(content)).namelist() if content else []
    return {file.partition("/")[0].removesuffix(".py") for file in files}


def install(content: bytes) -> None:
    """Import from the archive before anywhere else. It has no path, so nothing is left behind."""
    if content:
        descriptor = system.anonymous_file("feedline-modules")
        if os.write(descriptor, content) < len(content):
            raise ServiceError(
                f"The source sent by modules= takes {len(content):,} bytes, more than a file may "
                "have here. Raise `ulimit -f`, or install those modules on the workers."
            )
        sys.path.insert(0, f"/dev/fd/{descriptor}")
