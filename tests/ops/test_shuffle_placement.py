"""A shuffle shuffles, wherever it is written."""

import gzip
from collections import Counter

import numpy as np
import pytest

import feedline as fl
from feedline import datasets

CLASSES, EACH = 10, 300
SORTED = fl.source(np.arange(CLASSES * EACH))


def always(_):
    return True


def loader(pipe, **options):
    return fl.Loader(pipe, workers=0, **options)


def classes(numbers):
    return len({int(n) // EACH for n in numbers})


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for number in range(CLASSES):
        lines = "".join(f"{n}\n" for n in range(number * EACH, (number + 1) * EACH))
        (folder / f"{number}.txt.gz").write_bytes(gzip.compress(lines.encode()))
    return datasets.TextLines(folder / "*.txt.gz")


def halves(pipe):
    return pipe.take(1500).filter(always), pipe.skip(1500).filter(always)


BEFORE = {
    "filter": lambda p: p.filter(always),
    "filter, map": lambda p: p.filter(always).map(int),
    "cache, filter": lambda p: p.map(int).cache().filter(always),
    "demux": lambda p: p.demux(2, lambda n: 0)[0],
    "flat_map": lambda p: p.flat_map(lambda n: [n]),
    "interleave": lambda p: p.interleave(lambda n: [n], 2),
    "unbatch": lambda p: p.batch(3).map(list).unbatch(),
    "unbatch of a stream": lambda p: p.filter(always).batch(3).unbatch(),
    "pack": lambda p: p.map(lambda n: [n]).pack(1).map(lambda row: row["tokens"][0]),
    "mux": lambda p: fl.Pipe.mux(*halves(p)),
    "mix": lambda p: fl.mix(halves(p), [1, 1]),
    "a fixed shuffle": lambda p: p.filter(always).shuffle(5, reshuffle=False),
    "a part": lambda p: p.filter(always).random_split([1, 0], key=int)[0],
}


@pytest.mark.parametrize("name", BEFORE)
def test_sorted_data_is_mixed_from_the_first_samples_on(name):
    shuffled = loader(BEFORE[name](SORTED).shuffle(20))
    first, second = ([int(n) for n in shuffled] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(CLASSES * EACH))
    assert classes(first[:300]) == classes(second[:300]) == CLASSES
    assert set(first[:300]) != set(second[:300])


def test_after_a_filter_it_is_the_full_permutation():
    odd = SORTED.filter(lambda n: n % 2 == 1)
    assert list(odd.shuffle(20)) == list(SORTED.shuffle().filter(lambda n: n % 2 == 1))


def test_after_repeat_each_pass_is_permuted():
    pipe = fl.source(range(50)).repeat().shuffle(5).take(100)
    first, second = list(pipe)[:50], list(pipe)[50:]
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert pipe[70] == second[20]


@pytest.mark.parametrize("options", [{}, {"open_blocks": 8}, {"seed": 3, "reshuffle": False}])
def test_after_maps_it_is_the_shuffle_of_blocks(shards, options):
    assert list(shards.map(int).shuffle(500, **options)) == list(
        shards.shuffle(500, **options).map(int)
    )


def test_after_pack_the_files_are_permuted(shards):
    rows = loader(shards.map(lambda line: [int(line)]).pack(2).shuffle(20))
    starts = [{int(n) // EACH for row in list(rows)[:100] for n in row["tokens"]} for _ in range(3)]
    assert list(map(len, starts)) == [4, 4, 4]
    assert starts[0] != starts[1] or starts[0] != starts[2]


def test_blocks_that_were_dealt_to_shards_are_shuffled_and_dealt_anew(shards):
    late = shards.sharding_filter(shards=2).map(int).shuffle(50).repeat().take(99)
    early = shards.shuffle(50).sharding_filter(shards=2).map(int).repeat().take(99)
    for rank in range(2):
        assert list(loader(late, rank=rank, world_size=2)) == list(
            loader(early, rank=rank, world_size=2)
        )


def test_it_changes_neither_which_elements_come_nor_which_meet():
    stream = fl.source(range(100)).filter(always)
    assert sorted(stream.take(10).shuffle()) == list(range(10))
    assert sorted(stream.skip(90).shuffle()) == list(range(90, 100))
    assert all(a == b for a, b in stream.zip(fl.source(range(100))).shuffle())
    assert sorted(stream.batch(2).shuffle()) == [[n, n + 1] for n in range(0, 100, 2)]


def test_equal_seeds_keep_zipped_streams_in_step():
    evens = fl.source(range(200)).filter(lambda n: n % 2 == 0).shuffle(20, seed=1)
    doubles = fl.source(range(100)).map(lambda n: 2 * n).filter(always).shuffle(20, seed=1)
    assert all(a == b for a, b in evens.zip(doubles))


def test_the_branches_of_a_fork_keep_their_draws():
    drawn = fl.source(range(40)).filter(always).random_map(lambda n, rng: (n, rng.random()))
    left, right = drawn.fork(2)
    assert set(Counter(left.shuffle().concat(right)).values()) == {2}


@pytest.mark.parametrize("shards", [None, 2])
def test_a_rank_gets_other_samples_in_each_epoch(shards):
    pipe = fl.source(range(40)).sharding_filter(shards=shards).map(int).shuffle()
    ranks = [loader(pipe, rank=rank, world_size=2) for rank in range(2)]
    epochs = [[sorted(each) for each in ranks] for _ in range(2)]
    assert all(sorted(first + second) == list(range(40)) for first, second in epochs)
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize(
    "join",
    [
        lambda web, code: fl.mix([web, code], [1, 1]),
        lambda web, code: fl.mix({"web": web, "code": code}, {"web": 1, "code": 1}).map(tuple),
        lambda web, code: web.mux(code),
        lambda web, code: web.filter(always).mux(code).repeat(),
    ],
)
def test_every_rank_gets_every_input_of_a_mixture(join):
    web, code = (fl.source([(name, n) for n in range(20)]) for name in ("web", "code"))
    pipe = join(web, code).sharding_filter().take(20)
    ranks = [list(loader(pipe, rank=rank, world_size=2)) for rank in range(2)]
    assert [Counter(name for name, _ in each) for each in ranks] == [{"web": 10, "code": 10}] * 2
    assert len(set(ranks[0] + ranks[1])) == 40


@pytest.mark.parametrize("shards", [None, 2])
@pytest.mark.parametrize("before", [lambda pipe: pipe, lambda pipe: pipe.filter(always)])
def test_so_it_does_where_the_filter_cannot_reach_the_inputs(before, shards):
    turns = before(fl.source(range(0, 400, 2))).mux(fl.source(range(1, 400, 2)))
    pipe = turns.take(301).sharding_filter(shards=shards).repeat().take(140)
    ranks = [loader(pipe, rank=rank, world_size=2) for rank in range(2)]
    first, second = map(list, ranks)
    assert sorted(first + second) == list(range(280))
    assert 50 < sum(n % 2 for n in first) < 90
    ranks[0].skip(70)
    ranks[0].load_state_dict(ranks[0].state_dict())
    assert list(ranks[0]) == first[70:]


@pytest.mark.parametrize("name", ["filter", "flat_map", "pack", "mix"])
def test_a_moved_shuffle_resumes(name):
    pipe = BEFORE[name](SORTED).map(int).shuffle(20).batch(7).take(40)
    first, second = loader(pipe), loader(pipe)
    first.skip(25)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(loader(pipe))[25:]


@pytest.mark.parametrize(
    "ending",
    [
        lambda p: p.take(8),
        lambda p: p.skip(2),
        lambda p: p.shuffle().map(len).take(8),
        lambda p: p.repeat().take(8),
    ],
)
def test_each_rank_maps_only_its_own_lists_wherever_map_each_is(ending):
    calls = []
    lists = fl.source([1] * 100).batch_by_size(float, 10).map_each(calls.append)
    assert len(list(loader(ending(lists), rank=0, world_size=4, epochs=1))) == 2
    assert len(calls) == 20
