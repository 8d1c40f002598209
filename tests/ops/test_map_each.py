"""`map_each`: a failure is one bad sample, wherever its list came from."""

import itertools
import json
import os
import time

import numpy as np
import pytest
from marks import one_quick
from sharing import clients, history, in_turn, ranks, unshared
from support import frozen

import feedline as fl
from feedline import transforms, vision

GATHERINGS = {
    "batch": lambda pipe: pipe.batch(4),
    "batch, take": lambda pipe: pipe.batch(4).take(99),
    "streamed batch": lambda pipe: pipe.filter(lambda _: True).batch(4),
    "shuffled batches": lambda pipe: pipe.batch(4).shuffle(),
    "bucket_by_length": lambda pipe: pipe.bucket_by_length(lambda n: n % 3, [1, 2], [4, 5, 3]),
    "groupby": lambda pipe: pipe.groupby(lambda n: n % 5, group_size=4),
    "batch_by_size": lambda pipe: pipe.batch_by_size(lambda n: 3 + n % 3, 20, buffer_size=24),
}
gatherings = pytest.mark.parametrize("gather", GATHERINGS.values(), ids=GATHERINGS)
world_sizes = pytest.mark.parametrize("world_size", [1, 2, pytest.param(3, marks=pytest.mark.slow)])


def failing_on(bad, fail=None):
    def decode(n):
        if n in bad:
            raise fail() if fail else ValueError("damaged")
        return -n

    return decode


def run(pipe, world_size, workers=0, **options):
    """Each rank's lists without filler, and the bad samples of all. The steps must be equal."""
    lists, errors, steps = [], [], set()
    for rank in range(world_size):
        with fl.Loader(pipe, workers=workers, rank=rank, world_size=world_size, **options) as each:
            found = [(list(map(abs, batch)), each.info) for batch in each]
            errors += [error.index for error in each.errors]
        assert all(batch == info.index.tolist() for batch, info in found)
        lists += [batch[: len(batch) - info.padding] for batch, info in found]
        steps.add(len(found))
    assert len(steps) == 1
    return lists, sorted(errors)


@gatherings
@world_sizes
def test_a_failure_is_raised_with_its_own_sample(gather, world_size):
    pipe = gather(fl.source(range(60))).map_each(failing_on({17})).collate()
    with pytest.raises(fl.SampleError, match=r"map_each\(decode\) failed on sample 17\b"):
        run(pipe, world_size)


@gatherings
@world_sizes
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_only_the_bad_samples_are_lost(gather, world_size, on_error):
    lists = gather(fl.source(range(60)))
    pipe = lists.map_each(failing_on({0, 17, 42})).collate()
    found, errors = run(pipe, world_size, on_error=on_error)
    assert errors == [0, 17, 42]
    assert sorted(itertools.chain(*found)) == sorted(set(range(60)) - {0, 17, 42})
    if on_error == "replace":
        options = {"workers": 0, "rank": 0, "world_size": world_size, "on_error": on_error}
        mended, whole = (list(map(len, fl.Loader(each, **options))) for each in (pipe, lists))
        assert mended == whole


@world_sizes
@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("first", [0, 4, 16, 24])
def test_steps_stay_equal_when_a_whole_list_fails(world_size, on_error, first):
    bad = range(first, first + 4)
    pipe = fl.source(range(28)).groupby(lambda n: n // 4).map_each(failing_on(bad)).collate()
    found, errors = run(pipe, world_size, on_error=on_error)
    assert errors == list(bad) and set(itertools.chain(*found)) == set(range(28)) - set(bad)


def test_no_rank_leaves_out_a_step_that_others_may_get():
    decode = failing_on(range(8, 12), lambda: OSError("this host's disk"))
    pipe = fl.source(range(12)).groupby(lambda n: n // 4).map_each(decode)
    with pytest.raises(fl.SampleError, match="may not happen on other ranks"):
        run(pipe, 2, on_error="skip")


@pytest.mark.parametrize("shards", [None, 2])
def test_shards_go_on_past_a_whole_list(shards):
    samples = fl.source(range(40)).sharding_filter(shards=shards).repeat()
    pipe = samples.batch_by_size(lambda n: 9 if n == 7 else 1, 4, buffer_size=8)
    found, errors = run(pipe.map_each(failing_on({7, 8})).take(30), 2, on_error="skip")
    assert len(found) == 60 and set(errors) == {7, 8}


@pytest.mark.slow
@pytest.mark.parametrize("shards", [None, 4])
def test_shared_jobs_and_resumes_give_the_same_past_bad_samples(shards, service):
    samples = fl.source(range(900)).shuffle()
    samples = samples.sharding_filter(shards=shards) if shards else samples
    lists = GATHERINGS["batch_by_size"](samples)
    pipe, each = (
        lists.map_each(failing_on(range(0, 900, 19))),
        ranks(2, on_error="replace", equal_steps=False),
    )
    with clients(pipe.collate(), each, share=f"each {shards}", address=service) as loaders:
        epoch = in_turn(loaders)
        assert [epoch] == unshared(pipe.collate(), each, 1)
        for loader, steps in zip(loaders, epoch, strict=True):
            loader.load_state_dict(json.loads(steps[70][-1]))
            assert list(history(loader)) == steps[71:]


def test_all_ranks_leave_out_the_same_before_the_split():
    lists = GATHERINGS["groupby"](fl.source(range(60))).map_each(failing_on({17}))
    found, errors = run(lists.unbatch().batch(5), 2, on_error="skip")
    assert errors == [17, 17] and sorted(itertools.chain(*found)) == [*range(17), *range(18, 60)]


@pytest.mark.parametrize("name", one_quick(["batch_by_size", "shuffled batches"]))
def test_workers_list_each_bad_sample_at_its_own_step(name, service):
    def history(**placement):
        with fl.Loader(pipe, on_error="replace", rank=1, world_size=2, **placement) as loader:
            return [(batch, [error.index for error in loader.errors]) for batch in loader]

    pipe = GATHERINGS[name](fl.source(range(400))).map_each(failing_on(range(0, 400, 7)))
    assert history(address=service) == history(workers=0)


@pytest.mark.parametrize(
    "case",
    one_quick(
        [
            *[(name, "exit", 1) for name in ("batch_by_size", "batch", "groupby")],
            ("bucket_by_length", "exit", 2),
            ("batch_by_size", "hang", 2),
        ]
    ),
)
def test_a_call_that_kills_or_blocks_its_worker_is_one_bad_sample(case):
    name, how, world_size = case
    lists = GATHERINGS[name](fl.source(range(60)))
    fatal = failing_on({17}, lambda: os._exit(7) if how == "exit" else time.sleep(600))
    options = {"workers": 1, "timeout": 0.5 if how == "hang" else None}
    expected = run(lists.map_each(failing_on({17})), world_size, on_error="skip")
    assert run(lists.map_each(fatal), world_size, on_error="skip", **options) == expected
    if world_size > 1:
        with pytest.raises(fl.SampleError, match="failed on sample 17: its worker"):
            run(lists.map_each(fatal), world_size, **options)


def test_transforms_draw_for_each_member_whatever_the_ranks():
    images = fl.source([np.arange(300, dtype=np.uint8).reshape(10, 10, 3)] * 24)
    steps = transforms.Compose(vision.RandomCrop(4), vision.ToTensor())
    pipe = images.batch_by_size(len, 40).map_each(steps).collate()
    loader = fl.Loader(pipe, workers=0)
    first, second = list(loader), list(loader)
    assert first[0].shape == (4, 3, 4, 4) and frozen(first) != frozen(second)
    assert len({crop.tobytes() for batch in first for crop in batch}) > 12
    halves = [fl.Loader(pipe, workers=0, rank=rank, world_size=2) for rank in (0, 1)]
    assert frozen(list(itertools.chain(*zip(*halves, strict=True)))) == frozen(first)
    assert frozen(list(images.batch(4).map_each(steps))) == frozen(list(images.map(steps).batch(4)))


def test_a_list_that_was_rebuilt_does_not_blame_a_neighbour():
    pipe = fl.source(range(4)).batch(4).map(lambda batch: batch[::-1]).map_each(failing_on({2}))
    with pytest.raises(fl.SampleError, match="item 1 of a list"):
        list(pipe)
    assert list(fl.Loader(pipe, workers=0, on_error="skip")) == [[-3, -1, 0]]
    assert list(fl.source([[], [1, 2]]).map_each(str)) == [[], ["1", "2"]]


def test_what_is_not_for_members_of_lists_is_refused():
    batches = fl.source(range(4)).batch(2)
    with pytest.raises(fl.SampleError, match=r"needs a list.*before collate"):
        list(batches.collate().map_each(str))
    with pytest.raises(fl.ArgumentError, match="Stack transforms whole batches"):
        batches.map_each(transforms.Stack())
    with pytest.raises(fl.ArgumentError, match="map_each: fn must be a function"):
        batches.map_each(3)
