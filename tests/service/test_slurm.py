"""The Slurm script of the documentation, run on loopback with a stand-in for `srun`."""

import contextlib
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
from real_processes import FEEDLINE, descendants, running, wait_for_exit

PAGE = Path(__file__).resolve().parents[2] / "docs" / "reference" / "service.md"
COMMANDS = {
    "srun": 'test "$1" = --het-group=1 && shift && exec "$@" --processes 1',
    "hostname": "echo 127.0.0.1",
    "feedline": f'exec {shlex.join(FEEDLINE)} "$@"',
    "python": f'exec {shlex.quote(sys.executable)} "$@"',
}
TRAINER = """
import os, sys, feedline as fl

while (order := input()) == "train":
    with fl.Loader(fl.source(range(9)).map(lambda _: os.environ["SLURM_JOB_ID"])) as loader:
        print("Workers of job", *set(loader), flush=True)
sys.exit(int(order))
"""


def train(job):
    """The jobs whose workers made the batches."""
    print("train", file=job.stdin, flush=True)
    return next(line for line in job.stdout if line.startswith("Workers of")).split()[3:]


def end(job, status):
    family = descendants(job.pid)
    print(status, file=job.stdin, flush=True)
    job.wait(60)
    wait_for_exit(family)
    return job.returncode


@pytest.mark.slow
def test_two_jobs_on_a_node_stay_apart_and_end_as_their_trainers_do(
    tmp_path, private_folder, monkeypatch
):
    (script,) = re.findall(r"```bash\n(.*?#SBATCH.*?)```", PAGE.read_text(), re.DOTALL)
    script = script.replace("tcp://*:", "tcp://127.0.0.1:")
    programs = {name: f"#!/bin/sh\n{line}\n" for name, line in COMMANDS.items()}
    for name, text in (programs | {"job": script, "train.py": TRAINER}).items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    @contextlib.contextmanager
    def submitted(number):
        places = {"HOME": private_folder, "TMPDIR": private_folder}
        with running("./job", SLURM_JOB_ID=number, **places) as job:
            try:
                yield job
            finally:
                if job.poll() is None:
                    os.killpg(job.pid, signal.SIGKILL)

    with submitted(1) as first, submitted(2) as second:
        assert (train(first), train(second)) == (["1"], ["2"])
        assert end(first, 3) == 3
        assert train(second) == ["2"]
        assert end(second, 0) == 0
    assert os.listdir(private_folder) == []
