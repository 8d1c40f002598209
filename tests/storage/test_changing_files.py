"""A file that changes while it is read is an error, never parts of two versions."""

import gzip
import io
import os
import pickle
import tarfile

import numpy as np
import pytest
from every_format import SOURCES, source_at, with_every_format
from real_processes import serving
from remote_stores import serving_folder, serving_s3

import feedline as fl
from feedline import datasets
from feedline.storage import remote

CHANGED = "changed while it was read"
# These keep nothing of a file from one reading to the next, or else all of it.
READ_WHOLE = {"CSV unscanned", "IDX", "ImageFolder", "ImageList", "MDS gzip"}
READ_WHOLE_IF_REMOTE = {"MDS", "Npy", "TarShards", "TFRecord"}


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    with serving_folder(with_every_format(tmp_path_factory.mktemp("formats"))) as web:
        yield web


def age(*paths):
    """As a rewrite does, without depending on the resolution of the file system's clock."""
    for path in paths:
        os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))


@pytest.mark.parametrize(
    ("name", "place"),
    [
        (name, place)
        for name in sorted(SOURCES.keys() - READ_WHOLE)
        for place in ("local", "remote", "cached")
        if place == "local" or name not in READ_WHOLE_IF_REMOTE
    ],
)
def test_a_source_reads_only_the_version_that_it_was_made_of(web, tmp_path, name, place):
    root, cache = web.folder if place == "local" else web.url, place == "cached" and tmp_path
    source = source_at(root, name)
    age(*web.folder.rglob("*"))
    with (
        fl.Loader(source, workers=0, cache_dir=cache or None) as loader,
        pytest.raises(fl.SampleError, match=CHANGED),
    ):
        next(iter(loader))
    assert list(source_at(root, name))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scan", [True, False])
def test_text_is_not_read_at_its_old_offsets(tmp_path, workers, scan):
    (path := tmp_path / "a.txt").write_text("first line\nsecond line\n")
    lines = datasets.TextLines(path, scan=scan).shuffle()
    path.write_text("a longer first one\nend\n")
    age(path)
    with fl.Loader(lines, workers=workers) as loader, pytest.raises(fl.SampleError, match=CHANGED):
        next(iter(loader))


def test_a_new_link_or_mode_is_no_change(tmp_path):
    (path := tmp_path / "a.txt").write_text("line\n")
    lines = pickle.loads(pickle.dumps(datasets.TextLines(path)))
    path.chmod(0o400)
    os.link(path, tmp_path / "b.txt")
    assert list(lines) == ["line"]


@pytest.mark.slow
def test_a_services_worker_may_have_its_own_copy(tmp_path, private_folder):
    (path := tmp_path / "a.txt").write_text("line\n")
    lines, address = datasets.TextLines(path), f"ipc://{private_folder}/s"
    age(path)
    with serving("--bind", address, "--workers", "1"), fl.Loader(lines, address=address) as loader:
        assert list(loader) == ["line"]
        age(path)
        with pytest.raises(fl.SampleError, match=CHANGED):
            list(loader), list(loader), list(loader)


def tar_of(letter, count, size):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for number in range(count):
            member = tarfile.TarInfo(f"{number}.bin")
            member.size = size
            tar.addfile(member, io.BytesIO(letter * size))
    return file.getvalue()


def test_a_local_stream_that_is_overwritten_midway(tmp_path):
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(tar_of(b"A", 40, 1 << 20), 0))
    seen = set()
    with pytest.raises(fl.SampleError, match=CHANGED):
        for sample in datasets.TarShards(path):
            if not seen:
                path.write_bytes(gzip.compress(tar_of(b"B", 40, 1 << 20), 0))
            seen.add(sample["bin"][-1:])
    assert seen == {b"A"}


def check_no_splice(store, monkeypatch):
    monkeypatch.setattr(remote, "CHUNK_BYTES", 1 << 16)
    url, seen = store.write("a.tar", tar_of(b"A", 90, 20_000)), set()

    def replace(method, path):
        if method == "GET" and store.count("GET") == 20:
            store.write("a.tar", tar_of(b"B", 90, 20_000))

    store.requests, store.before = [], replace
    with pytest.raises(fl.SampleError, match=CHANGED):
        for sample in datasets.TarShards(url):
            seen.update(sample["bin"])
    assert seen == set(b"A")


def test_a_remote_stream_is_not_spliced_without_a_cache(tmp_path, monkeypatch):
    with serving_folder(tmp_path) as web:
        check_no_splice(web, monkeypatch)


@pytest.mark.slow
def test_nor_is_one_on_s3_and_the_check_costs_no_request(monkeypatch):
    with serving_s3() as s3:
        windows = datasets.Tokens(s3.empty().write("a.bin", bytes(64)), 4, dtype="uint16")
        s3.requests.clear()
        assert (windows[3].tolist(), s3.requests) == ([0] * 4, [("GET", "/bucket/a.bin")])
        s3.write("a.bin", b"\1" * 64)
        with pytest.raises(fl.SampleError, match=CHANGED):
            windows[3]
        check_no_splice(s3, monkeypatch)


def test_a_store_whose_replies_have_no_version_is_asked_for_it(tmp_path):
    import fsspec

    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path}/a.bin"
    store.pipe(url, np.arange(8, dtype="u1").tobytes())
    windows = datasets.Tokens(url, 4, dtype="uint8")
    assert windows[1].tolist() == [4, 5, 6, 7]
    store.pipe(url, bytes(8))
    with pytest.raises(fl.SampleError, match=CHANGED):
        windows[1]
