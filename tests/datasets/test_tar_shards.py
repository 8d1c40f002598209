"""TarShards, with random access and streamed."""

from pathlib import Path

import pytest
from record_files import shard
from support import epoch_of

import feedline as fl
from feedline.datasets import TarShards

pytestmark = pytest.mark.parametrize("mode", ["w", "w:gz"])


def test_keys_end_at_the_first_dot_and_groups_with_the_shard(tmp_path, mode):
    shard(tmp_path / "00.tar", mode, ["./v1.0/a.seg.png", "v1.0/._a.cls", "v1.0/a.cls", "b.txt"])
    shard(tmp_path / "01.tar", mode, ["b.cls"])
    samples = TarShards(tmp_path / "{00..01}.tar")
    assert list(samples) == [
        {"__key__": "v1.0/a", "seg.png": b"./v1.0/a.seg.png", "cls": b"v1.0/a.cls"},
        {"__key__": "b", "txt": b"b.txt"},
        {"__key__": "b", "cls": b"b.cls"},
    ]
    assert samples._node.random_access == (mode == "w")


def test_shuffles_and_resumes_in_workers(tmp_path, mode, service):
    for number in range(6):
        shard(tmp_path / f"{number}.tar", mode, [f"{number}-{n}.txt" for n in range(20)])
    pipe = TarShards(tmp_path / "*.tar").shuffle().decode().batch(16).collate()
    here = fl.Loader(pipe, workers=0)
    batches = iter(here)
    first, state = next(batches)["txt"], here.state_dict()
    assert len({text[0] for text in first}) > 1
    with fl.Loader(pipe, address=service) as loader:
        loader.load_state_dict(state)
        rest = [text for batch in loader for text in batch["txt"]]
        assert rest == [text for batch in batches for text in batch["txt"]]
        assert len({*first, *rest}) == 120
        assert epoch_of(loader) == epoch_of(here)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["a.x", "b.x", "a.y"], "the members of 'a' are not adjacent"),
        (["a.x", "b.x", "a.y", "b.y"], "the members of 'a' are not adjacent"),
        (["a.x", "a.x"], "the sample 'a' has 'x' twice"),
        (["a.x", "a.X"], "the sample 'a' has 'x' twice"),
        (["a.__key__"], "the sample 'a' has '__key__' twice"),
        (["README", "v1.0/a", "__meta__/a.json", "._a.x"], "none of its members is a sample"),
    ],
)
def test_members_that_make_no_whole_samples_are_reported(tmp_path, mode, names, words):
    with pytest.raises(fl.FeedlineError, match=rf"s\.tar: {words}"):
        list(TarShards(shard(tmp_path / "s.tar", mode, names)))


def test_a_shard_without_samples_costs_no_other(tmp_path, mode):
    shard(tmp_path / "0.tar", mode, ["README"])
    shard(tmp_path / "1.tar", mode, ["a.x"])
    loader = fl.Loader(TarShards(tmp_path / "*.tar"), workers=0, on_error="skip")
    assert [sample["__key__"] for sample in loader] == ["a"]
    (error,) = loader.errors
    assert "0.tar: none of its members is a sample" in error.message


def test_webdatasets_conventions(tmp_path, mode):
    names = ["README", "a.JPG", "__meta__/a.json", "a.cls", "b.jpg", "b", "a.jpg", "a.txt"]
    assert list(TarShards(shard(tmp_path / "s.tar", mode, names))) == [
        {"__key__": "a", "jpg": b"a.JPG", "cls": b"a.cls"},
        {"__key__": "b", "jpg": b"b.jpg"},
        {"__key__": "a", "jpg": b"a.jpg", "txt": b"a.txt"},
    ]


@pytest.mark.parametrize("kept", [0, 0.1, 0.25, 0.5])
def test_a_truncated_shard_is_reported(tmp_path, mode, kept):
    path = shard(tmp_path / "s.tar", mode, [f"{n * 7919}.txt" for n in range(78)])
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(fl.FeedlineError, match=r"s\.tar is no whole tar file"):
        list(TarShards(path))


def test_a_missing_shard_is_named(tmp_path, mode):
    shard(tmp_path / "0.tar", mode, ["a.x"])
    with pytest.raises(fl.DataError, match=r"1\.tar matches no file"):
        TarShards(tmp_path / "{0..1}.tar")


def test_shards_joined_with_cat_are_refused(tmp_path, mode):
    path = shard(tmp_path / "s.tar", mode, ["a.x"])
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(fl.FeedlineError, match=r"s\.tar goes on after its end"):
        list(TarShards(path))


def test_a_wrong_checksum_is_reported_and_costs_no_other_shard(tmp_path, mode):
    shard(tmp_path / "good.tar", mode, [f"{n}.x" for n in range(100)])
    path = shard(tmp_path / "bad.tar", "w:gz", ["a.x"])
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    loader = fl.Loader(TarShards(tmp_path / "*.tar").shuffle(), workers=0, on_error="skip")
    assert {sample["__key__"] for sample in loader} == set(map(str, range(100)))
    (error,) = loader.errors
    assert "bad.tar is no whole tar file (CRC" in error.message


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"x")])
def test_harm_before_the_place_of_a_resume_is_reported(tmp_path, mode, shuffles, harm):
    shard(tmp_path / "b.tar", mode, ["b.x"])
    path = shard(tmp_path / "a.tar", "w:gz", [f"{n}.x" for n in range(200)])
    samples = TarShards(tmp_path / "*.tar")
    loader = fl.Loader((samples.shuffle() if shuffles else samples).batch(100), workers=0)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    harm(path)
    with pytest.raises(fl.SampleError, match=r"a\.tar"):
        list(loader)


def test_damaged_xz_is_reported(tmp_path, mode):
    shard(tmp_path / "a.tar", mode, ["a.x"])
    path = shard(tmp_path / "s.tar", "w:xz", [f"{n}.x" for n in range(100)])
    path.write_bytes(path.read_bytes()[:-20] + bytes(20))
    with pytest.raises(fl.FeedlineError, match=r"s\.tar is no whole tar file"):
        list(TarShards(tmp_path / "*.tar"))
