"""What the sources of records share: ranged reads, scans, and remote files."""

import errno
import io
import logging
import os
import random
import shutil
import tarfile

import pytest
from compressors import COMPRESSORS
from remote_stores import serving_folder, serving_s3
from support import epoch_of, frozen
from write_with_peers import FOLDER

import feedline as fl
from feedline.datasets import MDS, TarShards, TFRecord
from feedline.datasets.lines import scans
from feedline.storage import files

EXAMPLES = (FOLDER / "examples.tfrecord").read_bytes()
# Each with whether it has random access when it is remote.
SOURCES = [
    (MDS, "mds/plain", True),
    (MDS, "mds/merged/index.json", True),
    (MDS, "mds/zstd", False),
    (MDS, "mds/snappy", False),
    (TFRecord, "examples.tfrecord", True),
    (TFRecord, "sequences.tfrecord", False),
    (TFRecord, "gzip.tfrecord", False),
    (TarShards, "a.tar.zst", False),
]
SCANNED = [(TFRecord, "sequences.tfrecord"), (TarShards, "a.tar")]


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "files")
    with tarfile.open(folder / "a.tar", "w") as tar:
        for n in range(8):
            tar.addfile(tarfile.TarInfo(f"{n}.txt"))
    (folder / "a.tar.zst").write_bytes(COMPRESSORS["zst"]((folder / "a.tar").read_bytes()))
    return folder


@pytest.fixture
def web(folder):
    with serving_folder(folder) as web:
        yield web


def check_against_local(url, folder):
    for source, name, has_random_access in SOURCES:
        remote = source(f"{url}/{name}")
        assert frozen(list(remote)) == frozen(list(source(folder / name)))
        assert remote._node.random_access == has_random_access


def test_http_gives_what_the_local_files_give(web, folder):
    check_against_local(web.url, folder)


@pytest.mark.slow
def test_s3_gives_what_the_local_files_give(folder):
    with serving_s3() as s3:
        s3.empty()
        for path in filter(os.path.isfile, folder.rglob("*")):
            s3.write(str(path.relative_to(folder)), path.read_bytes())
        check_against_local(s3.url, folder)
        assert len(TFRecord(f"{s3.url}/examples.*")) == 8


@pytest.mark.parametrize(("source", "name"), [(MDS, "mds/plain"), (TFRecord, "examples.tfrecord")])
def test_a_query_goes_with_every_request(web, source, name):
    assert list(source(f"{web.url}/{name}?token=a.b"))
    assert all(path.endswith("?token=a.b") for _, path in web.requests)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "name"), [case[:2] for case in SOURCES[::2]])
def test_workers_download_nothing_once_it_is_cached(web, folder, tmp_path, source, name):
    local, remote = (source(f"{at}/{name}").shuffle().batch(5) for at in (folder, web.url))
    for _ in range(2):
        web.requests.clear()
        with fl.Loader(remote, workers=2, cache_dir=tmp_path / "cache") as loader:
            assert epoch_of(loader) == epoch_of(fl.Loader(local, workers=0))
    assert web.count("GET") == 0


def test_a_batch_of_near_records_is_one_request_a_shard(web):
    samples = MDS(f"{web.url}/mds/plain").shuffle().batch(24)
    web.requests.clear()
    assert len(next(iter(samples))) == 24
    assert web.count("GET") == 4  # and one for its offsets


def test_random_ranges(web, folder, monkeypatch):
    monkeypatch.setattr("feedline.storage.remote._LARGEST_GAP", 50)
    monkeypatch.setattr("feedline.storage.remote._LONGEST_RUN", 500)
    pread, rng = os.pread, random.Random(0)
    monkeypatch.setattr(os, "pread", lambda file, size, at: pread(file, min(size, 100), at))
    paths = [f"{at}/examples.tfrecord" for at in (folder, web.url)]
    for count in (0, 1, 10, 40):
        starts = rng.choices(range(len(EXAMPLES) + 50), k=count)
        ranges = [(rng.choice(paths), start, start + rng.choice([0, 9, 300])) for start in starts]
        assert files.read_ranges(ranges) == [EXAMPLES[a:b] for _, a, b in ranges]


@pytest.mark.parametrize(("source", "name"), SCANNED)
def test_a_long_scan_shows_its_progress(folder, monkeypatch, caplog, source, name):
    monkeypatch.setattr(scans, "_QUIET_SECONDS", 0)
    with caplog.at_level(logging.WARNING, "feedline"):
        source(folder / name)
    assert f"{source.__name__}: scanning file 1 of 1" in caplog.text
    assert "scan=False" not in caplog.text


@pytest.mark.parametrize(("source", "name"), SCANNED)
def test_a_scan_is_kept_until_its_file_changes(folder, tmp_path, monkeypatch, source, name):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))
    steps, path = [], folder / name
    monkeypatch.setattr(scans.Progress, "advance", lambda self, size: steps.append(size))
    whole = frozen(list(source(path)))
    assert any(steps)
    steps.clear()
    assert (frozen(list(source(path))), any(steps)) == (whole, False)
    path.write_bytes(path.read_bytes()[:1000])
    for _ in range(2):
        with pytest.raises(fl.SampleError, match=rf"{name}.* ends .* Copy it again"):
            list(source(path))


@pytest.mark.parametrize(("source", "name"), [SOURCES[n][:2] for n in (2, 6, 7)])
def test_a_failing_disk_is_not_taken_for_damage(folder, monkeypatch, source, name):
    class Failing(io.BytesIO):
        def read(self, size):
            raise OSError(errno.EIO, "Input/output error")

    samples = source(folder / name)
    monkeypatch.setattr(files, "opened", lambda path: Failing())
    with pytest.raises(fl.SampleError, match=rf"{name}.* can't be read .*Input/output"):
        list(samples)
