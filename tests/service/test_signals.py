"""Stops, suspensions, Ctrl-C and a scheduler's SIGTERM."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from real_processes import (
    FEEDLINE,
    SUPPORT,
    descendants,
    running,
    serving,
    wait_for_exit,
    wait_until,
    workers_of,
)
from support import noisy, reference, stream_with

import feedline as fl
from feedline.cli.status import fetch_report
from feedline.protocol import addresses, sockets
from feedline.service import launch
from feedline.workers.lifetime import STOPPED_SECONDS

PRELUDE = """
import json, signal, sys, time
import feedline as fl
signal.signal(signal.SIGINT, signal.default_int_handler)

class Slow:
    def __len__(self):
        return 400
    def __getitem__(self, index):
        time.sleep(0.01)
        return index

def make_loader(**options):
    if sys.argv[1:] == ["drop-in"]:
        from feedline.torch import DataLoader
        return DataLoader(Slow(), 4, num_workers=2, collate_fn=list)
    return fl.Loader(fl.source(Slow()).batch(4), workers=2, **options)
"""
both_loaders = pytest.mark.parametrize("kind", ["Loader", "drop-in"])


def trainer(script, *arguments, **environment):
    return running(sys.executable, "-c", PRELUDE + script, *arguments, **environment)


@pytest.mark.parametrize("victim", ["worker", "coordinator"])
@pytest.mark.slow
def test_a_process_that_stays_stopped_is_replaced(victim, caplog):
    before, stopped = descendants(), []

    def stop():
        workers = wait_until(lambda: len(found := workers_of(before)) == 2 and found)
        (coordinator,) = [p for p in descendants() - before if p.cmdline()[-2] == "coordinator"]
        stopped.append(workers[0] if victim == "worker" else coordinator)
        stopped[0].suspend()

    with fl.Loader(noisy(), workers=2, prefetch=4) as loader:
        assert stream_with(loader, {10: stop}) == reference(noisy())
        wait_for_exit(stopped)
    (line,) = caplog.messages
    assert "stayed stopped" in line


@pytest.mark.slow
def test_the_work_of_a_frozen_machine_goes_to_others_and_it_may_return(private_folder, caplog):
    address, family = f"ipc://{private_folder}/s", []

    def wait_for_workers(count):
        wait_until(
            lambda: len(fetch_report(addresses.resolve(address))["jobs"][0]["workers"]) == count
        )

    def freeze():
        wait_for_workers(2)
        family.extend([psutil.Process(pool.pid), *descendants(pool.pid)])
        for process in family:
            stack.callback(process.resume)
            process.suspend()

    def thaw():
        wait_for_workers(1)
        stack.close()
        wait_for_workers(2)

    with (
        serving("--bind", address, "--workers", "1"),
        running(*FEEDLINE, "worker", "--connect", address, "--processes", "1") as pool,
        fl.Loader(noisy(), address=address, prefetch=4) as loader,
        contextlib.ExitStack() as stack,
    ):
        assert stream_with(loader, {10: freeze, 40: thaw}) == reference(noisy())
    assert "are silent" in caplog.messages[0]


@pytest.mark.slow
def test_a_frozen_coordinator_ends_the_wait_but_a_slow_sample_does_not(private_folder, monkeypatch):
    monkeypatch.setattr(launch, "PATIENCE_SECONDS", 2)
    address = f"ipc://{private_folder}/s"
    pipe = fl.source(range(100)).map(lambda n: time.sleep(0 if n else 3)).batch(1)
    with (
        serving("--bind", address, "--workers", "1") as serve,
        fl.Loader(pipe, address=address, prefetch=2) as loader,
    ):
        next(batches := iter(loader))
        serve.send_signal(signal.SIGSTOP)
        with pytest.raises(fl.ServiceError, match="silent for 2 s"):
            list(batches)


@pytest.mark.slow
def test_suspending_the_whole_job_for_longer_than_any_limit_harms_nothing():
    script = """
batches = iter(make_loader(timeout=3))
seen = next(batches)
print(flush=True)
sys.stdin.read()
print(seen + sum(batches, []) == list(range(400)))
"""
    with trainer(script) as process:
        process.stdout.readline()
        wait_until(lambda: len(descendants(process.pid)) == 4)
        parents = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        workers = descendants(process.pid) - set(parents)
        # In this order the workers' supervisor sees them stopped, both before and after.
        for group, number, seconds in [
            (workers, signal.SIGSTOP, 0.5),
            (parents, signal.SIGSTOP, STOPPED_SECONDS),
            (parents, signal.SIGCONT, 0.5),
            (workers, signal.SIGCONT, 0),
        ]:
            for member in group:
                member.send_signal(number)
            time.sleep(seconds)
        assert process.communicate(timeout=60) == ("True\n", "")


@pytest.mark.parametrize(
    ("kind", "moment"),
    [*(("Loader", m) for m in ("start", "epoch", "close")), ("drop-in", "epoch")],
)
@pytest.mark.slow
def test_ctrl_c_gives_one_traceback_and_leaves_nothing(kind, moment, private_folder):
    script = f"""
from feedline.workers.processes import Child

def wait_for_ctrl_c(*_):
    print(flush=True)
    time.sleep(600)

def once(name, replacement):
    real = getattr(Child, name)
    def patched(self):
        setattr(Child, name, real)
        replacement(self)
    setattr(Child, name, patched)

if {moment == "start"}:
    from feedline.service.launch import EmbeddedService
    EmbeddedService._start_workers = wait_for_ctrl_c
loader = make_loader()
for step, _ in enumerate(loader):
    if step == 3 and {moment == "close"}:
        once("stop", wait_for_ctrl_c)
        loader.close()
    if step == 3:
        print(flush=True)
wait_for_ctrl_c()
"""
    with trainer(script, kind, TMPDIR=private_folder) as process:
        process.stdout.readline()
        family = descendants(process.pid)
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=20)
    wait_for_exit(family)
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n"), errors
    assert not list(private_folder.glob("feedline*"))


def test_a_loader_goes_on_after_an_interruption_within_a_message(monkeypatch):
    def send_half(self, frames):
        monkeypatch.undo()
        self._socket.send(frames[0], sockets._MORE)
        raise KeyboardInterrupt

    with fl.Loader(noisy(), workers=2, prefetch=2) as loader:
        next(iter(loader))
        state = loader.state_dict()
        monkeypatch.setattr(sockets.Link, "_send", send_half)
        with pytest.raises(KeyboardInterrupt):
            loader.load_state_dict(state)
        loader.load_state_dict(state)
        assert stream_with(loader, {}) == reference(noisy())[state["steps"] :]


@both_loaders
@pytest.mark.slow
def test_sigterm_to_every_process_lets_the_trainer_finish_and_save(kind):
    script = """
loader, states, seen = make_loader(), [], []
signal.signal(signal.SIGTERM, lambda *_: states.append(loader.state_dict()))
for step, batch in enumerate(loader):
    seen += batch
    if step == 5:
        print(flush=True)
        sys.stdin.readline()
resumed = make_loader()
resumed.load_state_dict(states[0])
print(json.dumps([seen, next(iter(resumed))]))
"""
    with trainer(script, kind) as process:
        process.stdout.readline()
        for member in [psutil.Process(process.pid), *descendants(process.pid)]:
            member.terminate()
        output, errors = process.communicate("\n", timeout=60)
    assert (json.loads(output), errors) == ([list(range(400)), [24, 25, 26, 27]], "")


@both_loaders
@pytest.mark.slow
def test_a_killed_trainer_takes_its_workers_and_their_children_along(kind, private_folder):
    script = """
import subprocess
Slow.__getitem__ = lambda self, index: index and subprocess.call(["sleep", "600"])
list(make_loader())
"""
    with trainer(script, kind, TMPDIR=private_folder) as process:
        wait_until(lambda: len(descendants(process.pid)) >= 5, 60)
        family = descendants(process.pid)
    wait_for_exit(family)
    assert not list(private_folder.glob("feedline*"))


def test_a_shared_service_drops_a_killed_trainers_job(private_folder):
    address = f"ipc://{private_folder}/s"
    script = "for _ in fl.Loader(fl.source(Slow())): print(flush=True); sys.stdin.read()"
    with serving("--bind", address, "--workers", "1") as serve:
        with trainer(script, FEEDLINE_ADDRESS=address) as process:
            process.stdout.readline()
            (pool,) = psutil.Process(serve.pid).children()
            family = descendants(pool.pid)
        wait_for_exit(family)
        assert fetch_report(addresses.resolve(address))["jobs"] == ()


def test_a_job_ends_with_its_loader_though_a_fork_holds_its_socket(private_folder):
    address = f"ipc://{private_folder}/s"
    script = """
import os
with fl.Loader(fl.source(Slow())) as loader:
    next(iter(loader))
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
print(flush=True)
os.wait()
"""
    with (
        serving("--bind", address, "--workers", "1"),
        trainer(script, FEEDLINE_ADDRESS=address) as process,
    ):
        process.stdout.readline()
        wait_until(lambda: fetch_report(addresses.resolve(address))["jobs"] == ())


def test_a_drained_pool_takes_along_what_its_workers_started(private_folder):
    address = f"ipc://{private_folder}/s"
    pipe = fl.source([0]).map(lambda _: subprocess.Popen(["sleep", "600"]).pid)
    with (
        serving("--bind", address, "--workers", "0"),
        running(*FEEDLINE, "worker", "--connect", address, "--processes", "1") as pool,
        fl.Loader(pipe, address=address) as loader,
    ):
        helper = psutil.Process(next(iter(loader)))
        pool.terminate()
        wait_for_exit([helper])


@pytest.mark.slow
def test_a_short_soak():
    command = sys.executable, SUPPORT / "soak.py", "--seconds=6", "--gap=0.4"
    result = subprocess.run(command, capture_output=True, text=True)
    assert "equal those of workers=0" in result.stdout, result.stderr
    assert "x kill" in result.stdout and "\nthreads " in result.stdout, result.stderr
