"""The states of the global generators of torch, `random` and NumPy, as JSON data."""

import base64
import random
from typing import Any

import numpy as np

from feedline import lazy


def as_text(data: Any) -> str:
    return base64.b64encode(np.asarray(data).tobytes()).decode()


def _array(text: str, dtype: Any) -> Any:
    return np.frombuffer(base64.b64decode(text), dtype).copy()


def torch_state(text: str) -> Any:
    """What a `torch.Generator` takes, from the text of its state."""
    return lazy.require("torch", "torch").from_numpy(_array(text, np.uint8))


def global_state() -> list[Any]:
    version, words, gaussian = random.getstate()
    _, keys, *rest = np.random.get_state()
    python = [version, as_text(np.array(words, np.uint32)), gaussian]
    of_torch = lazy.require("torch", "torch").get_rng_state()
    return [as_text(of_torch), python, [as_text(keys), *rest]]


def set_global_state(state: list[Any]) -> None:
    of_torch, (version, words, gaussian), (keys, *rest) = state
    lazy.require("torch", "torch").set_rng_state(torch_state(of_torch))
    random.setstate((version, tuple(_array(words, np.uint32).tolist()), gaussian))
    of_numpy: Any = "MT19937", _array(keys, np.uint32), *rest
    np.random.set_state(of_numpy)
