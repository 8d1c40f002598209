"""`Packed` on the columns that `pack` gives."""

import numpy as np
import pytest
from support import frozen

import feedline as fl
from feedline.batchify import Packed


@pytest.mark.parametrize("options", [{}, {"eos": 3}, {"pad_to": 20}])
@pytest.mark.parametrize("how", [{"eos": 1}, {"pad": 7}, {"split": False}])
def test_columns_give_the_batches_that_rows_give(how, options):
    sizes = np.random.default_rng(0).integers(0, 16, 150)
    documents = [np.arange(size, dtype=np.uint16) for size in sizes]
    batches, packed = fl.source(documents).pack(16, **how).batch(3), Packed(**options)
    found, due = list(batches.collate(packed)), list(map(packed, batches))
    assert frozen(found) == frozen(due)
    assert [list(batch) for batch in found] == [list(batch) for batch in due]
