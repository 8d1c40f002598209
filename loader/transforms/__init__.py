"""Transforms of examples and of batches, for `pipe.map(transform)`."""

from feedline.transforms.base import BatchTransform, TensorTransform, Transform
from feedline.transforms.compose import Compose
from feedline.transforms.lambdas import BatchLambda, Lambda, TensorLambda
from feedline.transforms.normalize import Normalize
from feedline.transforms.stack import Stack

__all__ = [
    "BatchLambda",
    "BatchTransform",
    "Compose",
    "Lambda",
    "Normalize",
    "Stack",
    "TensorLambda",
    "TensorTransform",
    "Transform",
]
