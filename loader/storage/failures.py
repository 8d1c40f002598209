"""What a store meant by a failed request, whichever client library reported it."""

import contextlib
import email.utils
import http
import json
import re
import time
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Kind = Literal["missing", "refused", "expired", "anonymous", "rejected", "throttled", "outage"]

PAST_THE_END = 416
_REMEDIES: dict[Kind, str] = {
    "missing": "Check the path.",
    "refused": "Check the credentials, or that its signature is valid.",
    "expired": "The credentials or the signature have expired. Renew them.",
    "anonymous": "Check the credentials, or ask for anonymous access if the data is public.",
    "rejected": "Check the URL and the client's settings.",
    "throttled": "The store limits requests. Use fewer workers or a cache_dir, or raise its quota.",
    "outage": "Check the server and the connection to it.",
}
_REMEDIES_BY_CODE = {
    "RepoNotFound": "Check the repository's name. If it is private, set HF_TOKEN.",
    "GatedRepo": "Accept the repository's terms on its page, and set HF_TOKEN.",
    "RevisionNotFound": "Check the revision after the @.",
    "NoSuchBucket": "Check the bucket's name and the endpoint.",
    "ContainerNotFound": "Check the container's name and the account.",
    "InvalidObjectState": "The file is archived. Restore it first.",
    "BlobArchived": "The file is archived. Restore it first.",
    "RequestTimeTooSkewed": "Set this host's clock.",
}
_THROTTLING = re.compile(r"SlowDown|ServerBusy|Throttl|TooManyRequests|(?i:r\w+LimitExceeded)")
_EXPIRY = re.compile(r"(?i)expired|signed expiry|valid in the specified time")
# The names of errors that come before any request, and would come again.
_NO_CREDENTIALS = re.compile(r"(No|Partial|Default)Credentials|ClientAuthentication|Token")
_BAD_SETTINGS = re.compile(r"Cert\w*Error|InvalidU|ParamValidation|OfflineMode")


class StatusError(OSError):
    """An HTTP reply with an error's status. `body` is its beginning."""

    def __init__(self, status: int, headers: Mapping[str, str], body: str) -> None:
        super().__init__(f"status {status}")
        self.status, self.headers, self.body = status, headers, body


class Failure(NamedTuple):
    kind: Kind
    # The store's own words, or the client's. They may hold a URL with its signature.
    reason: str
    status: int | None = None
    code: str = ""
    # The seconds that the store asks to be left alone for.
    wait: float | None = None

    @property
    def remedy(self) -> str:
        return _REMEDIES_BY_CODE.get(self.code, _REMEDIES[self.kind])

    @property
    def is_missing_file(self) -> bool:
        """As opposed to a missing bucket, container, repository or revision."""
        return self.kind == "missing" and self.code not in _REMEDIES_BY_CODE


def of(error: BaseException) -> Failure:
    """The error's own type says little: fsspec reports a refused connection as a missing file."""
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    # aiohttp gives a cut or garbled reply the status 400.
    is_garbled = any(type(cause).__module__ == "aiohttp.http_exceptions" for cause in causes)
    if not is_garbled and (failure := next(filter(None, map(_of_reply, causes)), None)):
        return failure
    names, root = " ".join(type(cause).__name__ for cause in causes), causes[-1]
    if isinstance(root, FileNotFoundError):
        return Failure("missing", "no such file")
    reason = f"{type(root).__name__}: {root}".partition("\n")[0].removesuffix(": ")
    if "Timeout" in names:
        return Failure("outage", "no answer in time")
    if _NO_CREDENTIALS.search(names):
        return Failure("expired" if _EXPIRY.search(reason) else "anonymous", reason)
    if _BAD_SETTINGS.search(names):
        return Failure("rejected", reason)
    return Failure("refused" if isinstance(root, PermissionError) else "outage", reason)


def _of_reply(error: BaseException) -> Failure | None:
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        about, said = response.get("ResponseMetadata", {}), response.get("Error", {})
        status, headers = about.get("HTTPStatusCode"), about.get("HTTPHeaders")
        body = f"<Code>{said.get('Code', '')}</Code><Message>{said.get('Message', '')}</Message>"
    elif hasattr(response, "status_code"):  # Azure's client, and the Hub's
        status, headers, body = response.status_code, getattr(response, "headers", None), str(error)
    else:  # aiohttp has `status`, and Google's libraries have `code`
        status = getattr(error, "status", None) or getattr(error, "code", None)
        headers, body = getattr(error, "headers", None), getattr(error, "body", "")
    if not isinstance(status, int) or not 300 <= status < 600:
        return None
    return _of_status(status, {k.lower(): v for k, v in (headers or {}).items()}, str(body))


def _of_status(status: int, headers: dict[str, str], body: str) -> Failure:
    code, message = _said(headers, body)
    wait = _wait(headers) if status == 429 or status >= 500 else None
    kind: Kind
    if status == 429 or wait is not None or _THROTTLING.search(code):
        kind = "throttled"
    elif status >= 500 or status in (408, 425, 499) or code == "RequestTimeout":
        kind = "outage"
    elif status in (404, 410):
        kind = "missing"
    elif _EXPIRY.search(f"{code} {message} {body}"):
        kind = "expired"
    else:
        kind = "refused" if status in (401, 403) else "rejected"
    phrase = http.HTTPStatus(status).phrase if status in list(http.HTTPStatus) else ""
    first = "no such file" if kind == "missing" else f"{status} {phrase}".strip()
    words = [first, code, message.partition("\n")[0].rstrip(".")[:300]]
    return Failure(kind, ": ".join(filter(None, words)), status, code, wait)


def _said(headers: dict[str, str], body: str) -> tuple[str, str]:
    """The store's code and message: the Hub's in headers, GCS's in JSON, and others' in XML."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        said = json.loads(body)["error"]
        return str(said.get("errors", [{}])[0].get("reason", "")), str(said["message"])
    if xml := re.search(r"(?s)<Code>([A-Za-z][\w.]*)</Code>(?:\s*<Message>(.*?)</Message>)?", body):
        return xml[1], xml[2] or ""
    message = headers.get("x-error-message", "")
    # To a client without a token, the Hub says only this of a missing or private repository.
    implied = "RepoNotFound" if message.startswith("Invalid username or password") else ""
    return headers.get("x-error-code") or headers.get("x-ms-error-code", implied), message


def _wait(headers: dict[str, str]) -> float | None:
    # The Hub gives the seconds until its quota is renewed.
    if quota := re.search(r"\br=0; *t=(\d+)", headers.get("ratelimit", "")):
        return float(quota[1])
    if re.fullmatch(r"\d+(\.\d+)?", text := headers.get("retry-after", "").strip()):
        return float(text)
    then, now = map(email.utils.parsedate_tz, (text, headers.get("date", "")))
    # By the server's own clock, which may differ from this host's.
    began = email.utils.mktime_tz(now) if now else time.time()
    return max(email.utils.mktime_tz(then) - began, 0) if then else None
