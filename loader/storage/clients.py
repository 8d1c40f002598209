"""Where the defaults of fsspec's clients don't suit a loader, and what is set instead.

Their own retries are turned off. They would multiply Feedline's, and those of botocore and gcsfs
draw from the global `random`, which would change a map's draws.
"""

import contextvars
import inspect
import os
import re
import types
import urllib.parse
from collections.abc import Mapping
from typing import Any

from feedline import extras
from feedline.storage.failures import StatusError
from feedline.storage.options import unlabelled

# A request fails once the server has been silent for so long, however long it takes in all.
SILENCE_SECONDS = 20
HTTP, S3, GCS, AZURE = ("http", "https"), ("s3", "s3a"), ("gs", "gcs"), ("abfs", "az", "abfss")
# Enough for a batch's threads and the chunks that are read ahead. botocore has 10.
_S3_CONNECTIONS = 64
_PROXIES = "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"

# Collects aiohttp's responses, of which fsspec returns only the bytes.
responses = contextvars.ContextVar[list[Any]]("responses")


def scheme_of(url: str) -> str:
    return unlabelled(url)[0].partition("://")[0].lower()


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


def _session() -> dict[str, Any]:
    timeout = extras.require("aiohttp", "remote").ClientTimeout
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
        raise StatusError(response.status, response.headers, body.decode(errors="replace"))
    responses.get([]).append(response)


def _request(method: str, url: Any, **arguments: Any) -> Any:
    """Quotes only what can't be sent as it is, since a signature may cover the exact URL."""
    origin, rest = re.split(r"(?<=[^:/])(?=[/?#]|$)", str(url), maxsplit=1)
    rest = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", rest)
    rest = urllib.parse.quote(rest, safe="!#$%&'()*+,/:;=?@[]", errors="surrogateescape")
    is_final = origin.isascii() and "/../" not in url.raw_path
    url = type(url)(origin + rest, encoded=is_final)
    return extras.require("aiohttp", "remote").ClientRequest(method, url, **arguments)
