"""`pack_samples`."""

from itertools import islice

import numpy as np
import pytest
from rank_steps import fillers_in, ranks_of, samples_in, steps_of
from support import epoch_of, through_json

import feedline as fl
from feedline.batchify import Packed


def size(number):
    return 1 + number * 7 % 13


def lists(count=300):
    return fl.source(range(count)).shuffle().pack_samples(size, 24, buffer_size=30)


@pytest.mark.slow
def test_lists_of_samples_with_images_are_98_percent_full():
    rng = np.random.default_rng(0)
    text = rng.lognormal(np.log(150), 0.9, 20_000).astype(int)
    sizes = np.minimum(text + 256 * rng.choice(4, len(text), p=[0.2, 0.5, 0.2, 0.1]) + 1, 2048)
    filled = [sum(each) for each in fl.source(sizes.tolist()).pack_samples(int, 2048)]
    assert max(filled) <= 2048
    assert sum(filled) == sizes.sum() > 0.98 * 2048 * len(filled)


def test_the_lists_are_the_rows_of_pack():
    documents = fl.source([[n] * size(n) for n in range(1, 300)])
    rows = documents.pack(24, split=False, buffer_size=30)
    expected = [row["tokens"][row["segment_ids"] > 0].tolist() for row in rows]
    found = documents.pack_samples(len, 24, buffer_size=30)
    assert [[token for document in each for token in document] for each in found] == expected


def test_a_sample_of_size_0_is_kept():
    assert list(fl.source([0, 3, 0]).pack_samples(int, 8)) == [[3, 0, 0]]


@pytest.mark.parametrize(("bad", "message"), [(9, "over max_size=8"), (1.5, "not a whole number")])
def test_a_size_that_cannot_be_packed_is_one_bad_sample(bad, message):
    pipe = fl.source([4, bad, 4.0]).pack_samples(lambda n: n, 8)
    with pytest.raises(fl.SampleError, match=f"pack_samples.* sample 1.*{message}"):
        list(pipe)
    loader = fl.Loader(pipe, workers=0, on_error="skip")
    assert list(loader) == [[4, 4]]
    assert [error.index for error in loader.errors] == [1]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_a_bad_sample_of_map_each_shortens_its_list_and_the_rest_still_fits(on_error):
    def decode(number):
        assert number % 10
        return {"input_ids": [number] * size(number)}

    pipe = lists(100).map_each(decode).batch(2).collate(Packed(pad_to=24))
    loader, seen = fl.Loader(pipe, workers=0, on_error=on_error, max_errors=20), []
    for batch in loader:
        for row, origins in zip(batch["input_ids"], loader.info.origins, strict=True):
            indices = [origin.index for origin in origins]
            assert row[row > 0].tolist() == [n for n in indices for _ in range(size(n))]
            seen += indices
    assert sorted(seen) == [n for n in range(100) if n % 10]
    assert sorted(error.index for error in loader.errors) == list(range(0, 100, 10))


@pytest.mark.parametrize("stop", [1, 9, 40, 70])
def test_it_resumes_with_a_shuffle_after_it(stop):
    pipe = lists().shuffle(5)
    whole = epoch_of(fl.Loader(pipe, workers=0))
    stopped = fl.Loader(pipe, workers=0)
    assert len(list(islice(stopped, stop))) == stop
    (resumed,) = ranks_of(pipe, 1, through_json(stopped))
    assert epoch_of(resumed) == whole[stop:]


def test_a_later_shuffle_permutes_the_source():
    first = next(iter(fl.source(range(999)).pack_samples(lambda _: 1, 4, buffer_size=4).shuffle(2)))
    assert max(first) > 20


def test_the_last_lists_are_divided_so_that_ranks_need_no_filler():
    steps = steps_of(ranks_of(fl.source(range(40)).pack_samples(lambda _: 1, 4), 3))
    assert (sorted(samples_in(steps)), fillers_in(steps)) == (list(range(40)), 0)
