"""The requests that are made of a remote store, through fsspec. All are retried alike."""

import http
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from feedline import extras
from feedline.errors import DataError, FeedlineError, OutageError, UnreachableError
from feedline.protocol.errors import public_url
from feedline.storage import replies
from feedline.storage.replies import Reply

T = TypeVar("T")

_RETRY_PAUSES = (0.1, 0.5, 2, 5)
_MISSING, _REFUSED, _PAST_THE_END = (404, 410), (401, 403), 416
# What fsspec's file systems call a version, in lower case. Only tags are taken from a listing,
# since it may give a time in another form than a request for one file does.
_TAGS = "etag", "generation", "blob_id", "content-md5", "digest"
_TIMES = "last-modified", "lastmodified", "last_modified", "mtime", "modify", "created"


class Stat(NamedTuple):
    """`size` and `version` are None if the store doesn't say."""

    size: int | None
    version: str | None
    is_folder: bool

    @classmethod
    def of(cls, info: Mapping[str, Any], marks: tuple[str, ...]) -> "Stat":
        fields, size = {name.lower(): value for name, value in info.items()}, info.get("size")
        mark = str(next(filter(None, map(fields.get, marks)), "")).strip('"')
        return cls(size, f"{size} {mark}" if mark else None, info["type"] == "directory")

    def has_mark(self, mark: str) -> bool:
        """Whether a reply with this ETag or time is of this version."""
        return self.version == " ".join([str(self.size), mark.strip('"')])


def is_url(path: str) -> bool:
    return "://" in path


def is_http(path: str) -> bool:
    return path.partition("://")[0].lower().endswith(("http", "https"))


def split_query(path: str) -> tuple[str, str]:
    """A file's name, and any query after it, such as a signature, which its neighbours need too."""
    if not is_url(path):
        return path, ""
    # Elsewhere than in HTTP, a question mark may be part of a name or a pattern.
    query = re.search(r"\?" if is_http(path) else r"\?[\w-]+=", path)
    return (path[: query.start()], path[query.start() :]) if query else (path, "")


def shown(path: str) -> str:
    """The path as messages show it: without a URL's password and signature."""
    return public_url(path) if is_url(path) else str(path)


def _filesystem(url: str) -> tuple[Any, str]:
    """fsspec's file system for a URL, and the path within it."""
    fsspec = extras.require("fsspec", "remote")
    try:
        system, inner = fsspec.core.url_to_fs(str(url), **_client_options(url, fsspec.config.conf))
    except (ImportError, ValueError) as error:
        raise DataError(f"{shown(url)} can't be read: {error}") from error
    # s3fs and others would answer from the first listing that this process ever made.
    system.invalidate_cache()
    return system, inner


def _client_options(url: str, configured: Mapping[str, Any]) -> dict[str, Any]:
    """botocore's own retries draw from the global `random`, which would change a map's draws."""
    options = {}
    for scheme in re.findall(r"(?:^|::)(s3a?)://", url):
        own = configured.get("s3", {}) | configured.get("s3a", {})
        config = own.get("config_kwargs", {}) | {"retries": {"total_max_attempts": 1}}
        options[scheme] = {"config_kwargs": config}
    return options


def _forget_fsspec_loop() -> None:
    """Make fsspec start a new event loop in a fork.

    The loop's thread isn't forked, and older versions of fsspec would wait for it for ever.
    """
    if asyn := sys.modules.get("fsspec.asyn"):
        asyn.reset_lock()


os.register_at_fork(after_in_child=_forget_fsspec_loop)


def retried(path: str, action: Callable[[], T]) -> T:
    """Do `action`, again if a URL's server fails. Raises DataError if the file can't be had."""
    for pause in (*(_RETRY_PAUSES if is_url(path) else ()), None):
        try:
            return action()
        except (FeedlineError, MemoryError):
            raise
        except Exception as error:  # each client library has its own types
            if pause is None or _status(error) in (*_MISSING, *_REFUSED):
                kind = OutageError if pause is None and is_url(path) else UnreachableError
                raise kind(f"{shown(path)} {_problem(path, error)}") from error
            time.sleep(pause)
    raise AssertionError


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error, or the one that means the same.

    Its own type says little: fsspec reports a 503 or a refused connection as a missing file.
    """
    for cause in _causes(error):
        if isinstance(status := getattr(cause, "status", None), int):  # aiohttp
            return status
        if isinstance(response := getattr(cause, "response", None), dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return int(status) if status else None
    if isinstance(cause, FileNotFoundError):
        return 404
    return 403 if isinstance(cause, PermissionError) else None


def _problem(path: str, error: BaseException) -> str:
    if not is_url(path):
        reason = getattr(error, "strerror", None) or type(error).__name__
        return f"can't be read ({reason}). Check the path."
    status, (*_, cause) = _status(error), _causes(error)
    if status in _MISSING:
        return "can't be read (no such file). Check the path."
    if status in list(http.HTTPStatus):
        reason = f"{status} {http.HTTPStatus(status).phrase}"
    else:
        text = re.sub(r"\w+://\S+", lambda url: shown(url[0]), str(cause))
        reason = f"{type(cause).__name__}: {text}".removesuffix(": ")
    if status in _REFUSED or "Credentials" in type(cause).__name__:
        return f"can't be read ({reason}). Check the credentials, or that its signature is valid."
    return (
        f"can't be read ({reason}), in {len(_RETRY_PAUSES) + 1} tries over "
        f"{sum(_RETRY_PAUSES):.0f} seconds. Check the server and the connection to it."
    )


def is_absent(error: UnreachableError) -> bool:
    """S3 refuses to tell of a missing file to those who may not list the bucket."""
    return _status(error) in (*_MISSING, *_REFUSED)


def stat(url: str) -> Stat:
    def ask() -> Stat:
        system, inner = _filesystem(url)
        return Stat.of(system.info(inner), _TAGS + _TIMES)

    return retried(url, ask)


def listing(folder: str, is_deep: bool = False) -> dict[str, Stat]:
    """What a folder holds, by the path from it; if `is_deep`, the files at any depth.

    `folder` ends in a slash. One that doesn't exist is empty.
    """

    def ask() -> dict[str, Stat]:
        system, inner = _filesystem(folder)
        try:
            # fsspec's `glob` isn't used, since it takes a folder that it can't list for empty.
            if is_deep and not is_http(folder):
                infos = system.find(inner, detail=True).values()
            else:
                infos = system.ls(inner, detail=True)
        except Exception as error:
            if _status(error) in _MISSING:
                return {}
            raise
        prefix = f"{inner.strip('/')}/".lstrip("/")
        return {
            name.removeprefix(prefix).rstrip("/"): Stat.of(info, _TAGS)
            for info in infos
            if info and (name := info["name"].lstrip("/")).startswith(prefix)
            # S3's consoles mark a folder with an empty file whose name ends in a slash.
            if info["type"] == "directory" or not name.endswith("/")
        }

    found = {name: entry for name, entry in retried(folder, ask).items() if name}
    if is_http(folder):  # an index page also links to itself, in other orders
        found = {name: entry for name, entry in found.items() if not re.search(r"^\.|[/?#]", name)}
        for name in [name for name, entry in found.items() if is_deep and entry.is_folder]:
            below = listing(f"{folder}{name}/", is_deep)
            found |= {f"{name}/{path}": entry for path, entry in below.items()}
    return {name: entry for name, entry in found.items() if not (is_deep and entry.is_folder)}


def fetch(url: str, offset: int, size: int | None) -> Reply:
    """`size` bytes, or all, from `offset`. Only a range may come short of the file's end."""

    def ask() -> Reply:
        system, inner = _filesystem(url)
        try:
            reply = replies.get(system, url, inner, offset, size)
        except Exception as error:
            if _status(error) == _PAST_THE_END:
                return Reply(b"")
            raise
        may_be_cut = size is None and not reply.is_delimited
        if may_be_cut and offset + len(reply.data) < (system.info(inner)["size"] or 0):
            raise ConnectionError("the reply was cut short")
        return reply

    reply = retried(url, ask)
    if size is not None and len(reply.data) > size:
        raise DataError(f"The server can't send parts of {shown(url)}. Download it first.")
    return reply
