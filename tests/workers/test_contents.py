from pathlib import Path

import numpy as np
import pytest

from feedline.workers.contents import Contents


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "other"),
    [(np.int64, np.int64(-1)), (np.int64, np.uint64(1)), (lambda n: Path(str(n)), Path("other"))],
)
def test_one_other_number_or_path_in_a_long_list_is_a_change(make, other):
    items = [(make(n), n) for n in range(5000)]
    contents = Contents(items, seconds=60)
    items[1] = make(1), 1
    assert not contents.has_changed()
    items[1] = other, 1
    assert contents.has_changed()
