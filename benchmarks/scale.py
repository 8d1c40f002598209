"""How far Feedline scales: `python -m benchmarks.scale`."""

import contextlib
import multiprocessing
import resource
import tempfile
import time
from collections import deque
from pathlib import Path

import click
import numpy as np
import psutil
import zmq

import feedline as fl
from benchmarks.timing import family_pss
from feedline.coordinator.core import Coordinator, Received
from feedline.coordinator.lane import TASK_SECONDS
from feedline.coordinator.server import serve_one_loader
from feedline.protocol import addresses, messages
from feedline.protocol.addresses import Endpoint
from feedline.protocol.sockets import Link
from feedline.workers.processes import Child

SECONDS = 3


def sleepers(workers: int, delay: float) -> float:
    """Samples a second, if each sleeps for `delay` seconds."""
    pipe = fl.source(range(10**9)).map(lambda n: time.sleep(delay) or n).batch(8).collate()
    with fl.Loader(pipe, workers=workers) as loader:
        batches = iter(loader)
        for _ in range(workers * 10):
            next(batches)
        # Whole rounds, since the workers finish their batches at about the same time.
        steps, began = workers * round(SECONDS / 8 / delay), time.perf_counter()
        samples = sum(len(next(batches)) for _ in range(steps))
        return samples / (time.perf_counter() - began)


def _sleep_alone(delay: float) -> float:
    time.sleep(1)  # until all have started
    count, began = round(SECONDS / delay), time.perf_counter()
    for _ in range(count):
        time.sleep(delay)
    return count / (time.perf_counter() - began)


def bare_sleepers(processes: int, delay: float) -> float:
    """The same without a loader: a machine wakes many sleepers less promptly than one."""
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        return sum(pool.map(_sleep_alone, [delay] * processes, 1))


def simulated(workers: int, result_bytes: int = 0) -> tuple[float, float]:
    """Tasks a second and CPU seconds a task of a real coordinator, whose workers answer at once.

    They are sockets in this process, over encrypted TCP, as those on other machines would be.
    """
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        addresses.write_key(key_file := Path(folder, "key"))
        local, key = addresses.endpoint_at(Path(folder, "socket")), addresses.read_key(key_file)
        tcp = Endpoint("tcp://127.0.0.1:0", str(key_file))
        stack.callback(Child("coordinator", serve_one_loader, folder, local, tcp).stop)
        (coordinator,) = psutil.Process().children()
        while not (listeners := coordinator.net_connections("tcp")):
            time.sleep(0.05)

        context, poller, payload = zmq.Context(), zmq.Poller(), bytes(result_bytes)
        context.set(zmq.MAX_SOCKETS, workers + 1)
        stack.callback(context.destroy, 0)
        for number in range(workers):
            socket = context.socket(zmq.DEALER)
            socket.curve_publickey, socket.curve_secretkey = key.peer_public, key.peer_secret
            socket.curve_serverkey = key.server_public
            socket.connect(f"tcp://127.0.0.1:{listeners[0].laddr.port}")
            socket.send(messages.encode(messages.WorkerReady("job", "host", number, 0, number, 0)))
            poller.register(socket, zmq.POLLIN)
        client = stack.enter_context(contextlib.closing(Link(local)))
        client.send(messages.OpenJob("job", (), ""))
        client.send(messages.Request(0, 0, 0, 10**15, 0, b""))

        def run(seconds: float) -> int:
            tasks, deadline = 0, time.perf_counter() + seconds
            while time.perf_counter() < deadline:
                for socket, _ in poller.poll(1):
                    for task, _ in messages.decode(socket.recv()):
                        if isinstance(task, messages.Task):
                            result = messages.Result(task.number, task.stop, 0, 0, TASK_SECONDS)
                            socket.send_multipart([messages.encode(result), payload], copy=False)
                while received := client.receive(0):
                    if isinstance(received[0], messages.Part):
                        client.send(messages.Taken(0, ()))
                        tasks += 1
            return tasks

        run(1 + workers / 500)
        began, cpu = time.perf_counter(), sum(coordinator.cpu_times()[:2])
        tasks = run(SECONDS)
        cpu = sum(coordinator.cpu_times()[:2]) - cpu
        return tasks / (time.perf_counter() - began), cpu / tasks


def core_seconds(workers: int, tasks: int = 50_000) -> float:
    """The CPU seconds a task of the coordinator's state machine alone, without sockets.

    Each answer comes alone, which is the dearest case.
    """
    core = Coordinator()
    for number in range(workers):
        ready = messages.WorkerReady("job", "host", number, 0, number, 0)
        core.handle(Received(b"%d" % number, ready))
    core.handle(Received(b"client", messages.OpenJob("job", (), "")))
    sent = deque(core.handle(Received(b"client", messages.Request(0, 0, 0, 10**15, 0, b""))))
    began = time.process_time()
    for _ in range(2 * tasks):
        peer, message, _ = sent.popleft()
        if isinstance(message, messages.Task):
            answer = messages.Result(message.number, message.stop, 0, 0, TASK_SECONDS)
        else:
            answer = messages.Taken(0, ())
        sent += core.handle(Received(peer, answer))
    return (time.process_time() - began) / tasks


def pss_with_eight_workers(rows: int) -> int:
    """The peak over two epochs, less this process's own copy of the array."""
    array = np.ones((rows, 1000), np.float32)
    with fl.Loader(fl.source(array).shuffle().batch(256).collate(), workers=8) as loader:
        readings = [family_pss() for _ in range(2) for n, _ in enumerate(loader) if n % 100 == 0]
        time.sleep(1)
        return max(*readings, family_pss()) - array.nbytes


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for delay in (0.01, 0.03):
        click.echo(f"Workers whose samples sleep for {delay * 1000:.0f} ms")
        speeds = {workers: sleepers(workers, delay) for workers in (1, 16, 64)}
        for workers, speed in speeds.items():
            share = speed / speeds[1] / workers
            click.echo(f"{workers:6}: {speed:8,.0f} samples/s, {share:.1%} of linear")
        share = bare_sleepers(64, delay) / bare_sleepers(1, delay) / 64
        click.echo(f"    64 processes that do nothing but sleep: {share:.1%} of linear")
    click.echo("One coordinator with simulated workers")
    for workers in (10, 100, 1000):
        rate, cost = simulated(workers)
        costs = f"{cost * 1e6:.0f} µs of CPU a task, {core_seconds(workers) * 1e6:.0f} in its core"
        click.echo(f"{workers:6}: {rate:8,.0f} tasks/s, {costs}")
    rate, cost = simulated(10, size := 10_000_000)
    click.echo(
        f"With results of 10 MB: {rate * size / 1e6:.0f} MB/s, {cost * 1e9 / size:.1f} CPU s/GB"
    )
    idle = pss_with_eight_workers(1)
    extra = pss_with_eight_workers(250_000) - idle
    click.echo(f"A 1 GB array with 8 workers: {extra / 1e9:.2f} GB beyond its owner and idle ones")


if __name__ == "__main__":
    main()
