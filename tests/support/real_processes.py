"""Starting and watching real processes."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

# The scripts that tests run, and the modules that those import.
SUPPORT = Path(__file__).parent
FEEDLINE = (sys.executable, "-m", "feedline.cli")


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_exit(processes):
    assert processes
    wait_until(lambda: not any(map(is_alive, processes)))


def descendants(pid=None):
    return set(psutil.Process(pid).children(recursive=True))


@contextlib.contextmanager
def running(*command, **environment):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    with subprocess.Popen(
        command, text=True, env=environment, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def serving(*options, **environment):
    with running(*FEEDLINE, "serve", *options, **environment) as process:
        assert process.stdout.readline().startswith("Serving at "), process.stderr.read()
        yield process


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


def torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"--nproc-per-node={ranks} --master-addr=127.0.0.1 --master-port={port}"
    return [sys.executable, "-m", "torch.distributed.run", *options.split()]


def workers_of(before):
    """The workers of the loaders that this process has started since `before = descendants()`."""
    return [process for process in descendants() - before if process.ppid() != os.getpid()]


def kill_coordinator(loader):
    loader._executor.service._children[0]._process.kill()
