"""Image transforms, on OpenCV and libjpeg-turbo. An image is an HWC uint8 RGB array."""

from feedline.vision.adapters import Albumentations, Torchvision
from feedline.vision.color import ColorJitter, GaussianBlur, RandomGrayscale, RandomSolarize
from feedline.vision.decode import Decode
from feedline.vision.encode import Encode
from feedline.vision.erasing import RandomErasing
from feedline.vision.geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from feedline.vision.mixing import CutMix, MixUp
from feedline.vision.policies import RandAugment, TrivialAugmentWide
from feedline.vision.tensor import NormalizeOnDevice, ToTensor
from feedline.vision.views import Views

__all__ = [
    "Albumentations",
    "CenterCrop",
    "ColorJitter",
    "CutMix",
    "Decode",
    "Encode",
    "GaussianBlur",
    "MixUp",
    "NormalizeOnDevice",
    "RandAugment",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ToTensor",
    "Torchvision",
    "TrivialAugmentWide",
    "Views",
]
