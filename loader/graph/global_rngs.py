"""The random generators that user code draws from: seeding them, and their states as JSON data."""

import base64
import contextlib
import functools
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline import lazy
from feedline.graph.random_keys import derive, name_key
from feedline.workers.reach import Reach, global_generators, is_generator

_RESTING_KEY = 0
_LARGEST_INT64 = (1 << 63) - 1


class _Controls(NamedTuple):
    """One interface to the generators of Python, NumPy and torch."""

    seed: Callable[[int], object]
    draw: Callable[[], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def _controls(generator: Any) -> _Controls:
    """The modules `random` and `numpy.random` stand for their global generators."""
    if generator is random or isinstance(generator, random.Random):
        return _Controls(generator.seed, generator.random, generator.getstate, generator.setstate)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _Controls(
            lambda key: generator.seed(key >> 32),
            generator.random_sample,
            lambda: generator.get_state(legacy=False),
            lambda state: generator.set_state(_with_listed_key(state)),
        )
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        set_state = functools.partial(setattr, bits, "state")
        return _Controls(
            lambda key: set_state(type(bits)(key).state),
            generator.random,
            lambda: bits.state,
            set_state,
        )
    rand = functools.partial(sys.modules["torch"].rand, (), device=generator.device)
    # `initial_seed()` must fit in a tensor. On the CPU, draws depend only on the low 32 bits.
    mask = _LARGEST_INT64 if generator.device.type == "cpu" else -1
    return _Controls(
        lambda key: generator.manual_seed(key & mask),
        lambda: rand(generator=generator).item(),
        generator.get_state,
        generator.set_state,
    )


def _with_listed_key(state: dict[str, Any]) -> dict[str, Any]:
    """NumPy reads the Mersenne Twister's words one by one, three times as fast from a list."""
    if state["bit_generator"] != "MT19937":
        return state
    return state | {"state": state["state"] | {"key": state["state"]["key"].tolist()}}


def _numbered(reach: Reach) -> dict[int, _Controls]:
    """The generators other than torch's own, by the number from which each one's seeds follow.

    Far ones go by their names, since processes may have imported different modules.
    """
    found = {0: _controls(random), 1: _controls(np.random)}
    namesakes = Counter[str]()
    for place in (place for place in reach.places if is_generator(place.value)):
        if place.holder and _only_copies_it(place.holder.value):
            continue
        if not place.is_far:
            found[len(found)] = _controls(place.value)
        elif place.value not in global_generators():
            namesakes[path := place.path] += 1
            found[name_key(path, namesakes[path])] = _controls(place.value)
    return found


def _only_copies_it(holder: Any) -> bool:
    """A Hugging Face stream never draws from its generator, which stands for the user's seed."""
    return type(holder).__module__ == "datasets.iterable_dataset"


class GlobalRngs:
    """Seeds, saves and restores as one all the generators that user code may draw from.

    These are the global ones of Python, NumPy and torch, and any that `user_code` refers to.
    """

    def __init__(self, user_code: Sequence[Any]) -> None:
        self._user_code = user_code
        self._torch: _Controls | None = None
        self._resting_draws: list[object] = []
        self._module_count = -1
        self._search()
        self.notice_imports()

    def _search(self) -> None:
        reach = Reach(self._user_code, is_thorough=True)
        self._others, self._missing_modules = _numbered(reach), reach.missing_modules

    def notice_imports(self) -> bool:
        """Whether imports since the last call have brought more generators, as torch's does."""
        if len(sys.modules) == self._module_count:
            return False
        self._module_count, before = len(sys.modules), len(self._all())
        if self._torch is None and "torch" in sys.modules:
            self._torch = _controls(sys.modules["torch"].default_generator)
        if any(name in sys.modules for name in self._missing_modules):
            self._search()
        if has_more := len(self._all()) != before:
            self._resting_draws = []
        return has_more

    def _all(self) -> list[_Controls]:
        return [*self._others.values(), self._torch] if self._torch else [*self._others.values()]

    def seed(self, key: int) -> None:
        for number, controls in self._others.items():
            controls.seed(derive(key, number))
        if self._torch:
            self._torch.seed(key)

    def rest(self) -> None:
        """Put the generators in a known state, so that `were_used` can detect a draw."""
        if not self._resting_draws:
            self.seed(_RESTING_KEY)
            self._resting_draws = [controls.draw() for controls in self._all()]
        self.seed(_RESTING_KEY)

    def were_used(self) -> bool:
        """Whether anything has drawn from them since `rest`."""
        return [controls.draw() for controls in self._all()] != self._resting_draws

    def snapshot(self) -> Callable[[], None]:
        """A function that puts them back in their present state."""
        states = [(controls, controls.get_state()) for controls in self._all()]

        def restore() -> None:
            for controls, state in states:
                controls.set_state(state)

        return restore

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        self.notice_imports()
        restore = self.snapshot()
        try:
            yield
        finally:
            restore()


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
