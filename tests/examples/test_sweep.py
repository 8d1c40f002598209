"""`make bench-sweep`: each case does the work of its plain code, and the command reports them."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).resolve().parents[2]
CHECK_ALL = """
import pathlib, sys
from benchmarks.sweep import agreement, cases
from benchmarks.sweep.case import Input

for number, case in enumerate(cases.matching([])):
    print(case.label, flush=True)
    (folder := pathlib.Path(sys.argv[1], str(number))).mkdir()
    agreement.check(case.make(Input(case.shape, case.count, folder)))
"""
DISAGREE = """
import feedline as fl
from benchmarks.sweep import agreement, case

agreement.check(case.Work(lambda: fl.source([1, 2]), lambda: [1, 3]))
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_every_case_agrees_with_its_plain_code(tmp_path):
    result = python("-c", CHECK_ALL, tmp_path)
    labels = result.stdout.splitlines()
    assert result.returncode == 0, (labels[-1:], result.stderr)
    assert len(set(labels)) == len(labels) > 200


def test_other_values_are_noticed():
    assert "Disagreement: The pipe has array(2)" in python("-c", DISAGREE).stderr


def test_the_worst_ratio_comes_first():
    result = python("-m", "benchmarks.sweep", "take", "skip", "--way=no-workers", "--way=service")
    rows = [line.split()[-5:] for line in result.stdout.splitlines() if ", small " in line]
    ratios = [float(row[0].rstrip("!")) for row in rows]
    assert len(ratios) > 1 and ratios == sorted(ratios, reverse=True), result.stderr
