"""A shared job, and any job's sequencer, while real processes are killed and stopped."""

import contextlib
import os
import pwd
import signal
import socket
import stat
import sys
from itertools import islice

import numpy as np
import psutil
import pytest
from real_processes import SUPPORT, descendants, running, wait_for_exit, wait_until
from sharing import (
    PIPES,
    calls,
    clients,
    files_in,
    history,
    job_named,
    noted,
    ranks,
    report,
    unshared,
)

import feedline as fl
from feedline.coordinator.lane import BUDGET_BYTES
from feedline.protocol import addresses
from feedline.service.sequencer import WINDOW_BYTES

pytestmark = pytest.mark.usefixtures("own_tmpdir")
slow = pytest.mark.slow
OWN = {"share": "job", "workers": 2, "prefetch": 4}
KIND = "with maps after the split"
PIPE = PIPES[KIND]()
KILL, STOP = signal.SIGKILL, signal.SIGSTOP
TRAINER = f"""
import sys
sys.path.insert(0, {str(SUPPORT)!r})
import feedline as fl, sharing
loader = fl.Loader(sharing.PIPES[{KIND!r}](), rank=2, world_size=3, **{OWN!r})
next(stream := iter(loader))
print("started", flush=True)
sys.stdin.read()
"""


def process_of(role):
    pool = psutil.Process(report()["pools"][0]["pid"])
    if role in ("sequencer", "worker"):
        return psutil.Process(wait_until(lambda: job_named("job")[f"{role}s"])[0]["pid"])
    return {"pool": pool, "coordinator": pool.parent(), "job process": pool.children()[0]}[role]


def read_with(loaders, events):
    """Each loader's epoch, with a function called after each of some steps."""
    steps = []
    for number, step in enumerate(zip(*map(history, loaders), strict=True), 1):
        steps.append(step)
        events.get(number, lambda: None)()
    return list(map(list, zip(*steps, strict=True)))


@contextlib.contextmanager
def trainer():
    """Rank 2 of 3 in a process of its own, which has taken one batch."""
    with running(sys.executable, "-c", TRAINER) as process:
        assert process.stdout.readline() == "started\n", process.stderr.read()
        yield process


def test_the_streams_go_on_after_each_process_is_killed(own_tmpdir):
    before, roles = descendants(), ["sequencer", "worker", "coordinator"]
    events = {2 + 10 * n: lambda role=role: process_of(role).kill() for n, role in enumerate(roles)}
    with clients(PIPE, ranks(2), **OWN) as loaders:
        assert [read_with(loaders, events)] == unshared(PIPE, ranks(2))
    assert not descendants() - before and not files_in(own_tmpdir)


@slow
@pytest.mark.parametrize(
    ("number", "role"),
    [(KILL, "pool"), (KILL, "job process"), (STOP, "sequencer"), (STOP, "coordinator")],
)
def test_the_streams_go_on_after_a_fault(number, role, own_tmpdir):
    started = []

    def strike():
        started.extend(process_of("coordinator").children(recursive=True))
        process_of(role).send_signal(number)

    with clients(PIPE, ranks(2), **OWN) as loaders:
        found = [read_with(loaders, {3: strike}), read_with(loaders, {})]
    assert found == unshared(PIPE, ranks(2), 2) and not files_in(own_tmpdir)
    wait_for_exit(started)


@slow
def test_a_job_process_may_die_many_times_if_batches_come_in_between():
    with clients(PIPE, ranks(2), **OWN) as loaders:
        found = []
        for _ in range(5):
            found.append(read_with(loaders, {}))
            old = [process_of("sequencer"), process_of("worker")]
            process_of("job process").kill()
            wait_for_exit(old)
    assert found == unshared(PIPE, ranks(2), 5)


@pytest.mark.parametrize(
    "ending", ["killed", *(pytest.param(e, marks=slow) for e in ("stopped", "done"))]
)
@pytest.mark.slow
def test_the_others_go_on_without_the_client_that_started_the_job(ending, own_tmpdir):
    with trainer() as first, clients(PIPE, ranks(3)[:2], **OWN) as loaders:
        started = descendants(first.pid)
        end = {
            "killed": first.kill,
            "stopped": lambda: first.send_signal(STOP),
            "done": first.stdin.close,
        }[ending]
        found = [read_with(loaders, {3: end})]
        if ending != "stopped":
            wait_for_exit(started)
        found.append(read_with(loaders, {}))
    assert found == unshared(PIPE, ranks(3)[:2], 2)
    wait_for_exit(started)
    assert not files_in(own_tmpdir)


@slow
@pytest.mark.parametrize("number", [KILL, signal.SIGTERM])
def test_nothing_remains_after_the_last_client_is_killed(number, own_tmpdir):
    with trainer() as first, trainer() as last:
        started = descendants(first.pid)
        assert len(started) == 6 and not descendants(last.pid) and len(files_in(own_tmpdir)) == 2
        first.send_signal(number)
        last.send_signal(number)
        wait_for_exit(started)
    assert not files_in(own_tmpdir)


@slow
def test_closing_removes_the_files_of_a_service_that_was_killed(own_tmpdir):
    with fl.Loader(PIPE, **OWN) as loader:
        next(iter(loader))
        started = [coordinator := process_of("coordinator"), *coordinator.children(recursive=True)]
        coordinator.kill()
        wait_for_exit(started)
        assert len(files_in(own_tmpdir)) == 2
    assert not files_in(own_tmpdir)


@slow
@pytest.mark.parametrize("kind", list(PIPES)[:2])
def test_an_unshared_loader_goes_on_after_its_sequencer_is_killed(kind, caplog):
    def kill():
        (job,) = wait_until(lambda: [j for j in report(address)["jobs"] if j["sequencers"]])
        psutil.Process(job["sequencers"][0]["pid"]).kill()

    with fl.Loader(pipe := PIPES[kind](), workers=1, prefetch=4) as loader:
        address = loader._executor.service.endpoint.url
        found = [read_with([loader], dict.fromkeys(range(2, 60, 12), kill)) for _ in range(2)]
    assert found == unshared(pipe, [{}], 2)
    assert "Sequencer" in caplog.text and "SIGKILL" in caplog.text


@slow
def test_a_sequencer_that_dies_again_and_again_ends_in_an_error():
    trainer_pid = os.getpid()

    class Fatal:
        """It kills the first process to unpickle it, which is the sequencer."""

        def __reduce__(self):
            assert os.getpid() != trainer_pid
            return signal.raise_signal, (KILL,)

    numbers = fl.source(range(999)).map(lambda n: Fatal() if n == 500 else n).filter(bool)
    with (
        fl.Loader(numbers.skip(0).shuffle(buffer_size=5).batch(2), workers=1) as loader,
        pytest.raises(fl.FeedlineError, match=r"8 sequencers died in a row.*SIGKILL"),
    ):
        list(loader)


def resident_bytes(processes):
    return sum(process.memory_full_info().pss for process in processes)


@slow
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_client_that_stops_reading_holds_bounded_memory_and_stalls_nobody(is_streamed, tmp_path):
    size, steps = 1 << 20, 1500
    rows = fl.source(range(10**6)).map(noted(tmp_path / "log"))
    rows = rows.map(lambda n: np.full(size // 8, n))
    rows = rows.filter(lambda row: True).skip(0).shuffle(buffer_size=1) if is_streamed else rows
    with clients(rows.batch(1).collate(), ranks(2), share="job", workers=2) as (idle, busy):
        assert next(stream := iter(idle))[0, 0] == 0
        labels = [int(batch[0, -1]) for batch in islice(busy, steps)]
        assert labels == list(range(1, 2 * steps, 2))
        used = resident_bytes(process_of("coordinator").children(recursive=True))
        assert used < WINDOW_BYTES + 5 * BUDGET_BYTES < steps * size / 2
        assert calls(tmp_path / "log").total() < 2 * steps + 1000
        assert [int(batch[0, -1]) for batch in islice(stream, 200)] == list(range(2, 402, 2))


def as_nobody(action):
    """Whether a fork of this process can do it, as another user."""
    if not (pid := os.fork()):
        try:
            os.setgid((nobody := pwd.getpwnam("nobody")).pw_gid)
            os.setuid(nobody.pw_uid)
            action()
            os._exit(0)
        except PermissionError:
            os._exit(1)
        finally:
            os._exit(2)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, 1)
    return code == 0


@slow
@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")
@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_another_user_can_neither_join_nor_take_a_name(own_tmpdir):
    own_tmpdir.chmod(0o777 | stat.S_ISVTX)
    taken = own_tmpdir / f"feedline-{os.getuid()}"
    assert as_nobody(lambda: taken.mkdir(0o700))
    with fl.Loader(PIPE, **OWN) as loader:
        assert [[list(history(loader))]] == unshared(PIPE, [{}])
        (endpoint,) = addresses.shared_endpoints()
        assert endpoint.path.parent != taken and not files_in(taken)
        assert not as_nobody(lambda: socket.socket(socket.AF_UNIX).connect(str(endpoint.path)))
        assert not as_nobody(endpoint.path.unlink)
        assert not as_nobody(lambda: open(f"{endpoint.path}.lock", "ab").close())
        assert not as_nobody(lambda: endpoint.path.parent.rename(own_tmpdir / "moved"))

        def look_for_own():
            assert addresses.shared_endpoint("job") != endpoint
            assert addresses.shared_endpoints() == []

        assert as_nobody(look_for_own)
