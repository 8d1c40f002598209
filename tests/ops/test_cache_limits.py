"""`cache` under the limits that clusters set with `ulimit`."""

import subprocess
import sys

import pytest

import feedline as fl

PROGRAM = """
import os, resource, sys, numpy as np, psutil, feedline as fl

def made_at(n):
    return np.full(5000, n), os.urandom(8)

def check(pipe, **options):
    with fl.Loader(pipe, **options) as loader:
        *_, one, two = ([(array[0], mark) for array, mark in loader] for _ in range(3))
    assert one == two and [n for n, _ in one] == list(range(8))

if sys.argv[1] == "address space":
    limit = psutil.Process().memory_info().vms + (4 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
else:
    resource.setrlimit(resource.RLIMIT_FSIZE, (10 << 20, 10 << 20))
samples = fl.source(range(8)).map(made_at)
check(samples.cache(), workers=0)
check(samples.cache(max_bytes=1 << 40), workers=0)
check(samples.cache(), workers=1)
check(samples.cache(), workers=1, start_method="fork")
# More than fits, and positions past the end of the table.
large = fl.source(range(30)).map(lambda n: np.full(1 << 20, n, np.uint8)).cache()
assert [array[-1] for array in large.repeat(2)] == [*range(30)] * 2
assert list(fl.source(range(10**9)).cache().skip(10**9 - 1).repeat(2)) == [10**9 - 1] * 2
"""


@pytest.mark.parametrize("limit", ["address space", "file size"])
@pytest.mark.slow
def test_it_keeps_what_the_limit_allows(limit):
    result = subprocess.run([sys.executable, "-c", PROGRAM, limit], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_size_that_cannot_be_had_is_named_with_the_remedy():
    with pytest.raises(fl.FeedlineError, match=r"cache can't set aside .* smaller max_bytes"):
        list(fl.source(range(3)).cache(max_bytes=1 << 60))
