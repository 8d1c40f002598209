"""What counts as an element's size, and as an input that has something to give."""

import numpy as np
import pytest

import feedline as fl


def chats(length):
    return fl.source([{"input_ids": [length] * length, "labels": np.ones(length), "id": "a"}] * 400)


def test_len_of_a_record_is_the_length_of_its_arrays():
    mixed = fl.mix({"short": chats(10), "long": chats(200)}, {"short": 1, "long": 1}, "never", len)
    tokens = np.concatenate([row["input_ids"] for row in mixed.take(420)])
    assert np.mean(tokens == 10) == pytest.approx(0.5, abs=0.02)
    assert {len(each) for each in chats(10).batch_by_size(len, 40)} == {4}
    pairs = fl.source([(np.ones(10), 3)] * 8)
    assert {len(each) for each in pairs.bucket_by_length(len, [5], [8, 2])} == {2}


@pytest.mark.parametrize(
    ("record", "found"),
    [({"text": "abc"}, "no array or list"), ({"a": [1], "b": [1, 2]}, "{'a': 1, 'b': 2}")],
)
def test_len_of_a_record_with_no_one_length_is_refused(record, found):
    with pytest.raises(fl.SampleError, match="would count the fields") as caught:
        list(fl.source([record]).batch_by_size(len, 40))
    assert found in str(caught.value)


def test_sizes_that_cannot_be_added_are_refused():
    with pytest.raises(fl.SampleError, match="can't be a size"):
        list(fl.mix({"a": fl.source([1e308])}, {"a": 1}, "never", float).take(5))


def test_large_batches_get_a_buffer_that_keeps_padding_low():
    sizes = np.random.default_rng(0).lognormal(np.log(24), 0.6, 20_000).astype(int) + 1
    pipe = fl.source(sizes.tolist()).batch_by_size(int, 8192)
    lists = list(pipe)
    assert 1 - sizes.sum() / sum(len(each) * max(each) for each in lists) < 0.05
    first, second = fl.Loader(pipe, workers=0), fl.Loader(pipe, workers=0)
    first.skip(40)
    second.load_state_dict(first.state_dict())
    assert list(second) == lists[40:]


@pytest.mark.parametrize("stop", ["first", "all", "never"])
@pytest.mark.parametrize("empty", [fl.source([]), fl.source([1]).filter(lambda n: False)])
def test_an_empty_input_does_not_end_a_mix_in_silence(empty, stop):
    full = fl.source(range(9))
    with pytest.raises(fl.DataError, match="input '2' gave nothing"):
        list(iter(fl.mix([full, full, empty], [1, 0, 1], stop)))
    with pytest.raises(fl.DataError, match="input 'b' gave nothing"):
        list(iter(fl.mix({"a": full, "b": empty}, {"a": 1, "b": 1}, stop)))
    assert list(fl.mix([full, empty], [1, 0], stop).take(9)) == list(range(9))
