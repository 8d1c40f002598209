"""What a sampler's order depends on, as JSON data, so that an epoch can be drawn again."""

import base64
import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_DEEPEST_NESTING = 8


def samplers_of(loader: Any) -> list[Any]:
    """The loader's index sampler and those that it wraps."""
    found = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    for _ in range(_DEEPEST_NESTING):
        inner = getattr(found[-1], "batch_sampler", getattr(found[-1], "sampler", None))
        found += [] if inner is None else [inner]
    return found


def sampler_epoch(loader: Any) -> int | None:
    """What `set_epoch` was last given, if a sampler has that method."""
    epochs = (getattr(s, "epoch", None) for s in samplers_of(loader) if hasattr(s, "set_epoch"))
    return next((int(epoch) for epoch in epochs if epoch is not None), None)


def set_sampler_epoch(loader: Any, epoch: int | None) -> None:
    for sampler in samplers_of(loader):
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def _text(data: Any) -> str:
    return base64.b64encode(np.asarray(data).tobytes()).decode()


def _array(text: str, dtype: Any) -> Any:
    return np.frombuffer(base64.b64decode(text), dtype).copy()


def _generators(loader: Any) -> list[Any]:
    held = (getattr(holder, "generator", None) for holder in (loader, *samplers_of(loader)))
    return list({id(g): g for g in held if isinstance(g, torch.Generator)}.values())


def own_state(loader: Any) -> list[str]:
    """That of the generators which the loader and its samplers hold."""
    return [_text(generator.get_state()) for generator in _generators(loader)]


def set_own_state(loader: Any, state: list[str]) -> None:
    for generator, text in zip(_generators(loader), state, strict=False):
        generator.set_state(torch.from_numpy(_array(text, np.uint8)))


def global_state() -> list[Any]:
    version, words, gaussian = random.getstate()
    _, keys, *rest = np.random.get_state()
    python = [version, _text(np.array(words, np.uint32)), gaussian]
    return [_text(torch.get_rng_state()), python, [_text(keys), *rest]]


def set_global_state(state: list[Any]) -> None:
    of_torch, (version, words, gaussian), (keys, *rest) = state
    torch.set_rng_state(torch.from_numpy(_array(of_torch, np.uint8)))
    random.setstate((version, tuple(_array(words, np.uint32).tolist()), gaussian))
    of_numpy: Any = "MT19937", _array(keys, np.uint32), *rest
    np.random.set_state(of_numpy)


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    state = global_state()
    try:
        yield
    finally:
        set_global_state(state)


def drawn_seed(loader: Any) -> int:
    """A draw like those that torch makes for each iterator, which later draws depend on."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator).item())
