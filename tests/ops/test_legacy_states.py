"""Without workers, the trainer's NumPy generator is left exactly as it was."""

import numpy as np
import pytest

import feedline as fl
from feedline.graph import legacy_states


@pytest.fixture(autouse=True)
def own_global_generator():
    bits = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.MT19937(0))
    yield
    np.random.set_bit_generator(bits)


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("before", [0, 1, 2, 245])
@pytest.mark.parametrize("within", [1, 2])
def test_the_trainer_s_draws_go_on_with_or_without_a_waiting_deviate(kind, before, within):
    expected = np.random.RandomState(kind(5)).standard_normal(before + 3)[before:]
    np.random.set_bit_generator(kind(5))
    np.random.standard_normal(before)
    pipe = fl.source(range(3)).map(lambda _: np.random.standard_normal(within)).batch(1)
    assert [np.random.standard_normal() for _ in pipe] == expected.tolist()


def test_saving_changes_nothing_and_needs_no_slow_call(monkeypatch):
    monkeypatch.delattr(np.random, "get_state")
    state = legacy_states.saved(np.random)
    first = np.random.standard_normal(3).tolist()
    np.random.set_bit_generator(np.random.PCG64(0))
    legacy_states.restore(np.random, state)
    expected = np.random.RandomState(np.random.MT19937(0)).standard_normal(3).tolist()
    assert first == np.random.standard_normal(3).tolist() == expected
