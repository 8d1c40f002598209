"""Helpers that several test modules share."""

import contextlib
import dataclasses
import json
import random
from collections.abc import Mapping

import numpy as np

import feedline as fl


def frozen(value):
    """A comparable form of a batch that keeps every type, dtype, shape and byte."""
    kind = type(value).__name__
    if isinstance(value, np.ndarray | np.generic):
        content = frozen(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return kind, str(value.dtype), value.shape, content
    if kind == "Tensor":
        return kind, str(value.dtype), tuple(value.shape), value.tolist()
    if kind == "DataFrame":
        return kind, frozen(value.to_dict("split"))
    if isinstance(value, Mapping):
        return kind, [(key, frozen(field)) for key, field in value.items()]
    if isinstance(value, list | tuple):
        return kind, [frozen(field) for field in value]
    if dataclasses.is_dataclass(value):
        return kind, frozen(vars(value))
    return kind, value


def epoch_of(loader):
    """The rest of an epoch: each batch, frozen, with what `info` said of it."""
    return [(frozen(batch), frozen(loader.info)) for batch in loader]


def through_json(loader):
    """Its state, as a checkpoint would bring it back."""
    return json.loads(json.dumps(loader.state_dict()))


def noisy(count=240):
    samples = fl.source(range(count)).shuffle()
    return samples.map(lambda n: np.full(3000, n + random.random())).batch(4).collate()


def reference(pipe):
    return [batch for batch, _ in epoch_of(fl.Loader(pipe, workers=0))]


def stream_with(loader, events):
    """One epoch, with a function called before each of some steps."""
    batches = []
    for step, batch in enumerate(loader, 1):
        batches.append(frozen(batch))
        events.get(step, lambda: None)()
    return batches


def is_first_time(path):
    """True only for the first caller with this path, in whatever process."""
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        return True
    return False
