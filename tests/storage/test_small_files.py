"""What small remote files cost in requests, with the disk cache and without."""

import asyncio
import random

import pytest
from remote_stores import GCS, Azure, serving_calls, serving_folder, serving_s3, serving_store

import feedline as fl
from feedline import datasets
from feedline.storage import disk_cache, files, listings, remote

COUNT = 24
# adlfs lists a folder in two requests. With each look at a file, gcsfs also lists that name and
# doesn't wait for the answer, so those of the epoch before may arrive late.
MOST_LISTINGS = {GCS: 1 + 2 * listings._FEW_FILES, Azure: 2}
CONTENTS = [b"image %d" % number for number in range(COUNT)]


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(listings, "_WAITED_SECONDS", 60)
    monkeypatch.setattr(listings, "_sizes", {})
    monkeypatch.setattr(remote, "_unsuited_servers", set())


@pytest.fixture
def web(tmp_path):
    with serving_folder(tmp_path / "served") as web:
        yield web


@pytest.fixture
def s3():
    with serving_s3() as store:
        yield store.empty()


@pytest.fixture
def from_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))


def loader_of(store, cache, workers=0):
    urls = [store.write(f"d/{number}.jpg", data) for number, data in enumerate(CONTENTS)]
    return fl.Loader(datasets.ImageList(urls).batch(8), workers=workers, cache_dir=cache)


def epoch(loader, store):
    store.requests.clear()
    return [sample.data for batch in loader for sample in batch]


@pytest.mark.parametrize("has_cache", [False, True])
def test_an_uncached_file_costs_one_request(web, tmp_path, has_cache):
    with loader_of(web, tmp_path if has_cache else None) as loader:
        assert epoch(loader, web) == CONTENTS
        assert (web.count("GET"), web.count("HEAD")) == (COUNT, 0)
        assert epoch(loader, web) == CONTENTS
        assert web.count("GET") == (0 if has_cache else COUNT)


def check_one_listing_confirms_all_but_a_changed_file(store, cache):
    with loader_of(store, cache) as loader:
        assert epoch(loader, store) == CONTENTS
        for _ in range(2):
            assert epoch(loader, store) == CONTENTS
            looks = sum(path.endswith(".jpg") for _, path in store.requests)
            listed = len(store.requests) - looks
            assert looks <= listings._FEW_FILES and 0 < listed <= MOST_LISTINGS.get(type(store), 1)
        store.write(f"d/{COUNT - 1}.jpg", changed := CONTENTS[-1].upper())
        assert epoch(loader, store) == [*CONTENTS[:-1], changed]
    assert len(list(cache.rglob("*.cached"))) == COUNT + 1


@pytest.mark.slow
def test_a_cached_epoch_on_s3_costs_one_listing(s3, tmp_path):
    check_one_listing_confirms_all_but_a_changed_file(s3, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [GCS, Azure])
def test_so_it_does_on_other_stores(kind, tmp_path):
    with serving_store(kind) as store:
        check_one_listing_confirms_all_but_a_changed_file(store, tmp_path)


@pytest.mark.slow
def test_a_removed_file_is_not_read_from_the_cache(s3, tmp_path):
    with loader_of(s3, tmp_path) as loader:
        assert epoch(loader, s3) == CONTENTS
        assert s3.count("GET") == len(s3.requests) == COUNT
        s3._backend().delete_object("bucket", f"d/{COUNT - 1}.jpg")
        with pytest.raises(fl.SampleError, match="no such file"):
            epoch(loader, s3)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["refused", "endless"])
def test_a_listing_that_fails_is_tried_once(s3, tmp_path, monkeypatch, fault):
    tries = []

    async def failing(*arguments, **options):
        tries.append(1)
        if fault == "endless":
            await asyncio.Event().wait()
        raise PermissionError

    monkeypatch.setattr("s3fs.S3FileSystem._ls", failing)
    monkeypatch.setattr(listings, "_LISTING_SECONDS", 0.05)
    with loader_of(s3, tmp_path) as loader:
        assert [epoch(loader, s3) for _ in range(3)] == [CONTENTS] * 3
    assert (s3.count("HEAD"), s3.count("GET"), len(tries)) == (COUNT, 0, 1)


@pytest.mark.slow
def test_processes_share_a_listing_unless_it_is_older_than_their_epoch(s3, tmp_path):
    from feedline.storage.options import DiskOptions, JobEpoch

    version = files.version(s3.write("d/a", b"a"))
    cache, job = disk_cache.DiskCache(str(tmp_path), 10_000), JobEpoch(DiskOptions(), 0, 0)
    first, second = listings._Epoch(job), listings._Epoch(job)
    s3.requests.clear()
    for _ in range(listings._FEW_FILES + 1):
        first.listed("s3://bucket/d/", cache)
    assert second.listed("s3://bucket/d/", cache).has("a", version)
    assert not listings._Epoch(job).listed("s3://bucket/d/", cache).has("a", version)
    assert len(s3.requests) == 1


@pytest.mark.parametrize("has_ranges", [False, True])
@pytest.mark.parametrize("size", [0, 999, 1000, 1001, 3500])
def test_a_file_of_any_size_comes_whole(web, from_environment, monkeypatch, size, has_ranges):
    monkeypatch.setattr(remote, "CHUNK_BYTES", 1000)
    if not has_ranges:  # such a server's larger files can be read only if they aren't kept
        monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "1000")
    web.has_ranges, url = has_ranges, web.write("a", data := random.Random(0).randbytes(size))
    assert files.read(url) == files.read(url) == data
    assert sum(web.sent) == size or not has_ranges


def test_a_cut_or_capped_reply_is_not_taken_for_the_file(web, from_environment):
    web.has_lengths, web.drops = False, 1
    assert files.read(web.write("a", b"abcdef")) == b"abcdef"

    def respond(request):
        if request.command == "HEAD":
            return 200, {"ETag": '"x"'}, b"abcdef"
        start = int(request.headers["Range"].removeprefix("bytes=").partition("-")[0])
        span = {"Content-Range": f"bytes {start}-{start + 1}/6", "ETag": '"x"'}
        return 206, span, b"abcdef"[start : start + 2]

    with serving_calls(respond) as root:
        assert files.read(f"{root}/a") == b"abcdef"


@pytest.mark.parametrize("damage", [lambda d: d[:-1], lambda d: d[:3], lambda d: bytes(len(d))])
def test_a_damaged_entry_is_downloaded_again(web, from_environment, tmp_path, damage):
    assert files.read(url := web.write("a", b"abcdef")) == b"abcdef"
    (entry,) = tmp_path.rglob("*.cached")
    entry.write_bytes(damage(entry.read_bytes()))
    assert files.read(url) == files.read(url) == b"abcdef"
    assert web.sent == [6, 6]
