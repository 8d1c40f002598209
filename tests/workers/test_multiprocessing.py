"""Multiprocessing's objects and shared memory, in workers."""

import concurrent.futures
import mmap
import multiprocessing
import multiprocessing.util
import os
import time
from multiprocessing import shared_memory

import numpy as np
import pytest
from marks import one_quick
from real_processes import wait_until
from scripts import run_script

import feedline as fl

FORK, SPAWN = map(multiprocessing.get_context, ("fork", "spawn"))
both_start_methods = pytest.mark.parametrize("start_method", ["fork", "spawn"])


def mapped(function, count, start_method, workers=2):
    pipe = fl.source(range(count)).map(function)
    with fl.Loader(pipe, workers=workers, start_method=start_method) as loader:
        return list(loader)


@both_start_methods
def test_each_worker_has_its_own_connection_to_a_manager(start_method):
    with FORK.Manager() as manager:
        items = manager.list(range(2000))
        assert mapped(lambda n: items[n], len(items), start_method) == list(range(2000))


def test_the_drop_in_reads_a_managers_list():
    from feedline.torch import DataLoader

    with FORK.Manager() as manager:
        items = manager.list(range(2000))
        order = np.random.default_rng(0).permutation(len(items)).tolist()
        loader = DataLoader(items, 10, sampler=order, num_workers=2, multiprocessing_context=FORK)
        assert [n for batch in loader for n in batch.tolist()] == order


@both_start_methods
@pytest.mark.slow
def test_a_queue_is_flushed_when_a_worker_exits(start_method, tmp_path):
    script = """
        import multiprocessing, sys, time
        import feedline as fl

        class Slow:
            def __reduce__(self):
                time.sleep(0.1)
                return str, ("worker",)

        queue = multiprocessing.get_context(sys.argv[1]).Queue()
        queue.put("trainer")  # starts a thread, which a fork lacks
        print(queue.get())
        pipe = fl.source(range(3)).map(lambda n: queue.put(Slow()))
        with fl.Loader(pipe, workers=1, start_method=sys.argv[1]) as loader:
            list(loader)
        print(*(queue.get(timeout=10) for _ in range(3)))
    """
    assert run_script(tmp_path, script, start_method) == ["trainer", "worker worker worker"]


@both_start_methods
def test_a_workers_finalizers_run_and_the_trainers_do_not(start_method, tmp_path):
    def register(n):
        multiprocessing.util.Finalize(None, (tmp_path / str(n)).touch, exitpriority=0)

    trainers = multiprocessing.util.Finalize(None, (tmp_path / "trainer").touch, exitpriority=0)
    mapped(register, 3, start_method)
    trainers.cancel()
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]


def test_a_lock_that_the_trainer_holds_is_not_the_workers():
    with (lock := FORK.RLock()):
        assert mapped(lambda _: lock.acquire(block=False), 1, "fork") == [False]


@both_start_methods
def test_closing_a_loader_frees_the_lock_that_a_worker_holds(start_method):
    context = multiprocessing.get_context(start_method)
    lock, is_held = context.Lock(), context.RawValue("b")

    def hold(n):
        if n:
            with lock:
                is_held.value = True
                time.sleep(100)

    with fl.Loader(fl.source(range(2)).map(hold), workers=1, start_method=start_method) as loader:
        next(iter(loader))
        wait_until(lambda: is_held.value)
    assert lock.acquire(block=False)


def test_closing_is_quiet_and_frees_the_lock_of_a_worker_that_is_in_a_finalizer(capfd):
    lock, is_held = SPAWN.Lock(), SPAWN.RawValue("b")

    class SlowToFree:
        def __del__(self):
            is_held.value = True
            time.sleep(100)

    def hold(n):
        if n:
            with lock:
                SlowToFree()
                time.sleep(100)

    with fl.Loader(fl.source(range(2)).map(hold), workers=1) as loader:
        next(iter(loader))
        wait_until(lambda: is_held.value)
    assert lock.acquire(block=False)
    assert capfd.readouterr().err == ""


@both_start_methods
def test_a_worker_knows_itself_and_may_start_children(start_method):
    def use_children(n):
        with concurrent.futures.ProcessPoolExecutor(1, FORK) as pool:
            result = pool.submit(abs, -5).result()
        process = multiprocessing.current_process()
        is_child = process.name != "MainProcess" and multiprocessing.parent_process().is_alive()
        return result, process.pid == os.getpid(), is_child

    assert mapped(use_children, 1, start_method) == [(5, True, True)]


def test_a_daemon_can_fork_workers():
    ours, theirs = FORK.Pipe()
    daemon = FORK.Process(target=lambda: theirs.send(mapped(str, 2, "fork")), daemon=True)
    daemon.start()
    daemon.join()
    assert ours.poll() and ours.recv() == ["0", "1"]


def assert_shared(holder, view=lambda holder: holder):
    """Writes of the trainer's reach running workers, and theirs reach the trainer."""

    def exchange(_):
        view(holder)[1] = 7
        wait_until(lambda: view(holder)[0] == 5, 5)
        return True

    pipe = fl.source(range(2)).map(lambda n: not n or exchange(n))
    with fl.Loader(pipe, workers=1) as loader:
        batches = iter(loader)
        next(batches)
        wait_until(lambda: view(holder)[1] == 7, 5)
        view(holder)[0] = 5
        assert next(batches)


@pytest.mark.parametrize("kind", one_quick(["descriptor", "name", "view", "array", "parameter"]))
@pytest.mark.slow
def test_a_shared_tensor_stays_shared(kind):
    import torch

    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_system" if kind == "name" else before)
    try:
        whole = torch.zeros(6).share_memory_()
    finally:
        torch.multiprocessing.set_sharing_strategy(before)
    views = {
        "view": whole[2::2],
        "array": whole.numpy()[1:],
        "parameter": torch.nn.Parameter(whole, requires_grad=False),
    }
    assert_shared(views.get(kind, whole))


def test_multiprocessings_arrays_stay_shared():
    assert_shared(SPAWN.Array("i", 2))
    assert_shared(FORK.RawArray("i", 2))
    assert_shared(np.frombuffer(FORK.RawArray("d", 2)))


def test_a_block_of_shared_memory_stays_shared_and_outlives_the_workers():
    block = shared_memory.SharedMemory(create=True, size=16)
    try:
        assert_shared(block, lambda block: block.buf)
        block.buf[:] = bytes(16)
        assert_shared(np.ndarray(2, np.int32, block.buf, 8))
    finally:
        block.unlink()


@pytest.mark.parametrize(
    "make", [lambda: FORK.Value("i"), lambda: np.frombuffer(mmap.mmap(-1, 8))], ids=["value", "map"]
)
def test_what_only_forks_can_share_is_refused(make):
    shared = make()
    with pytest.raises(fl.ArgumentError, match=r'shared.* in .*forks.*start_method="fork"'):
        mapped(lambda _: shared is None, 1, "spawn")


@pytest.mark.slow
def test_a_service_follows_shared_memory_and_refuses_shared_objects(service):
    import torch

    raw = FORK.RawArray("d", [3, 4])
    for shared in (np.frombuffer(raw), torch.tensor([3, 4]).share_memory_()):
        pipe = fl.source([0, 1]).map(shared.__getitem__).map(int)
        with fl.Loader(pipe, address=service) as loader:
            assert list(loader) == [3, 4]
            shared[0] = 5
            assert list(loader) == [5, 4]
    with pytest.raises(fl.ArgumentError, match="shared with a service"):
        list(fl.Loader(fl.source([0]).map(lambda n: raw[n]), address=service))
