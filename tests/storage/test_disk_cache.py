"""The disk cache, with real servers and processes."""

import contextlib
import io
import math
import os
import random
import shutil
import signal
import stat
import sys
import tarfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from real_processes import running, serving, wait_until
from remote_stores import serving_folder, serving_s3

import feedline as fl
from feedline import datasets
from feedline.datasets.lines import scans
from feedline.datasets.records import recordio
from feedline.fingerprint.of_pipes import fingerprint
from feedline.storage import disk_cache, files, remote, threads

SHARD_BYTES = 20_480
# Prints the keys of the shards that it is given, and fails unless their content is right.
READER = """
import sys, feedline as fl
samples = list(fl.Loader(fl.datasets.TarShards(sys.argv[1]), workers=0))
assert all(sample["bin"] == sample["__key__"].encode() * 1000 for sample in samples)
print(*(sample["__key__"] for sample in samples))
"""


@pytest.fixture
def web(tmp_path):
    with serving_folder(tmp_path / "served") as web:
        yield web


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def from_environment(cache, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(cache))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(remote, "CHUNK_BYTES", 1000)


def write_shards(store, count, mark="a"):
    """Their pattern, and their samples' keys."""
    keys = [f"{mark}{shard}{n}" for shard in range(count) for n in range(4)]
    for shard in range(count):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
            for key in keys[4 * shard :][:4]:
                member = tarfile.TarInfo(f"{key}.bin")
                member.size = 1000 * len(key)
                tar.addfile(member, io.BytesIO(key.encode() * 1000))
        assert file.tell() == SHARD_BYTES
        store.write(f"{shard}.tar", file.getvalue())
    return f"{store.url}/{{0..{count - 1}}}.tar", keys


def keys_of(loader):
    return [sample["__key__"] for sample in loader]


def read(pattern, **options):
    with fl.Loader(datasets.TarShards(pattern), workers=0, **options) as loader:
        return keys_of(loader)


def held(folder):
    total = 0
    for path in list(folder.glob("*/*")):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_is_downloaded_once_for_all_workers_epochs_and_runs(web, cache, workers):
    pattern, keys = write_shards(web, 4)
    pipe = datasets.TarShards(pattern).shuffle(8)
    with fl.Loader(pipe, workers=workers, cache_dir=cache) as loader:
        epochs = keys_of(loader), keys_of(loader)
    assert read(pattern, cache_dir=cache) == keys
    assert web.sent == [SHARD_BYTES] * 4
    with fl.Loader(pipe, workers=0) as loader:
        assert (keys_of(loader), keys_of(loader)) == epochs


def test_loaders_in_one_process_have_their_own_caches(web, tmp_path):
    pattern, keys = write_shards(web, 3)
    loaders = [
        fl.Loader(datasets.TarShards(pattern), workers=0, cache_dir=folder)
        for folder in (tmp_path / "a", None, tmp_path / "b")
    ]
    assert [sample["__key__"] for _, sample, _ in zip(*loaders, strict=True)] == keys
    assert web.sent == [SHARD_BYTES] * 9
    assert [len(list((tmp_path / name).rglob("*.cached"))) for name in "ab"] == [3, 3]


def test_states_and_shared_jobs_know_nothing_of_it(web, cache):
    pipe = datasets.TarShards(write_shards(web, 3)[0]).shuffle(5)
    loaders = [fl.Loader(pipe, workers=0, cache_dir=folder) for folder in (cache, None)]
    for loader in loaders:
        next(iter(loader))
    assert loaders[0].state_dict() == loaders[1].state_dict()
    assert len({fingerprint(loader._plan.graph, None) for loader in loaders}) == 1
    assert len({loader._plan.encoded_settings for loader in loaders}) == 1


@pytest.mark.parametrize("open_blocks", [None, 3])
def test_the_next_shards_arrive_before_their_turn(web, cache, open_blocks):
    pattern, keys = write_shards(web, 12)
    pipe = datasets.TarShards(pattern)
    pipe = pipe.shuffle(4, open_blocks=open_blocks) if open_blocks else pipe
    released = threading.Event()

    def before(method, path):
        """Nobody gets any shard until nine have been asked for."""
        if web.count("GET") >= 9:
            released.set()
        return 404 if method == "GET" and not released.wait(10) else None

    web.before = before
    with fl.Loader(pipe, workers=0, cache_dir=cache) as loader:
        assert sorted(keys_of(loader)) == sorted(keys)
    assert web.sent == [SHARD_BYTES] * 12


def test_a_fixed_shard_fetches_only_its_own_files_ahead(web, cache):
    pipe = datasets.TarShards(write_shards(web, 8)[0]).sharding_filter(shards=2)
    ranks = {"rank": 1, "world_size": 2, "equal_steps": False}
    with fl.Loader(pipe.batch(4), workers=0, cache_dir=cache, **ranks) as loader:
        own = {f"/{batch[0]['__key__'][1]}.tar" for batch in loader}
    assert {path for _, path in web.requests} == own
    assert len(own) == 4


def test_the_limit_holds_and_the_least_recently_used_go(web, cache):
    pattern, keys = write_shards(web, 6)
    options, sizes = {"cache_dir": cache, "cache_bytes": 3 * SHARD_BYTES + 5000}, []
    web.before = lambda *_: sizes.append(held(cache))
    assert read(pattern, **options) == keys
    assert 3 * SHARD_BYTES < max(*sizes, held(cache)) <= options["cache_bytes"]
    for age, path in enumerate(sorted(cache.rglob("*.cached"), key=lambda p: p.read_bytes()[:3])):
        os.utime(path, (age, age))
    web.sent.clear()
    for shard in (3, 0, 3, 5):
        read(f"{web.url}/{shard}.tar", **options)
    assert len(web.sent) == 1


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_stream_outlasts_the_loss_of_the_cached_chunks_that_it_reads(
    web, cache, from_environment, small_chunks, monkeypatch, harm
):
    monkeypatch.setattr(remote, "_BUFFER_BYTES", 100)
    url = web.write("a", data := random.Random(0).randbytes(3500))
    assert files.read(url) == data
    web.sent.clear()
    with files.opened(url) as file:
        assert file.read(1500) == data[:1500]
        assert web.sent == []
        for entry in list(cache.rglob("*.cached")):
            harm(entry)
        assert file.read() == data[1500:]


def test_a_lower_limit_holds_at_once_and_spares_other_files(web, cache):
    pattern, _ = write_shards(web, 4)
    read(pattern, cache_dir=cache)
    wait_until(lambda: not remote._files_under_way)  # those downloads keep to the old limit
    (own := next(cache.iterdir()) / ("0" * 32)).write_text("the user's own")
    read(f"{web.url}/3.tar", cache_dir=cache, cache_bytes=30_000)
    assert SHARD_BYTES < held(cache) <= 30_000
    assert own.exists()


def test_a_file_over_the_limit_is_streamed(web, cache, small_chunks):
    pattern, keys = write_shards(web, 1)
    assert read(pattern, cache_dir=cache, cache_bytes=SHARD_BYTES - 1) == keys
    assert list(cache.rglob("*.cached")) == []
    assert sum(web.sent) == SHARD_BYTES


def test_shuffled_records_that_dont_fit_cost_little_more_than_their_bytes(web, cache, small_chunks):
    for name in "abcd":
        with datasets.RecordIOWriter(web.folder / f"{name}.rec") as writer:
            for _ in range(30):
                writer.write(bytes(92))
    pipe = datasets.RecordIO(f"{web.url}/{{a,b,c,d}}.rec").shuffle()
    web.sent.clear()
    assert len(list(fl.Loader(pipe, workers=0, cache_dir=cache, cache_bytes=4000))) == 120
    assert sum(web.sent) < 2 * 12_000
    assert 0 < held(cache) <= 4000


def test_ranges_fill_the_cache_ahead_but_not_while_a_source_is_made(
    web, cache, from_environment, small_chunks
):
    url = web.write("a", bytes(20_000))
    files.each(lambda path: files.read(path, 0, 10), [url])
    assert web.sent == [10]
    files.read(url, 0, 10)
    wait_until(lambda: len(list(cache.rglob("*.cached"))) == 5)


def check_a_change_is_seen(store, cache):
    pattern, keys = write_shards(store, 2)
    with fl.Loader(datasets.TarShards(pattern), workers=0, cache_dir=cache) as loader:
        assert keys_of(loader) == keys_of(loader) == keys
        assert store.count("GET") == 2
        _, keys = write_shards(store, 2, "b")
        assert keys_of(loader) == keys
    _, keys = write_shards(store, 2, "c")
    assert read(pattern, cache_dir=cache) == keys
    images = datasets.ImageList([store.write("i.jpg", b"old")])
    with fl.Loader(images, workers=0, cache_dir=cache) as loader:
        for data in (b"old", b"new", b"longer"):
            store.write("i.jpg", data)
            assert list(loader) == [(data, 0)]


def test_a_changed_file_is_never_stale(web, cache):
    check_a_change_is_seen(web, cache)


@pytest.mark.slow
def test_a_changed_s3_object_is_never_stale(cache):
    with serving_s3() as s3:
        check_a_change_is_seen(s3.empty(), cache)


@pytest.mark.parametrize("size", [500, 5000])
@pytest.mark.parametrize("growth", [-100, 0, 100])
def test_a_change_during_a_download_is_neither_mixed_nor_kept(
    web, cache, from_environment, small_chunks, size, growth
):
    url = web.write("a", b"o" * size)
    files.read(url, 1000, 1000)
    wait_until(lambda: not remote._chunks_under_way)
    before = set(cache.rglob("*.cached"))
    with files.opened(url) as file:
        web.write("a", new := b"n" * (size + growth))
        with pytest.raises(fl.DataError, match="changed while it was read"):
            file.read()
    assert set(cache.rglob("*.cached")) == before
    assert files.read(url) == new
    files.size_of(files.located("Test", other := web.write("b", b"o" * size)))
    web.write("b", new)
    assert files.read(other) == new


def test_a_change_is_noticed_in_a_file_over_the_limit(
    web, from_environment, small_chunks, monkeypatch
):
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "1000")
    with files.opened(web.write("a", b"o" * 5000)) as file:
        web.write("a", b"n" * 5000)
        with pytest.raises(fl.DataError, match="changed while it was read"):
            file.read()


def test_a_time_that_a_listing_writes_differently_is_no_change(from_environment, tmp_path):
    import fsspec

    fsspec.filesystem("memory").pipe(f"{tmp_path}/a.txt", b"line")
    assert list(datasets.TextLines(f"memory://{tmp_path}/*.txt")) == ["line"]


def test_files_without_a_version_are_not_kept(web, cache):
    web.has_tags = False
    pattern, keys = write_shards(web, 1)
    with pytest.warns(fl.FeedlineWarning, match="no ETag or time"):
        assert read(pattern, cache_dir=cache) == keys
    assert list(cache.rglob("*.cached")) == []


def test_it_recovers_from_a_cut_entry_and_a_deleted_folder(web, cache):
    pattern, keys = write_shards(web, 2)
    read(pattern, cache_dir=cache)
    os.truncate(next(cache.rglob("*.cached")), 5000)
    assert read(pattern, cache_dir=cache) == read(pattern, cache_dir=cache) == keys
    assert len(web.sent) == 3
    shutil.rmtree(cache)
    assert read(pattern, cache_dir=cache) == read(pattern, cache_dir=cache) == keys
    assert len(web.sent) == 5


def test_a_folder_that_cant_be_written_gets_one_warning(web, cache):
    pattern, keys = write_shards(web, 2)
    cache.write_text("a file")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert read(pattern, cache_dir=cache / "below") == keys
    (text,) = [str(each.message) for each in caught if each.category is fl.FeedlineWarning]
    assert "can't be written (Not a directory)" in text


def test_a_stuck_writer_is_not_waited_for_for_ever(cache):
    store = disk_cache.DiskCache(str(cache), 1000)
    with store._claimed(f"{store._path('key')}.partial", 0):
        assert store.get_or_make("key", lambda: b"data", patience=0.01) == b"data"


def test_a_stopped_holder_of_the_ledger_is_waited_for_only_once(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "_SILENCE_SECONDS", 0.01)
    monkeypatch.setattr(disk_cache, "_PATIENCE_SECONDS", math.inf)
    store = disk_cache.DiskCache(str(cache), 1000)
    with store._ledger():
        assert store.get_or_make("a", lambda: b"a") == b"a"
        monkeypatch.setattr(disk_cache, "_SILENCE_SECONDS", math.inf)
        assert store.get_or_make("b", lambda: b"b") == b"b"
    store.get_or_make("c", lambda: b"c")
    assert list(map(store.has, "abc")) == [False, False, True]


def test_those_who_waited_for_a_result_too_large_to_keep_dont_take_turns(cache, monkeypatch):
    store, waiting, together = disk_cache.DiskCache(str(cache), 100), set(), threading.Barrier(2)
    try_lock, first = disk_cache._try_lock, threading.Lock()

    def noting(descriptor):
        return try_lock(descriptor) or waiting.add(threading.get_ident())

    def make():
        if first.acquire(blocking=False):
            wait_until(lambda: len(waiting) == 2)
        else:
            together.wait(20)
        return bytes(1000)

    monkeypatch.setattr(disk_cache, "_try_lock", noting)
    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(store.get_or_make, "kkk", [make] * 3)) == [bytes(1000)] * 3


def test_entries_are_private_in_a_folder_that_all_share(web, cache):
    pattern, keys = write_shards(web, 1)
    (taken := cache / f"feedline-{os.getuid()}").mkdir(parents=True)
    cache.chmod(0o1777)
    taken.chmod(0o777)
    assert read(pattern, cache_dir=cache) == keys
    modes = sorted(stat.filemode(path.stat().st_mode) for path in set(cache.rglob("*")) - {taken})
    assert (modes, list(taken.iterdir())) == (["-rw-------"] * 2 + ["drwx------"], [])


def test_an_entry_that_another_user_could_have_put_there_is_not_read(cache):
    store = disk_cache.DiskCache(str(cache), 1000)
    store.get_or_make("key", lambda: b"data")
    (path,) = cache.rglob("*.cached")
    path.chmod(0o666)
    assert store.get("key") is None
    path.chmod(0o600)
    assert store.get("key") == b"data"
    path.symlink_to(path.rename(cache / "elsewhere"))
    assert store.get("key") is None


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def scanned(monkeypatch):
    """Gets an item for each text file that is scanned."""
    calls, places = [], scans._places
    monkeypatch.setattr(scans, "_places", lambda *given: calls.append(1) or places(*given))
    return calls


def large_text(path, width=999):
    """Of the same size for any width that is one less than a factor of 200,000."""
    path.write_text(("x" * width + "\n") * (200_000 // (width + 1)))
    return path


def test_scans_are_kept_by_default_for_the_same_file_options_and_code(
    home, tmp_path, scanned, monkeypatch
):
    path = large_text(tmp_path / "a.txt")
    assert ([len(datasets.TextLines(path)) for _ in range(2)], len(scanned)) == ([200] * 2, 1)
    (entry,) = home.glob(".cache/feedline/**/*.cached")
    assert stat.filemode(entry.stat().st_mode) == "-rw-------"
    before = path.stat()
    os.utime(large_text(path, 499), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (len(datasets.TextLines(path)), len(scanned)) == (400, 2)
    datasets.TextLines(path, keep_blank=True)
    monkeypatch.setattr(scans, "_code_digest", lambda: "another release")
    datasets.TextLines(path)
    assert len(scanned) == 4


def test_a_file_that_is_rewritten_at_once_is_scanned_again(home, tmp_path):
    for width in (9999, 4999) * 3:
        assert len(datasets.TextLines(large_text(tmp_path / "a", width))) * (width + 1) == 200_000


def test_by_default_no_small_scan_and_no_download_is_kept(home, web):
    pattern, keys = write_shards(web, 2)
    assert read(pattern) == read(f"{web.folder}/*.tar") == keys
    assert list(datasets.TextLines(web.write("a.txt", b"line"))) == ["line"]
    assert list(home.iterdir()) == []
    web.has_tags = False
    assert len(list(datasets.TextLines(f"{web.url}/{large_text(web.folder / 'b').name}"))) == 200
    assert list(home.iterdir()) == []


def test_of_many_files_that_are_quick_to_scan_only_the_first_are_kept(home, tmp_path, monkeypatch):
    monkeypatch.setattr(scans, "_TIMED_FILES", 2)
    monkeypatch.setattr(scans, "_LEAST_KEPT_SECONDS", math.inf)
    assert len(datasets.TextLines([large_text(tmp_path / name) for name in "abcd"])) == 800
    assert len(list(home.rglob("*.cached"))) == 2


def test_the_default_cache_is_bounded_in_bytes_and_files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(disk_cache, "_SCANS_BYTES", 100_000)
    for number in range(20):
        disk_cache.remembered(str(number), bytes)
    assert 0 < len(list(tmp_path.glob("feedline/**/*.cached"))) <= 6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", ["missing", "blocked"])
def test_a_home_that_cant_be_written_goes_unnoticed(home, tmp_path, fault):
    home.rmdir() if fault == "missing" else (home / ".cache").touch()
    before = {large_text(tmp_path / "a"), *tmp_path.rglob("*")}
    assert [len(datasets.TextLines(tmp_path / "a")) for _ in range(2)] == [200] * 2
    assert set(tmp_path.rglob("*")) == before


SLOW_SCAN = """
import sys
from feedline.datasets import TextLines
from feedline.datasets.lines import scans
from feedline.storage import disk_cache
disk_cache._TOUCH_SECONDS, places = 0.01, scans._places
scans._places = lambda *given: print(flush=True) or input() or places(*given)
print(len(TextLines(sys.argv[1])))
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_suspended", [False, True])
def test_anothers_scan_is_waited_for_only_while_it_runs(
    from_environment, tmp_path, scanned, monkeypatch, is_suspended
):
    monkeypatch.setattr(disk_cache, "_SILENCE_SECONDS", 1, raising=False)
    path = large_text(tmp_path / "a")
    with ThreadPoolExecutor() as rank, running(sys.executable, "-c", SLOW_SCAN, path) as first:
        assert first.stdout.readline() == "\n"
        first.send_signal(signal.SIGSTOP if is_suspended else signal.SIGCONT)
        second = rank.submit(datasets.TextLines, path)
        is_done = bool(wait([second], 20 if is_suspended else 1.5).done)
        first.send_signal(signal.SIGCONT)
        assert first.communicate("\n")[0] == "200\n"
        assert (is_done, len(second.result()), len(scanned)) == (is_suspended, 200, is_suspended)


def test_remembered_is_made_once_and_a_failure_is_not_kept(cache, monkeypatch):
    calls = []

    def make():
        calls.append(1)
        return b"result"

    assert disk_cache.remembered("key", make) == b"result"
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(cache))
    with pytest.raises(FileNotFoundError):
        disk_cache.remembered("key", (cache / "missing").read_bytes)
    results = threads.side_by_side(lambda key: disk_cache.remembered(key, make), ["key"] * 8)
    assert (results, len(calls)) == ([b"result"] * 8, 2)
    assert list(cache.rglob("*.partial")) == []


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: bytes(len(data))])
@pytest.mark.parametrize("result", [b"", b"result"])
def test_a_damaged_result_is_made_again(cache, from_environment, damage, result):
    disk_cache.remembered("key", lambda: result)
    assert disk_cache.remembered("key", lambda: b"again") == result
    (path,) = cache.rglob("*.cached")
    path.write_bytes(damage(path.read_bytes()))
    assert disk_cache.remembered("key", lambda: b"again") == b"again"


def test_a_scan_of_records_is_kept_until_the_file_changes(web, from_environment, monkeypatch):
    scan, scanned = recordio.scan, []
    monkeypatch.setattr(recordio, "scan", lambda path: scanned.append(path) or scan(path))
    for count in (1, 2):
        with datasets.RecordIOWriter(web.folder / "r.rec") as writer:
            for _ in range(count):
                writer.write(b"record")
        (web.folder / "r.idx").unlink()
        for _ in range(2):
            assert list(datasets.RecordIO(f"{web.url}/r.rec")) == [b"record"] * count
        assert len(scanned) == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_dir": 3}, "cache_dir must be"),
        ({"cache_dir": "s3://bucket/cache"}, "local folder"),
        ({"cache_dir": "cache", "cache_bytes": "1GB"}, "cache_bytes must be an integer"),
        ({"cache_bytes": 1000}, "needs cache_dir"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.Loader(fl.source([1]), workers=0, **options)


def test_arguments_come_before_the_environment(web, cache, from_environment, monkeypatch, tmp_path):
    pattern, _ = write_shards(web, 2)
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "30000")
    read(pattern, cache_dir=tmp_path / "own")
    assert SHARD_BYTES < held(tmp_path / "own") <= 30_000
    assert not cache.exists()
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "30GB")
    with pytest.raises(fl.ArgumentError, match="FEEDLINE_CACHE_BYTES must be a number"):
        read(pattern)


@pytest.mark.slow
def test_a_services_host_decides_for_its_workers(web, cache, tmp_path, private_folder):
    (pattern, keys), address = write_shards(web, 2), f"ipc://{private_folder}/s"
    with (
        serving("--bind", address, "--workers", "1", FEEDLINE_CACHE_DIR=cache),
        fl.Loader(datasets.TarShards(pattern), address=address, cache_dir=tmp_path / "own") as one,
    ):
        assert keys_of(one) == keys
    assert held(cache) > 2 * SHARD_BYTES
    assert not (tmp_path / "own").exists()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"start_method": "fork"}, {"share": "cached"}])
def test_it_reaches_forked_and_shared_workers(web, cache, own_tmpdir, options):
    pattern, keys = write_shards(web, 2)
    with fl.Loader(datasets.TarShards(pattern), workers=1, cache_dir=cache, **options) as loader:
        assert keys_of(loader) == keys_of(loader) == keys
    assert len(web.sent) == 2


def reader(pattern, cache, prelude="", **environment):
    program = prelude + READER
    return running(sys.executable, "-c", program, pattern, FEEDLINE_CACHE_DIR=cache, **environment)


def output_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.split(), errors


@pytest.mark.slow
def test_processes_wait_for_one_download_and_take_over_from_a_killed_one(web, cache):
    (pattern, keys), go_on = write_shards(web, 1), threading.Event()
    web.before = lambda method, _: 503 if method == "GET" and not go_on.wait(60) else None
    with contextlib.ExitStack() as stack:
        stack.callback(go_on.set)
        first = stack.enter_context(reader(pattern, cache))
        wait_until(lambda: web.count("GET") == 1)
        others = [stack.enter_context(reader(pattern, cache)) for _ in range(3)]
        wait_until(lambda: web.count("HEAD") == 4, 60)
        assert web.count("GET") == 1
        first.send_signal(signal.SIGKILL)
        wait_until(lambda: web.count("GET") == 2)
        go_on.set()
        assert [output_of(process)[0] for process in others] == [keys] * 3
    assert web.count("GET") == 2
    assert list(cache.rglob("*.partial")) == []


@pytest.mark.slow
@pytest.mark.parametrize("call", ["ftruncate", "fsync", "rename"])
def test_a_kill_while_writing_leaves_nothing_that_is_read_or_stays(web, cache, call):
    (pattern, keys), limit = write_shards(web, 3), 2 * SHARD_BYTES + 5000
    prelude = f"import os; os.{call} = lambda *_: os.kill(os.getpid(), 9)"
    with reader(pattern, cache, prelude, FEEDLINE_CACHE_BYTES=limit) as process:
        assert process.wait() == -signal.SIGKILL
    assert len(list(cache.rglob("*.partial"))) == 1
    assert read(f"{web.url}/{{1..2}}.tar", cache_dir=cache, cache_bytes=limit) == keys[4:]
    assert sorted(path.suffix for path in cache.glob("*/*")) == [".cached", ".cached", ".ledger"]
    assert read(pattern, cache_dir=cache, cache_bytes=limit) == keys


@pytest.mark.slow
def test_a_full_disk_costs_only_speed(web, cache):
    pattern, keys = write_shards(web, 2)
    prelude = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (9000, 9000))"
    with reader(pattern, cache, prelude, PYTHONDONTWRITEBYTECODE=1) as process:
        output, errors = output_of(process)
    assert (output, errors.count("can't be written")) == (keys, 1)
    assert [path.suffix for path in cache.glob("*/*")] == [".ledger"]
    assert read(pattern, cache_dir=cache) == keys


HAMMER = """
import random, sys
from feedline.storage.disk_cache import remembered
print(flush=True)
while True:
    n = random.randrange(40)
    data = bytes([n]) * (1000 + 500 * n)
    assert remembered(str(n), lambda: data) == data
"""


@pytest.mark.slow
def test_the_limit_and_the_entries_hold_while_processes_race_and_are_killed(cache):
    rng, limit = random.Random(0), 100_000
    store = disk_cache.DiskCache(str(cache), limit)
    environment = {"FEEDLINE_CACHE_DIR": cache, "FEEDLINE_CACHE_BYTES": limit}
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(running(sys.executable, "-c", HAMMER, **environment))
            for _ in range(4)
        ]
        assert [process.stdout.readline() for process in processes] == ["\n"] * 4
        for process in processes:
            for _ in range(rng.randrange(30, 60)):
                with store._ledger():  # since a listing takes time
                    assert held(cache) <= limit
                threading.Event().wait(0.01)
            process.kill()
            assert process.wait() == -signal.SIGKILL, process.stderr.read()
    entries = [path.read_bytes()[:-4] for path in cache.rglob("*.cached")]
    assert entries and all(data == data[:1] * (1000 + 500 * data[0]) for data in entries)
