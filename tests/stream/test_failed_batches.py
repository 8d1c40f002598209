"""A function on whole batches, before the split, loses only the samples that it fails on."""

import os
from itertools import chain

import pytest
from support import through_json

import feedline as fl

BAD = [13, 17, 44]
TEXTS = [None if n in BAD else f"{n}" for n in range(60)]
GOOD = [n for n in range(60) if n not in BAD]
SOURCES = {"indexed": fl.source(TEXTS), "streamed": fl.source(lambda: TEXTS)}


def parsed(texts):
    return [int(text) for text in texts]


def parsed_in_place(texts):
    for place, text in enumerate(texts):
        texts[place] = int(text.strip())
    return texts


def twice_each(texts):
    for text in texts:
        yield -1
        yield int(text)


WAYS = {
    "map": lambda lists: lists.map(parsed).unbatch(),
    "in place": lambda lists: lists.map(parsed_in_place).unbatch(),
    "two maps": lambda lists: lists.map(lambda b: {"t": b}).map(lambda d: parsed(d["t"])).unbatch(),
    "random_map": lambda lists: lists.random_map(lambda b, _: parsed(b)).unbatch(),
    "collate": lambda lists: lists.collate(parsed).flat_map(iter),
    "filter": lambda lists: lists.filter(lambda b: bool(parsed(b))).unbatch().map(int),
    "take between": lambda lists: lists.map(parsed).take(99).unbatch(),
    "flat_map": lambda lists: lists.flat_map(parsed),
    "generator": lambda lists: lists.flat_map(twice_each).filter(lambda n: n >= 0),
}


def skipping(pipe, **options):
    return fl.Loader(pipe, **{"workers": 0, "on_error": "skip", **options})


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("way", WAYS)
def test_the_good_samples_stay_and_the_bad_are_named(way, source):
    pipe = WAYS[way](SOURCES[source].batch(10))
    loader = skipping(pipe)
    assert list(loader) == GOOD
    assert [[origin.index for origin in bad.origins] for bad in loader.errors] == [[13], [17], [44]]
    with pytest.raises(fl.SampleError) as caught:
        list(pipe)
    assert caught.value.origins == [(None, None, 13)]


@pytest.mark.parametrize("source", SOURCES)
def test_lists_that_are_steps_or_rows_keep_their_good_samples(source):
    lists = SOURCES[source].batch(10).shuffle(1).map(parsed)
    for pipe, flatten in (lists, iter), (lists.batch(2), chain.from_iterable):
        loader = skipping(pipe)
        assert sorted(n for batch in loader for n in flatten(batch)) == GOOD
        assert sorted(bad.index for bad in loader.errors) == BAD


def test_the_good_samples_keep_their_origins():
    loader = skipping(WAYS["map"](SOURCES["indexed"].batch(10)))
    assert [loader.info.origins for _ in loader] == [[[(None, None, n)]] for n in GOOD]


def test_each_function_may_fail_on_other_samples():
    def inverses(numbers):
        return [1 / n for n in numbers]

    loader = skipping(
        fl.source([None, "0", "0", "4", None, "2"]).batch(3).map(parsed).map(inverses).unbatch()
    )
    assert list(loader) == [0.25, 0.5]
    assert sorted(bad.index for bad in loader.errors) == [0, 1, 2, 4]


@pytest.mark.parametrize("way", ["map", "flat_map"])
def test_a_batch_with_no_sample_to_blame_raises(way):
    pipe = getattr(fl.source(range(4)).batch(2), way)(lambda batch: [1 / (len(batch) - 2)])
    with pytest.raises(fl.SampleError, match="would lose good ones"):
        list(skipping(pipe.filter(bool)))


@pytest.mark.parametrize("way", ["map", "generator"])
def test_ranks_and_resumes_agree(way):
    pipe = WAYS[way](SOURCES["indexed"].batch(10)).shuffle(8).batch(1)
    loader = skipping(pipe, rank=1, world_size=3)
    steps = [(batch, through_json(loader)) for batch in loader]
    assert [batch for batch, _ in steps] == list(skipping(pipe))[1::3]
    loader.load_state_dict(steps[12][1])
    assert list(loader) == [batch for batch, _ in steps[13:]]


@pytest.mark.slow
def test_a_sample_that_kills_the_worker_of_its_batch_is_found():
    pipe = fl.source(range(8)).batch(4).map(lambda b: os._exit(3) if 6 in b else b).unbatch()
    with skipping(pipe, workers=1) as loader:
        assert list(loader) == [0, 1, 2, 3, 4, 5, 7]
        assert [bad.index for bad in loader.errors] == [6]
