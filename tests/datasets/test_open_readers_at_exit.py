"""A program may end in the middle of any file."""

import subprocess
import sys

import pytest
from every_format import with_every_format
from real_processes import SUPPORT
from remote_stores import serving_folder

SCRIPT = """
import sys, feedline as fl
from every_format import SOURCES, source_at
pipes = [source_at(root, name).shuffle(2) for root in sys.argv[1:] for name in SOURCES]
pipes += [fl.datasets.Parquet(f"{root}/long.parquet").shuffle(100) for root in sys.argv[1:]]
iterators = [iter(fl.Loader(pipe, workers=0)) for pipe in pipes]
print(len(list(map(next, iterators))) == len(pipes))
"""


@pytest.mark.slow
def test_readers_that_are_open_at_exit_print_nothing(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"n": range(50_000)}), with_every_format(tmp_path) / "long.parquet")
    with serving_folder(tmp_path) as web:
        command = [sys.executable, "-c", SCRIPT, str(tmp_path), web.url]
        result = subprocess.run(command, capture_output=True, text=True, cwd=SUPPORT)
    assert (result.stdout, result.stderr) == ("True\n", "")
