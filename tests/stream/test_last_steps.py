"""The last steps of a pass are evened out, and any filler that remains is marked."""

import random
import secrets

import pytest
from rank_steps import fillers_in, ranks_of, samples_in, steps_of
from sharing import clients, in_turn, ranks, unshared
from support import through_json

import feedline as fl
from feedline.client.control import control_of

streamed_or_not = pytest.mark.parametrize("is_streamed", [False, True])


def numbers(count, is_streamed=False):
    pipe = fl.source(range(count))
    return pipe.filter(lambda _: True) if is_streamed else pipe


def failing_on(*bad):
    def check(n):
        if n in bad:
            raise ValueError(f"no {n}")
        return n

    return check


def sizes_in(steps):
    return [[len(real) for real, _ in step] for step in steps]


@streamed_or_not
def test_the_last_two_steps_share_their_samples(is_streamed):
    pipe = numbers(129, is_streamed).batch(8).collate().map(list)
    steps = steps_of(ranks_of(pipe, 8))
    assert sizes_in(steps) == [[8] * 8, [5] + [4] * 7, [4] * 8]
    assert samples_in(steps) == list(range(129)) and not fillers_in(steps)


def test_workers_stack_only_the_steps_that_are_full(service):
    pipe = fl.source(fl.source(range(401)).batch(401).collate()[0]).batch(4).collate()
    with fl.Loader(pipe, address=service, rank=1, world_size=2) as loader:
        batches = [batch.tolist() for batch in loader]
    assert len(batches) == len(loader) == 51
    assert batches[-3:] == [[388, 389, 390, 391], [395, 396], [399, 400]]


@streamed_or_not
@pytest.mark.parametrize(("count", "size", "fillers"), [(2, 4, 1), (4, 1, 2)])
def test_filler_remains_only_for_too_few_samples_or_batches_of_one(
    count, size, fillers, is_streamed
):
    steps = steps_of(ranks_of(numbers(count, is_streamed).batch(size), 3))
    assert (samples_in(steps), fillers_in(steps)) == (list(range(count)), fillers)


def sized(sizes, budget):
    return fl.source(range(len(sizes))).batch_by_size(sizes.__getitem__, budget)


def groups(*sizes):
    """Lists of exactly these sizes, in this order."""
    buckets = [number for number, size in enumerate(sizes) for _ in range(size)]
    pipe = fl.source(range(len(buckets)))
    return pipe.bucket_by_length(buckets.__getitem__, range(1, len(sizes)), sizes)


@pytest.mark.parametrize(
    ("pipe", "world_size", "expected"),
    [
        (sized([1] * 90, 10), 8, [[10] * 8, [2, 2, 1, 1, 1, 1, 1, 1]]),
        (groups(4, 4, 4, 6, 2), 3, [[4, 4, 4], [3, 3, 2]]),
        (groups(1, 9, 1), 2, [[1, 5], [4, 1]]),
        (groups(9, 1, 1, 1), 3, [[3, 3, 3], [1, 1, 1]]),
        (groups(4, 4, 4, 4).filter(bool).map_each(int).take(3), 2, [[4, 4], [2, 2]]),
    ],
)
def test_the_last_lists_are_divided(pipe, world_size, expected):
    steps = steps_of(ranks_of(pipe, world_size))
    assert sizes_in(steps) == expected and not fillers_in(steps)
    assert samples_in(steps) == [n for batch in pipe for n in batch]


@pytest.mark.parametrize(
    "pipe",
    [
        numbers(6).groupby(lambda n: n // 2),
        numbers(6).bucket_by_length(bool, [], [2], drop_remainder=True),
    ],
)
def test_groups_and_lists_of_a_fixed_size_stay_whole(pipe):
    assert steps_of(ranks_of(pipe, 2)) == [(([0, 1], 0), ([2, 3], 0)), (([4, 5], 0), ([], 2))]


def check_resumes(pipe, before, after):
    """From every step, on the same world size and on another, and through `skip`."""
    savers, done = ranks_of(pipe, before), []
    whole = steps_of(ranks_of(pipe, before))
    for number, _ in enumerate(zip(*savers, strict=True), 1):
        state, done = through_json(savers[0]), samples_in(whole[:number])
        assert all(through_json(saver) == state for saver in savers)
        assert steps_of(ranks_of(pipe, before, state)) == whole[number:]
        assert done + samples_in(steps_of(ranks_of(pipe, after, state))) == samples_in(whole)
        skipper = ranks_of(pipe, before)[-1]
        assert skipper.skip(number) == number and through_json(skipper) == state
    return whole


@pytest.mark.parametrize("after", [1, 2])
@pytest.mark.parametrize(
    "pipe",
    [
        numbers(37).shuffle().batch(6).repeat(2),
        numbers(37, True).shuffle(5).batch(6).repeat(2),
        groups(1, 12, 1, 1),
        groups(30, 1, 1, 2).filter(bool).map(list),
    ],
)
def test_a_state_from_between_the_last_steps_goes_on(pipe, after):
    assert not fillers_in(check_resumes(pipe, 3, after))


@pytest.mark.slow
def test_lists_of_any_sizes_need_no_filler_if_two_rounds_have_enough():
    rng = random.Random(0)
    for _ in range(40):
        sizes = [rng.choice([1, 1, 2, 7]) for _ in range(rng.choice([1, 3, 5, 6, 7, 9]))]
        world_size = rng.randint(2, 4)
        steps = check_resumes(groups(*sizes), world_size, rng.randint(1, 4))
        last, before = (samples_in(steps[-n:]) for n in (1, 2))
        assert not fillers_in(steps) or len(last) < world_size > len(before) / 2


@pytest.mark.slow
@pytest.mark.parametrize("pipe", [numbers(100, True).batch(11).collate(), groups(30, 1, 1, 2)])
def test_a_shared_job_evens_the_same(pipe, service):
    with clients(pipe, ranks(3), share=secrets.token_hex(4), address=service) as loaders:
        assert [in_turn(loaders)] == unshared(pipe, ranks(3), 1)


@streamed_or_not
def test_accelerates_policy_leaves_only_the_very_last_step_short(is_streamed):
    loaders = ranks_of(numbers(5, is_streamed).batch(2), 2)
    for loader in loaders:
        control_of(loader).set_short_step("fill")
    assert steps_of(loaders) == [(([0, 1], 0), ([2, 3], 0)), (([4], 1), ([], 2))]


def test_looking_for_the_end_moves_no_bad_sample():
    pipe = numbers(12).map(failing_on(4)).filter(lambda _: True).batch(2)
    batches = iter(ranks_of(pipe, 2)[1])
    assert next(batches) == [2, 3]
    with pytest.raises(fl.SampleError, match="sample 4"):
        next(batches)
    loader = ranks_of(pipe, 2, on_error="skip")[1]
    assert [len(loader.errors) for _ in loader] == [0, 1, 1]
    loader = ranks_of(pipe.take(1), 2, on_error="skip")[1]
    assert (list(loader), loader.errors) == ([[2, 3]], [])


@streamed_or_not
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_one_rank_leaves_out_a_batch_of_bad_samples(is_streamed, workers):
    pipe = numbers(4, is_streamed).map(failing_on(2)).batch(1)
    with fl.Loader(pipe, workers=workers, on_error="skip") as loader:
        assert [(batch, loader.info.padding) for batch in loader] == [([0], 0), ([1], 0), ([3], 0)]
        assert [error.index for error in loader.errors] == [2]


@pytest.mark.parametrize("finish", [fl.Pipe.unbatch, fl.Pipe.shuffle])
def test_an_inner_batch_of_bad_samples_gives_no_duplicate(finish):
    pipe = finish(numbers(6).map(failing_on(2, 3)).batch(2))
    loaders = ranks_of(pipe, 1, on_error="skip")
    assert sorted(samples_in(steps_of(loaders))) == [0, 1, 4, 5]
    assert [error.index for error in loaders[0].errors] == [2, 3]


CHECK = failing_on(0, 6, 7, 12)
WITH_BAD_SAMPLES = {
    "elements": numbers(14).map(CHECK),
    "batches": numbers(14).map(CHECK).batch(2),
    "padded batches": numbers(14).map(CHECK).batch(4, last="pad"),
    "streamed batches": numbers(14, True).map(CHECK).batch(2),
    "shuffled batches": numbers(14).map(CHECK).batch(2).shuffle(),
    "groups": numbers(14).groupby(lambda n: n // 2).map_each(CHECK),
    "divided lists": groups(2, 2, 2, 8).map_each(CHECK),
    "shards": numbers(14).sharding_filter().map(CHECK).batch(2),
}


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("case", WITH_BAD_SAMPLES)
def test_without_its_padding_every_good_sample_counts_once(case, on_error):
    for world_size in (2, 3):
        steps = steps_of(ranks_of(WITH_BAD_SAMPLES[case], world_size, on_error=on_error))
        assert sorted(samples_in(steps)) == [n for n in range(14) if n not in (0, 6, 7, 12)]
