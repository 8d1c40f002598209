"""A pipe that is given twice has the same samples, with draws of its own."""

import random

import pytest

import feedline as fl


def drawn(n, rng):
    return n, rng.random()


class Augmented(fl.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, random.random()


NUMBERS = fl.source(range(12))
RANDOM = {
    "random_map": NUMBERS.shuffle().random_map(drawn),
    "shuffled later": NUMBERS.random_map(drawn).shuffle(),
    "global generator": NUMBERS.map(lambda n: (n, random.random())),
    "data set": Augmented().shuffle(),
    "streamed": NUMBERS.filter(lambda n: True).shuffle().random_map(drawn),
    "buffered": fl.source(lambda: range(12)).random_map(drawn).shuffle(4),
}


@pytest.mark.parametrize("name", RANDOM)
def test_a_pipe_zipped_with_itself_gives_two_views(name):
    pipe = RANDOM[name]
    pairs = [pair for batch in pipe.zip(pipe).batch(5) for pair in batch]
    assert sorted(left[0] for left, _ in pairs) == list(range(12))
    assert all(left[0] == right[0] and left[1] != right[1] for left, right in pairs)


@pytest.mark.parametrize("join", [fl.Pipe.mux, fl.Pipe.concat, lambda *p: fl.mix(p, [1, 1])])
def test_repeated_augmentation_draws_anew(join):
    pipe = RANDOM["random_map"]
    assert len(set(join(pipe, pipe))) == 24


@pytest.mark.parametrize("name", RANDOM)
def test_the_branches_of_a_fork_stay_equal(name):
    assert all(left == right for left, right in fl.Pipe.zip(*RANDOM[name].fork(2)))


def test_views_that_cannot_differ_are_refused():
    pipe = NUMBERS.random_map(drawn).filter(bool)
    with pytest.raises(fl.ArgumentError, match=r"same draws from random_map\(drawn\).*fork\(2\)"):
        list(pipe.zip(pipe))
