"""A slow store on loopback, in a process of its own. It answers as HTTP and as S3 do."""

import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from aiohttp import web

from benchmarks.slow.reads import DELAY_SECONDS

BUCKET = "photos"
_MODIFIED = "Thu, 01 Jan 2026 00:00:00 GMT"


class Server(NamedTuple):
    url: str
    process: psutil.Process
    requests: Any


def _serve(listener: socket.socket, folder: Path, requests: Any, ready: Any) -> None:
    objects = {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/*")}

    async def get(request: web.Request) -> web.Response:
        requests.value += 1
        await asyncio.sleep(DELAY_SECONDS)
        if (whole := objects.get(request.match_info["key"])) is None:
            raise web.HTTPNotFound
        headers = {"ETag": f'"{len(whole):032x}"', "Last-Modified": _MODIFIED}
        if "Range" not in request.headers:
            return web.Response(body=whole, headers=headers)
        start, stop, _ = request.http_range.indices(len(whole))
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(whole)}"
        return web.Response(body=whole[start:stop], status=206, headers=headers)

    application = web.Application()
    application.router.add_get(f"/{BUCKET}/{{key:.+}}", get)
    ready.set()
    web.run_app(application, sock=listener, backlog=1024, access_log=None, print=None)


@contextmanager
def serving(folder: Path) -> Iterator[Server]:
    """Serves each `CLASS/NAME` in the folder as `/BUCKET/CLASS/NAME`, and ignores signatures."""
    context = multiprocessing.get_context("spawn")
    requests, ready = context.RawValue("q"), context.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = context.Process(target=_serve, args=(listener, folder, requests, ready))
        process.start()
    try:
        if not ready.wait(60):
            raise RuntimeError("The benchmark's server didn't start. Look for its output above.")
        yield Server(url, psutil.Process(process.pid), requests)
    finally:
        process.kill()
        process.join()
