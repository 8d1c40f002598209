"""No sample is in two parts of a split, whatever comes before it."""

import pytest

import feedline as fl

NUMBERS = fl.source(range(100))


@pytest.mark.parametrize(
    "opened",
    [
        lambda pipe: pipe.batch(5).map(list).unbatch(),
        lambda pipe: pipe.batch(5).flat_map(iter),
        lambda pipe: pipe.batch_by_size(float, 500).unbatch(),
    ],
)
def test_skip_is_refused_after_shuffled_batches_that_are_opened_again(opened):
    with pytest.raises(fl.ArgumentError, match="would leak"):
        opened(NUMBERS.shuffle()).skip(20)
    assert len(list(opened(NUMBERS.shuffle(reshuffle=False)).skip(20))) == 80


def test_skip_passes_over_the_last_batches():
    assert len(list(NUMBERS.shuffle().batch(5).unbatch().batch(10).skip(2))) == 8


@pytest.mark.parametrize(
    "twice", [NUMBERS.concat(NUMBERS), NUMBERS.mux(NUMBERS), NUMBERS.concat(NUMBERS.map(float))]
)
def test_the_views_of_a_sample_are_in_one_part(twice):
    train, held_out = twice.random_split([0.8, 0.2])
    assert (len(train), len(held_out)) == (160, 40)
    assert not set(train) & set(held_out)
