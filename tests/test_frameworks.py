"""With the real frameworks, each sample comes once, and a resumed run sees the same batches."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from framework_runs import EPOCHS, SAMPLES, STEPS
from real_processes import torchrun

import feedline as fl

CASES = ["pipe", "unsized", "drop-in"]


@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    ("framework", "ranks", "cases"),
    [
        ("plain_torch", 2, CASES),
        ("with_lightning", 2, CASES),
        ("with_lightning", 1, ["drop-in", "pipe with Resume"]),
        ("with_accelerate", 2, CASES),
        ("with_trainer", 1, CASES),
    ],
)
def test_samples_come_once_and_resume_exactly(framework, ranks, cases, tmp_path):
    script = Path(__file__).with_name("framework_runs.py")
    command = [*(torchrun(ranks) if ranks > 1 else [sys.executable]), script, tmp_path, framework]
    result = subprocess.run([*command, *cases], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-6000:]
    by_rank = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]
    for case in cases:
        runs = [results[case] for results in by_rank]
        # What Accelerate gathers holds all ranks' samples.
        shares = [run["unbroken"] for run in (runs[:1] if "accelerate" in framework else runs)]
        assert {len(share) for share in shares} == {STEPS * EPOCHS}, case
        epochs = [
            [row for share in shares for batch in share[first : first + STEPS] for row in batch]
            for first in range(0, STEPS * EPOCHS, STEPS)
        ]
        for rows in epochs:
            assert sorted(index for index, _ in rows) == list(range(SAMPLES)), case
        for field in (0, 1):
            assert len({tuple(row[field] for row in rows) for rows in epochs}) == EPOCHS, case
        for run in runs:
            unbroken = run.pop("unbroken")
            assert run == {stop: unbroken[int(stop) :] for stop in run}, case


def test_lightning_without_the_callback_is_warned_of_a_loader_with_no_length():
    loader = fl.Loader(fl.source(range(9)).filter(bool), workers=0)
    next(iter(loader))
    with pytest.warns(fl.FeedlineWarning, match=r"feedline\.lightning\.Resume"):
        loader.sampler.set_epoch(0)
