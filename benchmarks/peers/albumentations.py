"""Albumentations, on photographs that OpenCV decodes."""

import os
from typing import Any

import cv2

from benchmarks.workload import Setup


def import_albumentations() -> Any:
    # It would otherwise ask PyPI.
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations

    cv2.setNumThreads(1)
    return albumentations


def crop_and_flip(setup: Setup, size: int, scale: tuple[float, float] = (0.08, 1)) -> list[Any]:
    """With the library's default interpolation, which saves time by not antialiasing."""
    a = import_albumentations()
    if setup.shuffle:
        return [a.RandomResizedCrop((size, size), scale), a.HorizontalFlip(p=0.5)]
    return [a.RandomResizedCrop((size, size), (1, 1), (1, 1)), a.HorizontalFlip(p=1)]


def rand_augment() -> Any:
    """It has none, so these are torchvision's 14 operations at the default magnitude, 9 of 30."""
    a = import_albumentations()
    shear, shift, factor = (-5.1, 5.1), (-0.136, 0.136), (0.73, 1.27)
    nearest = {"interpolation": cv2.INTER_NEAREST, "p": 1}
    operations = [
        a.NoOp(p=1),
        a.Affine(shear={"x": shear, "y": (0, 0)}, **nearest),
        a.Affine(shear={"x": (0, 0), "y": shear}, **nearest),
        a.Affine(translate_percent={"x": shift, "y": (0, 0)}, **nearest),
        a.Affine(translate_percent={"x": (0, 0), "y": shift}, **nearest),
        a.Affine(rotate=(-9, 9), **nearest),
        a.ColorJitter(factor, 0, 0, 0, p=1),
        a.ColorJitter(0, factor, 0, 0, p=1),
        a.ColorJitter(0, 0, factor, 0, p=1),
        a.Sharpen((0.27, 0.27), p=1),
        a.Posterize(7, p=1),
        a.Solarize((0.7, 0.7), p=1),
        a.AutoContrast(p=1),
        a.Equalize(p=1),
    ]
    return a.SomeOf(operations, n=2, replace=True)
