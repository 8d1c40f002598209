"""examples/episodes.py: each window has its own rows, and the frames that belong to them."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from example_pipes import check_same_bytes, names_in, output_of

import feedline as fl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def example():
    return names_in("episodes.py")


@pytest.fixture(scope="module")
def root(example, tmp_path_factory):
    return example["write_episodes"](tmp_path_factory.mktemp("episodes"))


def test_it_runs():
    assert "Epoch 1: 120 windows, 1222 actions" in output_of("episodes.py")


def test_the_bytes_depend_on_neither_workers_nor_a_resume(example, root):
    first, second = check_same_bytes(example["training_pipe"](root))
    assert first != second


def test_each_window_has_its_episodes_rows_and_their_frames(example, root):
    table = pq.read_table(root / "data").to_pydict()
    episodes, states, actions = (
        np.array(table[name]) for name in ("episode_index", "observation.state", "action")
    )
    order = []
    for batch in fl.Loader(example["training_pipe"](root), workers=0, seed=0):
        for place, first in enumerate(batch["index"]):
            order.append(first)
            wanted, last = first + np.arange(16), np.flatnonzero(episodes == episodes[first])[-1]
            rows = np.minimum(wanted, last)
            assert np.array_equal(batch["action"][place], actions[rows])
            assert np.array_equal(batch["action_is_pad"][place], wanted > last)
            assert np.array_equal(batch["observation.state"][place], states[rows[:2]])
            for camera, size in example["CAMERAS"].items():
                # The dot jumps about, so that a neighbouring frame would be far off.
                dots = [np.argwhere(frame[..., 0] > 150).mean(0) for frame in batch[camera][place]]
                assert np.abs(dots - states[rows[:2]] * size).max() < 2
    assert sorted(order) == list(range(120))
    assert len(set(episodes[order[:16]])) > 3
