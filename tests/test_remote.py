"""Sources over URLs, against an HTTP server and an S3-compatible one on loopback."""

import http.server
import io
import json
import os
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import frozen

import feedline as fl
from feedline import datasets
from feedline.datasets.idx_format import write_idx

SOURCES = {
    "CSV": "t.csv",
    "IDX": "a-idx",
    "ImageList": "all.lst",
    "JSONLines": "t.jsonl",
    "Npy": "a.npy",
    "Parquet": "t.parquet",
    "RecordIO": "r.rec",
    "TarShards": "{0..1}.tar",
    "TextLines": "t.csv",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("remote"), [{"n": n, "s": f"x{n}"} for n in range(30)]
    (folder / "t.csv").write_text("n,s\n" + "".join(f"{r['n']},{r['s']}\n" for r in rows))
    (folder / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), folder / "t.parquet", 8)
    np.save(folder / "a.npy", np.arange(12).reshape(4, 3))
    write_idx(folder / "a-idx", np.arange(12, dtype=np.uint8))
    with datasets.RecordIOWriter(folder / "r.rec") as writer:
        for n in range(5):
            writer.write(b"record" * n)
    for n in range(2):
        (folder / f"images/class{n}").mkdir(parents=True)
        (folder / f"images/class{n}/i.jpg").write_bytes(b"image%d" % n)
        with tarfile.open(folder / f"{n}.tar", "w") as tar:
            member = tarfile.TarInfo(f"{n}.bin")
            member.size = 50_000
            tar.addfile(member, io.BytesIO(bytes([n]) * member.size))
    (folder / "all.lst").write_text("0\t1\timages/class1/i.jpg\n")
    return folder


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.server.folder / self.path.partition("?")[0].lstrip("/")
        if not path.is_file():
            return self.send_error(404)
        body, wanted = path.read_bytes(), self.headers["Range"]
        if wanted:
            first, last = wanted.removeprefix("bytes=").split("-")
            body = body[int(first) : int(last) + 1 if last else None]
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD() or b""
        if self.server.drops and len(body) > 1:
            self.server.drops -= 1
            body = body[: len(body) // 2]
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(folder):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.drops = folder, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", SOURCES)
def test_http_gives_what_the_local_file_gives_through_a_dropped_connection(web, folder, name):
    source, web.drops = getattr(datasets, name), 1
    assert frozen(list(source(f"{web.url}/{SOURCES[name]}"))) == frozen(
        list(source(folder / SOURCES[name]))
    )
    assert web.drops == 0


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_workers_go_on_after_dropped_connections(web, start_method):
    rows = datasets.Parquet(f"{web.url}/t.parquet")
    web.drops = 2
    with fl.Loader(rows.shuffle().batch(7), workers=2, start_method=start_method) as loader:
        assert sorted(row["n"] for batch in loader for row in batch) == list(range(30))
    assert web.drops == 0


def test_a_missing_file_is_named_without_its_signature(web):
    with pytest.raises(fl.DataError, match=r"no\.rec can't be read") as caught:
        datasets.RecordIO(f"{web.url}/no.rec?token=secret")
    assert "secret" not in str(caught.value)


# In a process of its own, so that no client is made before the environment is set.
S3_SCRIPT = """
import json, os, sys
from moto.server import ThreadedMotoServer

server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
endpoint = "http://127.0.0.1:%d" % server.get_host_and_port()[1]
os.environ["AWS_ENDPOINT_URL"] = os.environ["FSSPEC_S3_ENDPOINT_URL"] = endpoint

import fsspec
import feedline as fl

folder, sources = sys.argv[1], json.loads(sys.argv[2])
store = fsspec.filesystem("s3")
assert store.endpoint_url.startswith("http://127.0.0.1:")
store.mkdir("bucket")
store.put(folder + "/", "bucket/", recursive=True)
for name, path in {**sources, "ImageFolder": "images", "TarShards": "*.tar"}.items():
    remote, local = (getattr(fl.datasets, name)(f"{at}/{path}") for at in ("s3://bucket", folder))
    with fl.Loader(remote, workers=1 if name in ("Parquet", "ImageFolder") else 0) as loader:
        assert repr(list(loader)) == repr(list(local)), name
    print(name)
server.stop()
"""


def test_s3_gives_what_the_local_files_give(folder, tmp_path):
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment |= {
        "HOME": str(tmp_path),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    command = sys.executable, "-c", S3_SCRIPT, folder, json.dumps(SOURCES)
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert set(result.stdout.split()) >= {*SOURCES, "ImageFolder"}
