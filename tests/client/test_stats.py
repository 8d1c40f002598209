"""`Loader.stats`, and the commands `bench` and `explain`."""

import io
import json
import re
import subprocess
import time

import cv2
import numpy as np
import pytest
from PIL import Image
from real_processes import FEEDLINE

import feedline as fl
from feedline import transforms, vision
from feedline.protocol.slots import Store

MODULE = """
import os, time
import feedline as fl

def quick(n):
    return n

def planted(n):
    time.sleep(0.005)
    return n

pipe = fl.source(range(64)).map(quick).map(planted).map(quick).batch(4).collate()
tolerant = fl.Loader(fl.source(range(8)).map((1).__truediv__).batch(4), on_error="skip")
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


@pytest.mark.slow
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


def seconds_of(pipe):
    with fl.Loader(pipe, workers=0) as loader:
        list(loader)
    return loader.stats().operations


@pytest.fixture
def clock(monkeypatch):
    """Wraps a function so that each call takes 100 s by the clock, and no real time."""
    real, calls = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: real() + 100 * len(calls))

    def slow_down(holder, name):
        function = getattr(holder, name)
        monkeypatch.setattr(holder, name, lambda *a, **k: calls.append(1) or function(*a, **k))

    return slow_down


def test_decoding_within_a_crop_is_booked_to_decode(clock):
    file = io.BytesIO()
    Image.new("RGB", (64, 64)).save(file, "JPEG")
    pipe = fl.source([file.getvalue()] * 4).map(vision.Decode()).shuffle()
    clock(cv2, "imdecode")
    seconds = seconds_of(pipe.map(vision.RandomResizedCrop(8)).batch(2).collate())
    assert 400 <= seconds["map(Decode)"] < 450 and 0 < seconds["map(RandomResizedCrop)"] < 50


def test_a_cache_and_the_crops_and_flips_within_collate_are_booked_to_themselves(clock):
    pipe = fl.source([np.zeros((80, 80, 3), np.uint8)] * 4).cache()
    pipe = pipe.map(vision.RandomResizedCrop(8)).map(vision.RandomHorizontalFlip(1))
    for holder, name in ((Store, "get"), (cv2, "warpAffine"), (cv2, "flip")):
        clock(holder, name)
    seconds = seconds_of(pipe.batch(2).collate().repeat(2))
    for name in ("cache", "map(RandomResizedCrop)", "map(RandomHorizontalFlip)"):
        assert seconds[name] >= 800
    assert 0 < seconds["collate(Stack)"] < 50


def test_arithmetic_within_collate_is_booked_to_its_transforms(clock):
    pipe = fl.source([np.zeros((8, 8, 3), np.uint8)] * 4).map(vision.ToTensor())
    clock(cv2, "split")
    seconds = seconds_of(pipe.map(transforms.Normalize(0, 2)).batch(2).collate())
    assert min(seconds["map(ToTensor)"], seconds["map(Normalize)"]) >= 200
    assert 0 < seconds["collate(Stack)"] < 50


def test_a_bare_array_is_normalized_a_batch_at_a_time(clock):
    pipe = fl.source(np.ones((8, 3))).map(transforms.Normalize(0, 2))
    clock(np, "subtract")
    assert 100 <= seconds_of(pipe.batch(8).collate())["map(Normalize)"] < 150


@pytest.mark.parametrize(
    "rest",
    [
        lambda pipe: pipe.batch(2).collate(),
        lambda pipe: pipe.map(dict).batch(2).collate(),
        lambda pipe: pipe.filter(bool).batch(2),
    ],
)
def test_arithmetic_on_stacked_arrays_is_booked_to_normalize(clock, rest):
    pipe = rest(fl.source({"data": np.ones((4, 3))}).map(transforms.Normalize(0, 2)))
    clock(np, "subtract")
    seconds = seconds_of(pipe)
    assert seconds.pop("map(Normalize)") >= 100
    assert all(0 <= each < 50 for each in seconds.values())


def test_bench_and_explain_take_a_loader_with_its_settings(command):
    result = command("bench mine:tolerant --workers 0 --seconds 0.05")
    assert "The slowest operation" in result.stdout, result.stderr
    assert "truediv" in command("explain mine:tolerant").stdout
