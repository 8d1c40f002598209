"""A repository on the Hugging Face Hub, which allows only some hundred API calls in five minutes.

`HfFileSystem` checks the repository and lists a folder to open a file, hides which version it has
read, and waits for ever for a listing. So only its settings and its session are used. Downloads
don't count as API calls, and each names its file's hash.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from feedline import extras
from feedline.storage import clients, failures
from feedline.storage.options import unlabelled

_URL = re.compile(
    r"hf://(?!buckets/|kernels/)(?P<root>(?:(?P<type>dataset|model|space)s/)?+(?P<id>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<path>(?:(?!::).)*))?"
)


def is_repository(url: str) -> bool:
    return _URL.fullmatch(unlabelled(url)[0]) is not None


class Repository:
    """It answers as a file system of fsspec's does, but only about its own URL."""

    def __init__(self, url: str, system: Any, retried: Callable[[Callable[[], Any]], Any]) -> None:
        parts = _URL.fullmatch(url)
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
        wanted = f"bytes={offset}-{stop - 1 if stop else ''}"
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
        utils = extras.require("huggingface_hub.utils", "remote")
        headers = utils.build_hf_headers(token=self._token) | headers
        response = utils.get_session().get(url, headers=headers, timeout=clients.SILENCE_SECONDS)
        if response.status_code >= 300:
            raise failures.StatusError(response.status_code, response.headers, response.text)
        return response
