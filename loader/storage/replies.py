"""One request for a remote file's bytes, with what the reply itself says of the file's version."""

from typing import Any, NamedTuple

from feedline import extras


class Reply(NamedTuple):
    data: bytes
    # The ETag or time of the file that the bytes are from, if the store's client tells it.
    mark: str = ""
    # False if only the closing of the connection ended it, as a cut would.
    is_delimited: bool = True


def get(system: Any, url: str, inner: str, offset: int, size: int | None) -> Reply:
    """`system` and `inner` are fsspec's file system for the URL, and the path within it."""
    scheme, stop = url.partition("://")[0].lower(), size and offset + size
    if scheme in ("s3", "s3a"):
        sync = extras.require("fsspec.asyn", "remote").sync
        reply: Reply = sync(system.loop, _from_s3, system, inner, offset, stop)
        return reply
    # Plain HTTP may not know ranges.
    start = offset if offset or not scheme.endswith(("http", "https")) else None
    if scheme not in ("http", "https"):
        return Reply(bytes(system.cat_file(inner, start=start, end=stop)))
    seen: list[Any] = []

    async def note(response: Any) -> None:
        seen.append(response.headers)

    # aiohttp shows each response to this hook, and fsspec then raises for its status.
    data = system.cat_file(inner, start=start, end=stop, raise_for_status=note)
    headers = seen[-1]
    mark = headers.get("ETag") or headers.get("Last-Modified", "")
    return Reply(data, mark, "Content-Length" in headers or "Transfer-Encoding" in headers)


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
