"""An HTTP server and an S3-compatible one on loopback, which count requests and fail on demand."""

import contextlib
import http.server
import logging
import os
import threading
import time
import urllib.parse

import pytest


class Store:
    """`before(method, path)` is called for each request, and may return a status to answer with."""

    def __init__(self):
        self.requests, self.before = [], lambda method, path: None

    def count(self, method):
        return sum(each == method for each, _ in self.requests)

    def fail_for(self, seconds, status=503):
        """From the next request on."""
        began = []

        def before(method, path):
            began.append(time.monotonic())
            return status if began[-1] - began[0] < seconds else None

        self.before = before

    def note(self, method, path):
        self.requests.append((method, path))
        return self.before(method, path)


class Web(Store):
    def __init__(self, folder, port):
        super().__init__()
        self.folder, self.url = folder, f"http://127.0.0.1:{port}"
        self.drops, self.sent = 0, []
        self.has_tags = self.has_ranges = self.has_lengths = True

    def write(self, name, data):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / "new").write_bytes(data)
        (self.folder / "new").replace(self.folder / name)
        return f"{self.url}/{name}"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        web = self.server.web
        if status := web.note(self.command, self.path):
            return self.send_error(status)
        path = web.folder / urllib.parse.unquote(self.path.partition("?")[0]).lstrip("/")
        status, tag = 200, None
        if path.is_dir():
            names = ["?C=N", "../", *(each.name + "/" * each.is_dir() for each in path.iterdir())]
            body = "".join(f'<a href="{name}">link</a>' for name in names).encode()
        elif not path.is_file():
            return self.send_error(404)
        else:
            with path.open("rb") as file:
                stat = os.fstat(file.fileno())
                tag, first, last = f'"{stat.st_ino}-{stat.st_mtime_ns}"', 0, ""
                if web.has_ranges and (wanted := self.headers["Range"]):
                    status, (first, last) = 206, wanted.removeprefix("bytes=").split("-")
                    if file.seek(int(first)) >= stat.st_size:
                        return self.send_error(416)
                body = file.read(int(last) + 1 - int(first) if last else None)
        self.send_response(status)
        if web.has_lengths or self.command == "HEAD":
            self.send_header("Content-Length", len(body))
        if tag and web.has_tags:
            self.send_header("ETag", tag)
        self.end_headers()
        return body

    def do_GET(self):
        web, body = self.server.web, self.do_HEAD() or b""
        if web.drops and len(body) > 1:
            web.drops -= 1
            body = body[: len(body) // 2]
        web.sent.append(len(body))
        self.wfile.write(body)

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def _running(server):
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def serving_folder(folder):
    folder.mkdir(exist_ok=True)
    server = _Server(("127.0.0.1", 0), _Handler)
    server.web = Web(folder, server.server_port)
    with _running(server):
        yield server.web


class S3(Store):
    url = "s3://bucket"

    def __init__(self, app):
        super().__init__()
        self._app = app

    def __call__(self, environ, start_response):
        if status := self.note(environ["REQUEST_METHOD"], environ["PATH_INFO"]):
            start_response(f"{status} Failed", [("Content-Length", "0")])
            return []
        return self._app(environ, start_response)

    def write(self, name, data):
        """Behind the client's back, as another machine would."""
        self._backend().put_object("bucket", name, data)
        return f"{self.url}/{name}"

    def empty(self):
        Store.__init__(self)
        self._backend().reset()
        self._backend().create_bucket("bucket", "us-east-1")
        return self

    def _backend(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        return s3_backends[DEFAULT_ACCOUNT_ID]["aws"]


@contextlib.contextmanager
def serving_s3():
    """Meanwhile, clients in this process and its children know only this server."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        environment = {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        import fsspec.config
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        store = S3(create_backend_app("s3"))
        server = make_server("127.0.0.1", 0, store, threaded=True)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        patch.setenv("FSSPEC_S3_ENDPOINT_URL", endpoint)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        assert fsspec.filesystem("s3").endpoint_url == endpoint
        with _running(server):
            yield store
