"""A new loop over an endless pipe goes on."""

from itertools import islice

import pytest

import feedline as fl


def numbers(count=20):
    return fl.source(range(count))


def mixed():
    inputs = {"a": numbers().shuffle(), "b": numbers(9).filter(bool).shuffle(4)}
    return fl.mix(inputs, {"a": 2, "b": 1}, "never")


PIPES = {
    "indexed": lambda: numbers().shuffle().repeat().batch(2),
    "streamed": lambda: mixed().batch(2),
    "shards": lambda: mixed().sharding_filter(shards=2).batch(2).map(list),
}


def taken(loader, steps):
    return list(islice(loader, steps))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PIPES)
def test_loops_skips_and_states_give_one_sequence(name, workers):
    pipe = PIPES[name]()
    whole = taken(fl.Loader(pipe, workers=0), 20)
    with fl.Loader(pipe, workers=workers) as loader:
        assert taken(loader, 3) + taken(loader, 1) + taken(loader, 2) == whole[:6]
        assert (loader.info.epoch, loader.info.step) == (0, 5)
        state = loader.state_dict()
        loader.set_epoch(0)
        assert taken(loader, 2) == whole[6:8]
        assert loader.skip(3) == 3
        assert taken(loader, 2) + taken(loader, 2) == whole[11:15]
        loader.load_state_dict(state)
        assert taken(loader, 2) + taken(loader, 2) == whole[6:10]


@pytest.mark.parametrize("name", PIPES)
def test_another_epoch_starts_afresh(name):
    loader, other = (fl.Loader(PIPES[name](), workers=0) for _ in range(2))
    taken(loader, 3)
    loader.set_epoch(4)
    other.set_epoch(4)
    assert taken(loader, 2) + taken(loader, 3) == taken(other, 5)


def test_a_final_take_still_makes_epochs():
    loader = fl.Loader(numbers().repeat().batch(2).take(50), workers=0)
    assert taken(loader, 3) == taken(loader, 3) and loader.info.epoch == 1


def test_a_step_that_has_raised_comes_again_until_it_is_skipped():
    loader = fl.Loader(numbers().repeat().map(lambda n: 6 // (n - 2)), workers=0)
    assert taken(loader, 2) == [-3, -6]
    for _ in range(2):
        with pytest.raises(fl.SampleError):
            taken(loader, 1)
    loader.skip(1)
    assert taken(loader, 2) == [6, 3]


@pytest.mark.slow
def test_workers_get_a_change_between_two_loops():
    settings = {"factor": 1}
    with fl.Loader(numbers().repeat().map(lambda n: n * settings["factor"]), workers=1) as loader:
        assert taken(loader, 3) == [0, 1, 2]
        settings["factor"] = 10
        assert taken(loader, 2) == [30, 40]
