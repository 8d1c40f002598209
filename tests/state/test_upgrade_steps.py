"""A state of release 0.1.0 loads in the pipe that the changelog's upgrade step gives."""

import json
import lzma
import uuid

import pytest
from upgraded_pipes import CASES, STORED, files, fixed, is_kept, mixed, numbers, plain, write_files

import feedline as fl

RUNS = json.loads(lzma.decompress(STORED.read_bytes()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_files(path := tmp_path_factory.mktemp("upgrades"))
    return path


def loaded(pipe, state, remix=False, **options):
    loader = fl.Loader(pipe, **{"workers": 0, **options})
    loader.load_state_dict(plain(state), remix=remix)
    return loader


def epoch_of(loader):
    return [plain(batch) for batch in loader]


def todays(pipe, **ranks):
    loader = fl.Loader(pipe, workers=0, **ranks)
    loader.set_epoch(2)
    return epoch_of(loader)


@pytest.mark.parametrize("name", CASES)
def test_the_epoch_ends_in_the_old_order_and_the_next_has_todays(name, folder):
    pipe = CASES[name].new(folder)
    for rank, run in enumerate(RUNS[name]):
        ranks = {"rank": rank, "world_size": CASES[name].world_size}
        loader = loaded(pipe, run["states"][1], **ranks)
        assert plain(next(iter(loader))) == run["batches"][2]
        loader = loaded(CASES[name].new(folder), loader.state_dict(), **ranks)
        assert epoch_of(loader) == run["batches"][3:]
        following = todays(pipe, **ranks)
        assert epoch_of(loaded(pipe, loader.state_dict(), **ranks)) == following
        assert epoch_of(loader) == following
        assert epoch_of(loaded(pipe, run["after"], **ranks)) == following


@pytest.mark.parametrize("place", [2, -1, "after"])
def test_a_raised_take_goes_on_in_the_old_order(place):
    pipe = numbers().filter(is_kept).shuffle(5).repeat().batch(3).take(14)
    (run,), (long,) = RUNS["take"], RUNS["long take"]
    loader = loaded(pipe, run["after"] if place == "after" else run["states"][place])
    assert epoch_of(loaded(pipe, loader.state_dict())) == long["batches"][3 if place == 2 else 8 :]
    assert epoch_of(loader) == long["batches"][3 if place == 2 else 8 :]
    assert epoch_of(loader) == todays(pipe)


def is_odd(n):
    return int(n) % 2 == 1


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("buffer", lambda f: numbers().filter(is_kept).shuffle(5)),
        ("split", lambda f: fixed(numbers()).skip(8).shuffle()),
        ("split of files", lambda f: fixed(files(f)).skip(8).shuffle()),
    ],
)
def test_a_remix_adds_a_filter_to_the_old_order(name, build, folder):
    pipe, (run,) = build(folder).filter(is_odd).batch(3), RUNS[name]
    loader = loaded(pipe, run["states"][1], remix=True)
    found = next(iter(loader))
    loader = loaded(pipe, loader.state_dict())
    found += [n for batch in loader for n in batch]
    assert found == [n for batch in run["batches"][2:] for n in batch if is_odd(n)]
    assert epoch_of(loader) == todays(pipe)


def test_a_remix_adds_an_input_beside_a_split(folder):
    added = fl.source(range(100, 200))
    pipe = mixed(new=added, a=fixed(numbers()).skip(8).shuffle(), b=files(folder))
    pipe = pipe.batch(3).take(9)
    (run,) = RUNS["split within a mix"]
    loader = loaded(pipe, run["states"][1], remix=True)
    found = [n for batch in loaded(pipe, loader.state_dict()) for n in batch]
    then = [n for batch in run["batches"][2:] for n in batch]
    assert [n for n in found if n in range(40)][:6] == [n for n in then if n in range(40)][:6]
    assert 100 in found


def test_a_take_that_no_step_asks_for_is_refused():
    pipe = numbers().filter(is_kept).take(20).shuffle(5).batch(3)
    with pytest.raises(fl.StateError, match=r"is now take\(n=20\)"):
        loaded(pipe, RUNS["buffer"][0]["states"][1])


@pytest.mark.slow
def test_clients_of_a_named_job_change_order_at_different_times(folder):
    pipe, (run,) = CASES["split of files"].new(folder), RUNS["split of files"]
    options = {"workers": 1, "share": uuid.uuid4().hex}
    with (
        loaded(pipe, run["states"][1], **options) as first,
        loaded(pipe, run["states"][3], **options) as second,
    ):
        assert epoch_of(first) == run["batches"][2:]
        batches = iter(second)
        assert next(batches) == run["batches"][4]
        assert epoch_of(first) == todays(pipe)
        assert list(batches) == run["batches"][5:]
        assert epoch_of(second) == todays(pipe)
