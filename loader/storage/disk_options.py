"""A loader's arguments for the disk cache, and their way to the code that reads files."""

import os
import reprlib
from contextvars import ContextVar
from typing import Any, NamedTuple

from feedline import arguments
from feedline.errors import ArgumentError


class DiskOptions(NamedTuple):
    """They are no part of `Settings`, since ranks that share a job may differ in them."""

    folder: str | None = None
    most_bytes: int | None = None
    # True for the workers of a service, whose hosts know their own disks better.
    yields_to_environment: bool = False

    @classmethod
    def checked(cls, cache_dir: Any, cache_bytes: Any, is_for_service: bool) -> "DiskOptions":
        if cache_dir is not None:
            text = os.fspath(cache_dir) if isinstance(cache_dir, os.PathLike) else cache_dir
            if not isinstance(text, str) or not text or "://" in text:
                raise ArgumentError(
                    f"Loader: cache_dir must be a local folder's path, not {reprlib.repr(text)}."
                )
            cache_dir = _absolute(text)
        cache_bytes = arguments.optional_integer("Loader: cache_bytes", cache_bytes, 1)
        options = cls(cache_dir, cache_bytes, is_for_service)
        if not options.on_this_host().folder and cache_bytes and not is_for_service:
            raise ArgumentError("Loader: cache_bytes needs cache_dir, or FEEDLINE_CACHE_DIR.")
        return options

    def on_this_host(self) -> "DiskOptions":
        """With the environment's values filled in."""
        folder, text = os.environ.get("FEEDLINE_CACHE_DIR"), os.environ.get("FEEDLINE_CACHE_BYTES")
        if text and not (text.isdecimal() and int(text)):
            raise ArgumentError(
                f"FEEDLINE_CACHE_BYTES must be a number, such as 50000000000, not {text!r}."
            )
        host = DiskOptions(_absolute(folder) if folder else None, int(text) if text else None)
        first, second = (host, self) if self.yields_to_environment else (self, host)
        return DiskOptions(first.folder or second.folder, first.most_bytes or second.most_bytes)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


class JobEpoch(NamedTuple):
    """Whom a task reads files for. `began` is when this process took on the job."""

    options: DiskOptions
    began: float
    epoch: int


# None outside tasks, as while a source is made.
job_epoch: ContextVar[JobEpoch | None] = ContextVar("job_epoch", default=None)
