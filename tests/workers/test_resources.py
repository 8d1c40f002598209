"""Memory, threads and locks: what workers share with the trainer, and what they must not."""

import os
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from real_processes import descendants, wait_until, workers_of
from support import noisy, reference, stream_with

import feedline as fl
from feedline.coordinator.lane import BUDGET_BYTES


def private_bytes(processes):
    return sum(process.memory_full_info().uss for process in processes)


def shared_memory_bytes(loader):
    return os.fstat(int(loader._executor.slots.locator.rpartition(":")[2])).st_blocks * 512


@pytest.mark.parametrize("kind", ["paths", "pairs", "array"])
@pytest.mark.slow
def test_a_large_source_is_paid_for_once(kind):
    if kind == "array":
        data = np.ones((400_000, 64))
    else:
        data = [f"/data/{'folder/' * 20}{n}.jpg" for n in range(400_000)]
        data = list(zip(data, range(400_000), strict=True)) if kind == "pairs" else data
    before = descendants()
    # A tenth of the items, spread so that each worker touches most pages.
    pipe = fl.source(data).shuffle().take(40_000).batch(500).map(len)
    with fl.Loader(pipe, workers=4) as loader:
        assert [sum(loader) for _ in range(2)] == [40_000] * 2
        workers = workers_of(before)
        assert max(private_bytes([worker]) for worker in workers) < 25e6
    with fl.Loader(fl.source(data).skip(7).take(1), workers=1) as loader:
        assert np.array_equal(*loader, data[7])


@pytest.mark.slow
def test_a_trainer_that_pauses_leaves_memory_bounded_and_workers_idle(caplog):
    before, size = descendants(), 16 << 20
    pipe = fl.source(range(60)).map(lambda n: np.full(size, n, np.uint8))

    def cpu_seconds():
        return sum(sum(worker.cpu_times()[:2]) for worker in workers_of(before))

    with fl.Loader(pipe, workers=2, timeout=2) as loader:
        next(batches := iter(loader))
        wait_until(lambda: shared_memory_bytes(loader) >= BUDGET_BYTES / 2)
        time.sleep(1)
        busy = cpu_seconds()
        time.sleep(2)
        assert cpu_seconds() - busy < 0.5
        assert shared_memory_bytes(loader) <= BUDGET_BYTES + 6 * size
        assert [batch[-1] for batch in batches] == list(range(1, 60))
    assert caplog.messages == []


@pytest.mark.parametrize("start_method", [None, "fork"])
@pytest.mark.slow
def test_workers_have_one_thread_each_after_the_trainer_has_used_many(start_method):
    import cv2
    import torch
    from threadpoolctl import threadpool_info

    def counts():
        pools = [pool["num_threads"] for pool in threadpool_info()]
        return [torch.get_num_threads(), cv2.getNumThreads(), *pools]

    def multiply(_):
        (torch.ones(300, 300) @ torch.ones(300, 300)).exp().sum()
        cv2.GaussianBlur(np.ones((2000, 2000, 3), np.uint8), (9, 9), 0)
        time.sleep(0.2)  # until the pools' threads sleep
        return counts()

    own, environment = multiply(0), dict(os.environ)
    with fl.Loader(fl.source([0]).map(multiply), workers=1, start_method=start_method) as loader:
        assert set(*loader) == {1}
    assert (counts(), dict(os.environ)) == (own, environment)


def test_a_lock_that_a_trainer_thread_holds_is_free_in_workers():
    def use_lock(n):
        import tempfile

        with tempfile._once_lock:
            return n

    import tempfile

    tempfile.gettempdir(), tempfile._get_candidate_names()
    holder = threading.Thread(target=tempfile._once_lock.acquire)
    holder.start(), holder.join()
    try:
        with fl.Loader(fl.source(range(3)).map(use_lock), workers=1) as loader:
            assert list(loader) == [0, 1, 2]
    finally:
        tempfile._once_lock.release()


LARGE_BATCHES = """
import numpy as np, feedline as fl
pipe = fl.source(range(6)).map(lambda n: np.full(80 << 20, n, np.uint8))
with fl.Loader(pipe, workers=2) as loader:
    print([int(batch.max()) for _ in range(2) for batch in loader] == [*range(6)] * 2)
"""


@pytest.mark.slow
def test_batches_larger_than_dev_shm():
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs `unshare --mount`")
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$0" -c "$1"'
    command = "unshare", "--mount", "sh", "-c", script, sys.executable, LARGE_BATCHES
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_without_shared_memory_batches_travel_over_sockets(monkeypatch):
    def forbidden(name):
        raise PermissionError("memfd_create")

    monkeypatch.setattr(os, "memfd_create", forbidden)
    with pytest.warns(fl.FeedlineWarning, match="over sockets") as caught:
        loader = fl.Loader(noisy(), workers=2)
        assert stream_with(loader, {}) == reference(noisy())
        list(loader)
        loader.close()
    assert len(caught) == 1


def test_equal_runs_at_once_leave_each_other_alone():
    before = descendants()
    with fl.Loader(noisy(), workers=1, prefetch=2) as one:
        kept = next(iter(one))
        expected, family = kept.copy(), descendants() - before

        def crash_and_close():
            for process in family:
                process.kill()
            psutil.wait_procs(family, 0.1)
            one.close()

        with fl.Loader(noisy(), workers=1, prefetch=2) as two:
            assert stream_with(two, {10: crash_and_close}) == reference(noisy())
        assert np.array_equal(kept, expected)
