"""The stores' clients: fsspec's, set up to suit a loader, and Feedline's own for the Hub.

Their own retries are turned off. They would multiply Feedline's, and those of botocore and gcsfs
draw from the global `random`, which would change a map's draws.
"""

import contextlib
import contextvars
import inspect
import os
import re
import types
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from feedline import lazy
from feedline.storage import failures
from feedline.storage.options import unlabelled

# A request fails once the server has been silent for so long, however long it takes in all.
SILENCE_SECONDS = 20
HTTP, S3, GCS, AZURE = ("http", "https"), ("s3", "s3a"), ("gs", "gcs"), ("abfs", "az", "abfss")
# Enough for a batch's threads and the chunks that are read ahead. botocore has 10.
_S3_CONNECTIONS = 64
_PROXIES = "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"
_REPOSITORY = re.compile(
    r"hf://(?!buckets/|kernels/)(?P<root>(?:(?P<type>dataset|model|space)s/)?+(?P<id>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<path>(?:(?!::).)*))?"
)

# Collects aiohttp's responses, of which fsspec returns only the bytes.
responses = contextvars.ContextVar[list[Any]]("responses")


def scheme_of(url: str) -> str:
    return unlabelled(url)[0].partition("://")[0].lower()


def lists_versions(url: str) -> bool:
    """Whether a listing of the file's folder has its version. The Hub's cost API calls."""
    return scheme_of(url) in S3 + GCS + AZURE and "::" not in url


def replies_with_versions(url: str) -> bool:
    return (scheme_of(url) in HTTP + S3 + GCS and "::" not in url) or is_repository(url)


def byte_range(offset: int, stop: int | None) -> str:
    return f"bytes={offset}-{stop - 1 if stop else ''}"


def options(scheme: str, configured: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for a scheme's file system, with the user's fsspec configuration over them."""
    own: dict[str, Any] = {}
    if scheme in HTTP:
        # A server that compresses a file sends no parts of it, or parts of the compressed one.
        exact = {"headers": {"Accept-Encoding": "identity"}, "requote_redirect_url": False}
        own = {"encoded": True, "client_kwargs": _session() | exact | {"request_class": _request}}
    elif scheme in GCS:
        own = {"session_kwargs": (session := _session()), "requests_timeout": session["timeout"]}
    elif scheme in S3:
        own = {"config_kwargs": {"max_pool_connections": _S3_CONNECTIONS}}
    elif scheme in AZURE:
        own = {"connection_timeout": SILENCE_SECONDS, "read_timeout": SILENCE_SECONDS}
    elif scheme == "hf":  # the instance of each new thread would copy all the cached listings
        own = {"skip_instance_cache": True}
    for name in next((names for names in (HTTP, S3, GCS, AZURE) if scheme in names), ()):
        own = merged(own, {k: v for k, v in configured.get(name, {}).items() if k in own})
    if scheme in S3:
        own["config_kwargs"]["retries"] = {"total_max_attempts": 1}
    return own


def merged(below: Any, above: Any) -> Any:
    """Dicts are merged at any depth. Otherwise `above` holds."""
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {name: merged(below.get(name), value) for name, value in above.items()}


def stop_retries(scheme: str, system: Any) -> None:
    """These have no argument. fsspec gives an instance only to callers with the same `options`."""
    if scheme in S3:
        system.retries = 1
    elif scheme in GCS:
        system._request = types.MethodType(inspect.unwrap(type(system)._request), system)
    elif scheme in AZURE:
        system.service_client._config.retry_policy.total_retries = 0


def parse_less(s3: Any) -> None:
    """Parsing times is most of botocore's CPU for a listing."""
    if not vars(client := s3.s3).get("_parses_less"):
        parsers = s3.session.get_component("response_parser_factory")
        parsers.set_parser_defaults(timestamp_parser=_timestamp)
        client._parses_less = True


def _timestamp(value: Any) -> Any:
    if isinstance(value, str) and value.endswith("Z"):
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(value)
    return lazy.require("botocore.utils", "remote").parse_timestamp(value)


def _session() -> dict[str, Any]:
    timeout = lazy.require("aiohttp", "remote").ClientTimeout
    return {
        "timeout": timeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS),
        "raise_for_status": _check,
        # It costs each request two calls in other threads.
        "trust_env": any(map(os.environ.get, _PROXIES)),
    }


async def _check(response: Any) -> None:
    """fsspec would drop an error's body, and gcsfs its headers. Both act on a 404 themselves."""
    if response.status >= 400 and response.status != 404:
        async with response:
            body = b""
            while len(body) < 4096 and (more := await response.content.read(4096)):
                body += more
        raise failures.StatusError(response.status, response.headers, body.decode(errors="replace"))
    responses.get([]).append(response)


def _request(method: str, url: Any, **arguments: Any) -> Any:
    """Quotes only what can't be sent as it is, since a signature may cover the exact URL."""
    origin, rest = re.split(r"(?<=[^:/])(?=[/?#]|$)", str(url), maxsplit=1)
    rest = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", rest)
    rest = quote(rest, safe="!#$%&'()*+,/:;=?@[]", errors="surrogateescape")
    is_final = origin.isascii() and "/../" not in url.raw_path
    url = type(url)(origin + rest, encoded=is_final)
    return lazy.require("aiohttp", "remote").ClientRequest(method, url, **arguments)


def is_repository(url: str) -> bool:
    return _REPOSITORY.fullmatch(unlabelled(url)[0]) is not None


class Repository:
    """Answers as a file system of fsspec's does, but only about one URL on the Hugging Face Hub.

    The Hub allows only some hundred API calls in five minutes. `HfFileSystem` checks the repository
    and lists a folder to open a file, hides which version it has read, and waits for ever for a
    listing. So only its settings and its session are used. Downloads don't count as API calls, and
    each names its file's hash.
    """

    def __init__(self, url: str, system: Any, retried: Callable[[Callable[[], Any]], Any]) -> None:
        parts = _REPOSITORY.fullmatch(url)
        assert parts
        self._endpoint, self._token = system.endpoint.rstrip("/"), system.token
        self._root, self._id, self._type = parts["root"], parts["id"], parts["type"] or "model"
        self._revision = quote(unquote(parts["revision"] or "main"), safe="")
        self._path = (parts["path"] or "").strip("/")
        self._retried = retried

    def download(self, offset: int, stop: int | None) -> tuple[Any, str]:
        """The response, and the hash that a listing has for the file."""
        name = self._id if self._type == "model" else f"{self._type}s/{self._id}"
        url = f"{self._endpoint}/{name}/resolve/{self._revision}/{quote(self._path)}"
        wanted = byte_range(offset, stop)
        response = self._get(url, {"Range": wanted, "Accept-Encoding": "identity"})
        # A large file's hash comes with the redirect. Its storage has another ETag.
        linked = (each.headers.get("X-Linked-Etag") for each in [*response.history, response])
        tag = next(filter(None, linked), response.headers.get("ETag", ""))
        return response, tag.removeprefix("W/").strip('"')

    def info(self, inner: str) -> dict[str, Any]:
        if not self._path:
            return {"type": "directory"}
        try:
            response, tag = self.download(0, 1)
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
            if size.isdigit() and re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", tag):
                return {"type": "file", "size": int(size), "etag": tag}
        except Exception as error:
            # Only a listing shows a folder. A missing index or a pattern isn't worth one.
            failure, is_no_folder = failures.of(error), re.search(r"[*?]|\.[a-z]\w*$", self._path)
            is_empty = failure.status == failures.PAST_THE_END
            if not is_empty and (is_no_folder or not failure.is_missing_file):
                raise
        listed = self._tree(self._path.rpartition("/")[0], False)
        if (info := listed.get(f"{self._root}/{self._path}")) is None:
            raise FileNotFoundError
        return info

    def ls(self, inner: str, detail: bool) -> list[dict[str, Any]]:
        return list(self._tree(self._path, False).values())

    def find(self, inner: str, detail: bool) -> dict[str, dict[str, Any]]:
        return self._tree(self._path, True)

    def _tree(self, path: str, is_deep: bool) -> dict[str, dict[str, Any]]:
        place = f"{self._revision}/{quote(path, safe='')}".rstrip("/")
        url = f"{self._endpoint}/api/{self._type}s/{self._id}/tree/{place}"
        response, found = self._get(f"{url}?recursive={str(is_deep).lower()}", {}), {}
        while True:
            for entry in response.json():
                name, tag = f"{self._root}/{entry['path']}", (entry.get("lfs") or entry)["oid"]
                found[name] = entry | {"name": name, "etag": tag}
            if "next" not in response.links:
                return found
            # A listing of more pages than the quota allows must not begin anew.
            response = self._retried(partial(self._get, response.links["next"]["url"], {}))

    def _get(self, url: str, headers: dict[str, str]) -> Any:
        utils = lazy.require("huggingface_hub.utils", "remote")
        headers = utils.build_hf_headers(token=self._token) | headers
        response = utils.get_session().get(url, headers=headers, timeout=SILENCE_SECONDS)
        if response.status_code >= 300:
            raise failures.StatusError(response.status_code, response.headers, response.text)
        return response
