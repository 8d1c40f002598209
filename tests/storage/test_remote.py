"""Sources over URLs, against an HTTP server and an S3-compatible one on loopback."""

import base64
import gzip
import io
import os
import random
import socket
import threading
import traceback
import zipfile

import pytest
from every_format import SOURCES, source_at, with_every_format
from real_processes import wait_until
from remote_stores import note_pauses, serving_calls, serving_folder, serving_s3
from support import frozen

import feedline as fl
from feedline import datasets
from feedline.storage import files, patterns, remote, threads, urls


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_every_format(tmp_path_factory.mktemp("remote"))


@pytest.fixture
def web(folder):
    with serving_folder(folder) as web:
        yield web


@pytest.mark.parametrize("name", SOURCES)
def test_http_gives_what_the_local_files_give_though_each_request_fails_at_first(
    web, folder, short_pauses, name
):
    def before(method, path):
        return 503 if web.requests.count((method, path)) == 1 else None

    web.before, web.drops = before, 1
    assert frozen(list(source_at(web.url, name))) == frozen(list(source_at(folder, name)))
    assert web.drops == 0


# These two are in memory once they are made.
@pytest.mark.parametrize("name", [name for name in SOURCES if name not in ("IDX", "Npy")])
def test_a_source_downloads_nothing_that_the_cache_has(web, folder, tmp_path, name):
    source, expected = source_at(web.url, name), frozen(list(source_at(folder, name)))
    for _ in range(2):
        web.sent.clear()
        with fl.Loader(source, workers=0, cache_dir=tmp_path) as loader:
            assert frozen(list(loader)) == expected
    assert web.sent == []
    assert list(tmp_path.rglob("*.cached"))


@pytest.mark.slow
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


def test_a_record_file_finds_its_index_with_the_same_signature(empty_web):
    with datasets.RecordIOWriter(empty_web.folder / "a.rec") as writer:
        writer.write(b"first")
    empty_web.before = lambda method, path: None if path.endswith("?token=x.y") else 403
    assert list(datasets.RecordIO(f"{empty_web.url}/a.rec?token=x.y")) == [b"first"]
    assert ("GET", "/a.idx?token=x.y") in empty_web.requests


@pytest.fixture
def empty_web(tmp_path):
    with serving_folder(tmp_path / "served") as web:
        yield web


@pytest.fixture(scope="module")
def _s3():
    with serving_s3() as store:
        yield store


@pytest.fixture
def s3(_s3):
    return _s3.empty()


@pytest.fixture(params=["empty_web", "s3"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(urls, "_RETRY_PAUSES", (0, 0, 0, 0))


def upload(folder, store):
    for path in folder.rglob("*"):
        if path.is_file():
            store.write(str(path.relative_to(folder)), path.read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_s3_gives_what_the_local_files_give_and_each_is_downloaded_once(
    s3, folder, short_pauses, tmp_path, monkeypatch, name
):
    upload(folder, s3)
    expected = frozen(list(source_at(folder, name)))
    s3.before = lambda *request: 503 if s3.requests.count(request) == 1 else None
    assert frozen(list(source_at(s3.url, name))) == expected
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path))
    s3.before = lambda *_: None
    s3.requests.clear()
    for _ in range(2):
        assert frozen(list(source_at(s3.url, name))) == expected
    downloads = [path for method, path in s3.requests if method == "GET" and path != "/bucket"]
    # Making the source reads the header of Megatron's index, and then its ends.
    assert len(downloads) - name.startswith("Tokens") == len(set(downloads)) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Parquet", "ImageFolder"])
def test_workers_read_s3(s3, folder, name):
    upload(folder, s3)
    stored, local = (source_at(at, name) for at in (s3.url, folder))
    with fl.Loader(stored, workers=1) as loader:
        assert frozen(list(loader)) == frozen(list(local))


# Patterns

TREE = [
    *["a1.txt", "a2.txt", "a10.txt", "B.txt", ".hidden.txt", "x[1].txt", "x1.txt", "why?.txt"],
    *["d/a.txt", "d/.b.txt", "d/e/a.txt", "d-e/a.txt", "d.txt/inner", ".git/a.txt", "d/.f/a.txt"],
    *["run [v2]/a.txt", "run v/b.txt", "kind=a/day=1/p", "kind=b/day=2/p"],
]
PATTERNS = {
    "*.txt": ["B.txt", "a1.txt", "a10.txt", "a2.txt", "why?.txt", "x1.txt", "x[1].txt"],
    "a?.txt": ["a1.txt", "a2.txt"],
    "a[!1].txt": ["a2.txt"],
    "[a-z]?.t*": ["a1.txt", "a2.txt", "x1.txt"],
    ".*.txt": [".hidden.txt"],
    "x[1].txt": ["x[1].txt"],
    "why?.txt": ["why?.txt"],
    "d*/a.txt": ["d-e/a.txt", "d/a.txt"],
    "*/e/*": ["d/e/a.txt"],
    "**/a.txt": ["d-e/a.txt", "d/a.txt", "d/e/a.txt", "run [v2]/a.txt"],
    "d/**": ["d/a.txt", "d/e/a.txt"],
    "d/**/.*": ["d/.b.txt"],
    "**/**/p": ["kind=a/day=1/p", "kind=b/day=2/p"],
    "a**.txt": ["a1.txt", "a10.txt", "a2.txt"],
    "run [v2]/*": ["run [v2]/a.txt"],
    "run [uv]/*": ["run v/b.txt"],
    "{x?,a2}.txt": ["x1.txt", "a2.txt"],
}


@pytest.fixture
def roots(s3, tmp_path):
    for name in TREE:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
        s3.write(name, name.encode())
    s3.write("d/", b"")  # as a console marks a folder
    return str(tmp_path), s3.url


@pytest.mark.slow
def test_patterns_mean_the_same_on_s3_as_locally(roots):
    for root in roots:
        for pattern, names in PATTERNS.items():
            assert files.expand("Test", f"{root}/{pattern}") == [f"{root}/{n}" for n in names]
        assert list(datasets.TextLines(f"{root}/[wx]*.txt")) == ["why?.txt", "x1.txt", "x[1].txt"]
        for pattern in ("b?.txt", "no/*", "no/**", "[e]", "a1.txt/*"):
            with pytest.raises(fl.DataError, match="matches no file") as caught:
                files.expand("Test", f"{root}/{pattern}")
            assert f"{root}/{pattern}" in str(caught.value)
        for name in ("d", "d/", "run [v2]"):
            with pytest.raises(fl.DataError, match="is a folder"):
                datasets.TextLines(f"{root}/{name}")


@pytest.mark.slow
def test_random_patterns_match_on_s3_what_glob_matches(roots):
    def found(root, pattern):
        try:
            return [path.removeprefix(root) for path in files.expand("Test", f"{root}/{pattern}")]
        except fl.DataError:
            return []

    rng, matches = random.Random(0), 0
    segments = ["*", "*", "**", "**", ".*", "d", "d*", "?", "[a-e]*", "[!d]*", "*.txt", "kind=?"]
    for _ in range(100):
        pattern = "/".join([*rng.choices(segments, k=rng.randrange(3)), rng.choice(segments[:5])])
        local, stored = (found(root, pattern) for root in roots)
        assert local == stored, pattern
        matches += bool(local)
    assert matches > 30


def test_each_file_comes_with_its_patterns_fixed_folder_locally_and_on_s3(roots):
    fixed = {
        "kind=a/day=1/p": "/kind=a/day=1",
        "kind=a/*/p": "/kind=a",
        "kind={a,a}/day=1/p": "",
        "kind=a/day={1..1}/*": "/kind=a",
        "*/day={1..1}/p": "",
        "run [v2]/*": "/run [v2]",
    }
    for root in roots:
        for pattern, folder in fixed.items():
            assert {at for _, at in files.matched("Test", f"{root}/{pattern}")} == {root + folder}


@pytest.mark.parametrize("name", ["run [v2]", "{a,b}", "{0..1}", "a*", "a?"])
def test_the_working_and_home_folders_are_no_patterns(tmp_path, monkeypatch, name):
    for each in (name, "run v", "a", "ab", "0"):
        (tmp_path / each / "below").mkdir(parents=True)
        (tmp_path / each / "1.txt").write_text(each)
    monkeypatch.setenv("HOME", str(tmp_path / name))
    monkeypatch.chdir(tmp_path / name)
    for pattern in ("*.txt", "./**/*.txt", "{1..1}.txt", "~/?.txt", "~/{1..1}.*"):
        assert list(datasets.TextLines(pattern)) == [name]
    monkeypatch.chdir("below")
    assert list(datasets.TextLines("../*.txt")) == [name]


def test_a_signed_url_is_sent_as_it_is(web):
    query = "?signature=a*b&policy=x/y?"
    assert len(list(datasets.TarShards(f"{web.url}/{{0..1}}.tar{query}"))) == 2
    assert {path for _, path in web.requests} == {f"/{n}.tar{query}" for n in range(2)}


def test_patterns_follow_an_http_index(web):
    assert files.expand("Test", f"{web.url}/*.tar") == [f"{web.url}/{n}.tar" for n in range(2)]
    images = [f"{web.url}/images/class{n}/i.jpg" for n in range(2)]
    assert files.expand("Test", f"{web.url}/**/*.jpg") == images
    assert files.expand("Test", f"{web.url}/images/*/*") == images
    assert datasets.ImageFolder(f"{web.url}/images").classes == ["class0", "class1"]


def test_a_url_into_an_archive_takes_braces_and_refuses_wildcards(store):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name in ("0", "1", "[2]"):
            archive.writestr(f"{name}.txt", name)
    url = store.write("a.zip", data.getvalue())
    assert list(datasets.TextLines(f"zip://{{1,0,[2]}}.txt::{url}")) == ["1", "0", "[2]"]
    with pytest.raises(fl.DataError, match="archive takes no wildcards"):
        datasets.TextLines(f"zip://*.txt::{url}")


def test_too_many_files_are_refused(web, monkeypatch):
    monkeypatch.setattr(patterns, "MOST_FILES", 1000)
    with pytest.raises(fl.ArgumentError, match="more than 1,000 files"):
        files.expand("Test", f"{web.url}/{{0..99999999999}}")


def test_a_pattern_may_have_thousands_of_braces():
    with pytest.raises(fl.DataError, match="1111 matches no file"):
        datasets.TextLines("{1..1}" * 3000)


# Changes


def test_a_new_source_sees_rewritten_and_new_files(store):
    url = store.write("d/0.txt", b"old\n" * 100)
    assert len(list(datasets.TextLines(f"{store.url}/d/*.txt"))) == 100
    version = files.version(url)
    store.write("d/0.txt", b"new\n" * 200)
    assert list(datasets.TextLines(url)) == ["new"] * 200
    assert files.version(url) != version
    assert list(datasets.TextLines(store.write("d/1.txt", b"one\n"))) == ["one"]
    store.write("d/2.txt", b"two\n")
    assert len(list(datasets.TextLines(f"{store.url}/d/*.txt"))) == 202


@pytest.mark.slow
def test_a_new_image_folder_on_s3_sees_new_classes_whatever_the_user_has_listed(s3):
    import fsspec

    for count in (1, 2):
        s3.write(f"images/{count}/i.jpg", b"image")
        fsspec.filesystem("s3").ls("bucket/images")
        assert len(datasets.ImageFolder("s3://bucket/images").classes) == count


def test_a_local_files_version_changes_with_it(tmp_path):
    (path := tmp_path / "a").write_text("a")
    version = files.version(str(path))
    assert files.version(str(path)) == version
    wait_until(lambda: path.write_text("b") and files.version(str(path)) != version)


# Retries


@pytest.mark.slow
def test_a_retry_on_s3_leaves_the_global_draws_alone(s3):
    images = datasets.ImageList([s3.write("a.jpg", b"image")])
    pipe = fl.source([0]).map(lambda n: (images[n], random.random())).batch(1)
    expected, failures = list(pipe), [503]
    s3.before = lambda method, path: failures.pop() if failures else None
    assert (list(pipe), failures) == (expected, [])


def test_a_cut_reply_without_a_length_is_not_taken_for_whole(empty_web):
    url = empty_web.write("a.jpg", data := b"line\n" * 200)
    empty_web.has_lengths, empty_web.drops = False, 1
    assert datasets.ImageList([url])[0].data == data
    empty_web.drops = 1
    assert list(datasets.TextLines(url)) == ["line"] * 200


CALLS = {
    "exists": lambda root: files.exists(f"{root}/d/a"),
    "size": lambda root: files.size_of(f"{root}/d/a") == 3,
    "read": lambda root: files.read(f"{root}/d/a", 1, 2) == b"bc",
    "opened": lambda root: files.opened(f"{root}/d/a").read() == b"abc",
    "glob": lambda root: len(files.expand("Test", f"{root}/*/*")) == 2,
    "deep glob": lambda root: len(files.expand("Test", f"{root}/**")) == 2,
}


@pytest.mark.parametrize("call", CALLS)
def test_whichever_request_fails_is_tried_again(store, short_pauses, call):
    def run(failing):
        files.located("Test", store.url)
        store.requests.clear()
        store.before = lambda *_: 503 if len(store.requests) - 1 in failing else None
        assert CALLS[call](store.url)
        return len(store.requests)

    store.write("d/a", b"abc"), store.write("e/a", b"")
    for number in range(run(())):
        run((number, number + 1))


@pytest.mark.parametrize("call", CALLS)
def test_a_lasting_failure_is_named(store, short_pauses, call):
    store.write("d/a", b"abc")
    files.located("Test", store.url)
    store.fail_for(1000)
    with pytest.raises(fl.DataError, match=r"\(503 Service Unavailable\), in 5 tries") as caught:
        CALLS[call](store.url)
    assert "Check the path" not in str(caught.value)


@pytest.mark.parametrize("name", ["MDS", "ImageRecord"])
@pytest.mark.parametrize("options", [{}, {"on_error": "skip", "max_errors": 1}])
@pytest.mark.slow
def test_a_batch_does_not_retry_every_sample_of_a_server_that_is_down(
    web, short_pauses, monkeypatch, name, options
):
    source, failed, retried = source_at(web.url, name), [], urls.retried

    def noting(path, action):
        if threading.current_thread() is threading.main_thread():
            failed.append(path)
        return retried(path, action)

    monkeypatch.setattr(urls, "retried", noting)
    web.before = lambda method, path: 503
    with pytest.raises(fl.SampleError, match="503"):
        list(fl.Loader(source.select([0] * 64).batch(64), workers=0, **options))
    assert 0 < len(failed) <= 10


def test_a_source_is_made_through_half_a_second_of_503(web):
    web.fail_for(0.5)
    assert len(list(datasets.Parquet(f"{web.url}/t.parquet"))) == 30


def test_a_garbled_reply_is_an_outage(empty_web, short_pauses):
    empty_web.fail(1, 200, {"Content-Length": 1, "Transfer-Encoding": "chunked"}, b"x")
    assert files.read(empty_web.write("a", b"abc")) == b"abc"


def test_a_refused_connection_is_named(short_pauses):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://user:secret@127.0.0.1:{closed.getsockname()[1]}/a.rec?token=secret"
        with pytest.raises(fl.DataError, match=r"ConnectionRefused.*Check the server") as caught:
            datasets.RecordIO(url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(("status", "advice"), [(403, "credentials"), (404, "Check the path")])
def test_a_missing_or_forbidden_file_is_not_tried_again(store, status, advice):
    store.fail_for(1000, status)
    with pytest.raises(fl.DataError, match=advice):
        files.read(f"{store.url}/a")
    assert len(store.requests) == 1


NOON = "Fri, 01 Jan 2021 12:00:00 GMT"


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "10"}, 10),
        (503, {"Retry-After": "300"}, 300),
        (429, {"Retry-After": NOON.replace("00:00", "01:30"), "Date": NOON}, 90),
        (429, {"Retry-After": NOON}, 0.5),
        (429, {"Retry-After": "soon"}, 0.5),
        (429, {"RateLimit": '"api";r=0;t=55'}, 55),
    ],
)
def test_a_server_is_left_alone_for_as_long_as_it_asks(
    empty_web, monkeypatch, status, headers, seconds
):
    url, pauses, state = empty_web.write("a", b"abc"), note_pauses(monkeypatch), random.getstate()
    for _ in range(2):
        empty_web.fail(1, status, headers, b"")
        assert files.read(url) == b"abc"
    assert len(set(pauses)) == 2
    assert seconds <= min(pauses) <= max(pauses) <= 1.25 * seconds
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [({}, 90, 150), ({"Retry-After": "1"}, 300, 450), ({"Retry-After": "3600"}, 0, 0)],
)
def test_throttling_is_waited_out_for_minutes(empty_web, monkeypatch, headers, least, most):
    pauses = note_pauses(monkeypatch)
    empty_web.fail(1000, 429, headers, b"")
    with pytest.raises(fl.DataError, match=r"429 Too Many Requests.*limits requests"):
        files.read(f"{empty_web.url}/a")
    assert least <= sum(pauses) <= most


@pytest.mark.slow
@pytest.mark.parametrize("answer", [(None, {}, b""), (200, {"Content-Length": 3}, b"a")])
def test_a_silent_server_is_asked_again(empty_web, monkeypatch, answer):
    monkeypatch.setattr("feedline.storage.clients.SILENCE_SECONDS", 0.3)
    empty_web.fail(1, *answer)
    assert files.read(empty_web.write("a", b"abc")) == b"abc"


@pytest.mark.parametrize(
    ("status", "code", "message", "advice"),
    [
        (403, "AccessDenied", "Request has expired", "Renew them"),
        (400, "ExpiredToken", "The provided token has expired", "Renew them"),
        (403, "SignatureDoesNotMatch", "It differs", "Check the credentials"),
        (403, "InvalidObjectState", "Not for this class", "Restore it"),
        (400, "InvalidArgument", "Bad", "Check the URL"),
    ],
)
def test_a_refusal_is_named_in_the_stores_words_and_not_tried_again(
    store, monkeypatch, status, code, message, advice
):
    pauses = note_pauses(monkeypatch)
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    store.fail(1000, status, {}, body.encode())
    for call in ("size", "read", "glob"):
        with pytest.raises(fl.DataError, match=f"{status} .*: {code}: {message}.*{advice}"):
            CALLS[call](store.url)
    assert pauses == []


@pytest.mark.parametrize("status", [403, 404, 503])
def test_no_error_keeps_a_cause_with_the_urls_secrets(empty_web, short_pauses, status):
    url = empty_web.url.replace("//", "//me:hidden@") + "/a b?sig=hidden"
    empty_web.fail_for(1000, status)
    for call in (files.read, files.size_of):
        with pytest.raises(fl.DataError) as caught:
            call(url)
        assert "hidden" not in "".join(traceback.format_exception(caught.value))
        assert caught.value.__context__ is None


@pytest.mark.slow
def test_missing_s3_credentials_are_named(s3, short_pauses, monkeypatch):
    import s3fs

    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
    monkeypatch.setenv("BOTO_CONFIG", os.devnull)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(fl.DataError, match=r"NoCredentials.*Check the credentials"):
        files.read(s3.write("a", b"abc"))


def test_reads_stop_at_the_end_of_the_file(store):
    url, empty = store.write("a", b"abc"), store.write("empty", b"")
    assert [files.read(url, 2, 5), files.read(url, 3, 5), files.read(url, 1)] == [b"c", b"", b"bc"]
    assert files.read(empty) == files.opened(empty).read() == b""


def test_a_server_without_ranges_serves_small_files(empty_web):
    empty_web.has_ranges = False
    url = empty_web.write("a.txt", (b"x" * 999 + b"\n") * 200)
    assert len(list(datasets.TextLines(url))) == 200
    with pytest.raises(fl.DataError, match="can't send parts"):
        files.read(url, 5, 5)
    with pytest.raises(fl.DataError, match="can't send parts"):
        files.read(url, 5)


@pytest.mark.parametrize("is_redirected", [False, True])
@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("/a%26b%7E.txt?key=x%2Fy%3d&at=1%3A2+3", None),
        ("/a b.txt?key=x%2Fy", "/a%20b.txt?key=x%2Fy"),
        ("/größe 100%.txt", "/gr%C3%B6%C3%9Fe%20100%25.txt"),
        ("/d/../a.txt", "/a.txt"),
    ],
)
def test_a_url_is_quoted_only_where_it_must_be(given, sent, is_redirected):
    def respond(request):
        if request.path == "/old.txt":
            return 302, {"Location": (root + given).encode().decode("latin-1")}, b""
        return (200, {}, b"line\n") if request.path == (sent or given) else (403, {}, b"")

    with serving_calls(respond) as root:
        assert list(datasets.TextLines(root + ("/old.txt" if is_redirected else given))) == ["line"]


def test_a_server_that_offers_gzip_sends_parts_and_gets_the_configured_headers(monkeypatch):
    def respond(request):
        if "gzip" in request.headers["Accept-Encoding"]:
            return 200, {"Content-Encoding": "gzip"}, gzip.compress(b"abcd")
        return (206, {}, b"bc") if request.headers["X-Key"] == "k" else (401, {}, b"")

    conf = pytest.importorskip("fsspec.config").conf
    monkeypatch.setitem(conf, "http", {"client_kwargs": {"headers": {"X-Key": "k"}}})
    with serving_calls(respond) as root:
        assert files.read(f"{root}/a", 1, 2) == b"bc"


def test_a_urls_password_is_sent():
    def respond(request):
        return 200, {}, base64.b64decode(request.headers["Authorization"].split()[1])

    with serving_calls(respond) as root:
        assert files.read(root.replace("//", "//me:p%40ss@") + "/a") == b"me:p@ss"


def test_the_environments_proxy_is_used(empty_web, monkeypatch):
    url, asked = empty_web.write("a", b"direct"), []

    def respond(request):
        asked.append(request.path)
        return (407, {}, b"") if request.command == "CONNECT" else (200, {}, b"by proxy")

    with serving_calls(respond) as proxy:
        for name, value in {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
        assert files.read(f"{url}?key=x%2Fy") == b"by proxy"
        with pytest.raises(fl.DataError, match="407 Proxy Authentication Required"):
            files.read(url.replace("http", "https"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert files.read(url) == b"direct"
    assert asked == [f"{url}?key=x%2Fy", empty_web.url.removeprefix("http://")]


# Cost


def test_an_s3_listing_gives_the_sizes_and_versions(s3):
    for n in range(50):
        s3.write(f"d/{n:02}/a", b"x" * n)
    found = files.expand("Test", "s3://bucket/d/**/a")
    assert files.each(files.size_of, found) == list(range(50))
    versions = files.each(files.version, found)
    assert len(s3.requests) <= 3
    assert files.version(files.located("Test", found[7])) == versions[7]


@pytest.mark.slow
def test_s3_is_asked_for_32_files_at_a_time(s3):
    paths, together = [s3.write(str(n), b"x") for n in range(32)], threading.Barrier(32, timeout=10)
    s3.before = lambda *_: together.wait() and None
    assert files.each(files.read, paths) == [b"x"] * 32


def test_naming_files_costs_no_request(store):
    assert len(files.expand("Test", f"{store.url}/{{0000..9999}}.tar")) == 10_000
    assert store.requests == []


def test_each_asks_side_by_side_and_answers_in_order(empty_web):
    paths = [empty_web.write(str(n), b"x" * n) for n in range(8)]
    together = threading.Barrier(8, timeout=20)
    empty_web.before = lambda *_: together.wait() and None
    assert files.each(files.size_of, paths) == list(range(8))
    empty_web.before = lambda *_: None
    with pytest.raises(fl.DataError, match="no-0 "):
        files.each(files.size_of, [*paths, *(f"{empty_web.url}/no-{n}" for n in range(1000))])
    assert len(empty_web.requests) < 200


@pytest.mark.parametrize("name", ["ImageFolder", "ImageList", "ImageRecord", "RecordIO"])
def test_a_batchs_samples_are_fetched_side_by_side(web, name):
    pipe, together = source_at(web.url, name).take(2).batch(2), threading.Barrier(2, timeout=5)
    web.before = lambda *_: together.wait() and None
    assert [len(batch) for batch in pipe] == [2]


def test_threads_are_used_again_and_may_wait_for_one_another():
    def nested(number):
        return sum(threads.side_by_side(abs, range(number)))

    assert threads.side_by_side(nested, range(40)) == [sum(range(n)) for n in range(40)]
    used = set()
    for _ in range(50):
        used.update(threads.side_by_side(lambda _: threading.current_thread(), "ab"))
    assert len(used) < 25


def test_an_idle_thread_ends(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0.001)
    thread = threads.started(threading.current_thread).result()
    wait_until(lambda: not thread.is_alive())
    assert threads.started(abs, -1).result(10) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_starts_threads_of_its_own():
    threads.started(abs, 0).result()
    wait_until(lambda: threads._idle)
    if not (child := os.fork()):
        try:
            os._exit(threads.started(abs, -7).result(10))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(remote, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(remote, "_BUFFER_BYTES", 100)
    monkeypatch.setattr(remote, "_LARGEST_SKIP", 300)


def test_a_header_costs_little_while_a_source_is_made(empty_web, small_chunks):
    url = empty_web.write("a", bytes(50_000))
    assert files.each(lambda path: files.opened(path).read(8), [url]) == [bytes(8)]
    assert empty_web.sent == [100]


def test_a_stream_is_read_ahead_within_bounds(empty_web, small_chunks):
    url = empty_web.write("a", data := random.Random(0).randbytes(50_000))
    with files.opened(url) as file:
        assert file.read(10) == data[:10]
        wait_until(lambda: len(empty_web.sent) == 3)
        for at in range(10, len(data), 500):
            assert file.read(500) == data[at : at + 500]
            assert empty_web.count("GET") <= at // 1000 + 2 + remote._MOST_AHEAD
    assert empty_web.sent == [1000] * 50


def test_many_open_streams_share_one_allowance(empty_web, small_chunks):
    url = empty_web.write("a", bytes(50_000))
    streams = [files.opened(url) for _ in range(12)]
    assert [len(file.read(5000)) for file in streams] == [5000] * 12
    assert len(remote._held) <= remote._MOST_HELD + 2 * 12
    for file in streams:
        file.close()
    assert len(remote._held) == 0


@pytest.mark.parametrize("cache_bytes", [None, 9000, 100_000])
def test_any_seeks_and_reads_give_the_files_bytes(
    empty_web, small_chunks, monkeypatch, tmp_path, cache_bytes
):
    if cache_bytes:
        monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("FEEDLINE_CACHE_BYTES", str(cache_bytes))
    rng = random.Random(cache_bytes)
    for name in "ab":
        url = empty_web.write(name, data := rng.randbytes(7500))
        with files.opened(url) as file:
            for _ in range(15):
                at = rng.choice([0, file.tell(), file.tell() + 200, rng.randrange(7600)])
                size = rng.choice([1, 150, 1000, 2500])
                assert file.seek(at) == at
                assert file.read(size) == data[at : at + size]
                at = rng.randrange(7600)
                assert files.read(url, at, size) == data[at : at + size]
            assert file.seek(-5, io.SEEK_END) == 7495


def test_a_file_that_shrinks_under_a_stream_is_an_error(empty_web, small_chunks):
    with files.opened(empty_web.write("a", bytes(9000))) as file:
        empty_web.write("a", bytes(4000))
        with pytest.raises(fl.DataError, match="changed while it was read"):
            file.read()
