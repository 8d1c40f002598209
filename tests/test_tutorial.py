"""docs/tutorial.md, followed as a reader would: its files are saved, and its commands are run."""

import contextlib
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from real_processes import descendants, running, wait_for_exit, wait_until

PAGE = (Path(__file__).resolve().parent.parent / "docs" / "tutorial.md").read_text()
FILES = re.findall(r"^```python\n# (\S+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
# Each command, with the output that the page shows for it.
COMMANDS = re.findall(r"^```console\n\$ (.*?)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def started(command):
    """`env` reads a leading NAME=value as a shell does."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    return running(
        "env",
        *shlex.split(command),
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        PET_MASTER_ADDR="127.0.0.1",
        PET_MASTER_PORT=port,
    )


def rest_of(process):
    output = process.stdout.read()
    assert process.wait() == 0, process.stderr.read()[-6000:]
    return output


def output_of(command):
    with started(command) as process:
        return rest_of(process)


def first_lines(process):
    """Those up to the first checkpoint."""
    return process.stdout.readline() + process.stdout.readline()


def portable(output):
    """Without the numbers that depend on the machine."""
    return re.sub(r"(?<=process )\d+|(?<=\.\d)\d+", "", output)


def results(output):
    return [line for line in output.splitlines() if line.startswith(("Epoch", "Sum"))]


@pytest.mark.slow
def test_every_run_ends_with_the_same_weights(tmp_path, own_tmpdir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(FILES) == PAGE.count("```python")
    for name, code in FILES:
        Path(name).write_text(code)
    _install, look, whole, killed, kill, resumed, serve, served, worker, status = (
        command for command, _ in COMMANDS
    )
    shown = [portable(output) for _, output in COMMANDS]

    assert portable(output_of(look)) == shown[1]
    unbroken = output_of(whole)
    assert portable(unbroken) == shown[2]

    with started(killed) as run:
        beginning = first_lines(run)
        assert portable(beginning) == shown[3]
        processes = descendants(run.pid)
        rank = re.search(r"process (\d+)", beginning)[1]
        subprocess.run(re.sub(r"\d+$", rank, kill), shell=True, check=True)
        before_kill = beginning + run.stdout.read()
        assert run.wait() != 0
    wait_for_exit(processes)
    after_kill = output_of(resumed)
    assert results(before_kill + after_kill) == results(unbroken)
    assert portable(after_kill) == shown[5]

    with contextlib.ExitStack() as stack:
        service = stack.enter_context(started(serve))
        assert service.stdout.readline().startswith("Serving at ")
        run = stack.enter_context(started(served))
        beginning = first_lines(run)
        assert portable(beginning) == shown[7]
        pool = stack.enter_context(started(worker))
        wait_until(lambda: len(descendants(pool.pid)) > 4)
        assert str(pool.pid) in output_of(status)
        assert results(beginning + rest_of(run)) == results(unbroken)
