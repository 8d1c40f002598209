import signal
import sys
from functools import partial

import numpy as np
import pytest

import feedline as fl


def failing_on(*bad, length=8):
    def check(sample):
        if sample in bad:
            raise ValueError(f"no {sample}")
        return sample

    return fl.source(range(length)).map(check)


def loader_of(pipe, on_error="raise", **options):
    return fl.Loader(pipe, workers=0, on_error=on_error, **options)


@pytest.mark.parametrize(("size", "before"), [(None, [0, 1, 2, 3, 4]), (2, [[0, 1], [2, 3]])])
def test_raise_stops_at_the_samples_place(size, before):
    iterator = iter(loader_of(failing_on(5).batch(size) if size else failing_on(5)))
    assert [next(iterator) for _ in before] == before
    with pytest.raises(fl.SampleError, match=r"(?s)no 5.*workers=0.*on_error") as caught:
        next(iterator)
    assert (caught.value.index, caught.value.stage) == (5, "map(check)")
    assert isinstance(caught.value.__cause__, ValueError)


def test_the_state_replays_the_sample_under_its_source_index():
    pipe = failing_on(5).shuffle().batch(2).collate()
    loader, replay = loader_of(pipe), loader_of(pipe)
    with pytest.raises(fl.SampleError):
        list(loader)
    replay.load_state_dict(loader.state_dict())
    with pytest.raises(fl.SampleError, match="sample 5"):
        next(iter(replay))


def test_stop_iteration_in_a_function_does_not_end_the_epoch():
    with pytest.raises(fl.SampleError, match="StopIteration"):
        list(fl.source([[]]).map(lambda sample: next(iter(sample))))


def test_a_ragged_sample_is_named():
    samples = [np.zeros(2)] * 5 + [np.zeros(3)]
    with pytest.raises(fl.SampleError, match="Pad") as caught:
        list(fl.source(samples).batch(3).collate())
    assert caught.value.index == 5


def test_skip_shortens_the_batch_or_leaves_it_out():
    loader = loader_of(failing_on(1, 4, 5).batch(2), "skip")
    for _ in range(2):
        assert list(loader) == [[0], [2, 3], [6, 7]]
        assert [(error.index, error.stage) for error in loader.errors] == [
            (index, "map(check)") for index in (1, 4, 5)
        ]


def test_skip_without_a_batch_leaves_the_element_out():
    assert list(loader_of(failing_on(0, 3, length=4), "skip")) == [1, 2]


@pytest.mark.parametrize("finish", [lambda pipe: pipe, fl.Pipe.sharding_filter])
def test_skip_keeps_ranks_in_step(finish):
    pipe = finish(failing_on(2))
    assert [len([*loader_of(pipe, "skip", rank=rank, world_size=2)]) for rank in (0, 1)] == [4, 4]


def test_replace_puts_a_seeded_good_sample_last_as_padding():
    pipe = failing_on(1, 6).batch(4)
    loader = loader_of(pipe, "replace")
    steps = [(batch, loader.info) for batch in loader]
    assert all(batch == info.index.tolist() and info.padding == 1 for batch, info in steps)
    assert [batch[:-1] for batch, _ in steps] == [[0, 2, 3], [4, 5, 7]]
    assert not {1, 6} & {batch[-1] for batch, _ in steps}
    assert list(loader_of(pipe, "replace")) == [batch for batch, _ in steps]


def test_a_bad_filler_is_not_counted_again():
    loader = loader_of(failing_on(0, length=5).batch(4, last="pad"), "replace")
    assert [(len(batch), loader.info.padding) for batch in loader] == [(4, 1), (4, 3)]
    assert [error.index for error in loader.errors] == [0]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_more_than_max_errors_raises(on_error):
    pipe = failing_on(1, 3, 6).batch(2)
    assert len(list(loader_of(pipe, on_error, max_errors=3))) == 4
    with pytest.raises(fl.SampleError, match="max_errors=2"):
        list(loader_of(pipe, on_error, max_errors=2))


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_nothing_but_bad_samples_raises(on_error):
    with pytest.raises(fl.SampleError, match="can't mend"):
        list(loader_of(failing_on(0, 1, length=2).batch(2), on_error))


class Leave:
    def __call__(self, *_):
        sys.exit(7)


@pytest.mark.parametrize("handler", [Leave(), Leave().__call__, partial(lambda *_: sys.exit(7), 0)])
def test_a_signal_handlers_exit_is_no_bad_sample(handler):
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(SystemExit, match="7"):
            list(loader_of(fl.source([signal.SIGUSR1]).map(signal.raise_signal), "skip"))
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_replacing_gives_up_at_the_first_sample_that_it_cannot_mend():
    calls = []
    pipe = fl.source(range(64)).map(lambda n: calls.append(n) or 1 / 0).batch(64)
    with pytest.raises(fl.SampleError, match="ZeroDivisionError"):
        list(loader_of(pipe, "replace"))
    assert len(calls) <= 2 * (64 + 100)
