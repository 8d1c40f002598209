"""The real clients of the Hugging Face Hub, GCS, Azure and S3, against stand-ins on loopback."""

import io
import json
import random
import tarfile
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from every_format import SOURCES, source_at, with_every_format
from remote_stores import GCS, Azure, Hub, note_pauses, serving_calls, serving_s3, serving_store
from support import frozen

import feedline as fl
from feedline import datasets
from feedline.storage import files, remote

pytestmark = pytest.mark.slow


@pytest.fixture(params=[Hub, GCS, Azure])
def store(request):
    with serving_store(request.param) as store:
        yield store


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(remote, "CHUNK_BYTES", 1 << 16)
    with serving_store(Hub) as hub:
        yield hub


def tar_of(letter, count=40):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for number in range(count):
            member = tarfile.TarInfo(f"{number}.bin")
            member.size = 20_000
            tar.addfile(member, io.BytesIO(letter * member.size))
    return file.getvalue()


def test_every_format_gives_what_the_local_files_give(store, tmp_path):
    for path in filter(lambda path: path.is_file(), with_every_format(tmp_path).rglob("*")):
        store.write(str(path.relative_to(tmp_path)), path.read_bytes())
    for name in SOURCES:
        assert frozen(list(source_at(store.url, name))) == frozen(list(source_at(tmp_path, name)))


def test_storage_options_go_with_patterns_and_reads(store):
    for name in "ab":
        store.write(f"texts/{name}.txt", f"{name}\n".encode())
    options = {"use_listings_cache": False}
    lines = datasets.TextLines(f"{store.url}/texts/*.txt", storage_options=options)
    with fl.Loader(lines, workers=0, with_info=True) as loader:
        read = [(line, info.origins[0][0].path) for line, info in loader]
    assert read == [(name, f"{store.url}/texts/{name}.txt") for name in "ab"]


def test_empty_missing_and_oddly_named_files_and_folders(store, monkeypatch):
    pauses = note_pauses(monkeypatch)
    for name, data in {"d/empty": b"", "d/ö +%41.bin": b"abc"}.items():
        url = store.write(name, data)
        assert (files.size_of(url), files.read(url), files.read(url, 3, 1)) == (
            len(data),
            data,
            b"",
        )
    assert not files.exists(f"{store.url}/d/a.idx")
    with pytest.raises(fl.DataError, match=r"no such file.*Check the path"):
        files.read(f"{store.url}/d/a.idx")
    with pytest.raises(fl.DataError, match="is a folder"):
        datasets.TextLines(f"{store.url}/d")
    with pytest.raises(fl.DataError, match="matches no file"):
        datasets.TextLines(f"{store.url}/e/*")
    assert pauses == []


@pytest.mark.parametrize("name", ["a.bin", "a.txt"])
def test_a_replaced_file_is_noticed(store, name):
    windows = datasets.Tokens(store.write(name, bytes(64)), 4, dtype="uint8")
    store.requests.clear()
    assert windows[3].tolist() == [0] * 4
    # The Hub redirects. Azure's client doesn't show a reply's version, so it is asked for.
    assert len(store.requests) <= (1 if isinstance(store, GCS) else 2)
    store.write(name, b"\1" * 64)
    with pytest.raises(fl.SampleError, match="changed while it was read"):
        windows[3]
    assert datasets.Tokens(f"{store.url}/{name}", 4, dtype="uint8")[3].tolist() == [1] * 4


CALLS = [
    lambda root: files.read(f"{root}/d/a", 1, 2) == b"bc",
    lambda root: files.size_of(files.located("Test", f"{root}/d/a")) == 3,
    lambda root: files.expand("Test", f"{root}/d/*") == [f"{root}/d/a"],
    lambda root: files.expand("Test", f"{root}/**") == [f"{root}/d/a"],
]


@pytest.mark.parametrize(
    ("answer", "least"), [((429, {"Retry-After": "100"}), 100), ((500, {}), 0), ((502, {}), 0)]
)
def test_only_feedline_tries_again_and_the_global_draws_are_left_alone(
    store, monkeypatch, answer, least
):
    store.write("d/a", b"abc")
    assert CALLS[0](store.url)
    pauses, state = note_pauses(monkeypatch), random.getstate()
    for call in CALLS:
        pauses.clear()
        store.before = lambda *_: None if pauses else (*answer, b"")
        assert call(store.url)
        assert len(pauses) == 1
        assert pauses[0] > least
    assert random.getstate() == state


@pytest.mark.parametrize("answer", [(None, {}, b""), (206, {"Content-Length": 2}, b"b")])
def test_a_silent_store_is_asked_again(store, monkeypatch, answer):
    monkeypatch.setattr("feedline.storage.clients.SILENCE_SECONDS", 0.3)
    store.write("d/a", b"abc")
    assert CALLS[0](store.url)
    state = random.getstate()
    # adlfs passes no timeout to a listing, which has its library's minute.
    for call in CALLS[:1] if isinstance(store, Azure) else CALLS[::2]:
        store.fail(1, *answer)
        assert call(store.url)
    assert random.getstate() == state


def test_so_is_s3_if_it_stalls_within_a_reply(monkeypatch):
    import fsspec.config

    answers = [(206, {}, b"bc"), (206, {"Content-Length": 2}, b"b"), (None, {}, b"")]
    with serving_s3(), serving_calls(lambda _: answers.pop()) as endpoint:
        options = {"endpoint_url": endpoint, "config_kwargs": {"read_timeout": 0.3}}
        with monkeypatch.context() as patch:
            patch.setitem(fsspec.config.conf, "s3", options)
            assert CALLS[0]("s3://bucket")


def test_slow_down_from_s3_is_throttling(monkeypatch):
    pauses = note_pauses(monkeypatch)
    body = b"<Error><Code>SlowDown</Code><Message>Reduce your rate.</Message></Error>"
    with serving_s3() as s3:
        s3.empty().write("d/a", b"abc")
        s3.before = lambda *_: (503, {}, body) if sum(pauses) < 20 else None
        for call in CALLS[:3]:
            pauses.clear()
            assert call(s3.url)


def from_hub(status, code):
    return status, {"X-Error-Code": code}, b""


def from_gcs(status, reason, message):
    error = {"code": status, "message": message, "errors": [{"reason": reason}]}
    return status, {}, json.dumps({"error": error}).encode()


def from_azure(status, code, detail=""):
    body = f"<Error><Code>{code}</Code><Message>No.</Message>{detail}</Error>"
    return status, {"x-ms-error-code": code, "Content-Type": "application/xml"}, body.encode()


LATE = "<AuthenticationErrorDetail>Signed expiry time is past</AuthenticationErrorDetail>"


@pytest.mark.parametrize(
    ("kind", "answer", "message"),
    [
        (Hub, from_hub(404, "RepoNotFound"), "RepoNotFound.*If it is private"),
        (Hub, from_hub(404, "RevisionNotFound"), "Check the revision"),
        (Hub, from_hub(403, "GatedRepo"), "GatedRepo.*Accept the repository's terms"),
        (Hub, (401, {"X-Error-Message": "Invalid username or password."}, b""), "is private"),
        (Hub, (401, {"X-Error-Message": "Token is expired"}, b""), "Renew them"),
        (GCS, from_gcs(403, "forbidden", "No get access"), "forbidden: No get.*credentials"),
        (GCS, from_gcs(401, "authError", "Invalid Credentials"), "authError.*the credentials"),
        (GCS, from_gcs(400, "required", "It is a requester pays bucket"), "requester pays"),
        (Azure, from_azure(403, "AuthorizationFailure"), "AuthorizationFailure.*credentials"),
        (Azure, from_azure(401, "NoAuthenticationInformation"), "NoAuth.*credentials"),
    ],
)
def test_a_refusal_is_named_at_once(monkeypatch, kind, answer, message):
    pauses = note_pauses(monkeypatch)
    with serving_store(kind) as store:
        store.fail(1000, *answer)
        for call in CALLS:
            with pytest.raises(fl.DataError, match=message):
                call(store.url)
    assert pauses == []


def test_an_expired_azure_signature_is_named():
    with serving_store(Azure) as store, pytest.raises(fl.DataError, match="Renew them"):
        store.fail(1, *from_azure(403, "AuthenticationFailed", LATE))
        CALLS[0](store.url)


# The Hub's quota


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("pattern", ["{0..2}.tar", "*.tar"])
def test_tars_cost_the_hub_one_listing_and_their_bytes(hub, tmp_path, pattern, is_cached):
    hub.page = 10
    for number in range(22):
        hub.write(f"d/{number}.other", b"")
    for number in range(3):
        hub.write(f"d/{number}.tar", data := tar_of(b"A"))
    shards = datasets.TarShards(f"{hub.url}/d/{pattern}")
    with fl.Loader(shards, workers=0, cache_dir=tmp_path if is_cached else None) as loader:
        assert [len(list(loader)) for _ in range(2)] == [120, 120]
    assert hub.api_calls <= 3
    assert 0 <= hub.sent - (3 if is_cached else 6) * len(data) < 20


def test_a_throttled_listing_goes_on_at_its_page(hub, monkeypatch):
    pauses, hub.page = note_pauses(monkeypatch), 2
    names = [hub.write(f"{number}.tar", b"") for number in range(9)]
    spent = 429, {"RateLimit": '"api";r=0;t=290'}, b""
    hub.before = lambda _, path: spent if "/api/" in path and hub.api_calls % 3 == 0 else None
    assert files.expand("Test", f"{hub.url}/*") == names
    assert [pause // 290 for pause in pauses] == [1, 1]


def test_workers_make_no_api_call(hub):
    rows = datasets.TarShards([hub.write(f"{n}.tar", tar_of(b"A", 2)) for n in range(4)])
    hub.requests.clear()
    with fl.Loader(rows, workers=1) as loader:
        assert len(list(loader)) == 8
    assert hub.api_calls == 0


def test_shuffled_windows_cost_their_own_bytes(hub):
    hub.write("a.bin", np.arange(1 << 20, dtype="u4").tobytes())
    windows = datasets.Tokens(f"{hub.url}@refs/convert/parquet/a.bin", 512, dtype="uint32")
    hub.sent = 0
    assert len({int(window[0]) for window in windows.select(range(0, 2048, 128)).shuffle()}) == 16
    assert (hub.api_calls, hub.sent) == (1, 16 * 2048)


def test_many_parquet_files_cost_one_api_call(hub):
    pq.write_table(pa.table({"n": range(1000)}), data := io.BytesIO(), row_group_size=100)
    for number in range(40):
        hub.write(f"{number}.parquet", data.getvalue())
    assert len(list(datasets.Parquet(f"{hub.url}/{{0..39}}.parquet"))) == 40_000
    assert hub.api_calls == 1


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_commit_during_a_download_is_noticed(hub, tmp_path, is_cached):
    url, seen = hub.write("a.tar", tar_of(b"A", 90)), set()
    hub.before = lambda *_: (
        len(hub.requests) == 30 and hub.write("a.tar", tar_of(b"B", 90)) and None
    )
    loader = fl.Loader(
        datasets.TarShards(url), workers=0, cache_dir=tmp_path if is_cached else None
    )
    with loader, pytest.raises(fl.SampleError, match="changed while it was read"):
        for sample in loader:
            seen.update(sample["bin"])
    assert seen == set(b"A")


def test_an_error_does_not_show_the_signed_url_of_a_redirect(hub):
    hub.before = lambda _, path: 403 if path.startswith("/storage") else None
    with pytest.raises(fl.DataError, match="403") as caught:
        files.read(hub.write("a.bin", b"abc"))
    assert "secret" not in "".join(traceback.format_exception(caught.value))
