"""Held-out sets never leak."""

import gzip
from itertools import chain

import numpy as np
import pytest

import feedline as fl
from feedline import datasets

COUNT = 600
NUMBERS = fl.source(range(COUNT))


def always(_):
    return True


def loader(pipe, **options):
    return fl.Loader(pipe, workers=0, **options)


def write_shards(folder, numbers):
    for number in numbers:
        lines = "".join(f"{n}\n" for n in range(100 * number, 100 * number + 100))
        (folder / f"{number}.txt.gz").write_bytes(gzip.compress(lines.encode()))
    return datasets.TextLines(folder / "*.txt.gz")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), range(6))


def hundreds(n):
    return range(100 * n, 100 * n + 100)


WHOLES = {
    "random access": lambda _: NUMBERS,
    "shuffled": lambda _: NUMBERS.shuffle().map(int),
    "filtered": lambda _: NUMBERS.shuffle().filter(always),
    "concatenated": lambda _: NUMBERS.take(250).shuffle().concat(NUMBERS.skip(250).shuffle()),
    "zipped": lambda _: NUMBERS.shuffle().zip(NUMBERS).map(lambda pair: pair[0]),
    "unbatched": lambda _: NUMBERS.shuffle().batch(7).unbatch(),
    "iterable": lambda _: fl.source(lambda: range(COUNT)),
    "taken": lambda _: fl.source(lambda: range(10**9)).take(COUNT),
    "few long inputs": lambda _: fl.source(range(6)).shuffle().flat_map(hundreds),
    "blocks": lambda shards: shards.map(int),
    "shuffled blocks": lambda shards: shards.shuffle(50).map(int),
}


@pytest.mark.parametrize("key", [None, int])
@pytest.mark.parametrize("name", WHOLES)
def test_parts_hold_every_element_once_whatever_reads_them(name, key, shards):
    parts = WHOLES[name](shards).random_split([0.7, 0.2, 0.1], key=key)
    members = [sorted(part) for part in parts]
    assert sorted(chain(*members)) == list(range(COUNT))
    assert np.allclose([len(each) / COUNT for each in members], [0.7, 0.2, 0.1], atol=0.06)
    assert len({n // 100 for n in members[2]}) == 6
    shuffled = loader(parts[1].shuffle(30), seed=5)
    epochs = list(shuffled), list(shuffled)
    assert sorted(epochs[0]) == sorted(epochs[1]) == members[1]
    assert epochs[0] != epochs[1]
    ranks = (loader(parts[1].batch(500), rank=rank, world_size=3) for rank in range(3))
    assert sorted(n for each in ranks for batch in each for n in batch) == members[1]
    assert sorted(parts[1].repeat(2)) == sorted(2 * members[1])


@pytest.mark.parametrize("name", ["few long inputs", "blocks", "filtered", "iterable"])
def test_fixed_shards_and_resumes_keep_the_part(name, shards):
    _, part = WHOLES[name](shards).random_split([0.5, 0.5])
    assert sorted(part.sharding_filter(shards=2).shuffle(20)) == sorted(part)
    pipe = part.shuffle(40).filter(always).shuffle(9).batch(5)
    first, second = loader(pipe), loader(pipe)
    first.skip(30)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(pipe)[30:]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["few long inputs", "shuffled blocks", "random access"])
def test_workers_give_the_same_part(name, shards):
    pipe = WHOLES[name](shards).random_split([0.99, 0.01])[1].shuffle(9).batch(2)
    with fl.Loader(pipe, workers=2) as workers:
        assert list(workers) == list(pipe)


def test_random_access_is_kept_and_the_sizes_are_exact():
    train, held_out = NUMBERS.shuffle().random_split([0.9, 0.1], seed=1)
    assert (len(train), len(held_out), held_out[7]) == (540, 60, list(held_out)[7])
    assert set(held_out) != set(NUMBERS.random_split([0.9, 0.1], seed=2)[1])
    assert list(map(len, NUMBERS.random_split([599, 1]))) == [599, 1]


def test_a_part_of_blocks_is_shuffled_as_the_whole_is(shards):
    part, _ = shards.random_split([0.5, 0.5])
    members = set(part)
    assert list(part.shuffle(50)) == [row for row in shards.shuffle(50) if row in members]


def test_a_key_keeps_groups_together_and_survives_new_files(tmp_path):
    def held_out(numbers):
        rows = write_shards(tmp_path, numbers).map(int)
        return set(rows.random_split([0.8, 0.2], key=lambda n: f"patient {n % 50}")[1])

    before, after = held_out([1, 2]), held_out([0, 3])
    assert before == {n for n in after if 100 <= n < 300}
    assert len(after) == 8 * len({n % 50 for n in after})


def test_the_parts_of_keys_are_the_same_in_every_release_and_type():
    def held_out(key):
        return list(fl.source(range(20)).random_split([0.5, 0.5], key=key)[1])

    assert (
        held_out(int) == held_out(np.int16) == held_out(float) == [0, 1, 7, 8, 10, 14, 15, 16, 18]
    )


@pytest.mark.parametrize("name", ["random access", "iterable", "blocks", "few long inputs"])
@pytest.mark.parametrize("key", [None, int])
def test_a_part_can_be_split_again_with_the_same_seed(name, key, shards):
    rest, test = WHOLES[name](shards).random_split([0.8, 0.2], key=key)
    train, validation = rest.random_split([0.75, 0.25], key=key)
    assert sorted([*train, *validation, *test]) == list(range(COUNT))
    assert 90 < len(list(validation)) < 150


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (lambda: NUMBERS.random_split([0.9, 0.2]), "add up to 1.1"),
        (lambda: NUMBERS.random_split(0.1), "a list of fractions"),
        (lambda: NUMBERS.random_split([1.5, -0.5]), "not negative"),
        (lambda: NUMBERS.map(lambda n: [n]).pack(4).random_split([0.5, 0.5]), "after pack.*key="),
        (lambda: NUMBERS.shuffle().batch(4).random_split([0.5, 0.5]), "after batch"),
    ],
)
def test_what_has_no_clear_split_is_refused(split, message):
    with pytest.raises(fl.ArgumentError, match=message):
        split()


def test_a_key_that_differs_between_processes_is_refused():
    with pytest.raises(fl.SampleError, match="can't be a key"):
        list(NUMBERS.random_split([0.5, 0.5], key=lambda n: object())[0])


@pytest.mark.parametrize(
    "leaky",
    [
        lambda _: NUMBERS.shuffle(seed=42).skip(100),
        lambda _: NUMBERS.shuffle(seed=42).map(str).select(range(100)),
        lambda _: NUMBERS.filter(always).shuffle().skip(100),
        lambda _: NUMBERS.shuffle().map(lambda n: [n]).pack(4).skip(10),
        lambda _: NUMBERS.sample(COUNT, replacement=False).skip(100),
        lambda shards: shards.shuffle(seed=42).map(int).skip(100),
    ],
)
def test_a_split_of_a_reshuffled_pipe_is_refused(leaky, shards):
    with pytest.raises(fl.ArgumentError, match=r"would leak.*random_split.*reshuffle=False"):
        leaky(shards)


def test_steps_and_stretches_of_a_run_may_still_be_skipped():
    assert len(NUMBERS.shuffle().batch(10).skip(5)) == 55
    assert len(NUMBERS.shuffle().repeat().skip(700).take(5)) == 5


@pytest.mark.parametrize("name", ["random access", "iterable", "blocks"])
def test_take_and_skip_of_a_fixed_shuffle_stay_apart(name, shards):
    fixed = WHOLES[name](shards).filter(always).shuffle(50, seed=42, reshuffle=False)
    train = loader(fixed.skip(100).shuffle(), seed=3)
    assert {*train, *train, *train} == set(range(COUNT)) - set(fixed.take(100))
