"""Image transforms, on OpenCV and libjpeg-turbo. An image is an HWC uint8 RGB array."""

from feedline.vision.adapters import Albumentations, Torchvision
from feedline.vision.color import ColorJitter
from feedline.vision.decode import Decode
from feedline.vision.encode import Encode
from feedline.vision.geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from feedline.vision.mixing import CutMix, MixUp
from feedline.vision.tensor import NormalizeOnDevice, ToTensor

__all__ = [
    "Albumentations",
    "CenterCrop",
    "ColorJitter",
    "CutMix",
    "Decode",
    "Encode",
    "MixUp",
    "NormalizeOnDevice",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "ToTensor",
    "Torchvision",
]
