"""Ranks of a real process group that save to one folder."""

import json
import subprocess

import pytest
from real_processes import torchrun

pytestmark = pytest.mark.slow

SCRIPT = """
import json
import torch.distributed as dist
import feedline as fl

dist.init_process_group("gloo")
rank, outcomes = dist.get_rank(), {}

def is_own(n):
    from torch.distributed import get_rank
    return n % 2 == get_rank()

pipes = {
    "split by an import": fl.source(range(6)).filter(is_own),
    "whole": fl.source(range(6)),
    "split by code": fl.source(range(6)).filter(lambda n: n % 2 == dist.get_rank()),
    "split by data": fl.source(list(range(6))[rank::2]),
}
for name, pipe in pipes.items():
    for turn in range(2):
        if turn == rank:
            try:
                outcomes[name] = list(pipe.save(name, workers=0, overwrite=True))
            except fl.ArgumentError as error:
                outcomes[name] = str(error)
        dist.barrier()
with open(f"{rank}.json", "w") as file:
    json.dump(outcomes, file)
dist.destroy_process_group()
"""


def test_a_rank_never_gets_nor_replaces_the_part_of_another(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    subprocess.run([*torchrun(2), "train.py"], cwd=tmp_path, check=True)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["whole"] == second["whole"] == list(range(6))
    for name in "split by code", "split by an import", "split by data":
        assert first[name] == [0, 2, 4]
        assert "another rank or run is reading" in second[name]
