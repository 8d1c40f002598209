"""Named mixes: weights by count and by size, schedules, and what `stats` says of them."""

import random
from collections import Counter
from itertools import accumulate, islice

import numpy as np
import pytest
from marks import one_quick

import feedline as fl

NAMES = ["books", "code", "web"]


def corpus(name, count=50, streamed=False):
    pipe = fl.source([(name, n) for n in range(count)])
    return pipe.filter(bool) if streamed else pipe


def corpora(count=50, streamed=False):
    return {name: corpus(name, count, streamed) for name in NAMES}


def of(name, elements):
    return [element for element in elements if element[0] == name]


def drawing(name, streamed):
    pipe = corpus(name, 9, streamed).shuffle(4).random_map(lambda x, rng: (*x, rng.random()))
    return pipe.map(lambda x: (*x, random.random()))


@pytest.mark.parametrize("streamed", [False, True])
def test_an_inputs_order_and_draws_depend_on_its_name_alone(streamed):
    def web(names, weights, size=None):
        inputs = {name: drawing(name, streamed) for name in names}
        pipe = fl.mix(inputs, dict(zip(names, weights, strict=True)), "never", size)
        return of("web", [x for batch in pipe.batch(4).take(40) for x in batch])[:25]

    alone = web(["web"], [1])
    assert len(set(alone)) == 25
    assert [x[1] for x in alone[:9]] != [x[1] for x in alone[9:18]]
    assert web(["zines", "web", "art"], [1, 2, 1]) == alone
    assert web(["web", "code"], [1, 3], len) == alone


def test_one_pipe_under_two_names_is_drawn_twice():
    shared = fl.source(range(40)).cache().shuffle()
    both = list(fl.mix({"a": shared, "b": shared}, {"a": 1, "b": 1}))
    assert sorted(both[::2]) == sorted(both[1::2]) == list(range(40))
    assert both[::2] != both[1::2]


def test_the_order_of_the_dicts_and_the_scale_of_the_weights_dont_matter():
    inputs = corpora()
    first = fl.mix(inputs, {"web": 6, "code": 3, "books": 1})
    second = fl.mix(dict(reversed(inputs.items())), {"books": 0.1, "code": 0.3, "web": 0.6})
    assert list(first) == list(second)
    assert fl.Loader(first).state_dict() == fl.Loader(second).state_dict()


def random_schedule(rng, names, end, zeros):
    starts = [0, *sorted(rng.sample(range(1, end), rng.choice([0, 1, 4])))]
    choices = [1, 1, 3, 6, 50, 0.37, *[0, 0, 0] * zeros]
    phases = [(start, {name: rng.choice(choices) for name in names}) for start in starts]
    return [(start, weights | {rng.choice(names): 2}) for start, weights in phases]


def due(schedule, name, amount):
    ends = [start for start, _ in schedule[1:]] + [amount]
    return sum(
        max(min(end, amount) - start, 0) * weights[name] / sum(weights.values())
        for (start, weights), end in zip(schedule, ends, strict=True)
    )


@pytest.mark.parametrize("seed", range(12))
def test_shares_by_size_stay_within_one_element_of_the_schedule(seed):
    rng = random.Random(seed)
    names = [f"input {n}" for n in range(rng.choice([2, 3, 8, 20]))]
    kinds = [
        lambda: rng.randint(0, 1000),
        lambda: 1000,
        lambda: rng.choice([1, 1000]),
        lambda: rng.lognormvariate(3, 1),
    ]
    inputs = {}
    for name in names:
        kind = rng.choice(kinds)
        inputs[name] = fl.source([(name, kind()) for _ in range(30)])
    schedule = random_schedule(rng, names, 80_000, zeros=False)
    given, amount, largest = dict.fromkeys(names, 0), 0, 0
    for name, size in fl.mix(inputs, schedule, "never", lambda x: x[1]).take(300):
        given[name], amount, largest = given[name] + size, amount + size, max(largest, size)
        assert max(abs(given[n] - due(schedule, n, amount)) for n in names) <= largest + 1e-6


def test_weights_by_size_share_the_tokens_and_not_the_documents():
    lengths = {"web": 50, "code": 140, "books": 590}
    inputs = {name: fl.source([[name] * length] * 7) for name, length in lengths.items()}
    mixed = fl.mix(inputs, {"web": 6, "code": 3, "books": 1}, "never", len).take(1000)
    tokens = Counter(token for document in mixed for token in document)
    assert [round(100 * tokens[name] / tokens.total()) for name in lengths] == [60, 30, 10]


@pytest.mark.parametrize("seed", [*range(5), *one_quick(range(5, 40))])
def test_a_schedule_by_count_is_the_same_with_and_without_random_access(seed):
    rng = random.Random(seed)
    schedule, stop = (
        random_schedule(rng, NAMES, 100, zeros=True),
        ["first", "all", "never"][seed % 3],
    )
    lengths = {name: rng.randint(1, 60) for name in NAMES}
    indexed, streamed = (
        fl.mix({n: corpus(n, lengths[n], is_streamed) for n in NAMES}, schedule, stop).take(400)
        for is_streamed in (False, True)
    )
    elements = list(indexed)
    assert elements == list(streamed) == [indexed[n] for n in range(len(indexed))]
    for name in NAMES:
        own = [n for _, n in of(name, elements)]
        assert own == [n % lengths[name] for n in range(len(own))]
        counts = accumulate(element[0] == name for element in elements)
        assert all(
            abs(c - due(schedule, name, n)) <= len(schedule) for n, c in enumerate(counts, 1)
        )
    for number, (name, _) in enumerate(elements):
        assert [weights for start, weights in schedule if start <= number][-1][name]


@pytest.mark.parametrize("size", [None, lambda _: 1])
@pytest.mark.parametrize(
    ("weights", "stop", "expected"),
    [
        ({"a": 1, "b": 1}, "first", "ababab"),
        ({"a": 1, "b": 1}, "all", "abababababa"),
        ({"a": 1, "b": 0}, "all", "aaa"),
        ([(0, {"a": 1}), (7, {"b": 1})], "all", "aaaaaaabbbbb"),
        ([(0, {"a": 1, "b": 1}), (8, {"a": 1})], "all", "abababab"),
    ],
)
def test_where_it_ends(weights, stop, expected, size):
    inputs = {"a": fl.source(["a"] * 3), "b": fl.source(["b"] * 5)}
    assert "".join(fl.mix(inputs, weights, stop, size)) == expected


def test_with_shards_a_schedule_counts_all_of_them_together():
    schedule = [(0, {"web": 1, "code": 0, "books": 0}), (40, {"code": 1})]
    pipe = fl.mix(corpora(), schedule, "never", lambda _: 2).sharding_filter(shards=4).take(32)
    assert [name for name, _ in pipe] == ["web"] * 20 + ["code"] * 12


@pytest.mark.parametrize(
    ("empty", "size"),
    [
        (fl.source([]), None),
        (fl.source(["x"]).filter(lambda _: False), None),
        (fl.source(["", ""]), len),
    ],
)
def test_an_input_that_gives_nothing_is_named(empty, size):
    inputs = {"full": fl.source(["x"]), "void": empty}
    with pytest.raises(fl.DataError, match=r"input 'void' gave nothing.*weight 0"):
        list(fl.mix(inputs, {"full": 1, "void": 1}, "never", size).take(9))
    assert list(fl.mix(inputs, {"full": 1, "void": 0}, "never", size).take(2)) == ["x", "x"]


@pytest.mark.parametrize("bad", [-1, float("nan"), None, "3", True, np.ones(2)])
def test_a_size_that_is_no_number_is_a_bad_sample(bad):
    pipe = fl.mix({"a": fl.source([np.int32(1), bad, 2.5])}, {"a": 1}, size=lambda x: x)
    with pytest.raises(fl.SampleError, match=r"sample 1.*can't be a size"):
        list(pipe)
    assert list(fl.Loader(pipe, workers=0, on_error="skip")) == [1, 2.5]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1], "dict of weights by name"),
        ([], "dict of weights by name"),
        ({"a": 1}, "'b' has no weight"),
        ({"a": 1, "b": 1, "c": 1}, "weight for 'c', but no input"),
        ({"a": 0, "b": 0}, "not all zero"),
        ({"a": -1, "b": 2}, "not negative"),
        ([(5, {"a": 1, "b": 1})], "begin at 0 and rise"),
        ([(0, {"a": 1}), (9, {"b": 1}), (9, {"a": 1})], "begin at 0 and rise"),
        ([(0, {"a": 1, "b": 1}), (9, {})], "not all zero"),
        ({"a": 1e308, "b": 1e308}, "too large to add"),
        ({"a": 10**400, "b": 1}, "too large"),
        ([(0, {"a": 1, "b": 1}), (10**400, {"a": 1})], "must begin at 0 and rise"),
    ],
)
def test_wrong_weights_are_refused(weights, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.mix({"a": corpus("a"), "b": corpus("b")}, weights)


def test_size_and_names_need_a_dict_of_pipes():
    for call, message in [
        (lambda: fl.mix([corpus("a")], [1], size=len), "need named inputs"),
        (lambda: fl.mix([corpus("a")], {"a": 1}), "need named inputs"),
        (lambda: fl.mix({1: corpus("a")}, {1: 1}), "must be a string"),
        (lambda: fl.mix({"a": [1]}, {"a": 1}), "takes pipes"),
        (lambda: fl.mix({"a": corpus("a")}, {"a": 1}, size=3), "size"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            call()


def totals(loader):
    return {name: (i.elements, i.size, i.passes) for name, i in loader.stats().inputs.items()}


def size_of(element):
    return 1 + element[1] % 5


@pytest.mark.parametrize("workers", one_quick([0, 2]))
@pytest.mark.parametrize(("streamed", "size"), [(False, None), (True, None), (False, size_of)])
def test_stats_count_what_the_batches_so_far_took_from_each_input(streamed, size, workers):
    mixed = fl.mix(corpora(20, streamed), {"web": 3, "code": 1, "books": 0}, "never", size)
    pipe, seen = mixed.map(tuple).batch(7).take(12), []
    with fl.Loader(pipe, workers=workers) as loader, fl.Loader(pipe, workers=0) as resumed:
        for batch in loader:
            seen += batch
            own = {name: of(name, seen) for name in NAMES}
            expected = {
                name: (len(xs), sum(map(size or bool, xs)), -(-len(xs) // 20))
                for name, xs in own.items()
            }
            resumed.load_state_dict(loader.state_dict())
            assert totals(loader) == totals(resumed) == expected
        assert totals(loader) == expected
        assert f"web {len(own['web'])} " in " ".join(repr(loader.stats()).split())
        next(iter(loader))
        assert sum(elements for elements, *_ in totals(loader).values()) == 7


@pytest.mark.parametrize("streamed", [False, True])
def test_stats_name_nested_inputs_and_keep_shards_that_have_run_out(streamed):
    inner = fl.mix(corpora(12, streamed), dict.fromkeys(NAMES, 1))
    outer = fl.mix({"text": inner, "\x1b[2J": corpus("x", 99)}, {"text": 1, "\x1b[2J": 1})
    loader = fl.Loader(outer.sharding_filter(shards=4).batch(2), workers=0)
    given = Counter(name for batch in loader for name, _ in batch)
    counts = {name: elements for name, (elements, *_) in totals(loader).items()}
    assert counts == {"text": 36, "\x1b[2J": given["x"], **{f"text/{n}": 12 for n in NAMES}}
    assert "\x1b" not in repr(loader.stats())


def test_stats_leave_out_a_mix_that_is_read_out_of_order():
    loader = fl.Loader(fl.mix(corpora(), dict.fromkeys(NAMES, 1)).shuffle(), workers=0)
    assert len(list(islice(loader, 9))) == 9
    assert loader.stats().inputs == {}
