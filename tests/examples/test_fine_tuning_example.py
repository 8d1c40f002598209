"""examples/fine_tuning.py, on the real model."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from real_processes import SUPPORT, torchrun

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "fine_tuning.py"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_resumes_on_two_ranks_with_the_same_rows_in_each_update(tmp_path):
    def loss(*python, part):
        command = [*python, SUPPORT / "fine_tuning_runs.py", EXAMPLE, tmp_path, part]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-6000:]
        return float(re.findall(r"held-out loss (\S+)", result.stdout)[0])

    def rows(name):
        return json.loads((tmp_path / f"{name}.json").read_text())

    unbroken, resumed = loss(sys.executable, part="first"), loss(*torchrun(2), part="resume")
    shutil.rmtree(tmp_path / "broken")  # it would be kept for several runs of the tests
    first, second = rows("resumed-0"), rows("resumed-1")
    later = {step: first[step] + second[step] for step in first}
    assert list(rows("unbroken")) == ["0", "1", "2", "3"] and list(later) == ["2", "3"]
    # A rank that has no row of a short last step gets filler, which must have no labels.
    later = {step: list(filter(None, update)) for step, update in later.items()}
    assert later == {step: rows("unbroken")[step] for step in later}
    assert resumed == pytest.approx(unbroken, abs=0.005)
