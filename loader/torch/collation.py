"""torch's default collate, made to write into shared slots."""

import contextlib
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from feedline.batchify import Stack
from feedline.errors import BatchError


def collate_into_slots() -> None:
    """In a worker, replace the handlers that would make a file in /dev/shm for every tensor."""
    for kind in (torch.Tensor, np.ndarray):
        default_collate_fn_map[kind] = partial(_stacked, default_collate_fn_map[kind])


def _stacked(original: Callable[..., Any], batch: Any, **options: Any) -> Any:
    first = batch[0]
    is_plain = (type(first) is np.ndarray and first.dtype.kind in "biufc") or _is_plain_tensor(
        first
    )
    if (
        is_plain
        and len(set(map(type, batch))) == 1
        and len(set(map(attrgetter("dtype"), batch))) == 1
    ):
        with contextlib.suppress(BatchError):  # torch's own error is the one that callers expect
            return torch.as_tensor(Stack()(list(batch)))
    return original(batch, **options)


def _is_plain_tensor(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided and value.is_cpu
    return is_dense and not (value.requires_grad or value.is_nested or value.is_quantized)
