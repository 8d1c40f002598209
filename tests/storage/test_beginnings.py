"""Without a disk cache, the next files of a stream are fetched before their turn."""

import io
import random
import tarfile

import pytest
from real_processes import wait_until
from remote_stores import serving_folder

import feedline as fl
from feedline import datasets
from feedline.storage import beginnings, files, remote, versions


@pytest.fixture
def web(tmp_path):
    with serving_folder(tmp_path) as web:
        yield web
        remote._beginnings._reset()


def downloaded(web):
    return [path for method, path in web.requests if method == "GET"]


def settle():
    wait_until(lambda: all(each.done() for each in remote._beginnings._held.values()))


def test_a_groups_tars_arrive_before_their_turn_and_only_once(web):
    for number in range(6):
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
            tar.addfile(tarfile.TarInfo(f"{number}.bin"))
        web.write(f"{number}.tar", data.getvalue())

    # Nobody gets any tar until all three of the first group have been asked for.
    def before(method, path):
        if method == "GET":
            wait_until(lambda: web.count("GET") >= 3)

    web.before = before
    pipe = datasets.TarShards(f"{web.url}/{{0..5}}.tar").shuffle(4, open_blocks=3)
    with fl.Loader(pipe, workers=0) as loader:
        assert sorted(sample["__key__"] for sample in loader) == list("012345")
    assert sorted(downloaded(web)) == [f"/{number}.tar" for number in range(6)]


@pytest.mark.parametrize(("turns", "ahead"), [([0, 3, 6], {"/9"}), ([0, 1, 3, 6, 7], set())])
def test_a_file_that_other_workers_may_get_is_fetched_only_after_even_turns(web, turns, ahead):
    urls = [web.write(str(number), b"x") for number in range(16)]
    for turn in turns:
        files.expect([urls[turn]], urls[turn + 1 :][:8])
    settle()
    assert set(downloaded(web)) == ahead


def test_few_are_held_and_each_goes_on_with_its_next_chunk(web, monkeypatch):
    monkeypatch.setattr(remote, "CHUNK_BYTES", 1000)
    data = random.Random(0).randbytes(2500)
    urls = [web.write(str(number), data) for number in range(24)]
    for group in (urls[:12], urls[12:]):
        files.expect(group, [])
        settle()
    assert len(remote._beginnings._held) == beginnings.MOST_HELD
    web.sent.clear()
    with files.opened(urls[13]) as file:
        assert file.read() == data
    assert sum(web.sent) == 1500


@pytest.mark.parametrize("old", [b"old", None])
def test_a_file_is_read_as_it_is_when_it_is_opened(web, old):
    if old:
        web.write("b", old)
    files.expect([web.write("a", b"a"), url := f"{web.url}/b"], [])
    settle()
    web.write("b", b"new")
    versions.forget()  # as time does
    with files.opened(url) as file:
        assert file.read() == b"new"
