"""Workloads in which a user's own `__getitem__` makes each sample."""

from benchmarks.dataset_loaders import dataset_workload
from benchmarks.user_datasets import LargeImages, PythonWork, SmallImages

SMALL = dataset_workload(
    "small",
    "Fashion-MNIST through a per-sample __getitem__, batch 256",
    SmallImages,
    batch_size=256,
    target=2.0,
)
LARGE = dataset_workload(
    "large",
    "3x224x224 float32 from memory, batch 64",
    LargeImages,
    batch_size=64,
    target=5.0,
)
PYTHON = dataset_workload(
    "python",
    "about 0.5 ms of pure Python a sample, batch 64",
    PythonWork,
    batch_size=64,
    target=1.0,
)
