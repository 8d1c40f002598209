from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from feedline.workers import contents as contents_module
from feedline.workers import reach
from feedline.workers.changes import Watch
from feedline.workers.contents import Contents, checksum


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


class Pair(NamedTuple):
    x: object
    label: int


@pytest.fixture
def short_is_long(monkeypatch):
    monkeypatch.setattr(reach, "_MANY_ITEMS", 100)


def nested(n):
    return {"id": n, "pair": Pair(np.full((2, 3), n, np.int32), np.float32(n))}


@pytest.mark.parametrize(
    "change",
    [
        lambda item: item["pair"].x.put(5, -1),
        lambda item: item.update(id=float(item["id"])),
        lambda item: item.update(other=item.pop("pair")),
        lambda item: item.update(id=item.pop("id")),
        lambda item: item.update(pair=tuple(item["pair"])),
        lambda item: item.update(pair=item["pair"]._replace(label=np.float32(-1))),
        lambda item: item.update(pair=item["pair"]._replace(x=item["pair"].x.reshape(3, 2))),
        lambda item: item.update(pair=item["pair"]._replace(x=item["pair"].x.view(np.uint32))),
    ],
)
@pytest.mark.usefixtures("short_is_long")
def test_any_change_in_one_of_many_alike_items_is_noticed(change):
    items = list(map(nested, range(300)))
    contents = Contents(items, seconds=60)
    items[101] = nested(101)
    assert not contents.has_changed()
    change(items[101])
    assert contents.has_changed()


@pytest.mark.usefixtures("short_is_long")
def test_alike_items_take_no_call_each_and_a_shared_array_is_read_once(monkeypatch):
    shared, sizes = np.zeros(5000, np.uint8), []
    monkeypatch.setattr(contents_module, "_crc", lambda total, data: sizes.append(len(data)) or 0)
    assert checksum([{**nested(n), "table": shared} for n in range(300)]) is not None
    assert len(sizes) == 3
    assert {shared.nbytes, 300 * 24} < set(sizes)


def test_parts_that_are_still_the_same_objects_are_not_judged_again(monkeypatch):
    options = {"size": 1, "inner": {"scale": 2.0}}
    watch, asked = Watch([options]), []
    monkeypatch.setattr(watch._reach, "is_read", lambda *part: asked.append(part[1]) or True)
    assert watch.first_change(counts_own_state=True) is None
    assert not asked
    options["inner"]["scale"] = 3.0
    assert watch.first_change(counts_own_state=True) == "dict['inner']['scale']"
