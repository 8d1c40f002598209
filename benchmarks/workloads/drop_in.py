"""Unchanged torch data sets, with Feedline's DataLoader in place of torch's."""

from typing import Any

from benchmarks.contenders import Over
from benchmarks.photo_recipe import TOLERANCE
from benchmarks.workload import Workload
from benchmarks.workloads.per_sample import large, python, small
from benchmarks.workloads.photos import with_torchvision


def _workload(name: str, over: Over, target: float, **options: Any) -> Workload:
    description = f"{name} through feedline.torch.DataLoader"
    peers = (over.torch(target=target),)
    return Workload(f"drop-in-{name}", description, over.drop_in(), peers, **options)


DROP_IN = (
    _workload("small", small, 1.5),
    _workload("large", large, 5),
    _workload("python", python, 1),
    _workload("photos", with_torchvision, 1, pixel_tolerance=TOLERANCE),
)
