"""Pools that size themselves, with real processes."""

import errno
import json
import os
import random
import subprocess
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from real_processes import FEEDLINE, descendants, serving, wait_until, workers_of
from scripts import run_script
from support import frozen

import feedline as fl
from feedline.cli import main
from feedline.cli.status import _share_waited
from feedline.client import advice
from feedline.client.stats import Stats
from feedline.coordinator.core import Coordinator, Received
from feedline.protocol import addresses, messages, sockets, system
from feedline.protocol.totals import Totals
from feedline.service import launch
from feedline.workers import local_sizing, pool, sizing, supervisor
from feedline.workers.job import TASK_EDGES
from feedline.workers.sizing import Limit


@pytest.fixture
def quick(monkeypatch):
    """Short windows, a pool of 2 to 5, and idle CPUs however busy this machine is."""
    monkeypatch.setattr(system, "unused_cpu_seconds", lambda: {"cpus": 1e3 * time.monotonic()})
    monkeypatch.setattr("feedline.client.loader._REPORT_SECONDS", 0.05)
    for name in ("_WINDOW_SECONDS", "_IDLE_SECONDS", "_FIRST_PAUSE_SECONDS"):
        monkeypatch.setattr(sizing, name, 0.3)
    monkeypatch.setattr(sizing, "_MOST_WORKERS", 5)
    monkeypatch.setattr(launch, "default_workers", lambda is_shared: 2)


def reads(seconds):
    def read(n):
        time.sleep(seconds)
        return np.full(3000, n + random.random())

    return fl.source(range(100_000)).shuffle().map(read).batch(2).collate()


class Trainer:
    """Checks each batch against those of a loader without workers."""

    def __init__(self, loader, **place):
        self._pairs = zip(loader, fl.Loader(reads(0), workers=0, **place), strict=True)

    def train_until(self, condition, step=0.0):
        def after_a_step():
            batch, expected = next(self._pairs)
            assert frozen(batch) == frozen(expected)
            time.sleep(step)
            return condition()

        deadline = time.monotonic() + 60
        while not after_a_step():
            assert time.monotonic() < deadline, "the condition never came true"

    def train(self, steps):
        for _ in range(steps):
            self.train_until(lambda: True)


def workers_at(endpoint):
    return sum(len(job["workers"]) for job in sockets.fetch_report(endpoint)["jobs"])


def grow_and_shrink(loader):
    trainer = Trainer(loader)
    trainer.train(1)
    count = partial(workers_at, loader._executor.service.endpoint)
    trainer.train_until(lambda: count() > 2)
    trainer.train(20)
    trainer.train_until(lambda: count() == 2, step=0.2)
    trainer.train(20)


@pytest.mark.slow
@pytest.mark.parametrize("start_method", [None, "fork"])
def test_the_stream_is_the_same_while_a_loaders_pool_grows_and_shrinks(quick, start_method, caplog):
    with fl.Loader(reads(0.03), start_method=start_method) as loader:
        grow_and_shrink(loader)
    assert caplog.messages == []


@pytest.mark.slow
def test_the_stream_is_the_same_while_a_services_pool_grows_and_shrinks(quick, private_folder):
    address = f"ipc://{private_folder}/s"
    with serving("--bind", address, "--workers", "0"):
        workers = pool.Pool(addresses.resolve(address), 2, is_auto=True)
        thread = threading.Thread(target=workers.run, daemon=True)
        thread.start()
        try:
            with fl.Loader(reads(0.03), address=address) as loader:
                grow_and_shrink(loader)
        finally:
            workers.drain()
            thread.join()


@pytest.mark.slow
def test_a_pool_that_ranks_share_grows_for_them_and_keeps_their_streams(tmp_path, monkeypatch):
    # The pool is sized in a process of its own, which a patch here wouldn't reach.
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nfrom feedline.protocol import system\n"
        "from feedline.workers import sizing\n"
        "system.unused_cpu_seconds = lambda: {'cpus': 1e3 * time.monotonic()}\n"
        "sizing._WINDOW_SECONDS = sizing._FIRST_PAUSE_SECONDS = 0.3\nsizing._MOST_WORKERS = 5\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(os.getpid()))
    monkeypatch.setattr("feedline.client.loader._REPORT_SECONDS", 0.05)
    monkeypatch.setattr(launch, "default_workers", lambda is_shared: 2)
    places = [{"rank": rank, "world_size": 2} for rank in range(2)]
    first, second = (fl.Loader(reads(0.03), share=True, **place) for place in places)
    with first, second:
        one, other = Trainer(first, **places[0]), Trainer(second, **places[1])
        endpoint = first._executor.service.endpoint
        one.train_until(lambda: other.train(1) or workers_at(endpoint) > 2)
        one.train(20)
        other.train(20)
        (job,) = sockets.fetch_report(endpoint)["jobs"]
        assert len(job["clients"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("most_forks", [2, 3])
def test_a_pool_that_is_refused_a_process_goes_on(quick, most_forks, monkeypatch, caplog):
    def fork(real=os.fork, trainer=os.getpid()):  # noqa: B008
        if os.getpid() != trainer and len(psutil.Process().children()) >= most_forks:
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        return real()

    monkeypatch.setattr(os, "fork", fork)
    monkeypatch.setattr(sizing, "_FIRST_PAUSE_SECONDS", 1000)
    with fl.Loader(reads(0.03), start_method="fork") as loader:
        trainer, service = Trainer(loader), loader._executor.service
        trainer.train(1)
        wait_until(lambda: service._pool_size.running[0])
        first_worker = service._pool_size.running[1]
        trainer.train_until(lambda: service._sizing.sizer.limit is Limit.PROCESSES)
        trainer.train_until(lambda: workers_at(service.endpoint) == 2)
        trainer.train(10)
        assert service._pool_size.running == (2, first_worker)
    assert caplog.messages == []


@pytest.mark.slow
def test_a_resting_loader_gives_back_added_workers_and_grows_again(quick, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_REST_SECONDS", 1)
    with fl.Loader(reads(0.03), start_method="fork") as loader:
        trainer = Trainer(loader)
        count = partial(workers_at, loader._executor.service.endpoint)
        trainer.train_until(lambda: count() > 2)
        wait_until(lambda: count() == 2)
        trainer.train_until(lambda: count() > 2)
        loader.scale(3)
        trainer.train_until(lambda: count() == 3)
        time.sleep(2)
        assert count() == 3
    assert caplog.messages == []


def test_a_worker_in_one_long_task_is_not_idle(monkeypatch):
    monkeypatch.setattr(os, "wait4", lambda *_: (0, 0, None))
    worker, seen = supervisor.WatchedWorker(0, None), []
    for edges in (0, 1, 1, 2, 2, 2, 4):
        worker.call_marker[TASK_EDGES] = edges
        worker.has_ended(1)
        seen.append(worker.idle_seconds)
    worker.close()
    assert seen == [1, 0, 0, 0, 1, 2, 0]


@pytest.mark.slow
@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_given_count_stays_and_the_loader_says_what_binds(quick, is_scaled, monkeypatch, caplog):
    monkeypatch.setattr(advice, "_SPAN_SECONDS", 0.3)
    before = descendants()
    with fl.Loader(reads(0.03), workers=None if is_scaled else 1) as loader:
        trainer = Trainer(loader)
        trainer.train(1)
        if is_scaled:
            loader.scale(1)
        trainer.train_until(lambda: loader._executor.service._sizing.sizer.limit is Limit.COUNT)
        trainer.train_until(lambda: caplog.messages)
        trainer.train(15)
        wait_until(lambda: len(workers_of(before)) == 1)
    (message,) = caplog.messages
    assert "map(read)" in message


@pytest.mark.slow
def test_status_shows_an_automatic_pool_and_the_share_of_time_waited(private_folder):
    address = f"ipc://{private_folder}/s"

    def run(*words):
        return subprocess.check_output([*FEEDLINE, *words, "--connect", address], text=True)

    with serving("--bind", address, "--workers", "auto"):
        with fl.Loader(reads(0.03), address=address) as loader:
            Trainer(loader).train(1)
            shown = run("status")
        assert f"auto, from {system.usable_cpus()}" in shown
        assert "Waiting" in shown and "%" in shown
        run("scale", "1")
        wait_until(lambda: not json.loads(run("status", "--json"))["pools"][0]["auto"])


@pytest.mark.parametrize("value", ["many", "0", "1.5"])
def test_a_count_of_processes_is_a_number_or_auto(value):
    result = CliRunner().invoke(main, ["worker", "--processes", value])
    assert result.exit_code == 2 and "--processes" in result.output


@pytest.mark.slow
@pytest.mark.parametrize("workers", [(3, 2), (0, 2), (1, 2, 3), (1, None)])
def test_a_clusters_bounds_are_checked(workers):
    from feedline.ray import Cluster

    with pytest.raises(fl.errors.ArgumentError, match="workers"):
        Cluster(workers)


def test_top_shows_the_share_since_its_last_view():
    then = {"host": "h", "pid": 1, "rank": 0, "waited": 9.0, "elapsed": 10.0}
    now, job = then | {"waited": 9.5, "elapsed": 12.0}, {"name": "job", "clients": [then]}
    assert _share_waited(job, now, {"jobs": [job]}) == "25%"
    assert _share_waited(job, then, {"jobs": [job]}) == "90%"


def test_only_automatic_pools_hear_of_the_demand_of_all_a_jobs_loaders():
    core = Coordinator()
    core.handle(Received(b"fixed", messages.PoolReady("host", 1, 1, 1)))
    core.handle(Received(b"auto", messages.PoolReady("host", 2, 1, 2, is_auto=True)))
    core.handle(Received(b"worker", messages.WorkerReady("job", "host", 3, 1, 0, 0)))
    for client, peer in enumerate([b"a", b"b"]):
        core.handle(Received(peer, messages.OpenJob("job", client=client, share="name")))
        core.handle(Received(peer, messages.Progress(0, 1, Totals(5.0, 5.0, 1, 1.0, 10, 1))))
    for peer in (b"a", b"b"):
        sent = core.handle(Received(peer, messages.Progress(0, 4, Totals(7.0, 6.0, 4, 2.0, 40, 2))))
    assert sent == [(b"auto", messages.Demand("job", 1, Totals(2.0, 1.0, 6, 2.0, 60, 2)), ())]


@pytest.mark.parametrize("limit", [*Limit, None])
@pytest.mark.parametrize(
    ("waits", "is_long"), [([20] * 9, True), ([3] * 9, False), ([30, 0] * 4, False)]
)
def test_advice_is_given_once_and_only_for_long_waiting(limit, waits, is_long, caplog):
    adviser, stats = advice.WaitAdvice(), Stats(1, 1, 1, {"map(a)": 1, "map(b%s)": 5}, 2, 0, 0)
    for span in range(len(waits) + 1):
        adviser.follow(Totals(30.0 * span, sum(waits[:span])), limit, lambda: stats)
    assert len(caplog.messages) == bool(is_long and limit)
    assert all("67%" in text and "map(b%s)" in text for text in caplog.messages)


@pytest.mark.parametrize(
    "files",
    [
        lambda used: {"cpu.max": "200000 100000", "cpu.stat": f"usage_usec {used * 10**6}\nx 1"},
        lambda used: {
            "cpu.cfs_quota_us": "200000",
            "cpu.cfs_period_us": "100000",
            "cpuacct.usage": str(used * 10**9),
        },
    ],
)
def test_a_spent_quota_leaves_no_cpus_on_an_idle_host(files, tmp_path, monkeypatch):
    def room_after(seconds, used):
        clock[0] += seconds
        for name, text in files(used).items():
            (tmp_path / name).write_text(text)
        return gauge and gauge.read(psutil.Process().pid, with_memory=False).cpus

    clock, gauge, times = [0.0], None, psutil.cpu_times()
    monkeypatch.setattr(system, "_cgroups", lambda controller: [tmp_path])
    monkeypatch.setattr(system, "affinity", lambda: set(range(8)))
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [times._replace(idle=clock[0])] * 8)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    room_after(0, 0)
    gauge = local_sizing.Gauge()
    assert room_after(10, used=10) == pytest.approx(0.75)
    assert room_after(10, used=30) == 0


@pytest.mark.slow
def test_a_pool_grows_no_further_than_its_descriptors_allow(tmp_path):
    script = """
import resource, time
import feedline as fl
from feedline.protocol import system
from feedline.service import launch

system.unused_cpu_seconds = lambda: {"cpus": 1e3 * time.monotonic()}
launch.default_workers = lambda is_shared: 4
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
with fl.Loader(fl.source(range(10**6)).map(lambda _: time.sleep(0.2)).map(bool)) as loader:
    for _ in loader:
        sizing = loader._executor.service._sizing
        if sizing.sizer.size > 4 and sizing._pool_size.running[0] == sizing.sizer.size:
            break
    assert sizing.sizer.size <= 16
"""
    run_script(tmp_path, script)
