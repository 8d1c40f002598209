"""The folder of a save that is under way, and the record from which it goes on after a kill.

The record is written before any other file and removed after the manifest is there. So at every
moment one of the two tells which files are a save's own.
"""

import contextlib
import json
import os
import re
from typing import Any, NamedTuple

from feedline.datasets.saved.manifest import (
    FORMAT,
    MANIFEST,
    TEMPORARY,
    UNFINISHED,
    Entry,
    Manifest,
    common_structure,
    replacing,
    sync_folder,
    write_manifest,
)
from feedline.errors import ArgumentError
from feedline.saving.lock import LOCK

_PART = r"part-\d{6,}\.arrow"
_IS_PART = re.compile(_PART).fullmatch
_NAMES = "|".join([_PART, re.escape(MANIFEST), re.escape(UNFINISHED)])
_IS_TEMPORARY = re.compile(rf"\.(?:{_NAMES})\.[0-9a-f]+{re.escape(TEMPORARY)}").fullmatch
# What file systems and desktops put into any folder.
_NOBODYS = LOCK, "lost+found", ".DS_Store"


class Record(NamedTuple):
    """How far a save had got when it finished its latest file."""

    fingerprint: Any
    files: tuple[Entry, ...] = ()
    bad_samples: tuple[Any, ...] = ()
    # A loader's state, and how many elements are to be taken next.
    state: Any = None
    run: int = 1
    # The bytes of the elements so far.
    written: int = 0


def part_name(number: int) -> str:
    return f"part-{number:06}.arrow"


def is_of_a_save(folder: str) -> bool:
    # In the order in which they come, so that a save under way is never missed.
    return any(os.path.exists(os.path.join(folder, name)) for name in (UNFINISHED, MANIFEST))


def require_own(folder: str) -> None:
    """Refuse a folder that has files but isn't a save's."""
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise ArgumentError(f"save: {folder} is a file. Give the path of a folder.")
    names = os.listdir(folder) if os.path.isdir(folder) else []
    others = sorted(name for name in names if name not in _NOBODYS and not _IS_TEMPORARY(name))
    if others and not _has_own_record(folder, any(map(_IS_PART, names))):
        raise ArgumentError(
            f"save: {folder} has {others[0]}, and is no save's folder, so even overwrite=True "
            "leaves it alone. Empty it, or give another path."
        )


def _has_own_record(folder: str, has_parts: bool) -> bool:
    """A manifest may be damaged, or be the user's own file of that name."""
    if os.path.exists(os.path.join(folder, UNFINISHED)):
        return True
    with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, MANIFEST), "rb") as file:
        return has_parts or FORMAT.encode() in file.read(100)
    return False


def read_record(folder: str) -> Record | None:
    """None if there is none that can be used. The save then begins again."""
    try:
        with open(os.path.join(folder, UNFINISHED), "rb") as file:
            record = Record(**json.load(file))
        files = tuple(Entry(*entry) for entry in record.files)
        if any(os.path.getsize(os.path.join(folder, each.name)) != each.bytes for each in files):
            return None
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return record._replace(files=files, bad_samples=tuple(record.bad_samples))


def write_record(folder: str, record: Record) -> None:
    sync_folder(folder)
    with replacing(os.path.join(folder, UNFINISHED)) as file:
        file.write(json.dumps(record._asdict()).encode())


def begin(folder: str, record: Record) -> None:
    """Leave only this record's files, and those that no save wrote."""
    write_record(folder, record)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(os.path.join(folder, MANIFEST))
    sync_folder(folder)
    kept = {entry.name for entry in record.files}
    for name in os.listdir(folder):
        if _IS_TEMPORARY(name) or (_IS_PART(name) and name not in kept):
            os.unlink(os.path.join(folder, name))


def finish(folder: str, record: Record) -> None:
    structure = common_structure(record.files)
    manifest = Manifest(record.files, structure, record.fingerprint, record.bad_samples)
    write_manifest(folder, manifest)
    os.unlink(os.path.join(folder, UNFINISHED))
