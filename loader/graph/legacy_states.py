"""Saving and restoring NumPy's global generator, or another `RandomState`.

`get_state` and `set_state` go through the Mersenne Twister's 624 words one by one, which costs more
than a small batch does. So the global generator's words are copied as one piece of memory.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

# The words, and the position among them.
_TWISTER_BYTES = 4 * (624 + 1)
# NumPy's type stubs don't export all of its public functions.
_global: Any = np.random


class _Twister(NamedTuple):
    """A state in which no normal deviate is waiting to be drawn."""

    bits: Any
    memory: bytes


def saved(generator: Any) -> Any:
    """What `restore` takes. The module `numpy.random` stands for its global generator."""
    bits: Any = _global.get_bit_generator() if generator is np.random else None
    if type(bits) is not np.random.MT19937 or not _has_known_layout():
        return generator.get_state(legacy=False)
    memory = _memory_of(bits)
    if (waiting := _take_waiting_normal(bits)) is None:
        ctypes.memmove(bits.ctypes.state_address, memory, _TWISTER_BYTES)
        return _Twister(bits, memory)
    state = generator.get_state(legacy=False) | {"has_gauss": 1, "gauss": waiting}
    restore(generator, state)
    return state


def restore(generator: Any, state: Any) -> None:
    if type(state) is not _Twister:
        generator.set_state(_with_listed_key(state))
        return
    if _global.get_bit_generator() is not state.bits:
        _global.set_bit_generator(state.bits)
    _take_waiting_normal(state.bits)
    ctypes.memmove(state.bits.ctypes.state_address, state.memory, _TWISTER_BYTES)


def _take_waiting_normal(bits: Any) -> float | None:
    """Normal deviates are made in pairs, and the second waits outside the twister's memory.

    None waits after this call. If none did before, the twister has moved on.
    """
    before, deviate = _memory_of(bits), np.random.standard_normal()
    if _memory_of(bits) == before:
        return deviate
    np.random.standard_normal()
    return None


def _memory_of(bits: Any) -> bytes:
    return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)


@functools.cache
def _has_known_layout() -> bool:
    bits = np.random.MT19937(0)
    state = bits.state["state"]
    return _memory_of(bits) == np.array([*state["key"], state["pos"]], np.uint32).tobytes()


def _with_listed_key(state: dict[str, Any]) -> dict[str, Any]:
    """NumPy reads the words three times as fast from a list."""
    if state["bit_generator"] != "MT19937":
        return state
    return state | {"state": state["state"] | {"key": state["state"]["key"].tolist()}}
