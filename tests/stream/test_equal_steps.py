"""After `sharding_filter` all ranks take the same number of steps, or the pipe is refused."""

import itertools
import random
import secrets

import pytest
from rank_steps import fillers_in, ranks_of, samples_in, steps_of
from sharing import clients, in_turn, ranks, unshared
from support import through_json

import feedline as fl

with_or_without_shards = pytest.mark.parametrize("shards", [None, 2])


def numbers(count, is_streamed=False):
    """Its length is known either way."""
    pipe = fl.source(range(count))
    return pipe.filter(lambda _: True).repeat().take(count) if is_streamed else pipe


@with_or_without_shards
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_rank_that_is_one_step_short_divides_its_last_batch(shards, is_streamed):
    loaders = ranks_of(numbers(9, is_streamed).sharding_filter(shards=shards).batch(2), 2)
    assert list(map(len, loaders)) == [3, 3]
    assert list(map(list, loaders)) == [[[0, 2], [4, 6], [8]], [[1, 3], [5], [7]]]


def test_shards_divide_the_same_batches_on_every_world_size():
    pipe = numbers(17).sharding_filter(shards=4).batch(2)
    for world_size in (2, 4):
        steps = steps_of(ranks_of(pipe, world_size))
        assert [real for step in steps for real, _ in step] == list(pipe)


@with_or_without_shards
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("count", "finish", "last_step"),
    [
        (3, lambda pipe: pipe, (([2], 0), ([], 1))),
        (1, lambda pipe: pipe.batch(2), (([0], 0), ([], 1))),
        (5, lambda pipe: pipe.batch(2, last="pad"), (([4], 1), ([], 2))),
        (7, lambda pipe: pipe.batch(2, drop_last=True), (([0, 2], 0), ([1, 3], 0))),
    ],
)
def test_a_step_that_cannot_be_divided_is_filled_or_dropped(
    count, finish, last_step, shards, is_streamed
):
    loaders = ranks_of(finish(numbers(count, is_streamed).sharding_filter(shards=shards)), 2)
    steps = steps_of(loaders)
    assert steps[-1] == last_step and list(map(len, loaders)) == [len(steps)] * 2


@with_or_without_shards
def test_a_repeat_after_the_split_repeats_the_evened_steps(shards):
    pipe = numbers(9).sharding_filter(shards=shards).batch(2).skip(2).repeat(2)
    assert list(map(list, ranks_of(pipe, 2))) == [[[8], [8]], [[7], [7]]]


def test_rollover_keeps_in_step_and_loses_nothing():
    loaders = ranks_of(numbers(7).sharding_filter().batch(2, last="rollover"), 2)
    epochs = [samples_in(steps_of(loaders)) for _ in range(2)]
    assert sorted(itertools.chain(*epochs)) == sorted([*range(7)] * 2)


@with_or_without_shards
def test_ranks_keep_in_step_when_one_leaves_out_a_counted_element(shards):
    samples = numbers(8).sharding_filter(shards=shards).shuffle().filter(lambda _: True)
    pipe = samples.repeat().take(4).map(lambda n: [n]).map_each(lambda n: n // n * n).shuffle(1)
    steps = steps_of(ranks_of(pipe, 2, on_error="skip"))
    assert (sorted(samples_in(steps)), fillers_in(steps)) == ([*range(1, 8)], 1)


def random_case(rng):
    shards, count, times = rng.choice([None, 6]), rng.randint(6, 40), rng.choice([1, 1, 3])
    pipe = numbers(count, rng.random() < 0.5).sharding_filter(shards=shards)
    size, last = rng.choice([None, 1, 2, 3, 5]), rng.choice(["keep", "keep", "pad"])
    batched = (lambda pipe: pipe.batch(size, last=last)) if size else (lambda pipe: pipe)
    pipe = batched(pipe.repeat(times)) if rng.random() < 0.5 else batched(pipe).repeat(times)
    return pipe, shards, sorted([*range(count)] * times), size and size > 1 and last == "keep"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_known_lengths_give_equal_steps_and_every_sample_through_a_resume(seed):
    rng = random.Random(seed)
    (pipe, shards, expected, may_divide), before = random_case(rng), rng.choice([2, 3, 6])
    whole = steps_of(loaders := ranks_of(pipe, before))
    assert sorted(samples_in(whole)) == expected
    assert set(map(len, loaders)) == {len(whole)}
    assert not (may_divide and len(expected) > 36 and fillers_in(whole))
    for done in range(max(len(whole) - 4, 1), len(whole) + 1):
        steps_of(savers := ranks_of(pipe, before), done)
        states = list(map(through_json, savers))
        assert steps_of(ranks_of(pipe, before, states)) == whole[done:]
        skippers = ranks_of(pipe, before)
        assert {loader.skip(done) for loader in skippers} == {done}
        assert steps_of(skippers) == whole[done:]
        if shards:
            rest = steps_of(ranks_of(pipe, rng.choice([1, 2, 3, 6]), fl.merge_states(states)))
            assert sorted(samples_in(whole[:done] + rest)) == expected


@pytest.mark.slow
@with_or_without_shards
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("count", [1, 9])
def test_a_shared_job_gives_the_same_steps(count, is_streamed, shards, service):
    pipe = numbers(count, is_streamed).sharding_filter(shards=shards).batch(2).collate()
    with clients(pipe, ranks(2), share=secrets.token_hex(4), address=service) as loaders:
        assert [in_turn(loaders)] == unshared(pipe, ranks(2), 1)


def uncounted(shards):
    return numbers(8).sharding_filter(shards=shards).filter(lambda n: n % 2 == 0).batch(2)


@with_or_without_shards
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_steps_that_cannot_be_counted_are_refused_on_every_rank(shards, workers):
    remedies = r"\.repeat\(\)\.take\(steps\).*remove sharding_filter.*equal_steps=False"
    for loader in ranks_of(uncounted(shards).take(5), 2, workers=workers):
        with loader, pytest.raises(fl.ArgumentError, match=remedies):
            next(iter(loader))


@with_or_without_shards
def test_one_rank_and_evaluation_without_collectives_are_not_refused(shards):
    assert list(uncounted(shards)) == [[0, 2], [4, 6]]
    loaders = ranks_of(uncounted(shards), 2, equal_steps=False)
    assert list(map(list, loaders)) == [[[0, 2], [4, 6]], []]
    loaders = ranks_of(numbers(3).sharding_filter(shards=shards), 2, equal_steps=False)
    assert [(len(loader), list(loader)) for loader in loaders] == [(2, [0, 2]), (1, [1])]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shards", ["unsharded", None, 2])
def test_a_final_take_of_an_endless_pipe_has_a_length(shards):
    documents = {name: fl.source([[1, 2, 3]] * 8) for name in "ab"}
    pipe = fl.mix(documents, {"a": 1, "b": 1}, stop="never", size=len)
    pipe = pipe if shards == "unsharded" else pipe.sharding_filter(shards=shards)
    pipe = pipe.filter(bool).pack(4).batch(2).take(5).collate()
    assert len(pipe) == 5
    assert [(len(loader), len([*iter(loader)])) for loader in ranks_of(pipe, 2)] == [(5, 5)] * 2


def test_a_take_before_the_batch_counts_too():
    endless = numbers(5).repeat().filter(bool)
    assert len(endless.take(9).batch(2)) == 5
    assert list(map(len, ranks_of(endless.take(9).batch(2), 2))) == [3, 3]
    with pytest.raises(TypeError, match="never end"):
        len(endless)


@pytest.mark.parametrize(
    "empty",
    [
        numbers(0),
        numbers(3).batch(4, drop_last=True),
        numbers(3).filter(lambda _: False),
        numbers(3).filter(lambda _: False).batch(2),
    ],
)
def test_a_pass_of_repeat_that_gives_nothing_raises(empty):
    with pytest.raises(fl.DataError, match="repeat: a whole pass"):
        next(iter(fl.Loader(empty.repeat().take(9), workers=0)))


@with_or_without_shards
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_rank_with_nothing_to_repeat_raises(shards, workers):
    short = numbers(7).sharding_filter(shards=shards).batch(4, drop_last=True)
    known = ranks_of(short.repeat().take(10), 2, workers=workers)
    for loader in *known, ranks_of(uncounted(shards).repeat().take(10), 2, workers=workers)[1]:
        with loader, pytest.raises(fl.DataError, match="repeat: a whole pass"):
            next(iter(loader))


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        (lambda pipe: pipe.sharding_filter(shards=10**9), "65,536"),
        (lambda pipe: pipe.pack(10**12), "67,108,864"),
        (lambda pipe: pipe.pack(10**12, split=False), "67,108,864"),
        (lambda pipe: pipe.batch(10**12, last="pad"), "16,777,216"),
    ],
)
def test_a_size_that_would_exhaust_memory_is_refused(build, limit):
    with pytest.raises(fl.ArgumentError, match=f"the limit is {limit}"):
        build(numbers(3))
