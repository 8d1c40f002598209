"""`batch_by_size`: its budget, its order, what it wastes, and resumes."""

import itertools
import json
import math
import random

import numpy as np
import pytest
from marks import one_quick
from random_graphs import Counted, sized_lists

import feedline as fl
from feedline.ops.held_rows import HeldRows


def read_speech(rng, count):
    """Seconds, as in audio books: most are cut to about 14, and the rest are shorter."""
    is_full = rng.random(count) < 0.75
    return np.where(is_full, rng.normal(14.3, 1.4, count), rng.uniform(1.5, 13, count))


def utterances(rng, count):
    return rng.lognormal(np.log(5), 0.45, count).clip(1, 30)


def sentences(rng, count):
    return np.ceil(rng.lognormal(np.log(24), 0.55, count)).clip(1, 250)


def used_and_padding(lengths, budget, buffer_size):
    sizes = lengths(np.random.default_rng(0), 20_000).tolist()
    lists = list(fl.source(sizes).batch_by_size(float, budget, buffer_size=buffer_size))
    assert sorted(itertools.chain(*lists)) == sorted(sizes)
    padded = sum(len(each) * max(each) for each in lists)
    return sum(sizes) / (budget * len(lists)), 1 - sum(sizes) / padded


@pytest.mark.parametrize(
    "case",
    one_quick(
        [
            (utterances, 200, 1000),
            (read_speech, 200, 1000),
            (read_speech, 600, 1000),
            (sentences, 1024, 1000),
            (sentences, 4096, 4000),
        ]
    ),
)
def test_it_uses_the_budget_with_little_padding(case):
    used, padding = used_and_padding(*case)
    assert used > 0.9 and padding < 0.05


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_each_element_comes_once_within_the_budget(seed, padded):
    rng = random.Random(seed)
    sizes = rng.choices([0, 0.1, 0.2, 0.3, 1e-30, 1.1, 1e300, rng.random(), rng.random()], k=300)
    pipe = fl.source(range(300)).batch_by_size(
        sizes.__getitem__, 0.7, buffer_size=rng.choice([1, 7, 60, 300, 999]), padded=padded
    )
    lists = list(pipe)
    assert sorted(itertools.chain(*lists)) == list(range(300))
    for each in ([sizes[n] for n in places] for places in lists):
        assert len(each) == 1 or (len(each) * max(each) if padded else math.fsum(each)) <= 0.7


@pytest.mark.parametrize("padded", [True, False])
def test_fractions_fill_the_budget(padded):
    assert list(map(len, fl.source([0.1] * 30).batch_by_size(float, 1, padded=padded))) == [10] * 3


@pytest.mark.parametrize("padded", [True, False])
def test_each_round_has_the_lists_of_plain_python(padded):
    def size(n):
        return 1 + n * n % 11 + 9 * (n % 97 == 0)

    lists = iter(fl.source(range(900)).batch_by_size(size, 24, buffer_size=30, padded=padded))
    for expected in sized_lists(range(900), size, 24, 30, padded):
        assert sorted(itertools.islice(lists, len(expected))) == sorted(expected)
    assert next(lists, None) is None


def test_the_order_is_shuffled_anew_for_each_epoch_seed_and_pass():
    pipe = fl.source(range(1, 200)).batch_by_size(int, 400)
    loader = fl.Loader(pipe, workers=0)
    twice = list(pipe.repeat(2))
    orders = [list(loader), list(loader), list(fl.Loader(pipe, workers=0, seed=1))]
    orders += twice[: len(twice) // 2], twice[len(twice) // 2 :]
    assert len(set(map(repr, [*orders, sorted(orders[0]), sorted(orders[0])[::-1]]))) == 7
    assert all(sorted(order) == sorted(orders[0]) for order in orders)


def test_an_odd_size_is_not_held_back_for_ever():
    sizes = fl.source(lambda: itertools.chain([1, 70], itertools.repeat(10)))
    first = itertools.islice(sizes.batch_by_size(int, 100, buffer_size=50), 17 * 50 // 10)
    assert {1, 70} <= set(itertools.chain(*first))


@pytest.mark.slow
def test_a_resume_reads_a_bounded_amount_and_gives_the_same():
    reads = []
    pipe = fl.source(Counted(range(3000), reads))
    pipe = pipe.batch_by_size(lambda n: 1 + n * n % 11 + 9 * (n % 97 == 0), 24, buffer_size=30)
    loader = fl.Loader(pipe, workers=0)
    lists, states = zip(*[(each, json.dumps(loader.state_dict())) for each in loader], strict=True)
    assert max(map(len, states)) < 1500
    for step in range(0, len(lists), 23):
        reads.clear()
        loader.load_state_dict(json.loads(states[step]))
        assert tuple(itertools.islice(loader, 20)) == lists[step + 1 : step + 21]
        assert len(reads) < 500


@pytest.mark.parametrize("size", [-1, math.nan, math.inf, "3", None, np.ones(2)])
def test_a_bad_size_is_a_bad_sample(size):
    pipe = fl.source(range(5)).batch_by_size(lambda n: size if n == 3 else np.float32(1), 9)
    with pytest.raises(fl.SampleError, match=r"batch_by_size.* sample 3.*can't be a size"):
        list(pipe)
    assert list(fl.Loader(pipe, workers=0, on_error="skip")) == [[0, 1, 2, 4]]


@pytest.mark.parametrize(
    "wrong",
    [{"max_size": size} for size in (0, -1, math.nan, math.inf, "9", True)]
    + [{"size_fn": 3}, {"buffer_size": 0}, {"padded": "no"}],
)
def test_bad_arguments_are_refused(wrong):
    with pytest.raises(fl.ArgumentError, match=f"batch_by_size: {next(iter(wrong))}"):
        fl.source([1]).batch_by_size(**{"size_fn": int, "max_size": 9, **wrong})


def test_the_rounds_of_a_small_buffer_are_planned_many_at_a_time(monkeypatch):
    takes, take = [], HeldRows.take
    monkeypatch.setattr(HeldRows, "take", lambda *given: takes.append(1) or take(*given))
    lists = list(fl.source(["ab"] * 400).batch_by_size(len, 4, buffer_size=4))
    assert len(lists) == 200
    assert len(takes) < 30
