"""The memory of slots that have fallen out of use."""

import os
import sys

import numpy as np
import pytest

import feedline as fl
from feedline.coordinator.client import _REPORTS_A_SWEEP, SlotTable
from feedline.protocol.slots import Arena, address_of, make_private, mapping_of
from feedline.service.session import HeldSlots, view_holding

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs files in memory")


def test_only_slots_that_stay_spare_are_cleared_and_only_once():
    def sweep():
        return [slot for _ in range(_REPORTS_A_SWEEP) for slot in table.sweep()]

    table = SlotTable()
    for slot in [table.lend(b"gone") for _ in range(4)]:
        table.free(slot, b"gone")
    table.forget(b"gone")
    assert sweep() == []
    assert table.lend(b"stays") == 0
    assert sweep() == [1, 2, 3]
    assert table.lend(b"stays") == 4  # the client has the others
    for slot in (1, 2, 3):
        table.release(slot)
    assert sweep() == sweep() == []
    table.free(table.lend(b"stays"), b"gone")
    assert sweep() + sweep() == [1]


def test_clearing_a_slot_ends_its_mapping_and_spares_copies_and_other_slots():
    arena = Arena.create()
    kept, neighbour = arena.view(0, 1 << 16), arena.view(1, 1 << 16)
    kept[:] = neighbour[:] = 7
    make_private(kept)
    mapping = mapping_of(arena.view(0, 1 << 16))
    arena.clear(0)
    assert not mapping.is_current and not arena.view(0, 1 << 16).any()
    assert kept.all() and neighbour.all()


def test_freeing_a_batch_runs_no_python_code_in_which_ctrl_c_could_be_lost():
    slots, events = HeldSlots(), []
    batches = [slots.read(slot, 100) for slot in (3, 5)]
    address = address_of(batches[1])
    sys.setprofile(lambda frame, event, _: events.append(event))
    del batches[1]
    sys.setprofile(None)
    assert "call" not in events
    assert slots.collect_freed() == (5,) and view_holding(address) is None


@pytest.mark.slow
def test_a_pool_that_shrinks_frees_the_memory_of_its_slots(monkeypatch):
    def held():
        return os.fstat(loader._executor.slots._arena._file.descriptor).st_blocks

    monkeypatch.setattr("feedline.client.loader._REPORT_SECONDS", 0)
    pipe = fl.source(range(50_000)).map(lambda n: np.full(1 << 15, n))
    with fl.Loader(pipe, workers=4) as loader:
        most = 0
        for n, batch in enumerate(loader):
            assert (batch == n).all()
            if n == 1000:
                loader.scale(1)
            if n >= 1000 and (most := max(most, held())) > held():
                return
    pytest.fail("no memory was freed")
