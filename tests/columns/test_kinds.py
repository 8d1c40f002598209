"""Columns of every kind give the values that a list of their rows would."""

import random

import numpy as np
import pytest
from support import frozen

import feedline as fl
from feedline.columns import kinds
from feedline.columns.kinds import Objects, Ragged, Scalars
from feedline.protocol.codec import Codec


def random_column(rng, rows, kind):
    numbers = np.array([rng.randrange(100) for _ in range(rows)], np.int64)
    lengths = [rng.choice([0, 1, 3]) * (200 if kind == "long" else 1) for _ in range(rows)]
    values = np.arange(sum(lengths), dtype=np.int16)
    return {
        "array": numbers.astype(np.float32),
        "matrix": np.stack([numbers, numbers], 1),
        "ints": Scalars(numbers),
        "bools": Scalars(numbers > 50),
        "text": Objects(list(map(str, numbers))),
    }.get(kind, Ragged(values, np.cumsum([0, *lengths])))


KINDS = ["array", "matrix", "ints", "bools", "text", "short", "long"]


def random_columns(rng, kind):
    rows = rng.randrange(1, 6)
    pair = random_column(rng, rows, "ints"), random_column(rng, rows, kind)
    return {"pair": pair, "text": random_column(rng, rows, "text")}


@pytest.mark.parametrize("seed", range(40))
def test_joining_choosing_and_sending_change_no_value(seed):
    rng, codec = random.Random(seed), Codec()
    choices = rng.sample(KINDS, 1 + seed % 2)
    parts = [random_columns(rng, rng.choice(choices)) for _ in range(rng.randrange(1, 4))]
    rows = [row for part in parts for row in kinds.unstack(part)]
    chosen = np.array([rng.randrange(len(rows)) for _ in range(8)])
    columns = kinds.select(kinds.joined(parts, chosen), slice(1, 7))
    sent = kinds.unpacked(codec.decode(codec.encode(kinds.packed(columns))))
    assert frozen(kinds.unstack(sent)) == frozen([rows[row] for row in chosen[1:7]])


def test_a_ragged_array_is_indexed_as_a_list_of_its_rows():
    rows = [[0, 1], [], [2, 3, 4], [5]]
    ragged = Ragged(np.arange(6), [0, 2, 2, 5, 6])
    assert (len(ragged), ragged.lengths.tolist(), ragged[-1].tolist()) == (4, [2, 0, 3, 1], [5])
    for cut in slice(1, 3), slice(3, 1), slice(None, None, -2), slice(9, None):
        assert [row.tolist() for row in ragged[cut]] == rows[cut]
    assert [row.tolist() for row in ragged[ragged.lengths > 1]] == [[0, 1], [2, 3, 4]]
    with pytest.raises(IndexError):
        ragged[4]


@pytest.mark.parametrize("chosen", [[], [1], [1, 1, 3, 0], [4, 1, 1, 2, 2, 1], [-1, 0, 3]])
def test_ragged_rows_are_gathered_around_empty_ones(chosen):
    rows = [[0, 1], [], [2, 3, 4], [], [5]]
    gathered = Ragged(np.arange(6), [0, 2, 2, 5, 5, 6])[np.array(chosen, np.int64)]
    assert [row.tolist() for row in gathered] == [rows[n] for n in chosen]
    assert len(gathered.values) == gathered.offsets[-1]


@pytest.mark.parametrize("offsets", [[2, 1], [0, 2], [1, 3], [0, 2, 1, 3], [], [0.0, 3.0]])
def test_offsets_that_would_lose_or_repeat_values_are_refused(offsets):
    with pytest.raises(fl.ArgumentError, match="ascend from 0 to the number of values, 3"):
        Ragged([1, 2, 3], offsets)
