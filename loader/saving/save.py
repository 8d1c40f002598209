"""`Pipe.save`: whether a folder is used as it is, finished, made anew or refused."""

import errno
import os
from dataclasses import dataclass
from typing import Any

from feedline import arguments
from feedline.client import ranks
from feedline.datasets.saved.manifest import MANIFEST, Manifest, read_manifest
from feedline.datasets.saved.source import SavedSource
from feedline.datasets.tables.arrow_rows import arrow
from feedline.errors import ArgumentError, DataError
from feedline.fingerprint import lasting
from feedline.graph.contexts import Settings
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.launchers import running_distributed, running_jax
from feedline.ops.rewrites import rewritten
from feedline.pipes.pipe import Pipe
from feedline.plan.error_count import checked_limit
from feedline.saving import folder as folders
from feedline.saving import writing
from feedline.saving.elements import plan_of
from feedline.saving.folder import Record
from feedline.saving.lock import is_used_by_another, locked, note_use
from feedline.service.launch import Placement
from feedline.storage import files

_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO


def save(
    node: Node,
    path: Any,
    workers: int | None,
    address: str | None,
    overwrite: bool,
    on_error: Any,
    max_errors: int | float | None,
) -> Pipe:
    folder = _checked_folder(path)
    arguments.choice("save: overwrite", overwrite, (False, True))
    arguments.choice("save: on_error", on_error, ("raise", "skip"))
    workers = arguments.optional_integer("save: workers", workers)
    placement = Placement.checked(workers, address, None, share=False)
    settings = Settings(on_error=on_error, max_errors=checked_limit(max_errors))
    plan = plan_of(node := rewritten(node), settings)
    arrow()
    has_process_group = running_distributed() or running_jax()
    rank = ranks.find_ranks(None, None) if has_process_group else None
    fingerprint, own_input = lasting.fingerprint(Graph(node), folder, folders.is_of_a_save, rank)
    has_other_ranks = ranks.find_ranks(0, None)[1] > 1
    if own_input:
        raise ArgumentError(
            f"save: this pipe reads {own_input}, which saving to that folder would replace. Give "
            "another path."
        )
    if has_other_ranks:
        _require_comparable(fingerprint)
    wanted = _Wanted(folder, fingerprint, settings, overwrite, has_other_ranks)
    # Without the lock, since a finished folder may be read-only.
    if saved := wanted.finished():
        return saved
    try:
        folders.require_own(folder)
        os.makedirs(folder, exist_ok=True)
        with locked(folder):
            if saved := wanted.finished():
                return saved
            if is_used_by_another(folder):
                raise ArgumentError(
                    f"save: another rank or run is reading {folder}, which it saved from another "
                    "pipe. Build the same pipe, with all of the data, on every rank, or give "
                    "another path."
                )
            folders.begin(folder, record := wanted.start())
            folders.finish(folder, writing.write(plan, placement, folder, record))
            manifest = read_manifest(folder)
            assert manifest
            return wanted.opened(manifest)
    except OSError as error:
        if error.errno not in _DISK_ERRORS:
            raise
        raise DataError(
            f"save: can't write to {folder}: {error.strerror}. Mend that and save again, which "
            "goes on after the last finished file."
        ) from error


def _checked_folder(path: Any) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text:
        raise ArgumentError(f"save: path must be the path of a folder, not {path!r}.")
    if files.is_url(text):
        raise ArgumentError(
            f"save: {files.shown(text)} is a URL. Save to a local or mounted folder and upload "
            "that; datasets.Arrow opens it there."
        )
    return os.path.abspath(os.path.expanduser(text))


def _require_comparable(fingerprint: lasting.Fingerprint) -> None:
    """Each rank would be refused the first one's folder, or replace it under the others."""
    if fingerprint["gap"]:
        raise ArgumentError(
            f"save: the ranks can't tell that they save the same pipe, since {fingerprint['gap']}. "
            "Keep that out of the pipe's reach; or save in one process first, as with `feedline "
            "save`, and open the folder with datasets.Arrow."
        )


@dataclass
class _Wanted:
    """What a call asks for, to be compared with what its folder has."""

    folder: str
    fingerprint: lasting.Fingerprint
    settings: Settings
    overwrite: bool
    has_other_ranks: bool

    def opened(self, manifest: Manifest) -> Pipe:
        if self.has_other_ranks:
            note_use(self.folder)
        return Pipe(SavedSource(self.folder, manifest))

    def finished(self) -> Pipe | None:
        try:
            manifest = read_manifest(self.folder) if os.path.isdir(self.folder) else None
            if manifest is None or not self._accepts(manifest, "other elements"):
                return None
            return self.opened(manifest)
        except DataError:  # it is damaged
            if self.overwrite:
                return None
            raise

    def start(self) -> Record:
        record = folders.read_record(self.folder)
        # Beside a manifest, a record is one that a kill has left. Without files it is no loss.
        if not record or not record.files or os.path.exists(f"{self.folder}/{MANIFEST}"):
            return Record(self.fingerprint)
        is_same = self._accepts(record, "other elements, from a save that is unfinished")
        return record if is_same else Record(self.fingerprint)

    def _accepts(self, found: Manifest | Record, what: str) -> bool:
        """Without `overwrite`, it raises in place of returning False."""
        then = found.fingerprint if isinstance(found.fingerprint, dict) else {}
        change = lasting.change(then, self.fingerprint) or self._lack(found)
        if change and not self.overwrite:
            raise ArgumentError(
                f"save: {self.folder} holds {what}: {change}. To replace them, pass "
                "overwrite=True. To keep them, give another path, or open them with datasets.Arrow."
            )
        return not change

    def _lack(self, found: Manifest | Record) -> str | None:
        count, limit = len(found.bad_samples), self.settings.max_errors
        lack = f"it lacks {count:,} bad sample{'s' * (count > 1)}"
        if count and self.settings.on_error == "raise":
            return f'{lack}, which only on_error="skip" allows'
        if isinstance(limit, float):  # its writer may have judged that by other samples than rows
            return None
        is_over = limit is not None and count > limit
        return f"{lack}, more than max_errors={self.settings.max_errors}" if is_over else None
