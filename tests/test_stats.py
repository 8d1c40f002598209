"""`Loader.stats`, and the commands `bench` and `explain`."""

import json
import re
import subprocess
import time

import numpy as np
import pytest
from real_processes import FEEDLINE

import feedline as fl

MODULE = """
import os, time
import feedline as fl

def quick(n):
    return n

def planted(n):
    time.sleep(0.005)
    return n

pipe = fl.source(range(64)).map(quick).map(planted).map(quick).batch(4).collate()
empty = fl.source([])
ended = pipe.map(lambda batch: os.kill(os.getpid(), 15))
"""


@pytest.fixture
def command(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    return lambda words: subprocess.run(
        [*FEEDLINE, *words.split()], cwd=tmp_path, capture_output=True, text=True
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_give_each_operation_its_time(workers):
    def slow(n):
        time.sleep(0.02)
        return np.zeros(10_000)

    slow.__name__ = "slow\x1b"
    pipe = fl.source(range(20)).map(abs).map(slow).map(abs).batch(5).collate()
    with fl.Loader(pipe, workers=workers) as loader:
        assert (loader.stats().batches, loader.stats().elapsed) == (0, 0)
        for _ in loader:
            time.sleep(0.05)
    stats = loader.stats()
    names = ["source", "map(abs) #1", r"map(slow\x1b)", "map(abs) #2", "collate(Stack)"]
    assert list(stats.operations) == names
    assert max(stats.operations.values()) == stats.operations[names[2]] >= 0.4
    assert stats.batches == 4 and 0.1 <= stats.waited <= stats.elapsed - 0.2
    assert stats.bytes >= (20 * 80_000 if workers else 0)
    assert (stats.transfer > 0) == bool(workers)
    assert re.search(r"\nmap\(slow\\x1b\) +[\d.]+ +[\d.]+ +\d+%\n", str(stats))


def test_work_in_the_trainer_is_named_too():
    def add_slowly(total, n):
        time.sleep(0.02)
        return total + n

    pipe = fl.source(range(20)).group_by_reducer(bool, fl.Reducer(int, add_slowly, int))
    with fl.Loader(pipe, workers=1) as loader:
        list(loader)
    assert loader.stats().operations["group_by_reducer in the trainer"] >= 0.4


def test_bench_names_the_planted_map_and_writes_a_timeline(command, tmp_path):
    result = command("bench mine:pipe --workers 1 --workers 4 --seconds 1 --trace trace.json")
    assert "The slowest operation is map(planted)" in result.stdout, result.stderr
    advised = int(re.search(r"Use workers=(\d)", result.stdout)[1])
    speeds = {
        int(n): int(v.replace(",", "")) for n, v in re.findall(r"\n(\d) +([\d,]+) ", result.stdout)
    }
    assert set(speeds) == {1, 4} and speeds[advised] >= 0.8 * max(speeds.values())
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"task", "waiting", "map(planted)", "transfer"} <= {event["name"] for event in events}
    assert sum(event["ph"] == "M" for event in events) == 1 + advised


def test_bench_of_an_empty_pipe_says_so(command):
    result = command("bench mine:empty")
    assert result.returncode == 1 and "gives no batch" in result.stderr


def test_explain_prints_the_plan(command):
    assert re.match(r"1\. workers.*map\(planted\).*the split", command("explain mine:pipe").stdout)


def test_sigterm_within_a_sample_is_neither_success_nor_a_bad_sample(command):
    assert command("bench mine:ended --workers 0").returncode == 143
