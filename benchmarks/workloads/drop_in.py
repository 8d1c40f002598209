"""Unchanged torch data sets, with Feedline's DataLoader in place of torch's."""

from benchmarks.dataset_loaders import drop_in_workload
from benchmarks.user_datasets import LargeImages, PythonWork, SmallImages
from benchmarks.workloads.photos import TOLERANCE, torchvision_dataset

DROP_IN = (
    drop_in_workload("small", SmallImages, batch_size=256, target=1.5),
    drop_in_workload("large", LargeImages, batch_size=64, target=5.0),
    drop_in_workload("python", PythonWork, batch_size=64, target=1.0),
    drop_in_workload("photos", torchvision_dataset, 64, target=1.0, pixel_tolerance=TOLERANCE),
)
