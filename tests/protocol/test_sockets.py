"""No call on a socket waits for ever, whatever is at the other end."""

import contextlib
import json
import select
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zmq
from real_processes import FEEDLINE, SUPPORT, running, wait_until

import feedline as fl
from feedline.protocol import addresses, messages, sockets
from feedline.protocol.addresses import Endpoint
from feedline.workers import pool

# ZeroMQ's default high-water mark, at each end of a monitor's queue.
EVENTS_THAT_FIT = 2000


class Forwarder:
    """Like `ssh -L`, it accepts every connection, and closes it if there is no `target`."""

    def __init__(self):
        self.target, self.refused = None, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.target:
                    threading.Thread(target=self._relay, args=(near,), daemon=True).start()
                else:
                    near.close()
                    self.refused += 1

    def _relay(self, near):
        with near, socket.create_connection(self.target) as far, contextlib.suppress(OSError):
            while data := (end := select.select([near, far], [], [])[0][0]).recv(65536):
                (far if end is near else near).sendall(data)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@contextlib.contextmanager
def service_on_tcp(key, workers):
    options = "--bind", "tcp://127.0.0.1:0", "--key", key, "--workers", str(workers)
    with running(*FEEDLINE, "serve", *options) as process:
        yield "127.0.0.1", int(process.stdout.readline().rpartition(":")[2])


@pytest.mark.timeout(30)
def test_a_send_after_a_refused_handshake_returns_and_the_loss_is_reported(key, tmp_path):
    (other := tmp_path / "other").touch(0o600)
    peer = zmq.curve_keypair()[1].decode()
    other.write_text(json.dumps(json.loads(Path(key).read_text()) | {"peer": peer}))
    with (
        contextlib.closing(sockets.Hub([Endpoint("tcp://127.0.0.1:0", key)])) as hub,
        contextlib.closing(sockets.Link(Endpoint(hub.endpoints[0].url, str(other)))) as link,
    ):

        def has_lost_its_queue():
            assert hub.receive(0.01)[0] is None
            return not link._socket.poll(0, zmq.POLLOUT)

        wait_until(has_lost_its_queue)
        link.send(messages.AskStatus())
        link.send(messages.OpenJob("job", (), ""), [bytes(100_000)])
        with pytest.raises(sockets.LinkLost):
            link.receive(1)


# In a process of its own, since nothing interrupts a wait for ZeroMQ's lock.
UNREAD_EVENTS = f"""
import sys, time, warnings, zmq
from real_processes import wait_until
from test_sockets import Forwarder
from feedline.protocol import sockets
from feedline.protocol.addresses import Endpoint

def hurried(socket, url, connect=zmq.Socket.connect):
    socket.reconnect_ivl = 1
    return connect(socket, url)

zmq.Socket.connect = hurried
forwarders = Forwarder(), Forwarder()
closed, dropped = (sockets.Link(Endpoint(each.address, sys.argv[1])) for each in forwarders)
wait_until(lambda: all(each.refused > {EVENTS_THAT_FIT} for each in forwarders), 90)
time.sleep(0.1)
print("full", flush=True)
closed.close(0.25)
del dropped
"""


@pytest.mark.slow
def test_a_link_closes_after_more_lost_connections_than_its_monitor_holds(key):
    folders = [str(Path(__file__).parent), str(SUPPORT)]
    program = f"import sys; sys.path += {folders!r}\n{UNREAD_EVENTS}"
    with subprocess.Popen([sys.executable, "-c", program, key], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"full\n"
            assert process.wait(20) == 0
        finally:
            process.kill()


def test_a_forwarder_with_nothing_behind_it_is_waited_for_and_not_taken_for_a_wrong_key(key):
    def serve_later():
        before = forwarder.refused
        wait_until(lambda: forwarder.refused > before + 2)
        forwarder.target = target

    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as thread:
        forwarder = stack.enter_context(contextlib.closing(Forwarder()))
        target = stack.enter_context(service_on_tcp(key, workers=1))
        with pytest.raises(fl.ServiceError, match="No Feedline service is running"):
            sockets.ask(Endpoint(forwarder.address, key), messages.AskStatus())
        thread.submit(serve_later)
        with fl.Loader(fl.source(range(3)), address=forwarder.address, key=key) as loader:
            assert list(loader) == [0, 1, 2]


def test_a_pool_outwaits_a_forwarder_with_nothing_behind_it(key, monkeypatch):
    monkeypatch.setattr(pool, "_CHECK_SECONDS", 0.01)
    with contextlib.closing(Forwarder()) as forwarder, ThreadPoolExecutor() as thread:
        waiting = pool.Pool(Endpoint(forwarder.address, key), 1)
        run = thread.submit(waiting.run)
        try:
            wait_until(lambda: run.done() or forwarder.refused > 100)
        finally:
            waiting.drain()
        assert run.exception() is None


@pytest.mark.timeout(30)
def test_a_frozen_service_with_a_full_backlog_counts_as_running(private_folder):
    endpoint = addresses.endpoint_at(private_folder / "s")
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as first:
        listener.bind(str(endpoint.path))
        listener.listen(0)
        first.connect(str(endpoint.path))
        with pytest.raises(fl.ServiceError, match="already"):
            addresses.claim(endpoint)
        assert addresses.is_listening(endpoint)


@pytest.mark.slow
def test_ctrl_c_is_not_lost_while_small_messages_are_read(private_folder, monkeypatch):
    lost = []
    monkeypatch.setattr(sys, "unraisablehook", lost.append)
    endpoint = addresses.endpoint_at(private_folder / "s")
    with (
        contextlib.closing(sockets.Hub([endpoint])) as hub,
        contextlib.closing(sockets.Link(endpoint)) as link,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(
            signal.signal, signal.SIGPROF, signal.signal(signal.SIGPROF, signal.default_int_handler)
        )
        link.send(messages.Probe())
        while not (received := hub.receive(1)[0]):
            pass
        for _ in range(150):
            for _ in range(1000):
                hub.post(received[0], messages.Probe())
                hub.flush()
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_PROF, 1e-4)
                while not lost:
                    link.receive(0)
            assert not lost
