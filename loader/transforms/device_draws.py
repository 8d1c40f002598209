"""Draws on the host for a transform that runs as a loader's `on_device`."""

import hashlib
from typing import Any

import numpy as np

from feedline import lazy


def drawn_from(generator: Any) -> np.random.Generator:
    """A NumPy generator that is keyed by the state of a `torch.Generator`, which then moves on.

    Reading a number that a GPU has drawn would wait for all of its work. The state is on the host.
    """
    torch = lazy.require("torch", "torch")
    if not isinstance(generator, torch.Generator):
        raise TypeError(
            f"the second argument must be a torch.Generator, not a {type(generator).__name__}. "
            "Pass the images and their labels as one pair."
        )
    key = hashlib.blake2b(generator.get_state().numpy().tobytes(), digest_size=16).digest()
    torch.rand(1, generator=generator, device=generator.device)
    return np.random.default_rng(int.from_bytes(key, "little"))
