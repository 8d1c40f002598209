"""Workloads in which a user's own `__getitem__` makes each sample."""

from benchmarks.contenders import Over
from benchmarks.user_datasets import LargeImages, PythonWork, Skewed, SmallImages
from benchmarks.workload import WORKERS, Workload

small, large, python = Over(SmallImages, 256), Over(LargeImages, 64), Over(PythonWork, 64)
_skewed = Over(Skewed, 16)

SMALL = Workload(
    "small",
    "Fashion-MNIST through a per-sample __getitem__, batch 256",
    small.feedline(),
    (
        small.torch(target=2.3),
        small.torch(0, target=1),
        small.grain(1, processes=WORKERS),
        small.spdl(1, threads=1),
        small.tf_data(1, threads=1),
    ),
)
LARGE = Workload(
    "large",
    "3x224x224 float32 from memory, batch 64",
    large.feedline(),
    (
        large.torch(target=7),
        large.grain(threads=WORKERS),
        large.spdl(threads=WORKERS),
        large.tf_data(threads=WORKERS),
    ),
)
PYTHON = Workload(
    "python",
    "about 0.5 ms of pure Python a sample, batch 64",
    python.feedline(),
    (
        python.torch(target=1.05),
        python.grain(processes=WORKERS),
        python.spdl(processes=WORKERS),
        python.tf_data(threads=1),
    ),
)
SKEWED = Workload(
    "skewed",
    "samples that wait 0.5 ms, and 1% of them 50 ms, batch 16",
    _skewed.feedline(),
    (
        _skewed.torch(0, target=0.95 * WORKERS, note=": one worker's capacity"),
        _skewed.torch(),
        _skewed.grain(threads=WORKERS),
        _skewed.spdl(threads=WORKERS),
        _skewed.tf_data(threads=WORKERS),
    ),
)
