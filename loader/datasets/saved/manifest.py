"""The manifest, whose presence makes a folder a finished one."""

import json
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

from feedline.datasets.saved import structure as structures
from feedline.datasets.saved.structure import NONE, Misfit, Structure
from feedline.errors import AmbiguityError, DataError, UnreachableError
from feedline.storage import files

MANIFEST = "feedline.json"
FORMAT, VERSION = "feedline.saved", 1
# Ends the name of a file while it is written. One that a killed writer left can be deleted.
TEMPORARY = ".tmp"
SAVE_AGAIN = "Copy the folder again, or save it again with overwrite=True."


class Entry(NamedTuple):
    """A finished file. It is plain JSON, so `Entry(*json.loads(json.dumps(entry)))` is equal."""

    name: str
    rows: int
    bytes: int
    checksum: int
    # These two are for `common_structure`, and a manifest doesn't keep them.
    structure: Structure = NONE
    first_sample: str = ""


class Manifest(NamedTuple):
    files: Sequence[Entry]
    structure: Structure
    # Any JSON.
    fingerprint: Any = None
    bad_samples: Sequence[Any] = ()

    @property
    def rows(self) -> int:
        return sum(entry.rows for entry in self.files)


def common_structure(entries: Iterable[Entry], known: Structure = NONE) -> Structure:
    """Of the elements of all these files, and of earlier ones with the structure `known`."""
    for entry in entries:
        try:
            known = structures.merged(known, entry.structure)
        except Misfit as misfit:
            sample = f"{entry.first_sample}, or the first after it with a value there,"
            raise refusal(sample, misfit) from None
    return known


def refusal(sample: str, misfit: Misfit) -> AmbiguityError:
    return AmbiguityError(f"save: {sample} can't be saved, since {misfit}")


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file, which gets its name only once all of it is on the disk."""
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name}.{secrets.token_hex(4)}{TEMPORARY}")
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def sync_folder(folder: str) -> None:
    """Makes the names of its files outlast a loss of power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems can't
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_manifest(folder: str, manifest: Manifest) -> None:
    """Finishes a local folder, atomically."""
    content = {
        "format": FORMAT,
        "version": VERSION,
        "rows": manifest.rows,
        "structure": manifest.structure,
        "files": [dict(zip(Entry._fields, entry[:4], strict=False)) for entry in manifest.files],
        "fingerprint": manifest.fingerprint,
        "bad_samples": list(manifest.bad_samples),
    }
    sync_folder(folder)
    with replacing(os.path.join(folder, MANIFEST)) as file:
        file.write(f"{json.dumps(content, indent=1)}\n".encode())
    sync_folder(folder)


def read_manifest(folder: str) -> Manifest | None:
    """Of a local or remote folder. None if it has none."""
    if not files.exists(path := f"{folder}/{MANIFEST}"):
        return None
    try:
        content = json.loads(files.read(path))
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}")
        if (version := _count(content["version"])) <= VERSION:
            return _parsed(content)
    except UnreachableError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DataError(f"{files.shown(path)} is damaged ({error!r}). {SAVE_AGAIN}") from error
    raise DataError(
        f"{files.shown(folder)} was saved in version {version} of the format, and this release "
        f"reads up to version {VERSION}. Upgrade Feedline, or save the folder again."
    )


def _parsed(content: dict[str, Any]) -> Manifest:
    structures.check(content["structure"])
    entries = [
        Entry(each["name"], _count(each["rows"]), _count(each["bytes"]), _count(each["checksum"]))
        for each in content["files"]
    ]
    if any(type(entry.name) is not str or "/" in entry.name for entry in entries):
        raise ValueError("it must name files in its own folder")
    manifest = Manifest(entries, *(content[name] for name in Manifest._fields[1:]))
    if manifest.rows != _count(content["rows"]):
        raise ValueError("its files' rows don't add up")
    return manifest


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError(f"{value!r} is no count")
    return value
