"""A user's options for storage, and their way to the code that reads files.

A source's `storage_options` go to fsspec with each request for its files. The source marks its URLs
with a label for them, as in `options1f2e3d4c5b6a+s3://bucket/a`. The paths that it derives from
those, such as an index's or a listing's, then have the label too, and two sources may read one
bucket name at two endpoints. No path holds the options themselves.

A loader's arguments for the disk cache reach its tasks in `job_epoch`.
"""

import hashlib
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import cloudpickle

from feedline import arguments
from feedline.errors import ArgumentError
from feedline.protocol.errors import keep_secret

StorageOptions = Mapping[str, Any] | None

_SECRET_NAME = re.compile(r"(?i)key|secret|token|pass|credential|auth|cookie|connection_string")
OPTIONS_LABEL = re.compile(r"^options[0-9a-f]{12}\+")
_by_label: dict[str, dict[str, Any]] = {}


class Carrier:
    """Whichever process unpickles it knows the options of its label."""

    def __init__(self, label: str) -> None:
        self._label = label

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self._label, cloudpickle.dumps(_by_label[self._label]))

    def without_credentials(self) -> Any:
        """What may decide which files a URL names, such as an endpoint."""
        return _without_credentials(_by_label[self._label])


def _without_credentials(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    # Azure's connection string also names the account.
    names = [n for n in value if n == "connection_string" or not _SECRET_NAME.search(str(n))]
    return {name: _without_credentials(value[name]) for name in sorted(names, key=str)}


def _arrived(label: str, pickled: bytes) -> Carrier:
    _keep_secrets(_by_label.setdefault(label, cloudpickle.loads(pickled)))
    return Carrier(label)


def _keep_secrets(options: Mapping[str, Any]) -> None:
    """A server may quote them. An endpoint's or a region's name must stay in messages."""
    for name, value in options.items():
        # aiohttp's BasicAuth and Google's key files also name a user or a project, as paths do.
        fields = value._asdict() if hasattr(value, "_asdict") else value
        is_record = fields is not value or (isinstance(value, Mapping) and "client_id" in value)
        if _SECRET_NAME.search(str(name)) and not is_record:
            # A server may quote a header's token without the "Bearer" before it.
            keep_secret([value, value.removeprefix("Bearer ")] if isinstance(value, str) else value)
        elif isinstance(fields, Mapping):
            _keep_secrets(fields)


def labelled(owner: str, paths: list[str], options: StorageOptions) -> list[str]:
    """The paths, with the label on each URL."""
    if options is not None and not isinstance(options, Mapping):
        raise ArgumentError(
            f"{owner}: storage_options must be a dict of arguments for fsspec's file system, "
            f"not a {type(options).__name__}."
        )
    if not options:
        return paths
    try:
        pickled = cloudpickle.dumps(dict(options))
    except Exception as error:
        raise ArgumentError(
            f"{owner}: storage_options can't be pickled for the workers ({type(error).__name__}). "
            "Pass keys, tokens or a profile's name, and no open session or client."
        ) from None
    label = f"options{hashlib.blake2b(pickled, digest_size=6).hexdigest()}+"
    _arrived(label, pickled)
    return [label + path if "://" in path.removeprefix("file://") else path for path in paths]


def unlabelled(url: str) -> tuple[str, dict[str, Any]]:
    """The URL as the user wrote it, and its options."""
    if found := OPTIONS_LABEL.match(url):
        return url[found.end() :], _by_label[found[0]]
    return url, {}


def carriers(paths: Iterable[str]) -> tuple[Carrier, ...]:
    """What a source that reads these paths must hold, so that workers get their options."""
    labels = {found[0] for found in map(OPTIONS_LABEL.match, paths) if found} if _by_label else ()
    return tuple(map(Carrier, sorted(labels)))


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
