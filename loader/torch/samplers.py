"""What a sampler's order depends on, as JSON data, so that an epoch can be drawn again."""

from typing import Any

import torch

from feedline.graph.global_rngs import as_text, torch_state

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


def _generators(loader: Any) -> list[Any]:
    held = (getattr(holder, "generator", None) for holder in (loader, *samplers_of(loader)))
    return list({id(g): g for g in held if isinstance(g, torch.Generator)}.values())


def own_state(loader: Any) -> list[str]:
    """The states of the generators which the loader and its samplers hold."""
    return [as_text(generator.get_state()) for generator in _generators(loader)]


def set_own_state(loader: Any, state: list[str]) -> None:
    for generator, text in zip(_generators(loader), state, strict=False):
        generator.set_state(torch_state(text))
