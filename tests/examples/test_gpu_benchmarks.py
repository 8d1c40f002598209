"""`make bench-gpu`, in its small form for a CPU."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).resolve().parents[2]
PEERS = ["spdl", "grain", "tensorflow", "datasets", "webdataset", "matplotlib"]
PROGRAM = """
import runpy, sys
sys.modules.update(dict.fromkeys({absent}))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def bench(arguments, absent):
    options = f"{arguments} --device cpu --seconds 0.1".split()
    command = [sys.executable, "-c", PROGRAM.format(absent=absent), *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)


def rows_under(title, output):
    (table,) = (table for table in output.split("\n\n") if table.startswith(title))
    return {name: cells for name, *cells in map(str.split, table.splitlines()[2:])}


def test_training_times_the_other_contenders_when_one_is_not_installed():
    result = bench("training --workers 1", PEERS)
    assert result.returncode == 1
    assert "These failed, as shown above: spdl." in result.stderr, result.stderr
    rows = rows_under("Medians", result.stdout)
    assert list(rows) == ["resident", "feedline-cached", "feedline", "torch", "torch-tuned"]
    assert rows["resident"][1] == "100.0%"


def test_scaling_times_every_workload_without_torch():
    result = bench("scaling --workers 2 --workers 1", [*PEERS, "torch"])
    assert not (result.returncode or result.stderr), result.stderr
    for title in ("bare", "small", "large", "photos", "pretrain"):
        assert list(rows_under(f"scaling: {title}", result.stdout)) == ["1", "2"]
