"""`storage_options=` reaches every request for a source's files, and nothing else."""

import json
import pickle
import subprocess
import sys
import threading
import traceback
from collections import namedtuple

import fsspec.config
import pytest
import remote_stores
from every_format import SOURCES, source_at, with_every_format
from remote_stores import serving_folder, serving_s3
from support import frozen

import feedline as fl
from feedline import datasets
from feedline.protocol import errors

TOKEN = "Bearer made-up-token"
OPTIONS = {"headers": {"Authorization": TOKEN}}
# As aiohttp's, which warns that it is deprecated.
BasicAuth = namedtuple("BasicAuth", "login password encoding", defaults=["latin1"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_every_format(tmp_path_factory.mktemp("private"))


@pytest.fixture
def web(folder, monkeypatch):
    """A server that refuses every request without the token."""
    answer = remote_stores._Handler.do_HEAD

    def checked(handler):
        is_known = handler.headers["Authorization"] == TOKEN
        return answer(handler) if is_known else handler.send_error(401)

    monkeypatch.setattr(remote_stores._Handler, "do_HEAD", checked)
    with serving_folder(folder) as web:
        yield web


def private_source(web, name, options=OPTIONS):
    source, path, arguments = SOURCES[name]
    return source(f"{web.url}/{path}", **arguments, storage_options=options)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SOURCES)
def test_every_source_sends_its_options_and_shows_none(web, folder, name, workers):
    pipe = private_source(web, name)
    with fl.Loader(pipe, workers=workers, with_info=True) as loader:
        samples, infos = zip(*loader, strict=True)
        shown = [loader.state_dict(), loader.stats(), pipe, pipe.explain()]
    assert frozen(list(samples)) == frozen(list(source_at(folder, name)))
    text = repr([*shown, [info.origins for info in infos]])
    assert "made-up" not in text and "+http" not in text


def test_another_source_on_the_same_host_gets_no_token(web):
    private_source(web, "CSV")
    with pytest.raises(fl.DataError, match="401"):
        source_at(web.url, "CSV")


def test_a_refusal_shows_no_option(web):
    wrong = {"headers": {"Authorization": "Bearer " + "wrong" + "-token"}}
    with pytest.raises(fl.DataError, match=f"^{web.url}/t.csv") as caught:
        private_source(web, "CSV", wrong)
    assert "wrong-token" not in "".join(traceback.format_exception(caught.value))


def test_a_credential_that_is_quoted_back_is_hidden(web):
    def quote(row):
        raise PermissionError(f"{TOKEN} may not read {web.url}")

    options = OPTIONS | {"proxy_headers": {"Via": web.url}}
    with pytest.raises(fl.SampleError, match=rf"\*\*\* may not read {web.url}"):
        list(private_source(web, "CSV", options).map(quote))


@pytest.mark.parametrize(
    "options",
    [
        {"token": {"client_id": "1", "project_id": "my-project", "private_key": "made-up"}},
        {"client_kwargs": {"auth": BasicAuth("my-project", "made-up")}},
        {"headers": {"Authorization": "Bearer made-up"}},
    ],
)
def test_only_the_secret_part_of_a_credential_is_hidden(options, monkeypatch):
    monkeypatch.setattr(errors, "_known_secrets", set())
    datasets.TarShards("http://127.0.0.1:1/a.tar", storage_options=options)
    assert (
        str(fl.DataError("gs://my-project/a: latin1, made-up")) == "gs://my-project/a: latin1, ***"
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Parquet", "TarShards", "ImageFolder", "MDS"])
def test_a_shared_job_takes_other_credentials_but_no_other_settings(web, service, name):
    def loader(rank, **more):
        pipe = private_source(web, name, {"headers": OPTIONS["headers"] | more})
        return fl.Loader(pipe, address=service, share=f"own-{name}", rank=rank, world_size=2)

    with loader(0, Cookie="a=0") as first, loader(1, Cookie="a=1") as second:
        next(iter(first))
        refused = pytest.raises(fl.ArgumentError, match="another pipe")
        with refused, loader(1, Tenant="other") as stranger:
            next(iter(stranger))
        next(iter(second))


def test_a_state_loads_with_renewed_credentials(web):
    first = fl.Loader(private_source(web, "Parquet").batch(4), workers=0)
    next(iter(first))
    state, renewed = json.dumps(first.state_dict()), OPTIONS | {"block_size": 1 << 20}
    second = fl.Loader(private_source(web, "Parquet", renewed).batch(4), workers=0)
    second.load_state_dict(json.loads(state))
    assert next(iter(second))[0]["n"] == 4


def test_image_urls_in_a_list_get_the_options(web):
    images = datasets.ImageList([f"{web.url}/images/class1/i.jpg"], storage_options=OPTIONS)
    assert images[0].data == b"image1"


def test_a_list_of_local_and_remote_images_resumes_with_renewed_credentials(web, folder):
    def loader(options):
        paths = [folder / "images/class0/i.jpg", f"{web.url}/images/class1/i.jpg"]
        return fl.Loader(datasets.ImageList(paths, storage_options=options), workers=0)

    first, second = loader(OPTIONS), loader(OPTIONS | {"block_size": 1 << 20})
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [image.data for image in second] == [b"image1"]


@pytest.mark.slow
def test_a_pickled_source_brings_its_options(web):
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[1].data)"
    pickled = pickle.dumps(private_source(web, "ImageFolder"))
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickled)
    assert printed.strip() == b"b'image1'"


@pytest.mark.slow
def test_fsspecs_configuration_reaches_the_workers(web, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", OPTIONS)
    with fl.Loader(source_at(web.url, "TarShards"), workers=1) as loader:
        assert [sample["__key__"] for sample in loader] == ["0", "1"]


@pytest.mark.slow
def test_one_bucket_name_at_two_endpoints(tmp_path):
    """A plain web server answers a request for one object as S3 does."""
    with serving_s3() as s3, serving_folder(tmp_path) as other:
        url = s3.empty().write("a.txt", b"first\n")
        other.write("bucket/a.txt", b"second\n")
        elsewhere = datasets.TextLines(url, storage_options={"endpoint_url": other.url})
        with fl.Loader(datasets.TextLines(url).concat(elsewhere), workers=1) as loader:
            assert list(loader) == ["first", "second"]


def test_local_files_need_none(folder):
    assert len(datasets.Parquet(folder / "t.parquet", storage_options=OPTIONS)) == 30


@pytest.mark.parametrize(
    ("options", "problem"), [("anon", "must be a dict"), ({"lock": threading.Lock()}, "pickled")]
)
def test_unusable_options_are_refused(options, problem):
    with pytest.raises(fl.ArgumentError, match=f"TarShards: storage_options.*{problem}"):
        datasets.TarShards("http://127.0.0.1:1/a.tar", storage_options=options)
