"""A repository on the Hugging Face Hub, which allows only some hundred API calls in five minutes.

`HfFileSystem` checks the repository and lists a folder to open a file, hides which version it has
read, and waits for ever for a listing. So only its settings and its session are used. Downloads
don't count as API calls, and each names its file's hash.
"""

import re
import urllib.parse
from typing import Any

from feedline import extras
from feedline.storage import clients, failures

_URL = re.compile(
    r"hf://(?!buckets/|kernels/)(?P<root>(?:(?P<type>dataset|model|space)s/)?+(?P<id>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<path>(?:(?!::).)*))?"
)


def is_repository(url: str) -> bool:
    return _URL.fullmatch(url) is not None


class Repository:
    """It answers as a file system of fsspec's does, but only about its own URL."""

    def __init__(self, url: str, system: Any) -> None:
        parts = _URL.fullmatch(url)
        assert parts
        self._hub, self._system = extras.require("huggingface_hub", "remote"), system
        self._root, self._id, self._type = parts["root"], parts["id"], parts["type"] or "model"
        self._revision = urllib.parse.unquote(parts["revision"] or "main")
        self._path = (parts["path"] or "").strip("/")

    def download(self, offset: int, stop: int | None) -> tuple[Any, str]:
        """The response, and the hash that a listing has for the file."""
        where = {"repo_type": self._type, "revision": self._revision}
        url = self._hub.hf_hub_url(self._id, self._path, endpoint=self._system.endpoint, **where)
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
            # It may be a folder, unless it is named as the index beside each of many files is.
            failure = failures.of(error)
            may_be_folder = failure.is_missing_file and not re.search(r"\.[a-z]\w*$", self._path)
            if not may_be_folder and failure.status != 416:  # which an empty file gives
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
        place = "/".join(urllib.parse.quote(each, safe="") for each in (self._revision, path))
        url = f"{self._system.endpoint}/api/{self._type}s/{self._id}/tree/{place.rstrip('/')}"
        url, found = f"{url}?recursive={str(is_deep).lower()}", {}
        while url:
            response = self._get(url, {})
            for entry in response.json():
                name, tag = f"{self._root}/{entry['path']}", (entry.get("lfs") or entry)["oid"]
                found[name] = entry | {"name": name, "etag": tag}
            url = response.links.get("next", {}).get("url")
        return found

    def _get(self, url: str, headers: dict[str, str]) -> Any:
        utils = extras.require("huggingface_hub.utils", "remote")
        headers = utils.build_hf_headers(token=self._system.token) | headers
        response = utils.get_session().get(url, headers=headers, timeout=clients.SILENCE_SECONDS)
        if response.status_code >= 300:
            raise failures.StatusError(response.status_code, response.headers, response.text)
        return response
