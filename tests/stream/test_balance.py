"""`batch(n, balance=...)`."""

import contextlib
import itertools
import random

import numpy as np
import pytest
from random_graphs import Builder, digest
from rank_steps import ranks_of, samples_in, steps_of
from support import epoch_of, through_json

import feedline as fl
from feedline.batchify import Packed

FORMS = {
    "indexed": lambda pipe: pipe,
    "streamed": lambda pipe: pipe.filter(lambda _: True),
    "mapped stream": lambda pipe: pipe.shuffle(9).skip(0).filter(lambda _: True).map(int),
}
in_each_form = pytest.mark.parametrize("form", ["indexed", "streamed"])


def cost(number):
    return (number * 7 % 11) ** 2


def numbers(form, count=50):
    return FORMS[form](fl.source(range(count)).shuffle(seed=1, reshuffle=False))


def outline(steps):
    """What balancing must keep: each step's samples, and each rank's counts."""
    return [
        (sorted(map(repr, samples_in([step]))), [(len(real), padding) for real, padding in step])
        for step in steps
    ]


def slowest(steps):
    return sum(max(sum(map(cost, real)) for real, _ in step) for step in steps)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [26, 49, 55])
@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
def test_steps_keep_their_samples_and_counts_and_cost_less(form, count, last):
    pipe = numbers(form, count)
    plain, even = (steps_of(ranks_of(pipe.batch(4, last=last, balance=b), 3)) for b in (None, cost))
    assert outline(even) == outline(plain)
    assert slowest(even) < slowest(plain)


def test_samples_that_rolled_over_are_dealt_too():
    pipe = fl.source(range(31)).shuffle()
    plain, even = (ranks_of(pipe.batch(4, last="rollover", balance=b), 3) for b in (None, cost))
    for _ in range(3):
        assert outline(steps_of(even)) == outline(steps_of(plain))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_pipes_keep_their_steps_and_resume(seed):
    pipe = Builder(seed, without=["sharding_filter"]).graph(1 + seed % 4).pipe.map(digest)
    even = pipe.batch(2, balance=cost)
    whole = steps_of(ranks_of(even, 3))
    assert outline(whole) == outline(steps_of(ranks_of(pipe.batch(2), 3)))
    if stop := len(whole) // 2:
        steps_of(stopped := ranks_of(even, 3), stop)
        assert steps_of(ranks_of(even, 3, through_json(stopped[0]))) == whole[stop:]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("first", "second"), [(1, 3), (3, 1), (2, 3)])
def test_a_state_loads_on_another_world_size(form, first, second):
    before, after = (numbers(form, 100).batch(6 // n, balance=cost) for n in (first, second))
    steps_of(stopped := ranks_of(before, first), 7)
    resumed = steps_of(ranks_of(after, second, through_json(stopped[0])))
    assert resumed == steps_of(ranks_of(after, second))[7:]


@pytest.mark.parametrize("split", [True, False])
def test_rows_of_pack_are_dealt_whole(split):
    def attention(row):
        return (np.bincount(row["segment_ids"])[1:] ** 2).sum()

    def steps(balance):
        rows = fl.source([[n] * (1 + n * 7 % 16) for n in range(99)]).pack(16, split=split)
        ranks = ranks_of(rows.batch(3, balance=balance).collate(Packed()), 3)
        return [
            [np.hstack([each["labels"], each["position_ids"]]).tolist() for each in step]
            for step in zip(*ranks, strict=True)
        ]

    for even, plain in zip(dealt := steps(attention), written := steps(None), strict=True):
        assert sorted(itertools.chain(*even)) == sorted(itertools.chain(*plain))
    assert dealt != written


@in_each_form
def test_origins_follow_their_samples(form):
    for loader in ranks_of(numbers(form).batch(4, balance=cost).collate(), 3):
        for batch in loader:
            assert [origin.index for (origin,) in loader.info.origins] == batch.tolist()


@in_each_form
@pytest.mark.parametrize(("world_size", "costed"), [(1, 0), (4, 48)])
def test_a_rank_takes_each_cost_once_and_maps_only_its_share(form, world_size, costed, capsys):
    def noting(word):
        return lambda number: print(word) or number

    pipe = numbers(form, 48).batch(4, balance=noting("cost")).map_each(noting("map"))
    list(ranks_of(pipe, world_size)[0])
    words = capsys.readouterr().out.split()
    assert (words.count("cost"), words.count("map")) == (costed, 48 // world_size)


@in_each_form
def test_ranks_agree_on_costs_that_are_drawn(form):
    pipe = numbers(form).map(lambda n: (n, random.random()))
    steps = steps_of(ranks_of(pipe.batch(4, balance=lambda pair: pair[1] * random.random()), 3))
    assert sorted(n for n, _ in samples_in(steps)) == list(range(50))


@in_each_form
@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("is_before", [False, True])
def test_bad_samples_are_left_out_and_listed(form, on_error, is_before):
    def checked(number):
        assert number % 10
        return number

    pipe = (numbers(form).map(checked) if is_before else numbers(form)).batch(4, balance=cost)
    loaders = ranks_of(pipe if is_before else pipe.map_each(checked), 3, on_error=on_error)
    assert sorted(samples_in(steps_of(loaders))) == [n for n in range(50) if n % 10]
    assert {bad.index for loader in loaders for bad in loader.errors} == set(range(0, 50, 10))


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_a_stream_drops_a_bad_sample_before_the_steps_on_any_world_size(on_error, world_size):
    good = [n for n in range(28) if n % 7]
    pipe = FORMS["streamed"](fl.source(range(28))).map(lambda n: n * (n % 7) // (n % 7))
    loaders = ranks_of(pipe.batch(6 // world_size, balance=cost), world_size, on_error=on_error)
    steps = [sorted(samples_in([step])) for step in steps_of(loaders)]
    assert steps == [good[first : first + 6] for first in range(0, 24, 6)]


def test_a_map_of_packed_lists_after_the_batch_loses_only_the_bad_sample():
    lists = fl.source(range(24)).pack_samples(lambda _: 1, 3).batch(2, balance=sum)
    pipe = lists.map_each(lambda row: [n * (n - 7) // (n - 7) for n in row])
    rows = samples_in(steps_of(ranks_of(pipe, 2, on_error="skip")))
    assert sorted(itertools.chain(*rows)) == [n for n in range(24) if n != 7]


def test_a_failure_that_other_ranks_may_not_meet_is_not_skipped():
    def read(number):
        if number == 5:
            raise ConnectionError
        return number

    pipe = fl.source(range(8)).map(read).batch(4, balance=cost)
    with pytest.raises(fl.SampleError, match=r"(?s)sample 5.*may not happen on other ranks"):
        list(ranks_of(pipe, 2, on_error="skip")[0])


@in_each_form
def test_a_cost_that_fails_ends_the_stream_on_every_rank(form):
    pipe = numbers(form).batch(4, balance=lambda number: -1 if number == 7 else 1)
    for loader in ranks_of(pipe, 2, on_error="skip"):
        with pytest.raises(fl.SampleError, match=r"(?s)balance.* sample 7.*return 0"):
            list(loader)


def test_a_balance_that_could_do_nothing_is_refused():
    pipe = fl.source(range(9))
    sharded = pipe.sharding_filter().batch(2, balance=cost)
    for idle in (pipe.batch(2, balance=cost).batch(2), sharded):
        with pytest.raises(fl.ArgumentError, match="belongs to the last batch"):
            list(ranks_of(idle, 2)[0])


@in_each_form
@pytest.mark.parametrize(("old", "new"), [*itertools.permutations(["none", "before", "after"], 2)])
def test_a_remix_adds_and_removes_maps(form, old, new):
    pipes = {
        "none": numbers(form).batch(4, balance=cost),
        "before": numbers(form).map(int).batch(4, balance=cost),
        "after": numbers(form).batch(4, balance=cost).map_each(int),
    }
    steps, loaders = steps_of(stopped := ranks_of(pipes[old], 2), 2), ranks_of(pipes[new], 2)
    for loader in loaders:
        loader.load_state_dict(through_json(stopped[0]), remix=True)
    assert sorted(samples_in(steps + steps_of(loaders))) == list(range(50))


@pytest.mark.slow
@in_each_form
def test_a_shared_job_gives_the_same_batches(form, tmp_path):
    pipe = numbers(form).batch(4, balance=cost).collate()
    expected = list(map(epoch_of, ranks_of(pipe, 2)))
    with contextlib.ExitStack() as stack:
        loaders = ranks_of(pipe, 2, workers=1, share=f"balance-{digest(str(tmp_path))}")
        assert list(map(epoch_of, map(stack.enter_context, loaders))) == expected


@pytest.mark.slow
def test_the_slowest_of_64_ranks_is_within_3_percent_of_the_mean():
    length, step = 32_768, 64 * 4
    ends = np.random.default_rng(0).lognormal(np.log(1000), 1.5, 20_000).astype(int).cumsum()
    # The pieces that `pack` cuts.
    cuts = np.arange(4 * step + 1) * length
    bounds = np.union1d(ends, cuts)
    rows = [np.diff(bounds[a : b + 1]) for a, b in itertools.pairwise(bounds.searchsorted(cuts))]
    costs = [float(6 * 7e9 * length + 6 * 32 * 4096 * (row**2).sum()) for row in rows]

    def over_mean(balance):
        loaders = ranks_of(fl.source(costs).batch(4, balance=balance), 64)
        sums = np.array([list(map(sum, loader)) for loader in loaders])
        return sums.max(0).sum() / sums.mean(0).sum() - 1

    assert over_mean(float) < 0.03 < 0.2 < over_mean(None)
