"""Stand-ins for remote stores on loopback, which count requests and fail on demand."""

import contextlib
import hashlib
import http.server
import json
import logging
import os
import re
import threading
import time
import types
import urllib.parse

import pytest


def note_pauses(monkeypatch):
    """The list of the pauses between tries, which then take no time."""
    clock = types.SimpleNamespace(sleep=(pauses := []).append, monotonic=time.monotonic)
    monkeypatch.setattr("feedline.storage.urls.time", clock)
    return pauses


class Store:
    """`before(method, path)` is called for each request.

    It may return a status to answer with, or a status, headers and a body.
    """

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

    def fail(self, times, *answer):
        left = [answer] * times
        self.before = lambda method, path: left.pop() if left else None

    def note(self, method, path):
        self.requests.append((method, path))
        answer = self.before(method, path)
        return (answer, {}, b"") if answer and isinstance(answer, int) else answer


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
        if answer := web.note(self.command, self.path):
            return self.answer(*answer)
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

    def answer(self, status, headers, body):
        """Without a status, or with too short a body, it is silent until the client gives up."""
        headers = {"Content-Length": len(body)} | headers
        if status:
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        if not status or (self.command != "HEAD" and len(body) < headers["Content-Length"]):
            self.rfile.read()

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


class _StandIn(Store):
    """A store in memory. `sent` counts the bytes of files."""

    def __init__(self, endpoint):
        super().__init__()
        self.endpoint, self.sent = endpoint, 0
        self.files, self.hashes, self.by_hash = {}, {}, {}

    def write(self, name, data):
        self.files[name], self.hashes[name] = data, hashlib.sha256(data).hexdigest()
        self.by_hash[self.hashes[name]] = data
        return f"{self.url}/{name}"

    def ranged(self, tag, wanted, headers):
        data = self.by_hash[tag]
        first, last = (wanted or "bytes=0-").removeprefix("bytes=").split("-")
        if wanted and int(first) >= len(data):
            return 416, {}, b""
        body = data[int(first) : int(last or len(data)) + 1]
        self.sent += len(body)
        span = {"Content-Range": f"bytes {first}-{int(first) + len(body) - 1}/{len(data)}"}
        return (206, headers | span, body) if wanted else (200, headers, body)

    def below(self, prefix, is_deep):
        """The files and the folders."""
        names = sorted(name for name in self.files if name.startswith(prefix))
        deep = [] if is_deep else [name for name in names if "/" in name[len(prefix) :]]
        folders = {name[: name.index("/", len(prefix)) + 1] for name in deep}
        return [name for name in names if name not in deep], sorted(folders)


def _json(value, headers=None):
    return 200, {"Content-Type": "application/json", **(headers or {})}, json.dumps(value).encode()


class Hub(_StandIn):
    """Files other than text are in large-file storage, to which a download is redirected."""

    url, page = "hf://datasets/org/data", 1000

    @property
    def api_calls(self):
        return sum(path.startswith("/api/") for _, path in self.requests)

    def __call__(self, method, path, query, headers):
        missing = 404, {"X-Error-Code": "EntryNotFound"}, b""
        if path.startswith("/storage/"):
            return self.ranged(path.removeprefix("/storage/"), headers["Range"], {"ETag": '"x"'})
        pattern = r"(?:/api)?/datasets/org/data(?:/(\w+)/(?:main|refs/convert/parquet)/?(.*))?"
        if not (match := re.fullmatch(pattern, path)):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        action, name = match.groups()
        if action == "resolve":
            if name not in self.files:
                return missing
            tag = self.hashes[name]
            if name.endswith(".txt"):
                return self.ranged(tag, headers["Range"], {"ETag": f'"{tag[:40]}"'})
            location = f"{self.endpoint}/storage/{tag}?Signature=secret"
            return 302, {"Location": location, "X-Linked-Etag": f'"{tag}"'}, b""
        if action != "tree":
            return _json({"id": "org/data"})
        files, folders = self.below(name and f"{name}/", query["recursive"].lower() == "true")
        entries = [{"type": "directory", "path": each[:-1], "oid": "0"} for each in folders]
        entries += map(self._entry, files)
        stop = (start := int(query.get("cursor", 0))) + self.page
        rest = urllib.parse.urlencode(query | {"cursor": stop})
        link = {"Link": f'<{self.endpoint}{path}?{rest}>; rel="next"'} if entries[stop:] else {}
        return _json(entries[start:stop], link) if entries else missing

    def _entry(self, name):
        size, tag = len(self.files[name]), self.hashes[name]
        lfs = {} if name.endswith(".txt") else {"lfs": {"oid": tag, "size": size, "pointerSize": 1}}
        return {"type": "file", "path": name, "size": size, "oid": tag[:40]} | lfs


class GCS(_StandIn):
    url = "gs://bucket"

    def __call__(self, method, path, query, headers):
        if not (name := path.partition("/b/bucket/o/")[2]):
            files, folders = self.below(query.get("prefix", ""), not query.get("delimiter"))
            items = list(map(self._entry, files))
            return _json({"kind": "storage#objects", "items": items, "prefixes": folders})
        if name not in self.files:
            return 404, {}, b""
        if query.get("alt") == "media":
            return self.ranged(self.hashes[name], headers["Range"], {"ETag": self.hashes[name]})
        return _json(self._entry(name))

    def _entry(self, name):
        size = str(len(self.files[name]))
        return {"bucket": "bucket", "name": name, "size": size, "etag": self.hashes[name]}


class Azure(_StandIn):
    url = "az://bucket"

    def __call__(self, method, path, query, headers):
        if query.get("comp") == "list":
            files, folders = self.below(query.get("prefix", ""), not query.get("delimiter"))
            entries = [f"<BlobPrefix><Name>{name}</Name></BlobPrefix>" for name in folders] + [
                f"<Blob><Name>{name}</Name><Properties><Etag>{self.hashes[name]}</Etag>"
                f"<Content-Length>{len(self.files[name])}</Content-Length>"
                "<BlobType>BlockBlob</BlobType></Properties></Blob>"
                for name in files
            ]
            body = f'<EnumerationResults ContainerName="bucket"><Blobs>{"".join(entries)}</Blobs>'
            return 200, {"Content-Type": "application/xml"}, f"{body}</EnumerationResults>".encode()
        if (name := path.partition("/bucket/")[2]) not in self.files:
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        about = {"ETag": f'"{self.hashes[name]}"', "x-ms-blob-type": "BlockBlob"}
        if method == "HEAD":
            return 200, about, self.files[name]
        return self.ranged(self.hashes[name], headers["x-ms-range"], about)


@contextlib.contextmanager
def serving_calls(respond):
    """`respond(handler)` gives a status, headers and a body. Yields the server's URL."""

    class Handler(_Handler):
        def do_GET(self):
            self.answer(*respond(self))

        do_HEAD = do_CONNECT = do_GET

    with _running(server := _Server(("127.0.0.1", 0), Handler)):
        yield f"http://127.0.0.1:{server.server_port}"


@contextlib.contextmanager
def serving_store(kind):
    """`Hub`, `GCS` or `Azure`. Meanwhile, its client knows only this server."""

    def respond(request):
        path, _, query = request.path.partition("?")
        path, query = urllib.parse.unquote(path), dict(urllib.parse.parse_qsl(query))
        failure = store.note(request.command, path)
        return failure or store(request.command, path, query, request.headers)

    with serving_calls(respond) as endpoint, pytest.MonkeyPatch.context() as patch:
        import fsspec.config

        store = kind(endpoint)
        # Otherwise gcsfs may ask the metadata server what it is running on.
        patch.setenv("DO_NOT_TRACK", "1")
        patch.setenv("NO_GCE_CHECK", "true")
        if kind is Hub:
            from huggingface_hub import constants, get_session

            def stay_here(request):
                if not str(request.url).startswith(f"{endpoint}/"):
                    pytest.fail(f"{request.url} isn't the stand-in's")

            hooks = get_session().event_hooks
            patch.setitem(hooks, "request", [stay_here, *hooks["request"]])
            template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
            patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
                patch.setattr(constants, name, True)
                patch.setenv(name, "1")
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            patch.setenv("HF_HUB_OFFLINE", "0")
            patch.setattr(constants, "ENDPOINT", endpoint)
            patch.setenv("HF_ENDPOINT", endpoint)
        elif kind is GCS:
            pytest.importorskip("gcsfs")
            patch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": endpoint})
        else:
            pytest.importorskip("adlfs")
            text = f"AccountName=a;AccountKey=ZHVtbXk=;BlobEndpoint={endpoint}/a"
            patch.setitem(fsspec.config.conf, "abfs", {"connection_string": text})
        yield store


class S3(Store):
    url = "s3://bucket"

    def __init__(self, app):
        super().__init__()
        self._app = app

    def __call__(self, environ, start_response):
        if answer := self.note(environ["REQUEST_METHOD"], environ["PATH_INFO"]):
            status, headers, body = answer
            start_response(
                f"{status} Failed", [("Content-Length", str(len(body))), *headers.items()]
            )
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]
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
