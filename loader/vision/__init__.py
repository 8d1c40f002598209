"""Image transforms, on OpenCV and libjpeg-turbo. An image is an HWC uint8 RGB array."""

from feedline.vision.adapters import Albumentations, Torchvision
from feedline.vision.color import ColorJitter
from feedline.vision.decode import Decode
from feedline.vision.erasing import RandomErasing
from feedline.vision.geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from feedline.vision.mixing import CutMix, MixUp
from feedline.vision.policies import RandAugment, TrivialAugmentWide
from feedline.vision.tensor import NormalizeOnDevice, ToTensor

__all__ = [
    "Albumentations",
    "CenterCrop",
    "ColorJitter",
    "CutMix",
    "Decode",
    "MixUp",
    "NormalizeOnDevice",
    "RandAugment",
    "RandomCrop",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "ToTensor",
    "Torchvision",
    "TrivialAugmentWide",
]
