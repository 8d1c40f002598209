"""One request for a remote file's bytes, with what the reply itself says of the file's version."""

from typing import Any, NamedTuple

from feedline import extras
from feedline.storage import clients, failures, hub


class Reply(NamedTuple):
    data: bytes
    # The ETag or time of the file that the bytes are from, if the store's client tells it.
    mark: str = ""
    # False if only the closing of the connection ended it, as a cut would.
    is_delimited: bool = True
    # Whether the server has sent the file from its beginning, whatever range it was asked for.
    is_whole: bool = False


def get(system: Any, url: str, inner: str, offset: int, size: int | None) -> Reply:
    """`system` and `inner` are fsspec's file system for the URL, and the path within it."""
    try:
        return _get(system, clients.scheme_of(url), inner, offset, size and offset + size)
    except Exception as error:
        if failures.of(error).status == failures.PAST_THE_END:
            return Reply(b"")
        raise


def _get(system: Any, scheme: str, inner: str, offset: int, stop: int | None) -> Reply:
    if scheme in clients.S3:
        sync = extras.require("fsspec.asyn", "remote").sync
        reply: Reply = sync(system.loop, _from_s3, system, inner, offset, stop)
        return reply
    if isinstance(system, hub.Repository):
        response, mark = system.download(offset, stop)
        return _of_http(response.content, mark, response.status_code, response.headers)
    # Plain HTTP may not know ranges.
    start = offset if offset or not scheme.endswith(clients.HTTP) else None
    # The Hub's buckets are read through a file object, which would fetch 5 MiB more.
    options = {"cache_type": "none"} if scheme == "hf" else {}
    seen: list[Any] = []
    token = clients.responses.set(seen)
    try:
        data = bytes(system.cat_file(inner, start=start, end=stop, **options))
    finally:
        clients.responses.reset(token)
    if not seen or scheme not in clients.HTTP + clients.GCS:
        return Reply(data)
    headers = seen[-1].headers
    mark = headers.get("ETag") or headers.get("Last-Modified", "")
    return _of_http(data, mark, seen[-1].status, headers)


def _of_http(data: bytes, mark: str, status: int, headers: Any) -> Reply:
    is_delimited = "Content-Length" in headers or "Transfer-Encoding" in headers
    return Reply(data, mark, is_delimited, status == 200 and "Content-Range" not in headers)


async def _from_s3(system: Any, inner: str, offset: int, stop: int | None) -> Reply:
    """As s3fs's `cat_file`, which keeps the ETag to itself."""
    bucket, key, version = system.split_path(inner)
    options = system.req_kw | {"Range": f"bytes={offset}-{stop - 1 if stop else ''}"}
    options |= {"VersionId": version} if version else {}
    response = await system._call_s3("get_object", Bucket=bucket, Key=key, **options)
    try:
        return Reply(await response["Body"].read(), response.get("ETag", ""))
    finally:
        response["Body"].close()
