"""Transforms of examples and of batches, for `pipe.map(transform)`."""

from feedline.transforms.base import BatchTransform, TensorTransform, Transform
from feedline.transforms.chance import RandomApply, RandomChoice
from feedline.transforms.compose import BatchLambda, Compose, Lambda, Stack, TensorLambda
from feedline.transforms.normalize import Normalize

__all__ = [
    "BatchLambda",
    "BatchTransform",
    "Compose",
    "Lambda",
    "Normalize",
    "RandomApply",
    "RandomChoice",
    "Stack",
    "TensorLambda",
    "TensorTransform",
    "Transform",
]
