"""Pythons that were built without some of Linux's calls, as conda's are."""

import os
import subprocess
import sys

# What conda-forge's builds lack, since they are made for an old C library.
WITHOUT_NEW_CALLS = """
import fcntl, mmap, os, signal

for module, prefixes in [
    (os, ("memfd_", "MFD_", "pidfd_", "P_PIDFD", "RWF_", "copy_file_range")),
    (fcntl, ("F_SEAL_", "F_ADD_SEALS", "F_GET_SEALS")),
    (mmap, "MADV_FREE"),
    (signal, "pidfd_"),
]:
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
os.__all__[:] = [name for name in os.__all__ if hasattr(os, name)]
"""

PROGRAM = """
import os, numpy as np, psutil, feedline as fl
from feedline.protocol import system

def is_shared(array):
    for area in psutil.Process().memory_maps(grouped=False):
        start, stop = (int(end, 16) for end in area.addr.split("-"))
        if start <= array.ctypes.data < stop:
            return "memfd:feedline" in area.path

assert not hasattr(os, "memfd_create")
assert not os.get_inheritable(system.anonymous_file("test"))
pipe = fl.source(range(4)).map(lambda n: np.full(10_000, n)).cache()
for start_method in ("spawn", "fork"):
    with fl.Loader(pipe, workers=1, start_method=start_method) as loader:
        assert [(batch[0], is_shared(batch)) for batch in loader] == [(n, True) for n in range(4)]
"""


def test_workers_start_and_share_memory_without_memfd_create(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_NEW_CALLS)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
