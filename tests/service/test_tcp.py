"""The real commands over loopback TCP: keys, joining and leaving, restarts and scaling."""

import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import msgpack
import numpy as np
import psutil
import pytest
import zmq
from real_processes import FEEDLINE, descendants, running, serving, wait_for_exit, wait_until
from support import noisy, reference, stream_with

import feedline as fl
from feedline.protocol import addresses, messages, sockets
from feedline.workers import bundle


def command(*arguments):
    return subprocess.run([*FEEDLINE, *map(str, arguments)], capture_output=True, text=True)


class Service:
    """A coordinator on a free port, and pools that are stopped with it."""

    def __init__(self, stack, key):
        self.stack, self.key, self.address = stack, key, "tcp://127.0.0.1:0"
        self.start()

    def start(self):
        options = "--bind", self.address, "--key", self.key, "--workers", "0"
        self.coordinator = self.stack.enter_context(running(*FEEDLINE, "serve", *options))
        self.address = self.coordinator.stdout.readline().removeprefix("Serving at ").strip()
        self.options = "--connect", self.address, "--key", self.key

    def kill(self):
        self.coordinator.kill()
        self.coordinator.wait()

    def pool(self, processes=1, shared_memory=0):
        arguments = *FEEDLINE, "worker", *self.options, "--processes", str(processes)
        return self.stack.enter_context(running(*arguments, FEEDLINE_SHARED_MEMORY=shared_memory))

    def loader(self, pipe, **options):
        return fl.Loader(pipe, address=self.address, key=self.key, **options)

    def report(self):
        return sockets.ask(addresses.resolve(self.address, self.key), messages.AskStatus()).report

    def workers(self):
        return [worker for job in self.report()["jobs"] for worker in job["workers"]]


@pytest.fixture
def tcp(key):
    with contextlib.ExitStack() as stack:
        yield Service(stack, key)


def test_keygen_writes_a_private_file_once(tmp_path):
    path = tmp_path / "key"
    assert command("keygen", path).returncode == 0
    assert path.stat().st_mode & 0o777 == 0o600
    first = addresses.read_key(path)
    assert "File exists" in command("keygen", path).stderr
    assert addresses.read_key(path) == first


@pytest.mark.parametrize("content", ["", "{}", "[1]", '{"format": 1, "server": "x", "peer": 2}'])
def test_another_file_is_no_key(tmp_path, content):
    (tmp_path / "key").write_text(content)
    with pytest.raises(fl.ServiceError, match=r"not a Feedline key.*feedline keygen"):
        fl.Loader(noisy(), address="tcp://127.0.0.1:1", key=tmp_path / "key")


@pytest.mark.parametrize("arguments", [("serve", "--bind"), ("worker", "--connect")])
def test_tcp_without_a_key_is_refused(arguments):
    result = command(*arguments, "tcp://127.0.0.1:0")
    assert result.returncode == 1 and "feedline keygen FILE" in result.stderr


@pytest.mark.parametrize("wrong", ["server", "peer"])
@pytest.mark.slow
def test_a_wrong_key_gets_an_error_and_runs_nothing(tcp, tmp_path, wrong):
    tcp.pool()
    content = json.loads((tmp_path / "key").read_text())
    (other := tmp_path / "other").touch(0o600)
    other.write_text(json.dumps(content | {wrong: zmq.curve_keypair()[1].decode()}))
    marker = tmp_path / "ran"
    pipe = fl.source([1]).map(lambda _: marker.touch())
    with pytest.raises(fl.ServiceError, match="probably not its key"):
        list(fl.Loader(pipe, address=tcp.address, key=other))
    result = command("worker", "--connect", tcp.address, "--key", other)
    assert result.returncode == 1 and "probably not its key" in result.stderr
    assert not marker.exists()
    assert (tcp.report()["jobs"], len(tcp.report()["pools"])) == ((), 1)


def test_a_peer_without_curve_gets_no_answer(tcp):
    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 0
        plain.connect(tcp.address)
        plain.send(messages.encode(messages.OpenJob("job", (), "")))
        plain.send(messages.encode(messages.AskStatus()))
        assert not plain.poll(500)
    assert tcp.report()["jobs"] == ()


def test_malformed_messages_leave_the_coordinator_running(tcp):
    tcp.pool()
    endpoint, rng = addresses.resolve(tcp.address, tcp.key), random.Random(0)
    with socket.create_connection(endpoint.host_and_port) as stranger:
        stranger.sendall(rng.randbytes(5000))
    with contextlib.closing(sockets.Link(endpoint)) as link:
        link._send([msgpack.packb((messages.VERSION + 1, "AskStatus"))])
        with pytest.raises(fl.FeedlineError, match="Install the same release"):
            wait_until(lambda: link.receive(1))
        for _ in range(200):
            link._send([rng.randbytes(rng.randrange(40))])
        link.send(messages.OpenJob("odd", (), ""))
        link.send(messages.Request(0, -5, 9, -9, -1, b"", 0, -3))
        link.send(messages.Taken(7, (-1, 10**15)))
        link.send(messages.Result(0, 1, 1, 1, 1.0))
        with tcp.loader(noisy(20)) as loader:
            assert stream_with(loader, {}) == reference(noisy(20))


def test_workers_join_and_are_drained_mid_epoch(tcp, caplog):
    first = tcp.pool(2)

    def join():
        tcp.pool()
        wait_until(lambda: len(tcp.workers()) == 3)

    def drain():
        family = descendants(first.pid)
        first.terminate()
        assert first.wait(20) == 0
        wait_for_exit(family)

    with tcp.loader(noisy(), prefetch=4) as loader:
        assert stream_with(loader, {10: join, 30: drain}) == reference(noisy())
        assert [job["retries"] for job in tcp.report()["jobs"]] == [0]
    assert caplog.records == []


@pytest.mark.slow
def test_workers_may_start_first_and_all_return_to_a_restarted_coordinator(tcp):
    tcp.kill()
    assert "Waiting for" in tcp.pool(2).stdout.readline()
    tcp.start()
    pipe = noisy()
    with tcp.loader(pipe, prefetch=4) as loader:
        assert stream_with(loader, {10: lambda: (tcp.kill(), tcp.start())}) == reference(pipe)


@pytest.mark.parametrize("shared_memory", [0, 1])
def test_a_worker_on_the_clients_host_uses_slots(tcp, shared_memory, monkeypatch):
    # Or else the coordinator or the client would put the batch into its slot.
    monkeypatch.setenv("FEEDLINE_SHARED_MEMORY", "0")
    tcp.kill()
    tcp.start()
    tcp.pool(shared_memory=shared_memory)
    with tcp.loader(noisy()) as loader:
        batch = next(iter(loader))
        address = batch.ctypes.data
        areas = psutil.Process().memory_maps(grouped=False)
        spans = [
            [int(end, 16) for end in a.addr.split("-")] for a in areas if "feedline-" in a.path
        ]
        assert any(start <= address < stop for start, stop in spans) == bool(shared_memory)


@pytest.mark.slow
def test_the_scale_command_resizes_a_pool_mid_epoch(tcp):
    tcp.pool()

    def scale_to(count):
        assert command("scale", count, *tcp.options).returncode == 0
        wait_until(lambda: len(tcp.workers()) == count)

    with tcp.loader(noisy(), prefetch=4) as loader:
        events = {10: lambda: scale_to(3), 30: lambda: scale_to(1)}
        assert stream_with(loader, events) == reference(noisy())
    tcp.pool()
    wait_until(lambda: len(tcp.report()["pools"]) == 2)
    assert "--pid" in command("scale", 2, *tcp.options).stderr


@pytest.mark.parametrize("start_method", [None, "fork"])
def test_a_loader_scales_its_own_workers_mid_epoch(start_method):
    before = descendants()

    def scale_to(count):
        loader.scale(count)
        wait_until(lambda: len(descendants() - before) == 2 + count)

    with fl.Loader(noisy(), workers=1, prefetch=4, start_method=start_method) as loader:
        events = {10: lambda: scale_to(3), 30: lambda: scale_to(1)}
        assert stream_with(loader, events) == reference(noisy())
    with pytest.raises(fl.ArgumentError, match="workers=1"):
        fl.Loader(noisy(), workers=0).scale(2)


def test_one_jobs_crash_or_stall_leaves_another_alone(tcp, tmp_path):
    pool, marker = tcp.pool(), tmp_path / "stalled"
    stall = fl.source(range(3)).map(lambda n: n and (marker.touch(), time.sleep(600)))
    crash = fl.source(range(3)).map(lambda n: os.kill(os.getpid(), signal.SIGKILL))
    with tcp.loader(noisy(), prefetch=4) as good, tcp.loader(stall) as stalled:

        def disturb():
            next(iter(stalled))
            wait_until(marker.exists)
            with tcp.loader(crash) as crashing, pytest.raises(fl.SampleError):
                list(crashing)

        assert stream_with(good, {10: disturb}) == reference(noisy())
        family = descendants(pool.pid)
    wait_for_exit(family)


def test_ranks_share_one_service(tcp):
    tcp.pool()
    pipe = fl.source(range(40)).shuffle().batch(5)
    with (
        tcp.loader(pipe, rank=0, world_size=2) as one,
        tcp.loader(pipe, rank=1, world_size=2) as two,
    ):
        assert sorted(n for a, b in zip(one, two, strict=True) for n in a + b) == list(range(40))


def test_modules_are_sent_along_as_they_are_now(tcp, tmp_path, monkeypatch):
    tcp.pool()
    package = tmp_path / "code" / "my_project"
    (package / "inner").mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "inner" / "steps.py").write_text("def double(n): return 2 * n")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def late(n):
        from my_project.inner import steps

        return steps.double(n)

    # The workers are on this machine, so the package is hidden from them while they load the job.
    real_pack = bundle.pack

    def pack_without_path(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", sys.path[1:])
            return real_pack(*arguments)

    monkeypatch.setattr(bundle, "pack", pack_without_path)
    pipe = fl.source(range(3)).map(late)
    with tcp.loader(pipe) as loader, pytest.raises(fl.SampleError) as caught:
        list(loader)
    assert "my_project" in str(caught.value)
    assert f"on {socket.gethostname()}" in str(caught.value)
    for factor in (2, 30):
        (package / "inner" / "steps.py").write_text(f"def double(n): return {factor} * n")
        with tcp.loader(pipe, modules=["my_project"]) as loader:
            assert list(loader) == [0, factor, 2 * factor]


def test_another_python_is_refused_before_any_code_is_loaded(tcp, tmp_path, monkeypatch):
    class Loud:
        def __call__(self, n):
            return n

        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "loaded"),)

    tcp.pool()
    monkeypatch.setattr(bundle, "_PYTHON", "3.99")
    loader = tcp.loader(fl.source([1]).map(Loud()))
    with loader, pytest.raises(fl.ServiceError, match=r"The client runs Python 3\.99"):
        list(loader)
    assert not (tmp_path / "loaded").exists()


def test_an_array_past_the_limit_is_refused(tcp):
    huge = np.zeros(sockets.LONGEST_FRAME + 1, np.uint8)
    with pytest.raises(fl.FeedlineError, match="the limit is 2 GiB"):
        next(iter(tcp.loader(fl.source(huge))))


@pytest.mark.slow
def test_a_workers_array_past_the_limit_is_refused_without_a_traceback(tcp):
    pipe = fl.source([sockets.LONGEST_FRAME + 1]).map(lambda size: np.zeros(size, np.uint8))
    tcp.pool()
    with tcp.loader(pipe) as loader, pytest.raises(fl.ServiceError, match=r"^An array of .* 2 GiB"):
        next(iter(loader))


@pytest.mark.slow
def test_top_shows_a_busy_job_and_keeps_its_name_as_text(tcp):
    def spin(n):
        return sum(range(100_000))

    spin.__name__ = "[red]\x1b"
    pool = tcp.pool()
    with tcp.loader(fl.source(range(10**6)).map(spin)) as loader:
        batches = iter(loader)
        next(batches)
        with running(*FEEDLINE, "top", "--once", *tcp.options, COLUMNS=200) as top:
            while top.poll() is None:
                next(batches)
            view = top.stdout.read()
    assert str(pool.pid) in view
    row = re.search(r"\n\w{12} +1 +(\d+) +[\d.]+ \w+ +(\d+)% +([\d.]+) MB +0 +(.*)", view)
    assert row, view
    assert min(map(float, row.groups()[:3])) > 0
    assert row[4].strip() == r"source > map([red]\x1b)"


@pytest.mark.slow
def test_metrics(private_folder):
    from prometheus_client.parser import text_string_to_metric_families

    address = f"ipc://{private_folder}/s"
    with serving("--bind", address, "--workers", "1", "--metrics", "127.0.0.1:0") as serve:
        url = serve.stdout.readline().split()[-1]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def scrape():
            with direct.open(url) as response:
                families = text_string_to_metric_families(response.read().decode())
            return {sample.name: sample.value for family in families for sample in family.samples}

        with fl.Loader(noisy(), address=address) as loader:
            list(loader)
            wait_until(lambda: scrape().get("feedline_bytes_total", 0) >= 240 * 3000 * 8)
            wait_until(lambda: scrape().get("feedline_memory_bytes", 0) > 1e6)
            assert (scrape()["feedline_workers"], scrape()["feedline_retries_total"]) == (1, 0)
    assert "HOST:PORT" in command("serve", "--bind", address, "--metrics", "9000").stderr


@pytest.mark.slow
def test_bulk_traffic_does_not_hold_up_control_traffic(tcp, caplog):
    tcp.pool(2)
    pipe = fl.source(range(12)).map(lambda n: np.full(40 << 20, n, np.uint8))
    with tcp.loader(pipe) as loader:
        for n, batch in enumerate(loader):
            assert batch[-1] == n
            assert [job["retries"] for job in tcp.report()["jobs"]] == [0]
    assert caplog.records == []
