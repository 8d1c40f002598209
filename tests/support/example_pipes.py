"""What the tests of the scripts in examples/ share."""

import json
import runpy
import subprocess
import sys
from itertools import islice
from pathlib import Path

from support import frozen

import feedline as fl

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def output_of(name):
    """What the example prints when a user runs it."""
    result = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def names_in(name):
    """The example's functions and constants, without running its main part."""
    return runpy.run_path(str(EXAMPLES / name))


def check_same_bytes(pipe, **options):
    """Two epochs are the same on 0, 1 and 3 workers, and when resumed in the middle of the first.

    Returns their batches, frozen. `options` are the loader's.
    """

    def loader(workers):
        return fl.Loader(pipe, workers=workers, seed=0, **options)

    def two_epochs(batches):
        return [[frozen(batch) for batch in batches] for _ in range(2)]

    with loader(0) as reference:
        first, second = two_epochs(reference)
    assert len(first) > 1, "a resume needs an epoch of several batches"
    with loader(1) as one:
        assert two_epochs(one) == [first, second]
    with loader(3) as three:
        assert two_epochs(three) == [first, second]
    stop = len(first) // 2
    with loader(0) as stopped:
        assert len(list(islice(stopped, stop))) == stop
        state = json.dumps(stopped.state_dict())
    with loader(2) as resumed:
        resumed.load_state_dict(json.loads(state))
        assert two_epochs(resumed) == [first[stop:], second]
    return first, second
