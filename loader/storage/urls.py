"""The requests that are made of a remote store, through fsspec. All are retried alike."""

import os
import random
import re
import sys
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from feedline import lazy
from feedline.errors import DataError, FeedlineError, OutageError, UnreachableError
from feedline.protocol.errors import public_url
from feedline.storage import clients, failures, s3
from feedline.storage.options import unlabelled

T = TypeVar("T")

_RETRY_PAUSES = (0.1, 0.5, 2, 5)
# How long throttling is waited out. The Hub's quotas are renewed every five minutes.
_THROTTLED_SECONDS, _ASKED_SECONDS = 120, 360
_LONGEST_PAUSE = 30
# It draws nothing from the global generator, and other numbers in each fork.
_jitter = random.SystemRandom()
# What fsspec's file systems call a version, in lower case. Only tags are taken from a listing,
# since it may give a time in another form than a request for one file does.
_TAGS = "etag", "generation", "blob_id", "content-md5", "digest"
_TIMES = "last-modified", "lastmodified", "last_modified", "mtime", "modify", "created"


def _version(size: int | None, mark: str) -> str:
    """An ETag comes with or without its quotation marks."""
    return " ".join([str(size), mark.strip('"')])


class Stat(NamedTuple):
    """`size` and `version` are None if the store doesn't say."""

    size: int | None
    version: str | None
    is_folder: bool

    @classmethod
    def of(cls, info: Mapping[str, Any], marks: tuple[str, ...]) -> "Stat":
        fields, size = {name.lower(): value for name, value in info.items()}, info.get("size")
        mark = str(next(filter(None, map(fields.get, marks)), "")).strip('"')
        return cls(size, _version(size, mark) if mark else None, info["type"] == "directory")

    @classmethod
    def marked(cls, size: int, mark: str) -> "Stat":
        """Of a file of this size, from which a reply came with this ETag or time."""
        return cls(size, _version(size, mark), False)

    @classmethod
    def of_version(cls, version: str) -> "Stat":
        return cls(int(version.partition(" ")[0]), version, False)

    def has_mark(self, mark: str) -> bool:
        """Whether a reply with this ETag or time is of this version."""
        return self.version == _version(self.size, mark)


class Reply(NamedTuple):
    data: bytes
    # The ETag or time of the file that the bytes are from, if the store's client tells it.
    mark: str = ""
    # False if only the closing of the connection ended it, as a cut would.
    is_delimited: bool = True
    # Whether the server has sent the file from its beginning, whatever range it was asked for.
    is_whole: bool = False
    # Its Content-Range, which ends with the file's size.
    span: str = ""


class NoRanges(DataError):
    """A server has sent a whole file in place of a part."""


def is_url(path: str) -> bool:
    return "://" in path


def is_http(path: str) -> bool:
    return is_url(path) and path.partition("://")[0].lower().endswith(clients.HTTP)


def split_query(path: str) -> tuple[str, str]:
    """A file's name, and any query after it, such as a signature, which its neighbours need too."""
    if not is_url(path):
        return path, ""
    # Elsewhere than in HTTP, a question mark may be part of a name or a pattern.
    query = re.search(r"\?" if is_http(path) else r"\?[\w-]+=", path)
    return (path[: query.start()], path[query.start() :]) if query else (path, "")


def shown(path: str) -> str:
    """The path as messages show it: without a URL's password and signature."""
    return public_url(unlabelled(path)[0]) if is_url(path) else str(path)


def _filesystem(url: str) -> tuple[Any, str]:
    """fsspec's file system for a URL, and the path within it."""
    fsspec = lazy.require("fsspec", "remote")
    url, given = unlabelled(url)
    store = re.split(r"::(?=\w+://)", url)[-1]
    # As in fsspec, the options of a chain go by scheme. Others are the store's.
    is_by_scheme = store != url and any(f"{scheme}://" in url for scheme in given)
    given = given if is_by_scheme else {clients.scheme_of(store): given}
    # In a chain such as `zip://a::s3://b`, the store comes first, so that it is set up when used.
    for part in dict.fromkeys([store, str(url)]):
        schemes = re.findall(r"(?:^|::)(\w+)://", part)
        try:
            options = {scheme: clients.options(scheme, fsspec.config.conf) for scheme in schemes}
            options = clients.merged(options, given)
            if "::" not in part:  # older versions of fsspec take options by scheme only in a chain
                options = options.get(clients.scheme_of(part), {})
            system, inner = fsspec.core.url_to_fs(part, **options)
        except (ImportError, ValueError) as error:
            raise DataError(f"{shown(url)} can't be read: {error}") from None
        clients.stop_retries(clients.scheme_of(part), system)
        if clients.scheme_of(part) in clients.S3:
            clients.parse_less(system)
    if clients.is_repository(url):
        return clients.Repository(url, system, partial(retried, url)), inner
    # s3fs and others would answer from the first listing that this process ever made.
    system.invalidate_cache()
    return system, inner


def _forget_fsspec_loop() -> None:
    """Make fsspec start a new event loop in a fork.

    The loop's thread isn't forked, and older versions of fsspec would wait for it for ever.
    """
    if asyn := sys.modules.get("fsspec.asyn"):
        asyn.reset_lock()


os.register_at_fork(after_in_child=_forget_fsspec_loop)


def retried(path: str, action: Callable[[], T]) -> T:
    """Do `action`, again if a URL's server fails. Raises DataError if the file can't be had."""
    tries, outages, throttled, began = 0, 0, 0.0, time.monotonic()
    while True:
        tries += 1
        try:
            return action()
        except (FeedlineError, MemoryError):
            raise
        except Exception as error:  # each client library has its own types
            if not is_url(path):
                reason = getattr(error, "strerror", None) or type(error).__name__
                problem = f"{path} can't be read ({reason}). Check the path."
                raise UnreachableError(problem) from error
            # The client's error isn't kept as a cause: it may hold passwords and signed URLs.
            failure = failures.of(error)
        problem = f"{shown(path)} can't be read ({failure.reason})"
        if failure.kind == "throttled":
            pause = max(failure.wait or 0, min(throttled or 0.5, _LONGEST_PAUSE))
            throttled += pause
            is_over = throttled > (_THROTTLED_SECONDS if failure.wait is None else _ASKED_SECONDS)
        elif failure.kind == "outage":
            pause, outages = (*_RETRY_PAUSES, 0)[outages], outages + 1
            is_over = outages > len(_RETRY_PAUSES)
        else:
            final = UnreachableError(f"{problem}. {failure.remedy}")
            vars(final)["kind"] = failure.kind
            raise final
        if is_over:
            effort = f", in {tries} tries over {time.monotonic() - began:.0f} seconds"
            asked = f", and its server asks to wait {failure.wait:.0f} s" if failure.wait else ""
            raise OutageError(f"{problem}{effort if tries > 1 else ''}{asked}. {failure.remedy}")
        # Otherwise all workers would come back at the same moment.
        time.sleep(pause + _jitter.uniform(0, min(pause, _LONGEST_PAUSE) / 4))


def stat(url: str) -> Stat:
    def ask() -> Stat:
        system, inner = _filesystem(url)
        try:
            return Stat.of(system.info(inner), _TAGS + _TIMES)
        except Exception as error:
            failure = failures.of(error)
            is_bare = failure.status and not failure.code and failure.kind != "missing"
            # S3 gives its reason in the body, which the reply to a HEAD lacks.
            if is_bare and failure.wait is None and clients.scheme_of(url) in clients.S3:
                _reply(system, url, inner, 0, 1)
            raise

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
            if failures.of(error).is_missing_file:
                return {}
            raise
        return _entries(infos, inner)

    found = {name: entry for name, entry in retried(folder, ask).items() if name}
    if is_http(folder):  # an index page also links to itself, in other orders
        found = {name: entry for name, entry in found.items() if not re.search(r"^\.|[/?#]", name)}
        for name in [name for name, entry in found.items() if is_deep and entry.is_folder]:
            below = listing(f"{folder}{name}/", is_deep)
            found |= {f"{name}/{path}": entry for path, entry in below.items()}
    return {name: entry for name, entry in found.items() if not (is_deep and entry.is_folder)}


def optional_listing(folder: str, seconds: float) -> dict[str, Stat] | None:
    """A `listing` that gets one try of so many seconds. The store's client must be asynchronous."""
    try:
        system, inner = _filesystem(folder)
        sync = lazy.require("fsspec.asyn", "remote").sync
        return _entries(sync(system.loop, system._ls, inner, detail=True, timeout=seconds), inner)
    except Exception:  # as for those who may read files but not list them
        return None


def _entries(infos: Iterable[Mapping[str, Any]], folder: str) -> dict[str, Stat]:
    prefix = f"{folder.strip('/')}/".lstrip("/")
    return {
        name.removeprefix(prefix).rstrip("/"): Stat.of(info, _TAGS)
        for info in infos
        if info and (name := info["name"].lstrip("/")).startswith(prefix)
        # S3's consoles mark a folder with an empty file whose name ends in a slash.
        if info["type"] == "directory" or not name.endswith("/")
    }


def fetch(url: str, offset: int, size: int | None) -> Reply:
    """`size` bytes, or all, from `offset`. Only a range may come short of the file's end."""

    def ask() -> Reply:
        system, inner = _filesystem(url)
        reply = _reply(system, url, inner, offset, size)
        may_be_cut = size is None and not reply.is_delimited
        if may_be_cut and offset + len(reply.data) < (system.info(inner)["size"] or 0):
            raise ConnectionError("the reply was cut short")
        return reply

    reply = retried(url, ask)
    if (offset and reply.is_whole) or (size is not None and len(reply.data) > size):
        raise NoRanges(f"The server can't send parts of {shown(url)}. Download it first.")
    return reply


def _reply(system: Any, url: str, inner: str, offset: int, size: int | None) -> Reply:
    """`system` and `inner` are fsspec's file system for the URL, and the path within it."""
    try:
        return _request(system, clients.scheme_of(url), inner, offset, size and offset + size)
    except Exception as error:
        if failures.of(error).status == failures.PAST_THE_END:
            return Reply(b"")
        raise


def _request(system: Any, scheme: str, inner: str, offset: int, stop: int | None) -> Reply:
    if scheme in clients.S3:
        wanted = clients.byte_range(offset, stop)
        data, mark, span = _awaited(system, s3.read(system, inner, wanted))
        return Reply(data, mark, span=span)
    if isinstance(system, clients.Repository):
        response, mark = system.download(offset, stop)
        return _of_http(response.content, mark, response.status_code, response.headers)
    # Plain HTTP may not know ranges.
    start = offset if offset or not scheme.endswith(clients.HTTP) else None
    # The Hub's buckets are read through a file object, which would fetch 5 MiB more.
    options = {"cache_type": "none"} if scheme == "hf" else {}
    seen: list[Any] = []
    token = clients.responses.set(seen)
    try:
        if scheme in clients.HTTP and system.async_impl:
            data = _awaited(system, system._cat_file(inner, start=start, end=stop))
        else:
            data = bytes(system.cat_file(inner, start=start, end=stop, **options))
    finally:
        clients.responses.reset(token)
    if not seen or scheme not in clients.HTTP + clients.GCS:
        return Reply(data)
    headers = seen[-1].headers
    mark = headers.get("ETag") or headers.get("Last-Modified", "")
    return _of_http(data, mark, seen[-1].status, headers)


def _awaited(system: Any, call: Coroutine[Any, Any, T]) -> T:
    """As fsspec's `sync`, whose event and two futures are a tenth of a small request's CPU."""
    done = SimpleQueue[Any]()
    system.loop.call_soon_threadsafe(
        lambda: system.loop.create_task(call).add_done_callback(done.put)
    )
    result: T = done.get().result()
    return result


def _of_http(data: bytes, mark: str, status: int, headers: Any) -> Reply:
    is_delimited = "Content-Length" in headers or "Transfer-Encoding" in headers
    span = headers.get("Content-Range", "")
    return Reply(data, mark, is_delimited, status == 200 and not span, span)
