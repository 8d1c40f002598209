"""Made-up passwords and signatures, and every way by which they could get out."""

import json
import os
import pathlib
import pickle
import subprocess
import traceback
import urllib.parse
import urllib.request
import warnings
from functools import partial

import pytest
from real_processes import FEEDLINE
from remote_stores import serving_folder

import feedline as fl
from feedline import datasets
from feedline.protocol import addresses, errors

# In parts, since a traceback prints lines of this file.
PASSWORD, SIGNATURE = "hun" + "ter2", "s1g" + "n3d"
URL = f"https://me:{PASSWORD}@data.invalid/a.jpg?X-Amz-Date=1&X-Amz-Signature={SIGNATURE}"
PUBLIC = "https://data.invalid/a.jpg"
WORKERS = [0, pytest.param(1, marks=pytest.mark.slow)]


def assert_clean(*things):
    for thing in things:
        texts = [str(thing), repr(thing)]
        if isinstance(thing, BaseException):
            texts += traceback.format_exception(thing)
            while thing := thing.__cause__ or thing.__context__:
                texts += [str(thing), repr(thing), repr(thing.args)]
        assert [text for text in texts if PASSWORD in text or SIGNATURE in text] == []


def signed(url):
    return url.replace("//", f"//me:{PASSWORD}@") + f"?sv=1&sig={SIGNATURE}"


@pytest.fixture
def web(tmp_path):
    with serving_folder(tmp_path / "served") as web:
        yield web


@pytest.mark.parametrize(
    ("url", "public"),
    [
        *[
            (f"https://me:{password}@h.org/a@2x.png?sig=S", "https://h.org/a@2x.png")
            for password in ("P", "P/Q", "/P", "P@Q", "P@Q/R", "P#Q", "P?Q", "P?Q=R", "P'Q", "1:P")
        ],
        ("https://me@mail.org:P@h.org:8443/a", "https://h.org:8443/a"),
        ("https://TOKEN@h.org/a", "https://h.org/a"),
        ("http://me:P@[::1]:80/a?S", "http://[::1]:80/a"),
        ("sftp://me:P@Q/R@server/a", "sftp://server/a"),
        ("https://me:P@server/a?sig=S&user=x@y.org", "https://server/a"),
        ("s3://KEY:P/Q+R@bucket/a", "s3://bucket/a"),
        ("zip://a::https://me:P@h.org/b.zip?sig=S", "zip://a::https://h.org/b.zip"),
        ("simplecache::ftp://me:P/Q@h.org/b", "simplecache::ftp://h.org/b"),
        ("abfs://box@me.dfs.net/a?sv=1&sig=S%2B%3D", "abfs://box@me.dfs.net/a"),
        ("https://h.org/a%3Fsv%3D1%26sig%3DS", "https://h.org/a"),
        (
            "https://proxy.org/" + urllib.parse.quote("https://me:P@h.org/a?Signature=S", ""),
            "https://proxy.org/https%3A%2F%2Fh.org%2Fa",
        ),
    ],
)
def test_a_url_loses_its_secrets_alone_and_within_a_text(url, public):
    assert errors.public_url(url) == public
    for text in ("{0}", "At {0}, see {0}.", "url='{0}'", '["{0}","{0}"]', "({0}): a@b.org\n{0}"):
        assert str(fl.DataError(text.format(url))) == text.format(public)


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/me/data@v1.0/a.tar",
        "http://localhost:8000/a@2x.png",
        "http://[::1]:8000/a@2x.png",
        "zip://a/b@c.txt::s3://bucket/d.zip",
        "s3://bucket/part-?.tar",
        "s3://bucket/10:30/a@b",
        "tcp://HOST:PORT",
        "zip://a@2x.png::s3://bucket/d.zip",
        "tar://a.png::/data/v1@2024.tar",
        "az://box@me.dfs.net/a",
        '{"site":"http://h.org","mail":"me@h.org"}',
        pytest.param("s3:/bucket/a:b," * 20_000, id="many URLs without a space"),
    ],
)
def test_what_is_no_secret_stays(text):
    assert errors.public_url(text) == errors.scrubbed(text) == text


@pytest.mark.parametrize(
    "text",
    [
        f"Max retries exceeded with url: /my file.tar?sv=1&sig={SIGNATURE} (Caused by)",
        f"https://h.org/a?name=UTF-8''a.tar&X-Amz-Signature={SIGNATURE}",
        f"{pathlib.Path(URL)} is not a folder",
        f"bad token sv=1&sig={SIGNATURE}",
        f"AccountName=me;AccountKey={PASSWORD}==;",
        f"<Headers('Host': 'h', 'Authorization': 'Bearer {PASSWORD}')>",
    ],
)
def test_secrets_without_their_url_go_too(text):
    assert_clean(fl.DataError(text), fl.FeedlineWarning(text))


def test_an_argument_that_is_shown_in_short_keeps_no_end_of_a_signature():
    with pytest.raises(fl.ArgumentError, match="local folder") as caught:
        fl.Loader(fl.source([1]), cache_dir=URL)
    assert_clean(caught.value)


def test_values_that_are_declared_secret_are_hidden(monkeypatch):
    monkeypatch.setattr(errors, "_known_secrets", set())
    errors.keep_secret({"anon": False, "mode": "r", "client": {"keys": [PASSWORD]}})
    assert str(fl.DataError(f"The key {PASSWORD} is wrong")) == "The key *** is wrong"


class PrintsAttribute(Exception):
    def __init__(self, url):
        super().__init__()
        self.url, self.status = url, 403

    def __str__(self):
        return f"refused: {self.url}"


def with_note(url):
    error = KeyError("label")
    error.add_note(f"in {url}")
    return error


def with_context(url):
    error = RuntimeError("no luck")
    error.__context__ = OSError(url)
    error.__context__.__context__ = error.__cause__ = ValueError(url)
    return error


def fail(make, url):
    raise make(url)


@pytest.mark.parametrize(
    "make",
    [
        ValueError,
        KeyError,
        PrintsAttribute,
        with_note,
        with_context,
        lambda url: FileNotFoundError(2, "No such file", url),
        lambda url: ImportError(url),
        lambda url: ValueError({"url": url}, 3),
        lambda url: RuntimeError(OSError(url)),
        lambda url: ExceptionGroup("several", [ValueError(url)]),
    ],
)
def test_a_users_error_is_cleaned_and_stays_the_cause(make):
    with pytest.raises(fl.SampleError) as caught:
        list(fl.Loader(fl.source([URL]).map(partial(fail, make)), workers=0))
    assert_clean(caught.value)
    cause = caught.value.__cause__
    assert type(cause) is type(make(""))
    printed = "".join(traceback.format_exception(cause))
    assert PUBLIC in printed and "in fail" in printed


def test_an_error_that_prints_its_own_objects_keeps_its_class_and_fields():
    pipe = fl.source([[URL]]).map(partial(fail, PrintsAttribute))
    with pytest.raises(fl.SampleError, match="PrintsAttribute: refused") as caught:
        list(pipe)
    assert_clean(caught.value, pickle.dumps(caught.value))
    assert isinstance(caught.value.__cause__, PrintsAttribute)
    assert caught.value.__cause__.status == 403


def by_fsspec(url):
    import fsspec

    return fsspec.filesystem("http").cat_file(url)


def by_requests(url):
    import requests

    requests.get(url).raise_for_status()


@pytest.mark.slow
@pytest.mark.parametrize("fetch", [by_fsspec, by_requests])
def test_the_errors_of_real_clients(web, fetch):
    web.before = lambda *_: 403
    with pytest.raises(fl.SampleError, match="403") as caught:
        list(fl.source([signed(f"{web.url}/a")]).map(fetch))
    assert_clean(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("fetch", [by_fsspec, by_requests, urllib.request.urlopen])
def test_clients_that_take_a_password_with_a_slash_for_a_port(web, fetch):
    with pytest.raises(fl.SampleError) as caught:
        list(fl.source([signed(f"{web.url}/a").replace("@", "/rest@")]).map(fetch))
    assert_clean(caught.value)


@pytest.mark.slow
def test_workers_and_a_service_show_nothing(service):
    pipe = fl.source([URL]).map(partial(fail, with_context))
    for options in ({"workers": 1}, {"address": service}):
        with fl.Loader(pipe, **options) as loader:
            with pytest.raises(fl.SampleError, match=PUBLIC) as caught:
                list(loader)
            status = subprocess.run(
                [*FEEDLINE, "status", "--connect", service], capture_output=True
            )
        assert status.returncode == 0
        assert_clean(caught.value, status)


class FailsToLoad:
    def __call__(self, sample):
        return sample

    def __reduce__(self):
        return fail, (ValueError, URL)


@pytest.mark.slow
def test_a_pipe_that_workers_cant_load(capfd):
    with (
        fl.Loader(fl.source([1]).map(FailsToLoad()), workers=1) as loader,
        pytest.raises(fl.ServiceError, match=PUBLIC) as caught,
    ):
        list(loader)
    assert_clean(caught.value, capfd.readouterr())


@pytest.mark.parametrize("workers", WORKERS)
def test_a_refused_file(web, workers):
    web.before = lambda *_: 403
    url = signed(f"{web.url}/a.tar")
    with (
        fl.Loader(datasets.TarShards(url), workers=workers) as loader,
        pytest.raises(fl.SampleError, match=f"{web.url}/a.tar") as reading,
    ):
        list(loader)
    with pytest.raises(fl.DataError, match=f"{web.url}/a.tar") as making:
        datasets.JSONLines(url)
    assert_clean(reading.value, making.value, reading.value.origins)


def test_decode_names_the_file_without_its_secrets():
    with pytest.raises(fl.SampleError, match=r"invalid/a\.json can't be decoded") as caught:
        list(fl.source([(URL.replace("jpg", "json"), b"{")]).decode())
    assert_clean(caught.value)


@pytest.mark.slow
def test_a_hugging_face_shard():
    import datasets as library

    def rows(urls):
        yield fail(OSError, urls[0])

    stream = library.IterableDataset.from_generator(rows, gen_kwargs={"urls": [URL]})
    with pytest.raises(fl.SampleError, match=PUBLIC) as caught:
        list(datasets.HuggingFace(stream))
    assert_clean(caught.value, caught.value.origins)


class Failing:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        fail(KeyError, URL)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_the_drop_in(workers):
    from feedline.torch import DataLoader

    with pytest.raises(KeyError, match=PUBLIC) as caught:
        list(DataLoader(Failing(), num_workers=workers))
    assert_clean(caught.value)


@pytest.mark.parametrize("workers", WORKERS)
def test_all_that_a_loader_tells_or_keeps(web, tmp_path, workers, caplog, capfd):
    url = signed(web.write("a.jsonl", b'{"n": 1}\n{\n{"n": 2}\n{"n": 3}\n'))
    pipe = datasets.JSONLines(url).filter(bool).shuffle().batch(2)
    options = {"on_error": "skip", "cache_dir": tmp_path / "cache"}
    with (
        warnings.catch_warnings(record=True, action="always") as warned,
        fl.Loader(pipe, workers=workers, **options) as loader,
    ):
        for _ in loader:
            assert {origin.path for origin in loader.info.origins[0]} == {f"{web.url}/a.jsonl"}
            assert_clean(loader.info, json.dumps(loader.state_dict()))
        (bad,) = loader.errors
        assert_clean(bad, bad.origins, loader, loader.stats(), pipe, pipe.explain())
    kept = [(path, path.read_bytes()) for path in tmp_path.glob("cache/**/*.cached")]
    assert kept
    assert_clean(kept, [each.message for each in warned], caplog.text, capfd.readouterr())


@pytest.mark.slow
def test_a_refused_share(own_tmpdir):
    def shared(token):
        return fl.Loader(fl.source(range(4)).map(lambda n: n + len(token)), share="s", workers=1)

    with shared(PASSWORD) as first, shared(SIGNATURE) as second:
        next(iter(first))
        with pytest.raises(fl.ArgumentError, match="token") as caught:
            next(iter(second))
    assert_clean(caught.value)


def test_ranks_that_disagree(own_tmpdir, monkeypatch):
    def first_batch(rank, urls):
        monkeypatch.setenv("RANK", str(rank))
        with fl.Loader(fl.source(urls).batch(1), workers=0) as loader:
            return next(iter(loader))

    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fl.ArgumentError, match="ranks disagree") as caught:
        for rank, urls in enumerate([[URL, PASSWORD], [SIGNATURE, URL]]):
            first_batch(rank, urls)
    assert_clean(caught.value, [p.read_bytes() for p in own_tmpdir.rglob("*") if p.is_file()])


PIPES = """
import logging, os, feedline as fl
url = os.environ["URL"]
logging.getLogger("client").info("GET %s", url)
rows = fl.source([{"url": url, "mirrors": [url]}]).batch(1)
bad = fl.source([url, "1"]).map(float).batch(2)
counted = fl.source([url]).filter(float)
def broken(): raise OSError(url)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("preview pipes:rows", 0),
        ("inspect pipes:bad --step 0 --on-error skip", 0),
        ("count pipes:counted", 1),
        ("explain pipes:broken", 1),
    ],
)
def test_commands(tmp_path, command, status):
    (tmp_path / "pipes.py").write_text(PIPES)
    environment = os.environ | {"URL": URL, "COLUMNS": "300"}
    result = subprocess.run(
        [*FEEDLINE, *command.split()], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == status, result.stderr
    assert (result.stdout + result.stderr).count(PUBLIC) > 1
    assert_clean(result.stdout, result.stderr)


@pytest.mark.parametrize("mode", [0o644, 0o604, 0o602])
def test_a_key_that_others_can_read_or_write_is_refused(key, mode):
    os.chmod(key, mode)
    with pytest.raises(fl.ServiceError, match=f"chmod 600 {key}"):
        fl.Loader(fl.source([1]), address="tcp://127.0.0.1:1", key=key)


def test_the_group_may_read_a_key_behind_a_link_as_in_kubernetes(key, tmp_path):
    before = addresses.read_key(key)
    os.chmod(key, 0o440)
    (tmp_path / "link").symlink_to(key)
    assert addresses.read_key(tmp_path / "link") == before
