"""Fixed shards over a mix in which a corpus has fewer files than there are shards."""

import gzip
from itertools import islice

import pytest
from marks import one_quick
from rank_steps import ranks_of

import feedline as fl

SHARDS, SMALL = 4, 24


@pytest.fixture
def corpus(tmp_path):
    def written(name, files, first, rows):
        for file in range(files):
            lines = "".join(f"{first + file * rows + n}\n" for n in range(rows))
            (tmp_path / f"{name}-{file}.txt.gz").write_bytes(gzip.compress(lines.encode()))
        return fl.datasets.TextLines(tmp_path / f"{name}-*.txt.gz")

    return written


def mixed(corpus, small, weight=1):
    inputs = {"small": small.map(int), "web": corpus("web", 4, 1000, 10).shuffle().map(int)}
    return fl.mix(inputs, {"small": weight, "web": 1}, "never")


def dealt(pipe):
    return pipe.sharding_filter(shards=SHARDS).batch(2)


def steps(ranks, count):
    return [list(islice(rank, count)) for rank in ranks]


def in_turn(by_rank):
    return [batch for step in zip(*by_rank, strict=True) for batch in step]


def of_small(batches):
    return [n for batch in batches for n in batch if n < 1000]


PREPARED = {
    "shuffled": lambda small: small.shuffle(),
    "buffered": lambda small: small.map(str.strip).shuffle(8),
    "joined": lambda small: small.filter(lambda n: n < "2").concat(
        small.filter(lambda n: n >= "2")
    ),
}


@pytest.mark.parametrize("how", one_quick(list(PREPARED)))
def test_each_row_is_in_one_shard_a_pass(corpus, how):
    pipe = dealt(mixed(corpus, PREPARED[how](corpus("small", 2, 0, SMALL // 2))))
    shards = list(map(of_small, steps(ranks_of(pipe, SHARDS), 2 * SMALL // SHARDS)))
    first, second = ([n for own in shards for n in own[at : at + 6]] for at in (0, 6))
    assert sorted(first) == sorted(second) == list(range(SMALL))
    assert (first != second) == (how != "joined")


@pytest.mark.slow
def test_every_world_size_has_one_sequence_and_resumes_from_any_other(corpus):
    pipe = dealt(mixed(corpus, corpus("small", 1, 0, SMALL).shuffle()))
    whole = list(islice(pipe, 48))
    two, four = ranks_of(pipe, 2), ranks_of(pipe, 4)
    before = in_turn(steps(two, 7))
    for rank in four:
        rank.load_state_dict(fl.merge_states([each.state_dict() for each in two]))
    assert before + in_turn(steps(four, 8)) == whole[:46]
    with fl.Loader(pipe, workers=2) as loader:
        assert list(islice(loader, 48)) == whole


@pytest.mark.slow
def test_a_remix_goes_on_in_the_pass(corpus):
    small = corpus("small", 1, 0, SMALL).shuffle()
    old, new = (fl.Loader(dealt(mixed(corpus, small, weight)), workers=0) for weight in (1, 1000))
    before = of_small(islice(old, 8))
    new.load_state_dict(old.state_dict(), remix=True)
    assert sorted(before + of_small(islice(new, 8))) == list(range(SMALL))


@pytest.mark.slow
def test_a_split_keeps_its_rows(corpus):
    train, _ = corpus("small", 1, 0, 40).random_split([0.7, 0.3])
    found = of_small(islice(dealt(mixed(corpus, train.shuffle())), 60))
    assert set(found) == set(map(int, train))


def test_a_refusal_names_the_corpus(corpus):
    with pytest.raises(fl.ArgumentError, match=r"3 elements .* the input 'small'"):
        dealt(mixed(corpus, fl.source(range(3))))
    with pytest.raises(fl.ArgumentError, match=r"2 files .*TextLines.*few-0\.txt\.gz"):
        dealt(corpus("few", 2, 0, 9))
    with pytest.raises(fl.DataError, match=r"input 'small' gave nothing.* every shard"):
        list(islice(dealt(mixed(corpus, corpus("tiny", 1, 0, 3))), 8))


@pytest.mark.slow
def test_a_table_with_too_few_rows_is_refused_at_once(corpus, tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"n": [1, 2, 3]}), tmp_path / "tiny.parquet")
    with pytest.raises(fl.ArgumentError, match=r"3 elements .* the input 'small'"):
        dealt(mixed(corpus, fl.datasets.Parquet(tmp_path / "tiny.parquet")))
